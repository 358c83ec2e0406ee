"""Finds the log in its schema, or makes it. A store that is already there needs no DDL rights."""

from typing import NamedTuple
from uuid import uuid4

from sqlalchemy import inspect

from turnledger_domain.errors import NewerFormat, StoreError, StoreNotFound
from turnledger_infrastructure.postgres import failures
from turnledger_infrastructure.postgres.database import Database, execute
from turnledger_infrastructure.postgres.transactions import guarded_engine, run_verbatim
from turnledger_infrastructure.stores import tables
from turnledger_infrastructure.stores.postgres import appending

_SURVEY = """
    SELECT current_setting('server_encoding'),
           EXISTS (SELECT FROM pg_class WHERE relnamespace = home.oid AND relname = %s),
           EXISTS (SELECT FROM pg_proc WHERE pronamespace = home.oid AND proname = %s)
    FROM (SELECT (SELECT oid FROM pg_namespace WHERE nspname = %s) AS oid) AS home
"""


class _Survey(NamedTuple):
    encoding: str
    has_log: bool
    has_function: bool


def open_log(database: Database, *, create: bool) -> str:
    """Return the log's id. A server that cannot be reached is reported at once."""
    try:
        return _open(database, create)
    except failures.DRIVER_ERRORS as error:
        failure = failures.failure(f"The store at {database} could not be opened", error)
        if failures.is_missing_database(error):
            failure = StoreNotFound(
                f"There is no database at {database}. Check the URL, or create the database."
            )
    raise failure


def _open(database: Database, create: bool) -> str:
    with database.connection() as driver:
        names = (tables.log.name, appending.FUNCTION, database.settings.schema)
        found = _Survey(*execute(driver, _SURVEY, names)[0])
    if not (found.has_log or create):
        raise StoreNotFound(
            f"There is no store at {database}. Check the URL, or make one with "
            "`turnledger migrate`."
        )
    if found.encoding != "UTF8":
        raise StoreError(f"The database at {database} must be created with ENCODING 'UTF8'.")
    if not found.has_log:
        _create(database)
    log_id = _log_id(database)
    if create and found.has_log and not found.has_function:
        _create(database)
    return log_id


def _create(database: Database) -> None:
    engine = guarded_engine(database)
    try:
        with engine.begin() as connection:
            if not inspect(connection).has_table(tables.log.name):
                # A table that is there without its log id is an error, and is never adopted.
                tables.metadata.create_all(connection, checkfirst=False)
                row = {"log_id": uuid4().hex, "schema_version": tables.SCHEMA_VERSION}
                connection.execute(tables.log.insert(), row)
                # The planner's statistics would keep samples of bodies after their erasure.
                run_verbatim(
                    connection, f"ALTER TABLE {tables.events.name} ALTER body SET STATISTICS 0"
                )
            run_verbatim(connection, appending.DEFINITION)
    finally:
        engine.dispose()


def _log_id(database: Database) -> str:
    with database.connection() as driver:
        rows = execute(driver, database.sql("SELECT log_id, schema_version FROM {}.turnledger_log"))
    if not rows:
        raise StoreError(f"The store at {database} has lost its log id. Restore a backup.")
    log_id, version = rows[0]
    if version > tables.SCHEMA_VERSION:
        raise NewerFormat(
            f"The store at {database} has schema {version}, and this release reads "
            f"schema {tables.SCHEMA_VERSION}. Upgrade Turnledger."
        )
    return str(log_id)
