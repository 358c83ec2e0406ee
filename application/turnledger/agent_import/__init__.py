"""Keeps a session level with the file in which a coding agent records it."""
