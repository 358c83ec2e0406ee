"""Reads and writes each conversation's session, through the turn that this task is in if any."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from pydantic_ai import AgentRunResult
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationEntry,
    ConversationRecord,
)

from turnledger import InvalidArgument, Ledger, SessionErased, SessionNotFound
from turnledger.extend import Batch, in_thread
from turnledger.integrations._run import Run, Terms
from turnledger.integrations._shared import Link, Links
from turnledger.integrations.pydantic_ai import erased, save
from turnledger.integrations.pydantic_ai.delete import Loan, borrow, delete, fork, lend
from turnledger.integrations.pydantic_ai.load import View

R = TypeVar("R")


@dataclass
class Underway:
    """A turn. Its `recorder` is the first capability to ask: an agent that a tool runs is not."""

    run: Run
    owner_is_known: bool = False
    recorder: object = None
    result: AgentRunResult[Any] | None = None


class Loaded(NamedTuple):
    """A run is told neither whose conversation it has, nor when that was read.

    `recovered` has the versions of the unsaved messages that it was given.
    """

    id: str = ""
    scope: str | None = None
    revision: str | None = None
    erased: frozenset[int] = frozenset()
    recovered: frozenset[int] = frozenset()


class Saving(NamedTuple):
    """What `save` and the `write_record` that it calls tell each other."""

    in_turn: bool = False
    unseen: list[str] | None = None


_NOTHING_LOADED, _NOT_SAVING = Loaded(), Saving()
LAST_LOADED: ContextVar[Loaded] = ContextVar("last_loaded", default=_NOTHING_LOADED)
SAVING: ContextVar[Saving] = ContextVar("saving", default=_NOT_SAVING)
_UNDERWAY: ContextVar[tuple[Underway, ...]] = ContextVar("underway", default=())

WATCHED: deque[str] = deque(maxlen=4096)
"""Recent runs whose tools were recorded without their messages."""


class Conversations:
    def __init__(self, ledger: Ledger) -> None:
        self._links = Links(ledger)

    def read(self, id: str, read: Callable[[View], R]) -> R | None:
        with self._source(id).current() as session:
            return read(View(session)) if session else None

    def write(self, id: str, scope: str | None, build: Callable[[View, Batch], R]) -> R:
        link = self._source(id) if SAVING.get().in_turn else self._links.to(id)
        try:
            with link.current() as session:
                if scope and session and session.user is None:
                    save.require_ours(View(session))  # A refused write must claim nothing.
                return link.write(lambda s, b: build(View(s), b), user=scope or None)
        except SessionErased:
            raise
        except SessionNotFound:  # The id is taken by another user's session.
            raise ConversationConflict(id) from None

    @asynccontextmanager
    async def turn(
        self,
        id: str,
        scope: str | None,
        terms: Terms,
        *,
        opening: bool,
        answering: Callable[[View], Iterable[str]],
    ) -> AsyncIterator["Underway"]:
        link, user = self._links.to(id), scope or None
        run = Run(link, terms, user=user, opening=opening, answering=lambda s: answering(View(s)))
        await in_thread(lambda: self.read(id, save.require_ours))  # A refusal must claim nothing.
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(run)
            except SessionNotFound:
                raise ConversationConflict(id) from None
            before = _UNDERWAY.get()
            _UNDERWAY.set((*before, underway := Underway(run)))
            stack.callback(_UNDERWAY.set, before)
            yield underway

    def underway(self, id: str) -> "Underway | None":
        """The turn that this task is in."""
        own = (u for u in _UNDERWAY.get() if u.run.link.ledger is self._links.ledger)
        return next((u for u in own if u.run.id == id and not u.run.has_ended), None)

    def _source(self, id: str) -> Run | Link:
        return underway.run if (underway := self.underway(id)) else self._links.to(id)

    def with_entry(self, entry_id: str, likely: str | None, read: Callable[[View], R]) -> R:
        """An entry's id does not say where it is. It nearly always follows a read of its record."""

        def if_there(view: View) -> list[R]:
            return [read(view)] if view.tree.saved and entry_id in view.tree.entries else []

        for id in self._starting_with(likely):
            if found := self.read(id, if_there):
                return found[0]
        raise LookupError(f"No conversation has the entry {entry_id!r}.")

    def records(self, scope: str | None, limit: int | None) -> list[ConversationRecord]:
        records = (self.read(id, View.record) for id in self._newest_first(scope))
        return list(islice((r for r in records if r and scope in (None, r.scope)), limit))

    def save(
        self, record: ConversationRecord, new: Sequence[ConversationEntry], expected: str | None
    ) -> None:
        id, loan = record.conversation_id, self._prepare(record, new, expected)

        def build(view: View, batch: Batch) -> None:
            save.require_revision(view, id, expected)
            if expected is None:
                save.require_ours(view)
            erased.require_none_saved(view, new)
            if (unseen := SAVING.get().unseen) is not None:
                unseen[:] = save.unseen_tools(view, batch, new, WATCHED)
            placed = borrow(view, batch, loan) if loan else None
            save.add_entries(view, batch, record.head_id, new, placed, self._is_stored)
            save.write_record(view, batch, record)

        self.write(id, record.scope, build)
        # A deletion looks for forks after it begins, and this looks after it writes.
        if loan and expected is None and not self._still_lends(loan):
            self.delete(id, lambda _: None)
            raise ConversationConflict(id)

    def delete(self, id: str, check: Callable[[View], None]) -> None:
        delete(self._links, id, check)

    def _prepare(
        self, record: ConversationRecord, new: Sequence[ConversationEntry], expected: str | None
    ) -> Loan | None:
        """Check the save before any session is made, and find the history that it starts from."""
        id, scope = record.conversation_id, record.scope
        parents, base = {entry.id: entry.parent_id for entry in new}, record.head_id
        while base in parents:
            base = parents.pop(base)
        with self._source(id).current() as session:
            view = View(session) if session else None
            save.require_revision(view, id, expected)
            if base is None or (view and view.tree.saved and base in view.tree.entries):
                return None
        entry_id = base

        def borrowed_from(lender: View) -> Loan:
            loan = lend(lender, entry_id)
            if view is None and scope in (None, loan.user):
                fork(lender.session, id, loan)
            return loan

        try:
            return self.with_entry(entry_id, record.forked_from, borrowed_from)
        except LookupError:
            raise ConversationConflict(id) from None

    def _is_stored(self, id: str) -> bool:
        with suppress(InvalidArgument):  # A message may name any conversation at all.
            return self._links.ledger.exists(id)
        return False

    def _still_lends(self, loan: Loan) -> bool:
        entry_id = loan.line[-1].id
        return bool(self.read(loan.lender, lambda v: v.tree.saved and entry_id in v.tree.entries))

    def _starting_with(self, likely: str | None) -> Iterator[str]:
        if likely is not None:
            yield likely
        yield from self._newest_first(None)

    def _newest_first(self, scope: str | None) -> list[str]:
        infos = self._links.ledger.sessions(user=scope or None, labels=[save.LABEL], limit=None)
        times = {info.id: time for info in infos if (time := info.labels[save.LABEL])}
        return sorted(times, key=lambda id: datetime.fromisoformat(times[id]), reverse=True)
