"""Pydantic AI's `ConversationStore`."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

from pydantic_ai import AgentRunResult, DeferredToolResults
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AgentCapability
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationDetails,
    ConversationEntry,
    ConversationRecord,
    ConversationStore,
)
from pydantic_ai.messages import ModelMessage, UserContent

from turnledger import InvalidArgument, Ledger
from turnledger.extend import Batch, in_thread
from turnledger.integrations._run import Run, Terms, refuse_unrecorded
from turnledger.integrations.pydantic_ai import decisions, messages, save
from turnledger.integrations.pydantic_ai.capability import LedgerCapability
from turnledger.integrations.pydantic_ai.conversations import (
    LAST_LOADED,
    SAVING,
    Conversations,
    Loaded,
    Saving,
    Underway,
)
from turnledger.integrations.pydantic_ai.events import Described
from turnledger.integrations.pydantic_ai.load import RECORD, View

Output = TypeVar("Output")

_LAST_READ: ContextVar[str | None] = ContextVar("last_read", default=None)


class LedgerConversationStore(ConversationStore):
    """Each conversation is the session with its id, and its scope is that session's user.

    `run` is a whole turn. `delete` erases what no other conversation reaches, and frees the id.
    `wait`, `lease` and `unanswered` are those of `session.turn`.
    """

    def __init__(
        self,
        ledger: Ledger,
        *,
        wait: float = 0,
        lease: float = 60,
        unanswered: Literal["hold", "unknown"] = "hold",
        accept_unrecorded_calls: bool = False,
    ) -> None:
        self._conversations, self._terms = Conversations(ledger), Terms(wait, lease, unanswered)
        self._accepts_unrecorded = accept_unrecorded_calls

    async def run(
        self,
        agent: AbstractAgent[Any, Output],
        user_prompt: str | Sequence[UserContent] | None = None,
        *,
        conversation_id: str,
        scope: str | None,
        key: str | None = None,
        deferred_tool_results: DeferredToolResults | None = None,
        capabilities: Sequence[AgentCapability[Any]] = (),
        **options: Any,
    ) -> AgentRunResult[Output]:
        """Load, run and save, as one turn that is recorded as it goes. `options` go to the agent.

        It raises `SessionHeld` or `SessionBusy` before any model or tool runs. A `key` that has
        been run raises `TurnAnswered`, and one whose run failed goes on from there.
        """
        key = None if user_prompt is None else key
        turn = self._turn(conversation_id, scope, deferred_tool_results, capabilities, key)
        async with turn as (underway, arguments):
            prompt = None if underway.run.is_repeated else user_prompt
            result: AgentRunResult[Output] = await agent.run(prompt, **arguments, **options)
            underway.result = result
        return result

    @asynccontextmanager
    async def turn(
        self,
        conversation_id: str,
        *,
        scope: str | None,
        deferred_tool_results: DeferredToolResults | None = None,
        capabilities: Sequence[AgentCapability[Any]] = (),
    ) -> AsyncIterator[dict[str, Any]]:
        """`run`, for streaming: give one run the arguments that it yields. Leaving it saves."""
        turn = self._turn(conversation_id, scope, deferred_tool_results, capabilities)
        async with turn as (underway, arguments):
            yield arguments
            if underway.recorder is None:
                raise InvalidArgument(
                    "No run was given this turn's arguments, so none was recorded or saved. "
                    "Pass them on, as in agent.run_stream(prompt, **arguments)."
                )

    async def load(
        self, conversation_id: str, *, limit: int | None = None, scope: str | None = None
    ) -> Conversation | None:
        """The stored messages, and then those of an unsaved run in which a call got its result.

        Go on from these messages. A lone surrogate comes back as U+FFFD, and Pydantic AI would take
        that difference from your own copy for an edit, and save a branch.
        """
        return await self._load(conversation_id, limit, scope, None)

    async def save(
        self, conversation: Conversation | AgentRunResult[Any], *, scope: str | None = None
    ) -> list[ConversationEntry]:
        """If a tool ran that nothing recorded first, it saves and then raises `CallUnrecorded`."""
        return await self._save(conversation, scope, in_turn=False)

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

    @asynccontextmanager
    async def _turn(
        self,
        id: str,
        scope: str | None,
        given: DeferredToolResults | None,
        capabilities: Sequence[AgentCapability[Any]],
        key: str | None = None,
    ) -> AsyncIterator[tuple[Underway, dict[str, Any]]]:
        answering = partial(decisions.answered, given)
        terms = self._terms._replace(key=key)
        turn = self._conversations.turn(id, scope, terms, opening=True, answering=answering)
        async with turn as underway:
            underway.owner_is_known = True
            loaded = await self._load(id, None, scope, underway.run)
            if loaded is None and await self.read_record(id):  # It was saved with another scope.
                raise ConversationConflict(id)
            conversation = loaded or Conversation(conversation_id=id)
            if underway.run.has_its_reply:
                await self._save(conversation, scope, in_turn=True)
                await in_thread(underway.run.end_as_answered)
            merge = partial(decisions.merged, given, conversation)
            results = await in_thread(lambda: self._conversations.read(id, merge))
            yield (
                underway,
                {
                    "conversation": conversation,
                    "deferred_tool_results": results,
                    "capabilities": [*capabilities, LedgerCapability(self)],
                },
            )
            if underway.result:
                await self._save(underway.result, scope, in_turn=True)

    async def _load(
        self, id: str, limit: int | None, scope: str | None, run: Run | None
    ) -> Conversation | None:
        def erased(view: View) -> frozenset[int]:
            return frozenset(version for version, message in view.live.items() if message.erased)

        def recovered(view: View) -> list[ModelMessage]:
            with suppress(ConversationConflict):
                save.require_revision(view, id, stored.revision if stored else None)
                save.require_ours(view)
                is_open = view.session.user is None and (stored or view.has_only_stand_ins)
                if scope in (None, view.session.user) or is_open:
                    found = view.recovered(alone=bool(run), again=bool(run and run.is_repeated))
                    taken.update(message.version for message in view.unsaved if found)
                    return found
            return []

        taken = set[int]()
        gone = await in_thread(lambda: self._conversations.read(id, erased))
        stored = await super().load(id, limit=limit, scope=scope)
        unsaved = await in_thread(lambda: self._conversations.read(id, recovered))
        revision = stored.revision if stored else None
        LAST_LOADED.set(Loaded(id, scope, revision, gone or frozenset(), frozenset(taken)))
        if unsaved:
            stored = stored or Conversation(conversation_id=id)
            stored.messages += unsaved
            stored.deferred_tool_requests = decisions.left(stored.deferred_tool_requests, unsaved)
        return stored

    async def _save(
        self, conversation: Conversation | AgentRunResult[Any], scope: str | None, *, in_turn: bool
    ) -> list[ConversationEntry]:
        unseen: list[str] = []
        token = SAVING.set(Saving(in_turn, None if self._accepts_unrecorded else unseen))
        try:
            entries = await super().save(conversation, scope=scope)
        finally:
            SAVING.reset(token)
        id = str(conversation.conversation_id)
        if LAST_LOADED.get().id == id:
            saved = (
                conversation
                if isinstance(conversation, Conversation)
                else conversation.conversation
            )
            LAST_LOADED.set(LAST_LOADED.get()._replace(revision=saved.revision))
        refuse_unrecorded(id, unseen, "Run the agent with store.run(agent, prompt, …).")
        return entries
