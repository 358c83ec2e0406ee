"""The same API with `await`. Each call runs the synchronous one in a worker thread."""
