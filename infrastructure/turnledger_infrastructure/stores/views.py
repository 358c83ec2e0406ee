"""What the projection runner needs of a database."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from turnledger_domain.errors import LedgerError
from turnledger_infrastructure import forks


class Views(ABC):
    """Nothing is opened until the first query, so a commit never depends on the views."""

    like: Path | None = None
    """The log's file, whose permissions a new file of views takes."""

    def __init__(self) -> None:
        self._lock = self.new_lock()
        self._closed = False

    @abstractmethod
    def connect(self, wait: float | None = None) -> AbstractContextManager[Connection]:
        """With the execution option `reading`, a transaction sees one snapshot and never waits.

        Any other waits for its lock up to `wait` seconds, or else the database's own limit.
        """

    @contextmanager
    def glance(self) -> Iterator[Connection]:
        """For one reading statement, which is all that is sent."""
        with self.connect() as connection:
            yield connection.execution_options(reading=True)

    def new_lock(self) -> forks.ForkSafeLock:
        return forks.ForkSafeLock()

    @abstractmethod
    def recover(self, error: DBAPIError) -> bool:
        """Start afresh if the error means that the database is damaged, and say whether it did."""

    @abstractmethod
    def failure(self, error: DBAPIError) -> LedgerError | None:
        """The error to raise if the database is at fault, and None if the statement is."""

    @abstractmethod
    def scrub(self) -> None:
        """Leave no trace in the files of rows and tables that were removed."""

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._dispose()

    @abstractmethod
    def _dispose(self) -> None: ...
