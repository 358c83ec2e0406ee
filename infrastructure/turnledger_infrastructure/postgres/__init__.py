"""What the PostgreSQL store and its views share: settings, connections, schemas and failures."""

from turnledger_domain.errors import MissingExtra

try:
    import psycopg  # noqa: F401
except ImportError:
    raise MissingExtra("PostgreSQL needs psycopg", extra="postgres") from None
