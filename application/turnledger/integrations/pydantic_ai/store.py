"""Pydantic AI's `ConversationStore`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import TypeVar

from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationDetails,
    ConversationEntry,
    ConversationRecord,
    ConversationStore,
)
from pydantic_ai.messages import ModelMessage

from turnledger import Ledger, SessionNotFound
from turnledger.extend import Batch, in_thread
from turnledger.integrations._shared import Links
from turnledger.integrations.pydantic_ai import messages, save
from turnledger.integrations.pydantic_ai.delete import Loan, borrow, delete, fork, lend
from turnledger.integrations.pydantic_ai.events import Described
from turnledger.integrations.pydantic_ai.load import RECORD, View

R = TypeVar("R")

LAST_LOADED: ContextVar[tuple[str, str | None]] = ContextVar("last_loaded", default=("", None))
"""The id and scope of this task's last `load`. A run is not told whose conversation it is."""

_LAST_READ: ContextVar[str | None] = ContextVar("last_read", default=None)


class Conversations:
    def __init__(self, ledger: Ledger) -> None:
        self._links = Links(ledger)

    def read(self, id: str, read: Callable[[View], R]) -> R | None:
        with self._links.to(id).current() as session:
            return read(View(session)) if session else None

    def write(self, id: str, scope: str | None, build: Callable[[View, Batch], R]) -> R:
        link = self._links.to(id)
        try:
            with link.current() as session:
                if scope and session and session.user is None:
                    save.require_ours(View(session))  # A refused write must claim nothing.
                return link.write(lambda s, b: build(View(s), b), user=scope or None)
        except SessionNotFound:  # The id is taken by another user's session.
            raise ConversationConflict(id) from None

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
            placed = borrow(view, batch, loan) if loan else None
            save.add_entries(view, batch, record.head_id, new, placed)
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
        with self._links.to(id).current() as session:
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


class LedgerConversationStore(ConversationStore):
    """Each conversation is the session with its id, and its scope is that session's user.

    `delete` erases what no other conversation reaches, and frees the id.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._conversations = Conversations(ledger)

    async def load(
        self, conversation_id: str, *, limit: int | None = None, scope: str | None = None
    ) -> Conversation | None:
        """Once a call of a killed run is resolved, that run's messages follow the stored ones."""
        LAST_LOADED.set((conversation_id, scope))
        stored = await super().load(conversation_id, limit=limit, scope=scope)

        def recovered(view: View) -> list[ModelMessage]:
            with suppress(ConversationConflict):
                save.require_revision(view, conversation_id, stored.revision if stored else None)
                save.require_ours(view)
                if scope in (None, view.session.user) or (stored and view.session.user is None):
                    return view.recovered()
            return []

        unsaved = await in_thread(lambda: self._conversations.read(conversation_id, recovered))
        if unsaved:
            stored = stored or Conversation(conversation_id=conversation_id)
            stored.messages += unsaved
        return stored

    async def delete(self, conversation_id: str, *, scope: str | None = None) -> None:
        """It also erases what a run recorded of a conversation that was never saved."""

        def check(view: View) -> None:
            record = view.record()
            tree, session = view.tree, view.session
            is_left = tree.is_deleted or session.version == tree.unused_until
            is_ours = record or is_left or save.LABEL in session.labels
            if not is_ours or scope not in (None, record.scope if record else session.user):
                raise ConversationConflict(conversation_id)

        with suppress(ConversationConflict):
            await in_thread(lambda: self._conversations.delete(conversation_id, check))

    async def read_record(self, conversation_id: str) -> ConversationRecord | None:
        _LAST_READ.set(conversation_id)
        return await in_thread(lambda: self._conversations.read(conversation_id, View.record))

    async def read_records(
        self, *, scope: str | None = None, limit: int | None = None
    ) -> Sequence[ConversationRecord]:
        return await in_thread(lambda: self._conversations.records(scope, limit))

    async def read_entry(self, entry_id: str) -> ConversationEntry:
        return (await self.read_history(entry_id, limit=1))[0]

    async def read_history(
        self, head_id: str | None, *, limit: int | None = None
    ) -> list[ConversationEntry]:
        if head_id is None or limit == 0:
            return []

        def read(view: View) -> list[ConversationEntry]:
            return view.entries(view.tree.line(head_id, limit))

        likely = _LAST_READ.get()
        return await in_thread(lambda: self._conversations.with_entry(head_id, likely, read))

    async def write_record(
        self,
        record: ConversationRecord,
        *,
        new_entries: Sequence[ConversationEntry] = (),
        expected_revision: str | None,
    ) -> None:
        await in_thread(lambda: self._conversations.save(record, new_entries, expected_revision))

    async def write_details(
        self,
        conversation_id: str,
        details: ConversationDetails,
        *,
        expected_revision: str,
        expected: ConversationDetails | None = None,
    ) -> ConversationRecord:
        if unknown := {*details, *(expected or {})} - {"title", "metadata"}:
            raise NotImplementedError(f"A ledger does not store {', '.join(sorted(unknown))}.")

        def build(view: View, batch: Batch) -> ConversationRecord:
            save.require_revision(view, conversation_id, expected_revision)
            record = view.record()
            if record is None or any(getattr(record, k) != v for k, v in (expected or {}).items()):
                raise ConversationConflict(conversation_id)
            fields = messages.as_json(RECORD, record := replace(record, **details))
            save.describe(view, batch, Described(fields["title"], fields["metadata"]))
            return record

        if await self.read_record(conversation_id) is None:
            raise ConversationConflict(conversation_id)
        return await in_thread(lambda: self._conversations.write(conversation_id, None, build))

    async def delete_record(self, conversation_id: str, *, expected_revision: str) -> None:
        def check(view: View) -> None:
            save.require_revision(view, conversation_id, expected_revision)

        await in_thread(lambda: self._conversations.delete(conversation_id, check))
