"""The operations of a store, as blocking calls. A conversation is the session with its id."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import TypeVar

from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationEntry,
    ConversationRecord,
)

from turnledger import Ledger, SessionNotFound
from turnledger.extend import Batch
from turnledger.integrations._links import Links
from turnledger.integrations.pydantic_ai import deleting, saving, sharing
from turnledger.integrations.pydantic_ai.reading import View

R = TypeVar("R")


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
                    saving.require_ours(View(session))  # A refused write must claim nothing.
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
            saving.require_revision(view, id, expected)
            if expected is None:
                saving.require_ours(view)
            placed = sharing.borrow(view, batch, loan) if loan else None
            saving.add_entries(view, batch, record.head_id, new, placed)
            saving.write_record(view, batch, record)

        self.write(id, record.scope, build)
        # A deletion looks for forks after it begins, and this looks after it writes.
        if loan and expected is None and not self._still_lends(loan):
            self.delete(id, lambda _: None)
            raise ConversationConflict(id)

    def delete(self, id: str, check: Callable[[View], None]) -> None:
        deleting.delete(self._links, id, check)

    def _prepare(
        self, record: ConversationRecord, new: Sequence[ConversationEntry], expected: str | None
    ) -> sharing.Loan | None:
        """Check the save before any session is made, and find the history that it starts from."""
        id, scope = record.conversation_id, record.scope
        parents, base = {entry.id: entry.parent_id for entry in new}, record.head_id
        while base in parents:
            base = parents.pop(base)
        with self._links.to(id).current() as session:
            view = View(session) if session else None
            saving.require_revision(view, id, expected)
            if base is None or (view and view.tree.saved and base in view.tree.entries):
                return None
        entry_id = base

        def lend(lender: View) -> sharing.Loan:
            loan = sharing.lend(lender, entry_id)
            if view is None and scope in (None, loan.user):
                sharing.fork(lender.session, id, loan)
            return loan

        try:
            return self.with_entry(entry_id, record.forked_from, lend)
        except LookupError:
            raise ConversationConflict(id) from None

    def _still_lends(self, loan: sharing.Loan) -> bool:
        entry_id = loan.line[-1].id
        return bool(self.read(loan.lender, lambda v: v.tree.saved and entry_id in v.tree.entries))

    def _starting_with(self, likely: str | None) -> Iterator[str]:
        if likely is not None:
            yield likely
        yield from self._newest_first(None)

    def _newest_first(self, scope: str | None) -> list[str]:
        infos = self._links.ledger.sessions(user=scope or None, labels=[saving.LABEL], limit=None)
        times = {info.id: time for info in infos if (time := info.labels[saving.LABEL])}
        return sorted(times, key=lambda id: datetime.fromisoformat(times[id]), reverse=True)
