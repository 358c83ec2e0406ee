"""What a model provider answers, and the clients that ask it."""
