"""Reads and writes threads, each in the session with its id."""

from collections.abc import Callable
from typing import TypeVar

from turnledger import Ledger, SessionHandle
from turnledger.extend import Batch
from turnledger.integrations._links import Links
from turnledger.integrations.langgraph import calls, deleting
from turnledger.integrations.langgraph.events import Paused, Resumed
from turnledger.integrations.langgraph.thread import ROOT, Thread

T = TypeVar("T")

_LABEL = "langgraph"


class Sessions:
    def __init__(self, ledger: Ledger) -> None:
        self._links = Links(ledger)

    def ids(self) -> list[str]:
        return [info.id for info in self._links.ledger.sessions(labels=[_LABEL], limit=None)]

    def read(self, id: str, read: Callable[[Thread], T]) -> T:
        """A thread that has no session reads as an empty one."""
        with self._links.to(id).current() as session:
            return read(session.state(Thread) if session else Thread())

    def write(self, id: str, build: Callable[[SessionHandle, Batch], object]) -> None:
        """The calls follow in a commit of their own, before LangGraph hears that this is saved."""

        def labelled(session: SessionHandle, batch: Batch) -> None:
            if _LABEL not in session.labels:
                batch.label([_LABEL])
            build(session, batch)

        self._links.to(id).write(labelled)
        self._follow_calls(id)

    def begin_run(self, id: str) -> None:
        """Any tool may now run, so no call waits any longer."""
        if self.read(id, lambda thread: bool(thread.waiting)):
            self._links.to(id).write(lambda _, batch: batch.record(Resumed()))
        self._follow_calls(id)

    def pause(self, id: str, checkpoint: str) -> None:
        """A callback also hears of the graphs that a node runs, which may have another saver."""
        if self.read(id, lambda thread: thread.latest.get(ROOT) == checkpoint):
            self.write(id, lambda _, batch: batch.record(Paused()))

    def delete(self, id: str) -> None:
        deleting.delete(self._links.ledger, id)
        self._links.forget(id)

    def _follow_calls(self, id: str) -> None:
        link = self._links.to(id)
        with link.current() as session:
            if session and calls.may_be_behind(session):
                link.write(lambda _, batch: calls.follow(batch))
