"""The kinds of work that are compared, each with its targets."""
