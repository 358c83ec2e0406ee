"""Transactions on the views' database, which is mended when it turns out missing or damaged."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from turnledger_domain.errors import LedgerError
from turnledger_domain.ports import Logger
from turnledger_projections import positions
from turnledger_projections.projection import BadRows, Projection

T = TypeVar("T")

_MOST_REPAIRS = 3


class ViewDatabase(Protocol):
    @property
    def engine(self) -> Engine: ...

    def recover(self, error: DBAPIError) -> bool:
        """Start afresh if the error means that the database is damaged, and say whether it did."""

    def failure(self, error: DBAPIError) -> LedgerError | None:
        """The error to raise if the database is at fault, and None if the statement is."""

    def scrub(self) -> None:
        """Leave no trace in the files of rows and tables that were removed."""


class ViewAccess:
    def __init__(self, database: ViewDatabase, log: Logger) -> None:
        self._database, self._log = database, log

    def reading(self) -> AbstractContextManager[Connection]:
        return self._database.engine.connect().execution_options(reading=True)

    def writing(self) -> AbstractContextManager[Connection]:
        return self._database.engine.begin()

    def read(self, work: Callable[[Connection], T]) -> T:
        return self.mending(lambda: _within(self.reading(), work))

    def write(self, work: Callable[[Connection], T]) -> T:
        return self.mending(lambda: _within(self.writing(), work))

    def scrub(self) -> None:
        self.mending(self._database.scrub)

    def mending(self, attempt: Callable[[], T], projection: Projection | None = None) -> T:
        """Run `attempt`, and again after each repair. A view that has lost a table starts over."""
        repairs = 0
        while True:
            try:
                if repairs:
                    self._mend_tables(projection)
                return attempt()
            except BadRows:
                repairs += 1
                if projection is None or repairs > _MOST_REPAIRS:
                    raise
                self._log.warning("views_damaged", detail="Rebuilding damaged views.")
                self.write(lambda connection: positions.forget(connection, projection))
            except DBAPIError as error:
                repairs += 1
                if repairs <= _MOST_REPAIRS and self._database.recover(error):
                    self._log.warning("views_damaged", detail="Rebuilding damaged views.")
                elif failure := self._database.failure(error):
                    raise failure from None
                elif repairs > _MOST_REPAIRS:
                    raise

    def is_at_fault(self, error: Exception, connection: Connection, projection: Projection) -> bool:
        """Whether the database caused the error, as against the projection's own code."""
        if not isinstance(error, DBAPIError):
            return isinstance(error, BadRows)
        return bool(self._database.failure(error)) or not _is_intact(connection, projection)

    def _mend_tables(self, projection: Projection | None) -> None:
        with self.writing() as connection:
            positions.create(connection)
            if projection and not _is_intact(connection, projection):
                positions.forget(connection, projection)


def _within(opened: AbstractContextManager[Connection], work: Callable[[Connection], T]) -> T:
    with opened as connection:
        return work(connection)


def _is_intact(connection: Connection, projection: Projection) -> bool:
    try:
        with connection.begin_nested():
            projection.probe(connection)
    except DBAPIError:
        return False
    return True
