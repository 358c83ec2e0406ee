"""Keeps views up to date with the log, and mends or rebuilds them."""
