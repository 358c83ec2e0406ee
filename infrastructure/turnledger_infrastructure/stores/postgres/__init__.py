"""The store for many processes on many machines: one schema of a PostgreSQL database."""

from turnledger_domain.errors import MissingExtra

try:
    import psycopg  # noqa: F401
except ImportError:
    raise MissingExtra("PostgreSQL needs psycopg", extra="postgres") from None
