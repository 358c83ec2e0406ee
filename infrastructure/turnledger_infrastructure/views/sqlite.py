"""The SQLite database that holds the views. It is opened on the first query, never by a commit."""

import sqlite3
from contextlib import closing
from pathlib import Path

from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from turnledger_domain.errors import StoreError
from turnledger_infrastructure.sqlite_engines import (
    empty_write_ahead_log,
    is_busy,
    sqlite_engine,
    use_write_ahead_log,
)
from turnledger_infrastructure.views.base import Views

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
        self.path, self._ours = path, ours
        super().__init__()

    def _open(self) -> Engine:
        engine = sqlite_engine(self.path, synchronous="NORMAL")
        try:
            if self.path:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                use_write_ahead_log(engine)
        except (sqlite3.Error, OSError) as error:
            engine.dispose()
            raise DBAPIError(None, None, error) from None
        return engine

    def recover(self, error: DBAPIError) -> bool:
        if _code(error) not in _DAMAGE or self.path is None:
            return False
        with self._lock:
            self._dispose()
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
        cause = error.orig or error
        if _code(error) in _STATEMENT_FAULTS and not isinstance(cause, OSError):
            return None
        return StoreError(
            f"The views at {self.path or 'memory://'} could not be used: {cause}. The log is "
            "unharmed. Try again, or keep them elsewhere with views=URL (--views).",
            retryable=is_busy(cause),
        )

    def scrub(self) -> None:
        try:
            if self.path:
                # secure_delete zeroes a row where it is, but not where it was before pages split.
                with closing(self.engine.raw_connection()) as connection:
                    connection.cursor().execute("VACUUM")
                empty_write_ahead_log(self.engine)
                for suffix in ("-wal", "-shm", ""):
                    Path(f"{self.path}.damaged{suffix}").unlink(missing_ok=True)
        except (sqlite3.Error, OSError) as error:
            raise DBAPIError(None, None, error) from None


def _code(error: DBAPIError) -> int:
    return int(getattr(error.orig, "sqlite_errorcode", 0)) & 0xFF
