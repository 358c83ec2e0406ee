"""Turnledger beside the stores that it replaces, and beside the bare driver."""
