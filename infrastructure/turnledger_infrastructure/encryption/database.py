"""A keyring's tables, and the SQLite file that holds them. PostgreSQL is in `postgres.py`."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

from sqlalchemy.exc import DBAPIError

from turnledger_domain.errors import KeyringError, StoreError, closed
from turnledger_infrastructure.forks import ForkSafeLock
from turnledger_infrastructure.stores.sqlite.database import SqliteDatabase, fetch, is_busy

T = TypeVar("T")

VERSION = 1

# `{}.` stands for the schema. A rotation fills `next_wrapped`, and then moves it to `wrapped`.
TABLES = (
    """CREATE TABLE {}.turnledger_keyring (
        version integer PRIMARY KEY,
        wrapped bytea NOT NULL, proof bytea NOT NULL, next_wrapped bytea, next_proof bytea
    )""",
    """CREATE TABLE {}.turnledger_keyring_logs (
        log text COLLATE "C" PRIMARY KEY,
        revision bigint NOT NULL, journal_version bigint NOT NULL, journal_hash bytea NOT NULL
    )""",
    """CREATE TABLE {}.turnledger_keyring_keys (
        log text COLLATE "C", stream text COLLATE "C",
        wrapped bytea NOT NULL, proof bytea NOT NULL, next_wrapped bytea,
        PRIMARY KEY (log, stream)
    )""",
    """CREATE TABLE {}.turnledger_keyring_erasures (
        log text COLLATE "C", stream text COLLATE "C", digest bytea,
        revision bigint NOT NULL, erased bytea NOT NULL,
        PRIMARY KEY (log, stream, digest)
    )""",
    "CREATE INDEX turnledger_keyring_revisions ON {}.turnledger_keyring_erasures (log, revision)",
)


class Execute(Protocol):
    def __call__(self, statement: str, /, *parameters: object) -> list[Any]: ...


class KeyDatabase(ABC):
    """Every failure is a `KeyringError`. Its `str` says where it is, without a password."""

    path: Path | None = None

    @abstractmethod
    def has(self, table: str) -> bool: ...

    def is_dumped_with_a_log(self) -> bool:
        """Whether a log's usual backup would take these tables too, unknown to their owner."""
        return False

    @abstractmethod
    def create(self, fill: Callable[[Execute], object]) -> bool:
        """Make the tables and fill them, in one transaction. False if they were there."""

    @abstractmethod
    def fetch(self, statement: str, /, *parameters: object) -> list[Any]: ...

    @abstractmethod
    def transact(self, work: Callable[[Execute], T], *, alone: bool = False) -> T:
        """Commit durably. `work` may be run again. One that is `alone` overlaps no other."""

    @abstractmethod
    def scrub(self) -> None:
        """Remove the traces of rows that were deleted or changed."""

    @abstractmethod
    def close(self) -> None: ...


class SqliteKeys(KeyDatabase):
    path: Path

    def __init__(self, path: Path) -> None:
        self.path, self._closed = path, False
        self._database = SqliteDatabase(path, synchronous="FULL")
        self._writing = ForkSafeLock()

    def __str__(self) -> str:
        return str(self.path)

    def has(self, table: str) -> bool:
        exists = self._safely(self.path.exists)
        return exists and bool(self.fetch("SELECT 1 FROM sqlite_master WHERE name = ?", table))

    def create(self, fill: Callable[[Execute], object]) -> bool:
        def create(execute: Execute) -> bool:
            if execute("SELECT 1 FROM sqlite_master WHERE name = 'turnledger_keyring'"):
                return False
            for statement in TABLES:
                execute(statement.replace(' COLLATE "C"', ""))
            fill(execute)
            return True

        self._safely(self._database.use_write_ahead_log)
        return self.transact(create)

    def fetch(self, statement: str, /, *parameters: object) -> list[Any]:
        statement = statement.replace("{}.", "")
        return self._safely(lambda: self._database.run(fetch, statement, parameters))

    def transact(self, work: Callable[[Execute], T], *, alone: bool = False) -> T:
        def run(connection: sqlite3.Connection) -> T:
            try:
                self._database.begin_writing(connection)
                result = work(
                    lambda sql, *values: fetch(connection, sql.replace("{}.", ""), values)
                )
                connection.execute("COMMIT")
            except BaseException:
                with suppress(sqlite3.Error):
                    connection.rollback()
                raise
            return result

        with self._writing:
            return self._safely(lambda: self._database.run(run))

    def scrub(self) -> None:
        # secure_delete zeroes a row where it is, but not where it was before pages split.
        with self._writing:
            self.fetch("VACUUM")
        self._safely(self._database.empty_write_ahead_log)

    def close(self) -> None:
        self._closed = True
        self._database.close()

    def _safely(self, work: Callable[[], T]) -> T:
        if self._closed:
            raise closed()
        try:
            return work()
        except StoreError as error:
            fault, retryable = str(error), error.retryable
        except (sqlite3.Error, DBAPIError, OSError) as error:
            cause, full = getattr(error, "orig", None) or error, sqlite3.SQLITE_FULL
            retryable = is_busy(cause) or getattr(cause, "sqlite_errorcode", 0) == full
            way_out = "Try again" if is_busy(cause) else "Check its permissions and the disk"
            fault = f"{cause}. {way_out}."
        raise KeyringError(f"The keyring at {self} could not be used: {fault}", retryable=retryable)
