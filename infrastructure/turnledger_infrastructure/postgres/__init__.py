"""What the PostgreSQL store and its views share: settings, connections, schemas and failures."""

from turnledger_domain.errors import StoreError

try:
    import psycopg  # noqa: F401
except ImportError:
    raise StoreError(
        "PostgreSQL needs psycopg. Install it:  pip install 'turnledger[postgres]'"
    ) from None
