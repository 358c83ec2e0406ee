"""What the projection runner needs of a database."""

from abc import ABC, abstractmethod

from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from turnledger_domain.errors import LedgerError


class Views(ABC):
    """Nothing is opened until the first query, so a commit never depends on the views."""

    @property
    @abstractmethod
    def engine(self) -> Engine:
        """With the execution option `reading`, a transaction sees one snapshot and never waits."""

    @abstractmethod
    def recover(self, error: DBAPIError) -> bool:
        """Start afresh if the error means that the database is damaged, and say whether it did."""

    @abstractmethod
    def failure(self, error: DBAPIError) -> LedgerError | None:
        """The error to raise if the database is at fault, and None if the statement is."""

    @abstractmethod
    def scrub(self) -> None:
        """Leave no trace in the files of rows and tables that were removed."""

    @abstractmethod
    def close(self) -> None: ...
