"""Transactions on the views' database, which is mended when it turns out missing or damaged."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from turnledger_domain.errors import LedgerError, StoreError
from turnledger_domain.ports import Logger
from turnledger_projections.cipher import Cipher, use_cipher
from turnledger_projections.projection import BadRows, Projection
from turnledger_projections.runner import positions, statements

T = TypeVar("T")

_MOST_REPAIRS = 3

# A server takes a client that is idle in a transaction for frozen, and hangs up. A slow batch looks
# the same, so each new try asks for more time.
_patience = ContextVar("patience", default=1)
_longest_wait = ContextVar[float | None]("longest_wait", default=None)


@contextmanager
def waiting_at_most(seconds: float) -> Iterator[None]:
    """Within this, a longer wait for another writer of a view is a retryable `StoreError`."""
    token = _longest_wait.set(seconds)
    try:
        yield
    finally:
        _longest_wait.reset(token)


class Lock(Protocol):
    def acquire(self, timeout: float = -1) -> bool: ...

    def release(self) -> None: ...


class ViewDatabase(Protocol):
    def connect(self, wait: float | None = None) -> AbstractContextManager[Connection]: ...

    def glance(self) -> AbstractContextManager[Connection]:
        """For one reading statement, which is all that is sent."""

    def new_lock(self) -> Lock:
        """A lock among threads, which a forked child does not inherit held."""

    def recover(self, error: DBAPIError) -> bool:
        """Start afresh if the error means that the database is damaged, and say whether it did."""

    def failure(self, error: DBAPIError) -> LedgerError | None:
        """The error to raise if the database is at fault, and None if the statement is."""

    def scrub(self) -> None:
        """Leave no trace in the files of rows and tables that were removed."""


class _Turn:
    """`gave_up` is why the last holder stopped waiting for the database."""

    def __init__(self, lock: Lock) -> None:
        self.lock = lock
        self.gave_up: LedgerError | None = None


class ViewAccess:
    def __init__(self, database: ViewDatabase, log: Logger, cipher: Cipher | None = None) -> None:
        self._database, self._log, self.cipher = database, log, cipher
        self._turns = WeakValueDictionary[tuple[str, str | None], _Turn]()

    def reading(self) -> AbstractContextManager[Connection]:
        return self._transaction(reading=True)

    def writing(
        self, projection: Projection | None = None, tenants: Collection[str] = ()
    ) -> AbstractContextManager[Connection]:
        """Exclude the other writers of some tenants in a view, of one view, or of every view."""
        return self._transaction(view=projection and positions.key_of(projection), tenants=tenants)

    def glance(self, work: Callable[[Connection], T]) -> T | None:
        """None after any fault, which a transaction will meet again and deal with."""
        try:
            with self._database.glance() as connection:
                self._set_up(connection)
                return work(connection)
        except (DBAPIError, BadRows):
            return None
        except PoolTimeout as error:
            raise self._database.failure(DBAPIError(None, None, error)) or error from None

    @contextmanager
    def turn(self, projection: Projection, tenant: str | None) -> Iterator[None]:
        """Threads take turns, or each would decode the same batch and all but one in vain.

        Those in line behind one that waited in vain fail with it, so that waits do not add up.
        """
        key, wait = (projection.name, tenant), _longest_wait.get()
        turn = self._turns.get(key) or self._turns.setdefault(key, _Turn(self._database.new_lock()))
        before = turn.gave_up
        if not turn.lock.acquire(-1 if wait is None else wait):
            raise StoreError(f"The {projection.name} view is busy. Try again.", retryable=True)
        try:
            if turn.gave_up is not before:
                raise StoreError(str(turn.gave_up), retryable=True)
            yield
        except DBAPIError as error:
            failure = self._database.failure(error)
            if failure and failure.retryable and wait is None and not error.connection_invalidated:
                turn.gave_up = failure
            raise
        finally:
            turn.lock.release()

    @contextmanager
    def _transaction(self, **options: Any) -> Iterator[Connection]:
        with ExitStack() as stack:
            try:
                connection = stack.enter_context(self._database.connect(_longest_wait.get()))
            except PoolTimeout as error:
                raise DBAPIError(None, None, error) from None
            self._set_up(connection)
            with connection.execution_options(**options, patience=_patience.get()).begin():
                yield connection

    def _set_up(self, connection: Connection) -> None:
        use_cipher(connection, self.cipher)
        if self.cipher is None:
            connection.execution_options(compiled_cache=statements.shared_by(connection))

    def read(self, work: Callable[[Connection], T]) -> T:
        return self.mending(lambda: _within(self.reading(), work))

    def write(self, work: Callable[[Connection], T], projection: Projection | None = None) -> T:
        return self.mending(lambda: _within(self.writing(projection), work))

    def scrub(self) -> None:
        self.mending(self._database.scrub)

    def mending(self, attempt: Callable[[], T], projection: Projection | None = None) -> T:
        """Run `attempt`, and again after each repair or lost connection.

        A view that has lost a table starts over.
        """
        tries, hang_ups, needs_mending = 0, 0, False
        while True:
            tries += 1
            patience = _patience.set(4**hang_ups)
            try:
                if needs_mending:
                    self._mend_tables(projection)
                    needs_mending = False
                return attempt()
            except BadRows:
                if projection is None or tries > _MOST_REPAIRS:
                    raise
                self._log.warning("views_damaged", detail="Rebuilding damaged views.")
                self.write(partial(positions.forget, projection=projection), projection)
                continue
            except DBAPIError as error:
                failure = self._database.failure(error)
                if tries > _MOST_REPAIRS:
                    if failure is None:
                        raise
                elif error.connection_invalidated:
                    hang_ups, failure = hang_ups + 1, None
                elif self._database.recover(error):
                    self._log.warning("views_damaged", detail="Rebuilding damaged views.")
                    needs_mending, failure = True, None
                else:
                    needs_mending = True
            finally:
                _patience.reset(patience)
            # Out here, the driver's error, which may hold a password, is not chained to it.
            if failure:
                raise failure

    def is_passing(self, error: Exception) -> bool:
        """Whether it came of a busy or unreachable database, and says nothing about a view."""
        if isinstance(error, DBAPIError):
            failure = self._database.failure(error)
            return error.connection_invalidated or bool(failure and failure.retryable)
        return isinstance(error, StoreError) and error.retryable

    def is_at_fault(self, error: Exception, connection: Connection, projection: Projection) -> bool:
        """Whether the database caused the error, as against the projection's own code."""
        if not isinstance(error, DBAPIError):
            return isinstance(error, BadRows)
        return bool(self._database.failure(error)) or not positions.is_intact(
            connection, projection
        )

    def _mend_tables(self, projection: Projection | None) -> None:
        with self.writing() as connection:
            positions.create(connection)
            if projection and not positions.is_intact(connection, projection):
                positions.forget(connection, projection)


def _within(opened: AbstractContextManager[Connection], work: Callable[[Connection], T]) -> T:
    with opened as connection:
        return work(connection)
