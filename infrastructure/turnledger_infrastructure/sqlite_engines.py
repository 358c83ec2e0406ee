"""SQLAlchemy engines for SQLite files, set up alike for the log and for views."""

import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

from sqlalchemy import Connection, Engine, QueuePool, create_engine, event

from turnledger_domain.errors import StoreError

BUSY_SECONDS = 30


def sqlite_engine(path: Path | None, *, synchronous: Literal["FULL", "NORMAL"]) -> Engine:
    """With no `path`, the database is in memory and its one connection is taken in turns.

    A transaction takes the write lock at once unless it has the execution option `reading`.
    """

    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(
            path or ":memory:", timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        # Damaged text must come back as damage that can be named, not as a decoding error.
        connection.text_factory = _leniently
        try:
            connection.execute(f"PRAGMA synchronous = {synchronous}")
            connection.execute("PRAGMA fullfsync = ON" if synchronous == "FULL" else "")
            connection.execute("PRAGMA secure_delete = ON")
            connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()
        except sqlite3.Error:
            connection.close()
            raise
        except UnicodeDecodeError:  # SQLite's own error quoted the damaged bytes of a schema.
            connection.close()
            damaged = sqlite3.DatabaseError("malformed database schema")
            damaged.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
            raise damaged from None
        return connection

    engine = create_engine(
        "sqlite://",
        creator=connect,
        poolclass=QueuePool,
        pool_size=5 if path else 1,
        max_overflow=-1 if path else 0,
        pool_timeout=BUSY_SECONDS,
        hide_parameters=True,
    )

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # Under plain BEGIN, a write after a read fails at once when busy, whatever the timeout.
        reading = connection.get_execution_options().get("reading")
        connection.exec_driver_sql("BEGIN" if reading else "BEGIN IMMEDIATE")

    return engine


def use_write_ahead_log(engine: Engine) -> None:
    """The mode is kept in the file. SQLite does not wait for its turn to set it, so we do."""
    deadline = time.monotonic() + BUSY_SECONDS
    connection = engine.raw_connection()
    try:
        cursor = connection.cursor()
        cursor.execute("PRAGMA page_size = 8192")
        while True:
            try:
                cursor.execute("PRAGMA journal_mode = WAL")
                cursor.fetchall()
                return
            except sqlite3.OperationalError as error:
                if not is_busy(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
    finally:
        connection.close()


def empty_write_ahead_log(engine: Engine) -> None:
    """Old pages stay in the WAL until it is truncated, which has to wait for every reader."""
    deadline = time.monotonic() + BUSY_SECONDS
    with closing(engine.raw_connection()) as connection:
        cursor = connection.cursor()
        while True:
            cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            if not cursor.fetchall()[0][0]:
                return
            if time.monotonic() > deadline:
                raise StoreError(
                    "A long read is keeping erased bytes in SQLite's write-ahead log. "
                    "End it, and the erasure will finish when the store is next opened.",
                    retryable=True,
                )
            time.sleep(0.01)


def fetch(
    connection: sqlite3.Connection, statement: str, parameters: Sequence[object]
) -> list[Any]:
    """Decoding leniently costs a call for each text, so it waits until some text needs it."""
    connection.text_factory = str
    try:
        # A cursor that outlived an interrupt would hold its snapshot, and so block every erasure.
        return connection.execute(statement, parameters).fetchall()
    except sqlite3.OperationalError as error:
        if hasattr(error, "sqlite_errorcode"):  # The driver's own decoding error has none.
            raise
    finally:
        connection.text_factory = _leniently
    return connection.execute(statement, parameters).fetchall()


def _leniently(raw: bytes) -> str:
    return raw.decode(errors="replace")


def is_busy(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
