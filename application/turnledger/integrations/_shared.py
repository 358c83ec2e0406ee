"""What the adapters share: a hold on a session, and common steps of writing and deleting."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import takewhile
from typing import Any, TypeVar

from turnledger import (
    CallConflict,
    Conflict,
    InvalidArgument,
    Ledger,
    LedgerError,
    Message,
    MissingExtra,
    OpenCall,
    SessionErased,
    SessionHandle,
)
from turnledger.extend import Batch, ForkSafeLock, checked_id

R = TypeVar("R")

_MOST_OPEN = 128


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


def awaiting_locals(module: str, *functions: str) -> Iterator[Mapping[str, Any]]:
    """The variables of a framework's calls that led to this one, innermost first.

    It is for what a framework knows and has no way to tell its store.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_named = not functions or frame.f_code.co_name in functions
        if is_named and frame.f_globals.get("__name__") == module:
            yield frame.f_locals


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
                    return committed(self._open(user, create=True), build)
                except CallConflict:
                    raise
                except (Conflict, SessionErased):
                    self._refresh()

    def lend(self, *, user: str | None = None) -> SessionHandle:
        """Give the handle to a run, which then has it to itself. A missing session is made."""
        with self._lock:
            self._refresh()
            session, self._handle = self._open(user, create=True), None
            return session

    def take_back(self, session: SessionHandle) -> None:
        with self._lock:
            self._handle = session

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


def committed(session: SessionHandle, build: Callable[[SessionHandle, Batch], R]) -> R:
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


class Links:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = checked_ledger(ledger)
        self._open, self._lock = OrderedDict[str, Link](), ForkSafeLock()

    def to(self, id: str) -> Link:
        with self._lock:
            link = self._open[id] = self._open.get(id) or Link(self.ledger, id)
            self._open.move_to_end(id)
            if len(self._open) > _MOST_OPEN:
                self._open.popitem(last=False)
            return link

    def forget(self, id: str) -> None:
        with self._lock:
            self._open.pop(id, None)


def settle(batch: Batch, wanted: Sequence[int | Message], reason: str) -> list[int]:
    """Make `wanted` the live context, and return its versions. A number is a stored message."""
    end = max((n for n, item in enumerate(wanted, 1) if isinstance(item, int)), default=0)
    placed = [item if isinstance(item, int) else batch.stage(item) for item in wanted[:end]]
    if placed != [message.version for message in batch.context()]:
        batch.place(placed, reason=reason)
    return placed + adopt(batch, [item for item in wanted[end:] if isinstance(item, Message)])


def adopt(batch: Batch, messages: Sequence[Message]) -> list[int]:
    end_waits(batch, messages)
    return batch.adopt(messages)


def end_waits(batch: Batch, messages: Iterable[Message]) -> None:
    """A host reports a result, or a rejection, only once the decision has been made there."""
    same_turn = takewhile(lambda message: message.role != "user", messages)
    if answered := {message.result.call_id for message in same_turn if message.result}:
        for call in first_of_each_id(batch.open_calls):
            if call.state == "waiting" and call.id in answered:
                batch.end_wait(call.id)


def start(batch: Batch, call: OpenCall, lease: float) -> None:
    """The host is about to run the tool whatever the ledger says, so nothing is refused."""
    if call.state == "started":
        return batch.renew_lease(call.id, lease=lease)
    if call.state == "waiting":
        batch.decide(call.id, approved=True, reason="The host ran it.")
    return batch.start_call(call.id, lease=lease)


def first_of_each_id(calls: Collection[OpenCall]) -> list[OpenCall]:
    """A host may repeat an id within a response, and an id means the first call that has it."""
    return list({call.id: call for call in reversed(list(calls))}.values())[::-1]


def forks_of(ledger: Ledger, id: str) -> set[str]:
    return {info.id for info in ledger.sessions(parent=id, limit=None)}


def own_versions(session: SessionHandle, before: int) -> range:
    """What deleting a session may erase: not what it inherits, which is its parent's."""
    return range((session.forked_at or 0) + 1, before)


def told(message: Message) -> str:
    if message.role == "summary":
        return f"[A summary of the conversation so far.]\n{message.text}"
    if message.result and message.result.outcome == "late":
        call = f"{message.name} ({message.result.call_id})"
        return f"[The outcome of the earlier call {call} is now known:]\n{message.text}"
    return message.text
