"""Stored data in words, for terminals, pages and Markdown."""
