"""The store: it reads and erases in statements that are safe to repeat."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Unpack

from eventsourcing.persistence import Notification, StoredEvent
from sqlalchemy import Engine

from turnledger_domain.runs import Runs
from turnledger_infrastructure.stores.base import (
    FIRST,
    LAST,
    LAST_POSITION,
    Advance,
    Head,
    Row,
    Store,
    TenantPage,
    as_notification,
    heads_noted,
    prefix_of,
    range_of,
    tenant_in,
)
from turnledger_infrastructure.stores.postgres import commits, schema
from turnledger_infrastructure.stores.postgres.commits import Appender
from turnledger_infrastructure.stores.postgres.database import Database, Options, execute
from turnledger_infrastructure.stores.postgres.lookahead import Lookahead
from turnledger_infrastructure.stores.postgres.order import Order
from turnledger_infrastructure.stores.postgres.schema import TENANT
from turnledger_infrastructure.stores.postgres.transactions import milliseconds
from turnledger_infrastructure.stores.postgres.views import PostgresViews

_HEAD = "SELECT version, hash FROM {}.turnledger_stream_heads WHERE stream = %s"
_STREAMS = "SELECT stream FROM {}.turnledger_stream_heads"
_STREAMS_BETWEEN = f"{_STREAMS} WHERE stream >= %s AND stream < %s"
# It reads one name of each tenant, and leaps over the rest. "0" is the character after "/".
_TENANTS = """
    WITH RECURSIVE found (stream) AS (
        SELECT min(stream) FROM {}.turnledger_stream_heads
        UNION ALL
        SELECT (
            SELECT min(stream) FROM {}.turnledger_stream_heads
            WHERE stream >= CASE WHEN strpos(found.stream, '/') = 0 THEN found.stream || chr(1)
                                 ELSE split_part(found.stream, '/', 1) || '0' END
        ) FROM found WHERE stream IS NOT NULL
    ) SELECT stream FROM found WHERE stream IS NOT NULL
"""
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
_LAST = "SELECT max(position) AS position FROM {}.turnledger_events"
# Given `tenant = …`, the planner may walk the whole order in the hope of meeting that tenant soon.
_SCAN_TENANT = f"""
    SELECT position, stream, version, topic, header, body, position <> 1 AND (
        SELECT true FROM {{}}.turnledger_events WHERE position = event.position - 1
    ) IS NULL
    FROM {{}}.turnledger_events AS event
    WHERE ({TENANT}, position) > (%s, %s) AND {TENANT} <= %s AND position IS NOT NULL
      AND (%s OR topic = ANY(%s::text[]))
    ORDER BY {TENANT}, position LIMIT %s
"""
_LAST_OF_TENANT = f"""
    SELECT position FROM (
        SELECT position, {TENANT} AS tenant FROM {{}}.turnledger_events
        WHERE {TENANT} <= %s AND position IS NOT NULL ORDER BY {TENANT} DESC, position DESC LIMIT 1
    ) AS last WHERE tenant = %s
"""
_HAS_LOST = """
    SELECT true FROM {}.turnledger_removed AS removed WHERE tenant IN (%s, '') AND (
        SELECT true FROM {}.turnledger_events WHERE position = removed.position
    ) IS NULL LIMIT 1
"""
_REMOVED_HEADS = """
    SELECT stream, version, hash, header FROM {}.turnledger_removed_heads
    WHERE stream >= %s AND stream < %s ORDER BY stream, version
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


class _PerThread(threading.local):
    ahead: Lookahead | None = None


def open_url(url: str, *, create: bool) -> "PostgresStore":
    return PostgresStore(url, create=create)


class PostgresStore(Store):
    """`target` is a URL, or your own psycopg engine, which is never changed or disposed of.

    `options` are those that a URL can hold, and outrank it.

    The log borrows an engine's connections, and never joins your transactions. Views get a second
    pool, made like the first, so allow for twice its connections. If you keep several logs' views
    on one server, give each its own schema.
    """

    schema_version = schema.VERSION
    _compresses_from = 1500  # The server does from about 2 kB for the whole row.

    def __init__(
        self, target: str | Engine, *, create: bool = True, **options: Unpack[Options]
    ) -> None:
        self._database = Database.at(target, options)
        try:
            self._log_id = schema.open_log(self._database, create=create)
        except BaseException:
            self._database.close()
            raise
        self._thread = _PerThread()
        self._appender = Appender(self._database, self._log_id)
        self._order = Order(self._database, self._log_id)

    def __repr__(self) -> str:
        return f"<PostgresStore at {self._database}>"

    @property
    def log_id(self) -> str:
        return self._log_id

    def insert_events(
        self, stored_events: Sequence[StoredEvent], *, advance: Advance | None = None, **kwargs: Any
    ) -> Sequence[int]:
        self._thread.ahead = None
        positions = self._appender.append(stored_events, advance)
        self._order.note_commit(positions)
        return positions

    def confirm(self, seen: tuple[str, Head] | None = None) -> None:
        commits.confirm(self._database, seen)

    @contextmanager
    def _reading_ahead(self, stream: str, first: int = FIRST) -> Iterator[None]:
        if not (self._thread.ahead and self._thread.ahead.stream == stream):
            self._thread.ahead = Lookahead(stream, first, self._execute)
        try:
            yield
        finally:
            self._thread.ahead = None

    def head(self, stream: str) -> Head | None:
        ahead = self._thread.ahead
        rows = ahead.heads.get(stream) if ahead else None
        rows = self._execute(_HEAD, stream) if rows is None else rows
        return Head(min(rows[0][0], LAST - 1), rows[0][1]) if rows else None

    def streams(self) -> Sequence[str]:
        return [row[0] for row in self._execute(_STREAMS)]

    def tenants(self) -> Sequence[str]:
        return [tenant for (name,) in self._execute(_TENANTS) if (tenant := tenant_in(name))]

    def streams_of(self, tenant: str, kind: str | None = None) -> Sequence[str]:
        prefix = prefix_of(tenant, kind)
        return [row[0] for row in self._execute(_STREAMS_BETWEEN, prefix, f"{prefix[:-1]}0")]

    def read(
        self, stream: str, first: int, last: int, limit: int | None = None, *, desc: bool = False
    ) -> Sequence[Row]:
        ahead = self._thread.ahead
        if ahead and (known := ahead.read(stream, first, last, limit, desc)) is not None:
            return known
        rows = self._execute(_READ_DOWN if desc else _READ_UP, stream, first, last, limit)
        return self._order.numbered(stream, rows)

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
        rows = self._in_order(_SCAN, first, last, not topics, list(topics), limit, enough=limit)
        return [as_notification(*row) for row in rows]

    def max_notification_id(self) -> int | None:
        return next((row[0] for row in self._in_order(_LAST)), None)

    def last_position_of(self, tenant: str) -> int:
        name = prefix_of(tenant)[:-1]
        rows = self._in_order(_LAST_OF_TENANT, name, name, tenant=name)
        return next((row[0] for row in rows), 0)

    def events_of(
        self, tenant: str, after: int, limit: int, *, topics: Sequence[str] = ()
    ) -> TenantPage:
        """The index loses an event along with the table, so only a gap next to another shows."""
        name = prefix_of(tenant)[:-1]
        values = (name, after, name, not topics, list(topics), limit)
        rows = self._in_order(_SCAN_TENANT, *values, enough=limit, tenant=name)
        return TenantPage([as_notification(*row[:-1]) for row in rows], any(r[-1] for r in rows))

    def _has_lost(self, tenant: str) -> bool:
        return bool(self._execute(_HAS_LOST, prefix_of(tenant)[:-1]))

    def removed_heads(self, tenant: str | None) -> Mapping[str, Head]:
        return heads_noted(self._execute(_REMOVED_HEADS, *range_of(tenant)))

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
        self._order.close()
        self._database.close()

    def _in_order(self, query: str, *values: object, **options: Any) -> list[Any]:
        self._thread.ahead = None
        return self._order.read(query, *values, **options)

    def _execute(self, template: str, *parameters: object, doing: str = "read") -> list[Any]:
        self._thread.ahead = None
        statement = self._database.sql(template)
        return self._database.run(lambda driver: execute(driver, statement, parameters), doing)
