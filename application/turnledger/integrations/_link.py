"""An adapter's hold on one session, for hosts that have no versions and expect no conflicts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TypeVar

from turnledger import (
    CallConflict,
    Conflict,
    InvalidArgument,
    Ledger,
    LedgerError,
    MissingExtra,
    SessionErased,
    SessionHandle,
)
from turnledger.extend import Batch, ForkSafeLock, checked_id

R = TypeVar("R")


def require_extra(module: str, extra: str) -> None:
    try:
        import_module(module)
    except ImportError:
        raise MissingExtra(f"This adapter needs {module}", extra=extra) from None


def checked_ledger(ledger: object) -> Ledger:
    if not isinstance(ledger, Ledger):
        raise InvalidArgument(
            f"An adapter takes a Ledger, not {type(ledger).__name__}. It runs it in threads itself."
        )
    return ledger


class Link:
    """It keeps its handle, so that each use reads only what is new. Its methods block.

    Users may share one: a kept handle serves a `user` only if the session is theirs.
    """

    def __init__(self, ledger: Ledger, id: str) -> None:
        self.ledger, self.id = checked_ledger(ledger), checked_id(id, "session id")
        self._handle: SessionHandle | None = None
        self._lock = ForkSafeLock(reentrant=True)

    @contextmanager
    def current(self, *, user: str | None = None) -> Iterator[SessionHandle | None]:
        """The session as it stands, for this thread alone. Reading never creates one."""
        with self._lock:
            self._refresh()
            session = None
            with suppress(SessionErased):
                if self._handle or self.ledger.exists(self.id):
                    session = self._open(user, create=False)
            yield session

    def write(self, build: Callable[[SessionHandle, Batch], R], *, user: str | None = None) -> R:
        """Commit on top of whatever other writers have. A missing session is made for `user`."""
        with self._lock:
            while True:
                try:
                    return _committed(self._open(user, create=True), build)
                except CallConflict:
                    raise
                except (Conflict, SessionErased):
                    self._refresh()

    def _open(self, user: str | None, *, create: bool) -> SessionHandle:
        if not self._handle or (user is not None and self._handle.user != user):
            self._handle = self.ledger.session(self.id, create=create, user=user)
        return self._handle

    def _refresh(self) -> None:
        try:
            if self._handle:
                self._handle.refresh()
        except SessionErased:  # The id is free, and may belong to a new session by now.
            self._handle = None


def _committed(session: SessionHandle, build: Callable[[SessionHandle, Batch], R]) -> R:
    results: list[R] = []

    def attempt(batch: Batch) -> None:
        seen = session.version
        try:
            results.append(build(session, batch))
        except LedgerError:
            raise
        except Exception:
            # A commit knows to check the ledger's refusals against newer events, but not a host's.
            session.refresh()
            if session.version == seen:
                raise
            raise Conflict(f"Session {session.id} has moved on.") from None

    session.commit(attempt)
    return results[-1]
