"""The embedded default store: one SQLite file, safe across threads and processes.

SQLAlchemy owns the schema and the connections. Statements run on the driver's connection, because
going through Core adds half as much again to a durable insert.
"""

import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple
from uuid import uuid4

from eventsourcing.persistence import IntegrityError, Notification, StoredEvent
from sqlalchemy import inspect
from sqlalchemy.exc import DBAPIError

from turnledger_domain.errors import NewerFormat, StoreError, StoreNotFound, Unsupported, closed
from turnledger_domain.runs import Runs
from turnledger_infrastructure.forks import ForkSafeLock
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.record.layout import split
from turnledger_infrastructure.stores import tables
from turnledger_infrastructure.stores.base import (
    LAST,
    LAST_POSITION,
    Advance,
    Head,
    Row,
    Store,
    TenantPage,
    as_notification,
    heads_noted,
    is_only_looking,
    prefix_of,
    range_of,
    tenant_in,
)
from turnledger_infrastructure.stores.sqlite import removals, tenants
from turnledger_infrastructure.stores.sqlite.database import SqliteDatabase, fetch, is_busy
from turnledger_infrastructure.stores.sqlite.views import SqliteViews
from turnledger_infrastructure.stores.urls import path_in

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_TURN_FOR_WRITERS = 0.1  # SQLite does not queue them. They look again at least this often.

# SQLite lets any column hold any type. The casts hand an edited row to the reader as it expects
# it, so that the edit is reported as damage.
_VERSION = "ifnull(CAST(version AS INTEGER), 0)"
_STREAM = "ifnull(CAST(stream AS TEXT), '')"
_RECORD = (
    f"{_VERSION}, ifnull(CAST(topic AS TEXT), ''),"
    " ifnull(CAST(header AS BLOB), x''), CAST(body AS BLOB)"
)
_READ = (
    f"SELECT position, {_RECORD} FROM turnledger_events"
    " WHERE stream = ? AND version BETWEEN ? AND ? ORDER BY version {} LIMIT ?"
)
_READ_UP, _READ_DOWN = _READ.format("ASC"), _READ.format("DESC")
_SCAN = (
    f"SELECT position, {_STREAM}, {_RECORD} FROM turnledger_events"
    " WHERE position BETWEEN ? AND ? {} ORDER BY position LIMIT ?"
)
_STREAMS_BETWEEN = f"SELECT {_STREAM} FROM turnledger_heads WHERE stream >= ? AND stream < ?"
_HEAD = f"SELECT {_VERSION}, ifnull(CAST(hash AS BLOB), x'') FROM turnledger_heads WHERE stream = ?"
_INSERT = (
    "INSERT INTO turnledger_events (stream, version, topic, header, body) VALUES (?, ?, ?, ?, ?)"
)
_BLANK = "UPDATE turnledger_events SET body = NULL WHERE stream = ? AND version BETWEEN ? AND ?"
_NEW_HEAD = "INSERT INTO turnledger_heads (version, hash, stream) VALUES (?, ?, ?)"
_MOVE_HEAD = (
    "UPDATE turnledger_heads SET version = ?, hash = ?"
    " WHERE stream = ? AND version = ? AND CAST(hash AS BLOB) = ?"
)


def open_url(url: str, *, create: bool) -> "SqliteStore":
    return SqliteStore(path_in(url), create=create)


class SqliteStore(Store):
    schema_version = tables.SCHEMA_VERSION

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self.path = path
        self._closed = False
        self._write_lock = ForkSafeLock()
        self._database = SqliteDatabase(path, synchronous="FULL")
        try:
            self._log_id = self._open(create)
            # `VACUUM INTO` loses the mode. Only a writer sets it, so reading changes no backup.
            self._is_in_wal_mode = self._query("PRAGMA journal_mode")[0][0] == "wal"
            is_ready = all(self._query(q)[0][0] for q in (tenants.IS_BUILT, removals.ARE_NOTED))
            self._is_indexed = is_ready or self._try_to_index()
        except BaseException as error:
            self.close()
            if isinstance(error, DBAPIError | sqlite3.Error | OSError):
                raise self._failure(error, "opened") from None
            raise

    def _open(self, create: bool) -> str:
        if not (self.path.exists() and self._has_log()):
            if not create:
                raise StoreNotFound(
                    f"There is no store at {self.path}. Check the URL, or start one with "
                    "`turnledger new`, `turnledger import` or `turnledger demo`."
                )
            self._database.use_write_ahead_log()
            with self._database.connect() as connection, connection.begin():
                if not inspect(connection).has_table(tables.log.name):
                    tables.metadata.create_all(connection)
                    row = {"log_id": uuid4().hex, "schema_version": tables.SCHEMA_VERSION}
                    connection.execute(tables.log.insert(), row)
        rows = self._query("SELECT log_id, CAST(schema_version AS INTEGER) FROM turnledger_log")
        if not rows:
            raise StoreError(f"The store at {self.path} has lost its log id. Restore a backup.")
        if tables.SCHEMA_VERSION < rows[0][1] != tables.ENCRYPTED_SCHEMA:
            raise NewerFormat(
                f"The store at {self.path} has schema {rows[0][1]}, and this release reads "
                f"schema {tables.SCHEMA_VERSION}. Upgrade Turnledger."
            )
        return str(rows[0][0])

    def _try_to_index(self) -> bool:
        """A file that cannot be written, or not now, is still read rightly without the index."""
        if is_only_looking():
            raise Unsupported(f"The store at {self.path} has no index. Run `turnledger migrate`.")
        try:
            self._index()
        except StoreError as error:
            log.warning("tenants_not_indexed", detail=f"Reads will cost the whole store. {error}")
            return False
        return True

    def _index(self) -> None:
        self._transact(removals.start_noting)
        while not self._transact(tenants.build_some):
            time.sleep(_TURN_FOR_WRITERS)

    def reindex(self) -> None:
        self._transact(tenants.start_over)
        self._index()
        self._is_indexed = True

    def _has_tenant_index(self) -> bool:
        return self._is_indexed

    def _has_log(self) -> bool:
        return bool(self._query("SELECT 1 FROM sqlite_master WHERE name = ?", tables.log.name))

    @property
    def log_id(self) -> str:
        return self._log_id

    def insert_events(
        self, stored_events: Sequence[StoredEvent], *, advance: Advance | None = None, **kwargs: Any
    ) -> Sequence[int]:
        rows = [
            (str(event.originator_id), event.originator_version, event.topic, *split(event.state))
            for event in stored_events
        ]
        return self._transact(_insert, rows, advance)

    def blank(self, stream: str, versions: Runs) -> None:
        self._transact(sqlite3.Cursor.executemany, _BLANK, [(stream, *run) for run in versions])

    def scrub(self, streams: Sequence[str]) -> None:
        try:
            self._database.empty_write_ahead_log()
        except sqlite3.Error as error:
            raise self._failure(error, "scrubbed") from None

    def _shut_out_first_release(self) -> None:
        statement = f"UPDATE turnledger_log SET schema_version = {tables.ENCRYPTED_SCHEMA}"
        self._transact(lambda cursor: cursor.execute(statement).rowcount)

    def _file(self) -> Path:
        return self.path

    def _default_views(self) -> SqliteViews:
        if self._database.is_read_only:
            return SqliteViews(None)
        return SqliteViews(self.path.with_name(f"{self.path.name}.views"))

    def _transact(self, work: Callable[[sqlite3.Cursor, *Ts], T], *arguments: *Ts) -> T:
        try:
            with self._write_lock:
                if not self._is_in_wal_mode:
                    self._database.use_write_ahead_log()
                    self._is_in_wal_mode = True
                return self._connected(self._in_transaction, work, *arguments)
        except sqlite3.IntegrityError:
            raise IntegrityError("The version is taken.") from None
        except (sqlite3.Error, DBAPIError) as error:
            raise self._failure(error, "written") from None

    def head(self, stream: str) -> Head | None:
        rows = self._query(_HEAD, stream)
        return Head(min(rows[0][0], LAST - 1), rows[0][1]) if rows else None

    def streams(self) -> Sequence[str]:
        return [row[0] for row in self._query(f"SELECT {_STREAM} FROM turnledger_heads")]

    def tenants(self) -> Sequence[str]:
        return list({t for (name,) in self._query(tenants.FIRST_STREAMS) if (t := tenant_in(name))})

    def streams_of(self, tenant: str, kind: str | None = None) -> Sequence[str]:
        prefix = prefix_of(tenant, kind)
        return [row[0] for row in self._query(_STREAMS_BETWEEN, prefix, f"{prefix[:-1]}0")]

    def removed_heads(self, tenant: str | None) -> Mapping[str, Head]:
        if not self._query(removals.ARE_NOTED)[0][0]:
            return {}
        return heads_noted(self._query(removals.BETWEEN, *range_of(tenant)))

    def last_position_of(self, tenant: str) -> int:
        if not self._is_indexed:
            return super().last_position_of(tenant)
        return int(self._query(tenants.LAST_POSITION, prefix_of(tenant))[0][0])

    def events_of(
        self, tenant: str, after: int, limit: int, *, topics: Sequence[str] = ()
    ) -> TenantPage:
        if not self._is_indexed:
            return super().events_of(tenant, after, limit, topics=topics)
        prefix, statement = prefix_of(tenant), tenants.select(f"{_STREAM}, {_RECORD}", topics)
        rows = self._query(statement, prefix, after, limit, *topics)
        last = rows[-1][0] if rows and len(rows) == limit else LAST_POSITION
        lost = not topics and bool(self._query(tenants.LOST, prefix, after, last)[0][0])
        return TenantPage([as_notification(*row) for row in rows], lost)

    def read(
        self, stream: str, first: int, last: int, limit: int | None = None, *, desc: bool = False
    ) -> Sequence[Row]:
        statement = _READ_DOWN if desc else _READ_UP
        return self._query(statement, stream, first, last, -1 if limit is None else limit)

    def select_notifications(
        self,
        start: int | None,
        limit: int,
        stop: int | None = None,
        topics: Sequence[str] = (),
        *,
        inclusive_of_start: bool = True,
    ) -> Sequence[Notification]:
        first = (start or 0) + (not inclusive_of_start)
        of_topics = f"AND topic IN ({', '.join('?' * len(topics))})" if topics else ""
        rows = self._query(
            _SCAN.format(of_topics), first, LAST_POSITION if stop is None else stop, *topics, limit
        )
        return [as_notification(*row) for row in rows]

    def max_notification_id(self) -> int | None:
        position: int | None = self._query("SELECT max(position) FROM turnledger_events")[0][0]
        return position

    def close(self) -> None:
        with self._write_lock:
            self._closed = True
            self._database.close()

    def _query(self, statement: str, *parameters: object) -> list[Any]:
        try:
            return self._connected(fetch, statement, parameters)
        except (sqlite3.Error, DBAPIError) as error:
            raise self._failure(error, "read") from None

    def _connected(self, work: Callable[[sqlite3.Connection, *Ts], T], *arguments: *Ts) -> T:
        if self._closed:
            raise closed()
        return self._database.run(work, *arguments)

    def _in_transaction(
        self,
        connection: sqlite3.Connection,
        work: Callable[[sqlite3.Cursor, *Ts], T],
        *arguments: *Ts,
    ) -> T:
        cursor = connection.cursor()
        try:
            self._database.begin_writing(connection)
            result = work(cursor, *arguments)
            cursor.execute("COMMIT")
        except BaseException:
            connection.rollback()
            raise
        return result

    def _failure(self, error: BaseException, doing: str) -> StoreError:
        cause = getattr(error, "orig", None) or error
        full = getattr(cause, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL
        way_out = "Check the path, its permissions and the disk, or restore a backup."
        if is_busy(cause):
            way_out = "Another process is holding it. Try again."
        return StoreError(
            f"The store at {self.path} could not be {doing}: {cause}. {way_out}",
            retryable=full or is_busy(cause),
        )


def _insert(cursor: sqlite3.Cursor, rows: Sequence[Any], advance: Advance | None) -> list[int]:
    if advance:
        stream, expected, head = advance
        if expected is None:
            cursor.execute(_NEW_HEAD, (*head, stream))
        elif not cursor.execute(_MOVE_HEAD, (*head, stream, *expected)).rowcount:
            raise IntegrityError("The head has moved.")
    if not rows:
        return []
    if len(rows) > 1:
        cursor.executemany(_INSERT, rows[:-1])
    # Each row takes the position after the greatest, and nobody else can write meanwhile.
    last = cursor.execute(_INSERT, rows[-1]).lastrowid or 0
    return list(range(last - len(rows) + 1, last + 1))
