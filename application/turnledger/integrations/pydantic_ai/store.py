"""Pydantic AI's `ConversationStore`."""

from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace

from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationDetails,
    ConversationEntry,
    ConversationRecord,
    ConversationStore,
)
from pydantic_ai.messages import ModelMessage

from turnledger import Ledger
from turnledger.extend import Batch, in_thread
from turnledger.integrations.pydantic_ai import pieces, saving
from turnledger.integrations.pydantic_ai.conversations import Conversations
from turnledger.integrations.pydantic_ai.events import Described
from turnledger.integrations.pydantic_ai.reading import RECORD, View

LAST_LOADED: ContextVar[tuple[str, str | None]] = ContextVar("last_loaded", default=("", None))
"""The id and scope of this task's last `load`. A run is not told whose conversation it is."""

_LAST_READ: ContextVar[str | None] = ContextVar("last_read", default=None)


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
                saving.require_revision(view, conversation_id, stored.revision if stored else None)
                saving.require_ours(view)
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
            is_ours = record or is_left or saving.LABEL in session.labels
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
            saving.require_revision(view, conversation_id, expected_revision)
            record = view.record()
            if record is None or any(getattr(record, k) != v for k, v in (expected or {}).items()):
                raise ConversationConflict(conversation_id)
            fields = pieces.as_json(RECORD, record := replace(record, **details))
            saving.describe(view, batch, Described(fields["title"], fields["metadata"]))
            return record

        if await self.read_record(conversation_id) is None:
            raise ConversationConflict(conversation_id)
        return await in_thread(lambda: self._conversations.write(conversation_id, None, build))

    async def delete_record(self, conversation_id: str, *, expected_revision: str) -> None:
        def check(view: View) -> None:
            saving.require_revision(view, conversation_id, expected_revision)

        await in_thread(lambda: self._conversations.delete(conversation_id, check))
