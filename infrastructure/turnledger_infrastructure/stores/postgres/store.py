"""The store: finds or makes its tables, and reads and erases in statements safe to repeat."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack
from uuid import uuid4

from eventsourcing.persistence import Notification, StoredEvent
from sqlalchemy import Engine, inspect

from turnledger_domain.errors import NewerFormat, StoreError, StoreNotFound
from turnledger_domain.runs import Runs
from turnledger_infrastructure.stores import tables
from turnledger_infrastructure.stores.base import (
    LAST,
    LAST_POSITION,
    Advance,
    Head,
    Row,
    Store,
    as_notification,
)
from turnledger_infrastructure.stores.postgres import commits, failures
from turnledger_infrastructure.stores.postgres.commits import Appender
from turnledger_infrastructure.stores.postgres.database import Database, Options, execute
from turnledger_infrastructure.stores.postgres.transactions import (
    guarded_engine,
    milliseconds,
    run_verbatim,
)
from turnledger_infrastructure.stores.postgres.views import PostgresViews

_SURVEY = """
    SELECT current_setting('server_encoding'),
           EXISTS (SELECT FROM pg_class WHERE relnamespace = home.oid AND relname = %s),
           EXISTS (SELECT FROM pg_proc WHERE pronamespace = home.oid AND proname = %s)
    FROM (SELECT (SELECT oid FROM pg_namespace WHERE nspname = %s) AS oid) AS home
"""

_HEAD = "SELECT version, hash FROM {}.turnledger_heads WHERE stream = %s"
_READ = """
    SELECT position, version, topic, header, body FROM {}.turnledger_events
    WHERE stream = %s AND version BETWEEN %s AND %s ORDER BY version
"""
_READ_UP, _READ_DOWN = f"{_READ} LIMIT %s", f"{_READ} DESC LIMIT %s"
_SCAN = """
    SELECT position, stream, version, topic, header, body FROM {}.turnledger_events
    WHERE position BETWEEN %s AND %s AND (%s OR topic = ANY(%s::text[]))
    ORDER BY position LIMIT %s
"""
_BLANK = """
    WITH settings AS MATERIALIZED (
        SELECT set_config('lock_timeout', %s, true),
               CASE WHEN current_setting('synchronous_commit') = 'off'
                    THEN set_config('synchronous_commit', 'on', true) END
    )
    UPDATE {}.turnledger_events SET body = NULL
    FROM settings, unnest(%s::bigint[], %s::bigint[]) AS run (low, high)
    WHERE stream = %s AND version BETWEEN low AND high AND body IS NOT NULL
"""
_VACUUM = "VACUUM (SKIP_LOCKED, TRUNCATE false) {}.turnledger_events"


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
        names = (tables.log.name, commits.FUNCTION, database.settings.schema)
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
            run_verbatim(connection, commits.DEFINITION)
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


def open_url(url: str, *, create: bool) -> "PostgresStore":
    return PostgresStore(url, create=create)


class PostgresStore(Store):
    """`target` is a URL, or your own psycopg engine, which is never changed or disposed of.

    `options` are those that a URL can hold, and outrank it.
    """

    schema_version = tables.SCHEMA_VERSION

    def __init__(
        self, target: str | Engine, *, create: bool = True, **options: Unpack[Options]
    ) -> None:
        self._database = Database.at(target, options)
        try:
            self._log_id = open_log(self._database, create=create)
        except BaseException:
            self._database.close()
            raise
        self._appender = Appender(self._database, self._log_id)

    def __repr__(self) -> str:
        return f"<PostgresStore at {self._database}>"

    @property
    def log_id(self) -> str:
        return self._log_id

    def insert_events(
        self, stored_events: Sequence[StoredEvent], *, advance: Advance | None = None, **kwargs: Any
    ) -> Sequence[int]:
        return self._appender.append(stored_events, advance)

    def confirm(self, seen: tuple[str, Head] | None = None) -> None:
        commits.confirm(self._database, seen)

    def head(self, stream: str) -> Head | None:
        rows = self._execute(_HEAD, stream)
        return Head(min(rows[0][0], LAST - 1), rows[0][1]) if rows else None

    def streams(self) -> Sequence[str]:
        return [row[0] for row in self._execute("SELECT stream FROM {}.turnledger_heads")]

    def read(
        self, stream: str, first: int, last: int, limit: int | None = None, *, desc: bool = False
    ) -> Sequence[Row]:
        return self._execute(_READ_DOWN if desc else _READ_UP, stream, first, last, limit)

    def select_notifications(
        self,
        start: int | None,
        limit: int,
        stop: int | None = None,
        topics: Sequence[str] = (),
        *,
        inclusive_of_start: bool = True,
    ) -> Sequence[Notification]:
        first, last = (
            (start or 0) + (not inclusive_of_start),
            LAST_POSITION if stop is None else stop,
        )
        rows = self._execute(_SCAN, first, last, not topics, list(topics), limit)
        return [as_notification(*row) for row in rows]

    def max_notification_id(self) -> int | None:
        position: int | None = self._execute("SELECT max(position) FROM {}.turnledger_events")[0][0]
        return position

    def blank(self, stream: str, versions: Runs) -> None:
        lows, highs = [low for low, _ in versions], [high for _, high in versions]
        timeout = milliseconds(self._database.settings.lock_timeout)
        self._execute(_BLANK, timeout, lows, highs, stream, doing="written")

    def scrub(self, streams: Sequence[str]) -> None:
        """For a role that does not own the table, the server leaves this to autovacuum."""
        self._execute(_VACUUM, doing="scrubbed")

    def _default_views(self) -> PostgresViews:
        return PostgresViews(self._database)

    def close(self) -> None:
        self._database.close()

    def _execute(self, template: str, *parameters: object, doing: str = "read") -> list[Any]:
        statement = self._database.sql(template)
        return self._database.run(lambda driver: execute(driver, statement, parameters), doing)
