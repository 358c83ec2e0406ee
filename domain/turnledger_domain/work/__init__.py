"""The events, aggregate and rules of work that spans sessions."""
