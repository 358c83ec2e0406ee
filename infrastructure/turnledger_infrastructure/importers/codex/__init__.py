"""Codex rollouts: Responses items in order, with compactions and rollbacks among them."""

from turnledger_infrastructure.importers.codex.reader import likely_id, read, recognises

__all__ = ["likely_id", "read", "recognises"]
