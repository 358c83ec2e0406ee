"""The store for many processes on many machines: one schema of a PostgreSQL database."""

from turnledger_infrastructure.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore", "open_url"]


def open_url(url: str, *, create: bool) -> PostgresStore:
    return PostgresStore(url, create=create)
