"""Transactions that span round trips: each works in our schema, and none can be held for long.

A writer locks one view, or else the whole schema, which it creates if need be. A reader sees one
snapshot, and waits for no writer.
"""

import time
from hashlib import sha256

from sqlalchemy import Connection, Engine, event, text
from sqlalchemy.exc import DBAPIError

from turnledger_infrastructure.stores.postgres import failures
from turnledger_infrastructure.stores.postgres.database import Database

_LONGEST_MILLISECONDS = 2**31 - 1

# With synchronous_commit off, a crash could undo a new log id, or bring back erased rows.
_SETTINGS = text("""
    SELECT set_config('search_path', :search_path, true),
           set_config('lock_timeout', :lock_timeout, true),
           set_config('idle_in_transaction_session_timeout', :idle_timeout, true),
           set_config('jit', 'off', true),
           CASE WHEN :durable AND current_setting('synchronous_commit') = 'off'
                THEN set_config('synchronous_commit', 'on', true) END
""")
# current_schema() would answer from a cache filled before the wait for the lock.
_HAS_SCHEMA = text("SELECT true FROM pg_namespace WHERE nspname = :name")
_LOCK_SCHEMA = text("SELECT pg_advisory_xact_lock(:schema, 0)")
_LOCK_VIEW = text(
    "SELECT pg_advisory_xact_lock_shared(:schema, 0), pg_advisory_xact_lock(:schema, :view)"
)

# No timeout on the server ends a client that froze partway through sending or receiving.
_EVICT = text("""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user
      AND state = 'active' AND wait_event_type = 'Client'
      AND state_change < clock_timestamp() - make_interval(secs => :idle_timeout)
      AND pid IN (SELECT pid FROM pg_locks
                  WHERE locktype = 'advisory' AND granted AND objsubid = 2
                    AND classid = CAST(:schema AS oid))
""")


def guarded_engine(database: Database) -> Engine:
    """It heeds the execution options `reading`, `view`, and `patience`, a factor of idle time."""
    engine = database.transactional_engine()
    event.listen(engine, "begin", lambda connection: _begin(connection, database))
    return engine


def run_verbatim(connection: Connection, statement: str) -> None:
    connection.exec_driver_sql(statement, execution_options={"no_parameters": True})


def _begin(connection: Connection, database: Database) -> None:
    options, settings = connection.get_execution_options(), database.settings
    if options.get("reading"):
        run_verbatim(connection, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        _configure(connection, database, settings.lock_timeout)
        return
    _lock(connection, database)
    # IF NOT EXISTS would ask for the right to create a schema even when this one is there.
    if not options.get("view") and not connection.scalar(_HAS_SCHEMA, {"name": settings.schema}):
        run_verbatim(connection, f"CREATE SCHEMA {database.quoted_schema}")


def _lock(connection: Connection, database: Database) -> None:
    options, settings = connection.get_execution_options(), database.settings
    keys = {"schema": _key(settings.schema), "view": _key(options.get("view") or "")}
    deadline = time.monotonic() + settings.lock_timeout
    while True:
        _configure(connection, database, min(settings.idle_timeout, deadline - time.monotonic()))
        try:
            connection.execute(_LOCK_VIEW if options.get("view") else _LOCK_SCHEMA, keys)
            return
        except DBAPIError as error:
            if failures.sqlstate(error) != failures.LOCK_TIMEOUT or time.monotonic() >= deadline:
                raise
        run_verbatim(connection, "ROLLBACK")
        connection.execute(_EVICT, {**keys, "idle_timeout": settings.idle_timeout})


def _configure(connection: Connection, database: Database, lock_timeout: float) -> None:
    options = connection.get_execution_options()
    values = {
        "search_path": database.quoted_schema,
        "lock_timeout": milliseconds(lock_timeout),
        "idle_timeout": milliseconds(database.settings.idle_timeout * options.get("patience", 1)),
        "durable": not options.get("view"),
    }
    connection.execute(_SETTINGS, values)


def milliseconds(seconds: float) -> str:
    """As a timeout for the server, to which 0 would mean no limit."""
    return str(min(max(round(seconds * 1000), 1), _LONGEST_MILLISECONDS))


def _key(name: str) -> int:
    return int.from_bytes(sha256(f"turnledger/{name}".encode()).digest()[:4]) >> 1 or 1
