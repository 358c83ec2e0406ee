"""Views derived from the log, and the runner that keeps them current."""
