"""The SQLite database that holds the views. It is opened on the first query, never by a commit."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from turnledger_domain.errors import StoreError, closed
from turnledger_infrastructure.stores.base import is_only_looking
from turnledger_infrastructure.stores.sqlite.database import SqliteDatabase, is_busy
from turnledger_infrastructure.stores.views import Views

_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_STATEMENT_FAULTS = (
    0,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_TOOBIG,
)


class SqliteViews(Views):
    """A damaged file is deleted only if it is `ours`. One that the user named is moved aside."""

    def __init__(self, path: Path | None, *, ours: bool = True) -> None:
        super().__init__()
        self.path, self._ours = path, ours
        self._database: SqliteDatabase | None = None

    @contextmanager
    def connect(self, wait: float | None = None) -> Iterator[Connection]:
        with self._opened().connect() as connection:
            if wait is None:
                yield connection
                return
            driver: Any = connection.connection.dbapi_connection
            [(usual,)] = driver.execute("PRAGMA busy_timeout").fetchall()
            driver.execute(f"PRAGMA busy_timeout = {round(wait * 1000)}").fetchall()
            try:
                yield connection
            finally:
                if not connection.invalidated:
                    driver.execute(f"PRAGMA busy_timeout = {usual}").fetchall()

    def _opened(self) -> SqliteDatabase:
        with self._lock:
            if self._closed:
                raise closed()
            self._database = self._database or self._open()
            return self._database

    def _open(self) -> SqliteDatabase:
        if is_only_looking():  # A missing file has no tables, and neither has one in memory.
            found = self.path if self.path and self.path.exists() else None
            return SqliteDatabase(found, synchronous="NORMAL")
        database = SqliteDatabase(self.path, synchronous="NORMAL", like=self.like)
        try:
            if self.path:
                database.use_write_ahead_log()
        except sqlite3.Error as error:
            database.close()
            raise DBAPIError(None, None, error) from None
        return database

    def _dispose(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def recover(self, error: DBAPIError) -> bool:
        if _code(error) not in _DAMAGE or self.path is None:
            return False
        with self._lock:
            self._dispose()
            if is_only_looking():
                self.path = None
                return True
            try:
                for suffix in ("-wal", "-shm", ""):
                    file = Path(f"{self.path}{suffix}")
                    if self._ours:
                        file.unlink(missing_ok=True)
                    elif file.exists():
                        file.replace(f"{self.path}.damaged{suffix}")
            except OSError:
                return False
        return True

    def failure(self, error: DBAPIError) -> StoreError | None:
        if _code(error) in _STATEMENT_FAULTS and not isinstance(error.orig, OSError):
            return None
        cause = error.orig or error
        return StoreError(
            f"The views at {self.path or 'memory://'} could not be used: {cause}. The log is "
            "unharmed. Try again, or keep them elsewhere with views=URL (--views).",
            retryable=is_busy(cause),
        )

    def scrub(self) -> None:
        try:
            if self.path:
                # secure_delete zeroes a row where it is, but not where it was before pages split.
                self._opened().run(sqlite3.Connection.execute, "VACUUM")
                self._opened().empty_write_ahead_log()
                for suffix in ("-wal", "-shm", ""):
                    Path(f"{self.path}.damaged{suffix}").unlink(missing_ok=True)
        except (sqlite3.Error, OSError) as error:
            raise DBAPIError(None, None, error) from None


def _code(error: DBAPIError) -> int:
    return int(getattr(error.orig, "sqlite_errorcode", 0)) & 0xFF
