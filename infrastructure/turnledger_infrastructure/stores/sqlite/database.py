"""A SQLite file and the connections to it, set up alike for the log and for views.

Two of SQLite's rules shape it, and breaking either loses commits:

- No connection may be open across a fork. The child would believe that it holds its parent's locks,
  even on a connection of its own to that file. So all are closed first, and opened again on use.
- From 3.7.0 to 3.51.2, a checkpoint must not overlap a commit that resets the write-ahead log
  (https://sqlite.org/wal.html#walresetbug). SQLite's automatic ones can, so we run our own.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from operator import methodcaller
from pathlib import Path
from typing import Any, Literal, TypeVar, TypeVarTuple

from sqlalchemy import Connection, PoolProxiedConnection, QueuePool, create_engine, event
from sqlalchemy.exc import DBAPIError

from turnledger_domain.errors import StoreError
from turnledger_infrastructure import forks, private_files
from turnledger_infrastructure.stores.sqlite import read_only

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

BUSY_SECONDS = 30
_LONGEST_WAL = 8 * 2**20

_inherited: set[Path] = set()
# Closing any descriptor of a file drops the process's locks on it, so nobody connects meanwhile.
_creating = forks.ForkSafeLock()


class SqliteDatabase(forks.Resource):
    """With no `path`, it is in memory and its one connection is taken in turns.

    A new file is private, or has the permissions of the file that it is `like`.
    """

    def __init__(
        self, path: Path | None, *, synchronous: Literal["FULL", "NORMAL"], like: Path | None = None
    ) -> None:
        self._path = path and Path(os.path.realpath(path))
        self._wal = path and f"{self._path}-wal"
        self._synchronous, self._like = synchronous, like
        self.is_read_only = bool(self._path and read_only.is_read_only(self._path))
        self._connections: set[sqlite3.Connection] = set()
        self._idle: list[PoolProxiedConnection] = []
        self._users: list[None] = []
        self._is_inherited = self._closed = False
        self._engine = create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=QueuePool,
            pool_size=5 if path else 1,
            max_overflow=-1 if path else 0,
            pool_timeout=BUSY_SECONDS,
            hide_parameters=True,
        )
        event.listen(self._engine, "begin", self._begin)
        event.listen(self._engine, "close", lambda driver, _: self._connections.discard(driver))
        forks.watch(self)

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """A transaction takes the write lock at once unless it has the option `reading`."""
        with self._in_use(), self._engine.connect() as connection:
            yield connection

    def run(self, work: Callable[[sqlite3.Connection, *Ts], T], *arguments: *Ts) -> T:
        """One connection is kept from the pool: it needs no checkout, and has the pages.

        It is taken and not locked, so that a read never holds up a write, even a signal handler's.
        """
        self._enter()
        try:
            if self.is_read_only and self._path:
                return read_only.read(self._path, lambda each: work(each, *arguments), BUSY_SECONDS)
            try:
                pooled = self._idle.pop()
            except IndexError:
                pooled = self._engine.raw_connection()
            connection: Any = pooled.dbapi_connection
            try:
                return work(connection, *arguments)
            finally:
                if self._idle or connection.in_transaction:
                    pooled.close()
                else:
                    self._idle.append(pooled)
        finally:
            self._exit()

    def begin_writing(self, connection: sqlite3.Connection) -> None:
        """Take the write lock. A checkpoint that is due runs under it, where no commit can."""
        # Under plain BEGIN, a write after a read fails at once when busy, whatever the timeout.
        connection.execute("BEGIN IMMEDIATE")
        if self._wal_size() > _LONGEST_WAL:
            with suppress(sqlite3.Error), self._spare() as other:  # The next writer tries again.
                _checkpoint(other, "PASSIVE")
            # Only a transaction that begins after the checkpoint can reset the log.
            connection.rollback()
            connection.execute("BEGIN IMMEDIATE")

    def use_write_ahead_log(self) -> None:
        """The mode is kept in the file. SQLite does not wait for its turn to set it, so we do."""
        deadline = time.monotonic() + BUSY_SECONDS
        with self._spare() as connection:
            connection.execute("PRAGMA page_size = 8192")
            while True:
                try:
                    connection.execute("PRAGMA journal_mode = WAL").fetchall()
                    return
                except sqlite3.OperationalError as error:
                    if not is_busy(error) or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)

    def empty_write_ahead_log(self) -> None:
        """Old pages stay in the WAL until it is truncated, which has to wait for every reader."""
        deadline, patience = time.monotonic() + BUSY_SECONDS, 0.02
        while not self._try_to_empty(patience):
            if time.monotonic() > deadline:
                raise StoreError(
                    "A long read is keeping erased bytes in SQLite's write-ahead log. "
                    "End it, and the erasure will finish when the store is next opened.",
                    retryable=True,
                )
            time.sleep(0.01)
            patience = min(patience * 2, deadline - time.monotonic())

    def _try_to_empty(self, patience: float) -> bool:
        """TRUNCATE checkpoints without the write lock if it cannot get it, which is the race.

        So the pages are copied first, under that lock. A reader that starts then reads the main
        file alone, which keeps any checkpoint from copying more but lets the WAL be truncated.
        """
        deadline = time.monotonic() + patience
        with self._spare() as writer, self._spare() as reader, self._spare() as checkpointer:
            writer.execute("BEGIN IMMEDIATE")
            while not _checkpoint(checkpointer, "PASSIVE"):
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.002)
            reader.execute("BEGIN")
            reader.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()
            try:
                checkpointer.execute(f"PRAGMA busy_timeout = {max(int(patience * 1000), 1)}")
                writer.rollback()
                return _checkpoint(checkpointer, "TRUNCATE")
            finally:
                checkpointer.execute(f"PRAGMA busy_timeout = {int(BUSY_SECONDS * 1000)}")

    def close(self) -> None:
        """A connection that is in use is closed when its user is done."""
        self._closed = True
        with forks.in_sqlite:
            self._disconnect()

    def before_fork(self) -> None:
        if self._path and not self._users:
            self._disconnect()

    def after_fork(self) -> None:
        if self._users or (self._path and self._connections):
            self._is_inherited = True
            forks.abandon(self)
            _inherited.update([self._path] if self._path else [])

    def _enter(self) -> None:
        forks.in_sqlite.__enter__()
        self._users.append(None)
        if self._is_inherited or self._path in _inherited:
            self._exit()
            raise inherited(self._path or "memory://")

    def _exit(self) -> None:
        try:
            self._users.pop()
            if self._closed:
                self._disconnect()
        finally:
            forks.in_sqlite.__exit__()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._enter()
        try:
            yield
        finally:
            self._exit()

    @contextmanager
    def _spare(self) -> Iterator[sqlite3.Connection]:
        """The pool rolls back whatever transaction it is left in."""
        with self._in_use(), closing(self._engine.raw_connection()) as pooled:
            connection: Any = pooled.dbapi_connection
            yield connection

    def _disconnect(self) -> None:
        if self._is_inherited:
            return
        with suppress(IndexError):
            while True:
                self._idle.pop().invalidate()
        self._engine.pool.dispose()

    def _connect(self) -> sqlite3.Connection:
        if self._path:
            self._create(self._path)
        connection = sqlite3.connect(
            self._path or ":memory:",
            timeout=BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        # Damaged text must come back as damage that can be named, not as a decoding error.
        connection.text_factory = methodcaller("decode", "utf-8", "replace")
        try:
            connection.execute(f"PRAGMA synchronous = {self._synchronous}")
            connection.execute("PRAGMA fullfsync = ON" if self._synchronous == "FULL" else "")
            connection.execute("PRAGMA secure_delete = ON")
            connection.execute("PRAGMA wal_autocheckpoint = 0").fetchall()
            # A reset cuts the file back to this, so a longer one is due for a checkpoint.
            connection.execute(f"PRAGMA journal_size_limit = {_LONGEST_WAL}").fetchall()
            connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()
        except sqlite3.Error:
            connection.close()
            raise
        except UnicodeDecodeError:  # SQLite's own error quoted the damaged bytes of a schema.
            connection.close()
            damaged = sqlite3.DatabaseError("malformed database schema")
            damaged.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
            raise damaged from None
        self._connections.add(connection)
        return connection

    def _create(self, path: Path) -> None:
        """SQLite would make the file readable by all. It gives its side files the file's mode."""
        try:
            with _creating:
                private_files.make_folder(path.parent)
                private_files.make_file(path, like=self._like)
        except OSError as error:
            refused = sqlite3.OperationalError(error.strerror)
            refused.sqlite_errorcode = sqlite3.SQLITE_CANTOPEN
            raise refused from None

    def _begin(self, connection: Connection) -> None:
        if connection.get_execution_options().get("reading"):
            connection.exec_driver_sql("BEGIN")
        else:
            driver: Any = connection.connection.dbapi_connection
            try:
                self.begin_writing(driver)
            except sqlite3.Error as error:
                raise DBAPIError(None, None, error) from None

    def _wal_size(self) -> int:
        """After a `stat`, Linux gives the file a new time at its next write, which slows the sync.

        SQLite holds no lock on this file, so closing it drops none.
        """
        if not self._wal:
            return 0
        try:
            descriptor = os.open(self._wal, os.O_RDONLY)
        except OSError:
            return 0
        try:
            return os.lseek(descriptor, 0, os.SEEK_END)
        finally:
            os.close(descriptor)


def inherited(place: object) -> StoreError:
    return StoreError(
        f"This process was forked with a connection to {place} open, and using it here could lose "
        "commits. Open the ledger after the fork, or start workers with the spawn method."
    )


def fetch(
    connection: sqlite3.Connection, statement: str, parameters: Sequence[object]
) -> list[Any]:
    # A cursor that outlived an interrupt would hold its snapshot, and so block every erasure.
    return connection.execute(statement, parameters).fetchall()


def is_busy(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _checkpoint(connection: sqlite3.Connection, mode: str) -> bool:
    """Whether it got to the end of the WAL."""
    [(was_busy, frames, copied)] = connection.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()
    return not was_busy and frames == copied
