"""What the projection runner needs of a database."""

from abc import ABC, abstractmethod
from threading import Lock

from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from turnledger_domain.errors import LedgerError, closed


class Views(ABC):
    """Nothing is opened until the first query, so a commit never depends on the views."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._engine: Engine | None = None
        self._closed = False

    @property
    def engine(self) -> Engine:
        """With the execution option `reading`, a transaction sees one snapshot and never waits."""
        with self._lock:
            if self._closed:
                raise closed()
            if self._engine is None:
                self._engine = self._open()
            return self._engine

    @abstractmethod
    def _open(self) -> Engine: ...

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

    def _dispose(self) -> None:
        if self._engine:
            self._engine.dispose()
        self._engine = None
