"""Adapters that put a ledger behind an agent framework's own storage interface."""
