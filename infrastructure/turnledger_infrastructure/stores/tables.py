"""The tables of a log in SQLite."""

from sqlalchemy import (
    BigInteger,
    Column,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

SCHEMA_VERSION = 1
ENCRYPTED_SCHEMA = 101
"""The same tables, under a number that the first release refuses."""

metadata = MetaData()

log = Table(
    "turnledger_log",
    metadata,
    Column("log_id", Text, nullable=False),
    Column("schema_version", Integer, nullable=False),
)

events = Table(
    "turnledger_events",
    metadata,
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("stream", Text, nullable=False),
    Column("version", BigInteger, nullable=False),
    Column("topic", Text, nullable=False),
    Column("header", LargeBinary, nullable=False),
    Column("body", LargeBinary),
    UniqueConstraint("stream", "version"),
)

heads = Table(
    "turnledger_heads",
    metadata,
    Column("stream", Text, primary_key=True),
    Column("version", BigInteger, nullable=False),
    Column("hash", LargeBinary, nullable=False),
    sqlite_with_rowid=False,
)
