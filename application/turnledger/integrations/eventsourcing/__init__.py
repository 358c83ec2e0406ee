"""A ledger as the leader of the eventsourcing library's followers. See docs/extending.md."""

from turnledger.integrations.eventsourcing.log import follow_ledger

__all__ = ["follow_ledger"]
