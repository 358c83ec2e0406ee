"""Transactions that span round trips: each works in our schema, and none can be held for long.

A writer locks some tenants of a view, one view, or else the whole schema, which it creates if need
be. A reader sees one snapshot, and waits for no writer.
"""

import time
from hashlib import sha256

from sqlalchemy import Connection, Engine, event, text
from sqlalchemy.exc import DBAPIError

from turnledger_infrastructure.stores.postgres import failures
from turnledger_infrastructure.stores.postgres.database import Database

_LONGEST_MILLISECONDS = 2**31 - 1
# The server's table of locks is small, so a writer for more tenants locks their whole view.
_MOST_TENANTS_LOCKED = 32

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

# The last lock excludes nobody. Its key tells those who wait how long its holder may be idle.
_ALLOWANCE = "pg_advisory_xact_lock_shared((CAST(:schema AS bigint) << 32) + :allowance)"
_SHARE_SCHEMA = "pg_advisory_xact_lock_shared(:schema, 0)"
_LOCK_SCHEMA = text(f"SELECT pg_advisory_xact_lock(:schema, 0), {_ALLOWANCE}")
_LOCK_VIEW = text(f"SELECT {_SHARE_SCHEMA}, pg_advisory_xact_lock(:schema, :view), {_ALLOWANCE}")
_LOCK_TENANTS = text(f"""
    SELECT {_SHARE_SCHEMA}, pg_advisory_xact_lock_shared(:schema, :view),
           (SELECT count(pg_advisory_xact_lock(:schema, tenant))
            FROM unnest(CAST(:tenants AS integer[])) AS tenant),
           {_ALLOWANCE}
""")

# The server's timeout misses a client that froze partway through sending or receiving, and one
# whose last message was the flush that ends a pipeline, as after every insert of several rows.
_EVICT = text("""
    WITH held AS (
        SELECT pid, max(CAST(objid AS bigint)) FILTER (WHERE objsubid = 1) AS allowance
        FROM pg_locks WHERE locktype = 'advisory' AND granted AND classid = CAST(:schema AS oid)
        GROUP BY pid HAVING bool_or(objsubid = 2)
    )
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity JOIN held USING (pid)
    WHERE datname = current_database() AND usename = current_user AND wait_event_type = 'Client'
      AND state_change < clock_timestamp() - coalesce(allowance, :allowance) * interval '1 ms'
""")


def guarded_engine(database: Database) -> Engine:
    """It heeds the execution options `reading`, `view`, `tenants`, `wait`, `patience` and `alone`.

    `patience` is a factor of idle time. A statement that is `alone` needs no transaction.
    """
    engine = database.transactional_engine()
    event.listen(engine, "begin", lambda connection: _begin(connection, database))
    return engine


def run_verbatim(connection: Connection, statement: str) -> None:
    connection.exec_driver_sql(statement, execution_options={"no_parameters": True})


def _begin(connection: Connection, database: Database) -> None:
    options, settings = connection.get_execution_options(), database.settings
    if options.get("alone"):
        return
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
    view, tenants, wait = options.get("view"), options.get("tenants", ()), options.get("wait")
    keys = {
        "schema": _key(settings.schema),
        "view": _key(view or ""),
        "tenants": sorted({_key(f"{view}/{tenant}") for tenant in tenants}),
        "allowance": int(milliseconds(settings.idle_timeout * options.get("patience", 1))),
    }
    lock = _LOCK_TENANTS if 0 < len(tenants) <= _MOST_TENANTS_LOCKED else _LOCK_VIEW
    deadline = time.monotonic() + (settings.lock_timeout if wait is None else wait)
    while True:
        _configure(connection, database, min(settings.idle_timeout, deadline - time.monotonic()))
        try:
            connection.execute(lock if view else _LOCK_SCHEMA, keys)
            return
        except DBAPIError as error:
            if failures.sqlstate(error) != failures.LOCK_TIMEOUT or time.monotonic() >= deadline:
                raise
        run_verbatim(connection, "ROLLBACK")
        connection.execute(_EVICT, keys)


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
