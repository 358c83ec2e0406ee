"""Keeps the latest threads' sessions open, so that a step reads only what is new."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Lock
from typing import TypeVar

from turnledger import CallConflict, Conflict, Ledger, SessionHandle, SessionNotFound
from turnledger.extend import Batch
from turnledger.integrations.langgraph.thread import Thread

T = TypeVar("T")

_LABEL = "langgraph"
_MOST_OPEN = 128


@dataclass
class _Slot:
    """A handle belongs to one task, and LangGraph saves from several at once."""

    lock: Lock = field(default_factory=Lock)
    session: SessionHandle | None = None


class Sessions:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._slots = OrderedDict[str, _Slot]()
        self._lock = Lock()

    def ids(self) -> list[str]:
        return [info.id for info in self.ledger.sessions(labels=[_LABEL], limit=None)]

    def read(self, id: str, read: Callable[[Thread], T]) -> T:
        """A thread that has no session reads as an empty one."""
        slot = self._slot(id)
        with slot.lock:
            try:
                thread = self._current(slot, id, create=False).state(Thread)
            except SessionNotFound:
                thread = Thread()
            return read(thread)

    def write(self, id: str, build: Callable[[SessionHandle, Batch], object]) -> None:
        slot = self._slot(id)
        with slot.lock:
            while not _commit(self._current(slot, id, create=True), build):
                pass

    def forget(self, id: str) -> None:
        with self._lock:
            self._slots.pop(id, None)

    def _slot(self, id: str) -> _Slot:
        with self._lock:
            slot = self._slots.setdefault(id, _Slot())
            self._slots.move_to_end(id)
            if len(self._slots) > _MOST_OPEN:
                self._slots.popitem(last=False)
            return slot

    def _current(self, slot: _Slot, id: str, *, create: bool) -> SessionHandle:
        session, slot.session = slot.session, None
        if session:
            with suppress(SessionNotFound):  # It was erased, and its id may be in use again.
                session.refresh()
                slot.session = session
        slot.session = slot.session or self.ledger.session(id, create=create)
        return slot.session


def _commit(session: SessionHandle, build: Callable[[SessionHandle, Batch], object]) -> bool:
    """A checkpoint names its parent, so another writer's commit is no reason to refuse it."""
    try:
        if _LABEL not in session.labels:
            session.label([_LABEL])
        session.commit(lambda batch: build(session, batch))
    except CallConflict:
        raise
    except Conflict:
        return False
    return True
