"""The store's reads and erasures. Each is one statement, and is safe to repeat."""

from collections.abc import Sequence
from typing import Any, Unpack

from eventsourcing.persistence import Notification, StoredEvent
from sqlalchemy import Engine

from turnledger_domain.runs import Runs
from turnledger_infrastructure.postgres.database import Database, execute
from turnledger_infrastructure.postgres.settings import Options
from turnledger_infrastructure.postgres.transactions import milliseconds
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
from turnledger_infrastructure.stores.postgres import confirming
from turnledger_infrastructure.stores.postgres.appending import Appender
from turnledger_infrastructure.stores.postgres.schema import open_log
from turnledger_infrastructure.views.postgres import PostgresViews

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
        confirming.confirm(self._database, seen)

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
