"""The events and folds of attempts at a model call."""
