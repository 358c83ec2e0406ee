"""Stores see opaque records, and know nothing of sessions."""
