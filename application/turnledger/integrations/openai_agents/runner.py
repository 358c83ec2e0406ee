"""The SDK's `Runner`, with each run as one turn of its session."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from itertools import takewhile
from typing import Any, TypeAlias

from agents import (
    Agent,
    RunHooks,
    Runner,
    RunResult,
    RunResultStreaming,
    RunState,
    Session,
    ToolApprovalItem,
    TResponseInputItem,
)

from turnledger import CallConflict, Erased, InvalidArgument, Message, SessionHandle
from turnledger.extend import STAND_IN, Batch, ContentErased, checked_text, in_thread
from turnledger.integrations._run import Run, answer_to
from turnledger.integrations.openai_agents.hooks import LedgerHooks
from turnledger.integrations.openai_agents.messages import Item, to_items
from turnledger.integrations.openai_agents.recorder import Recorder, pending_calls
from turnledger.integrations.openai_agents.session import RUNNING, LedgerSession

Input: TypeAlias = str | list[TResponseInputItem] | RunState[Any]


class LedgerRunner:
    """Takes the place of `Runner`, and its arguments. Each run is a turn, and is recorded.

    `session` is a `LedgerSession`, or one of the SDK's wrappers around it. A `RunState` goes on
    with what the ledger has decided about its calls. A `key` that has been run raises
    `TurnAnswered`, and one whose run failed goes on from there.
    """

    @staticmethod
    async def run(
        starting_agent: Agent[Any],
        input: Input,
        *,
        session: Session,
        key: str | None = None,
        hooks: RunHooks[Any] | None = None,
        **options: Any,
    ) -> RunResult:
        """`Runner.run`. It raises `SessionHeld` or `SessionBusy` before any model or tool runs."""
        turn = _Turn(session, input, key, hooks)
        async with turn.run:
            await in_thread(turn.begin)
            with turn.current():
                await turn.seal_answers()
                result = await Runner.run(starting_agent, turn.input, **turn.options, **options)
            await in_thread(lambda: turn.end(result.interruptions))
        return result

    @staticmethod
    def run_sync(
        starting_agent: Agent[Any],
        input: Input,
        *,
        session: Session,
        key: str | None = None,
        hooks: RunHooks[Any] | None = None,
        **options: Any,
    ) -> RunResult:
        """`Runner.run_sync`, on the event loop that it keeps for this thread."""
        turn = _Turn(session, input, key, hooks)
        with turn.run:
            turn.begin()
            with turn.current():
                if turn.recorder.sealed:
                    _on_a_spare_loop(turn.seal_answers())
                result = Runner.run_sync(starting_agent, turn.input, **turn.options, **options)
            turn.end(result.interruptions)
        return result

    @staticmethod
    def run_streamed(
        starting_agent: Agent[Any],
        input: Input,
        *,
        session: Session,
        key: str | None = None,
        hooks: RunHooks[Any] | None = None,
        **options: Any,
    ) -> AbstractAsyncContextManager[RunResultStreaming]:
        """`Runner.run_streamed`, for `async with`. Leaving the block early cancels the run."""
        return _streamed(_Turn(session, input, key, hooks), starting_agent, options)


@asynccontextmanager
async def _streamed(
    turn: "_Turn", agent: Agent[Any], options: dict[str, Any]
) -> AsyncIterator[RunResultStreaming]:
    async with turn.run:
        await in_thread(turn.begin)
        with turn.current():
            await turn.seal_answers()
            result = Runner.run_streamed(agent, turn.input, **turn.options, **options)
        try:
            yield result
        finally:
            if (task := result.run_loop_task) and not task.done():
                result.cancel()
                await asyncio.wait([task])
        if task and not task.cancelled() and (error := task.exception()):
            raise error  # The host may not have read as far as this.
        if task and not task.cancelled():
            await in_thread(lambda: turn.end(result.interruptions))
        if result.final_output is None and not result.interruptions:
            await turn.run.__aexit__(asyncio.CancelledError)  # So that its key is not answered.


class _Turn:
    recorder: Recorder

    def __init__(
        self, outermost: Session, input: Input, key: str | None, hooks: RunHooks[Any] | None
    ) -> None:
        layers = [outermost]
        while not isinstance(session := layers[-1], LedgerSession):
            if (inner := getattr(session, "underlying_session", None)) is None:
                raise InvalidArgument(
                    "LedgerRunner takes a LedgerSession, or a wrapper that has one as its "
                    f"underlying_session, not {type(session).__name__}."
                )
            layers.append(inner)
        self._session, self._outermost, self.input = session, outermost, input
        self._is_encrypted = any(hasattr(layer, "cipher") for layer in layers)
        self._state = input if isinstance(input, RunState) else None
        given = input if isinstance(input, list) else []
        answered = [id for item in given if (id := _answered_by(item))]
        self.run: Run = session._new_run(
            opening=self._state is None,
            key=None if input == [] else key,
            answering=lambda s: [*answered, *pending_calls(s)],
        )
        self.options: dict[str, Any] = {
            "session": outermost,
            "hooks": LedgerHooks(lambda _: self.recorder, hooks),
        }

    def begin(self) -> None:
        self.recorder = self._session._new_recorder(self.run, sealed=self._is_encrypted)
        self.recorder.is_resumed = self._state is not None
        if self.run.is_repeated:
            self.input = []
        # No envelope shows whether it holds a reply.
        if self.run.has_its_reply and not self.recorder.sealed:
            self.run.end_as_answered()
        if self._state and (asked := self._state.get_interruptions()):
            _require_unerased(self.run)
            _apply_decisions(self.run, self._state, asked)

    @contextmanager
    def current(self) -> Iterator[None]:
        token = RUNNING.set((*RUNNING.get(), (self._session, self.recorder)))
        try:
            yield
        finally:
            RUNNING.reset(token)

    async def seal_answers(self) -> None:
        """A wrapper that encrypts shows the model only what it stored itself."""
        if self._state or not self.recorder.sealed:
            return

        def settled() -> list[Message]:
            with self.run.current() as session:
                newest = reversed(session.context())
                return list(takewhile(lambda m: m.origin == STAND_IN or m.result, newest))[::-1]

        def retract(_: SessionHandle, batch: Batch) -> None:
            batch.retract([m.version for m in plain], reason="The host encrypted this call.")

        if plain := await in_thread(settled):
            self.recorder.input_is_due = True
            await self._outermost.add_items([item for m in plain for item in to_items(m, plain)])
            await in_thread(lambda: self.run.write(retract))

    def end(self, asked: list[ToolApprovalItem]) -> None:
        if asked:
            self.recorder.paused_on([_call_of(item) for item in asked])
        else:
            self.recorder.tools_are_over()


def _require_unerased(run: Run) -> None:
    """A `RunState` has its own copy of the history and of its calls, as they were at the pause."""
    with run.current() as session:
        live = session.context()
    pause = max((m.version for m in live if m.role not in ("tool", "summary")), default=0)
    erased = [message for message in live if message.erased]
    is_restored = any(m.role == "summary" and m.version > pause for m in live)
    if not pause or not (erased or is_restored):
        return
    # What a fork inherits is erased in its parent, and leaves no event in the fork.
    ledger = run.link.ledger
    erasures = ledger.events(type=ContentErased.event_type)
    paused_at = ledger.event(run.id, pause).position or 0
    runs = [
        (event.session_id, *each)
        for event in erasures
        if isinstance(event.data, ContentErased) and (event.position or 0) > paused_at
        for each in event.data.versions
    ]
    if (runs and is_restored) or any(
        id == m.session_id and first <= m.version <= last
        for m in erased
        for id, first, last in runs
    ):
        raise Erased(
            f"Part of session {run.id} was erased while this RunState, which still has it, was "
            "paused. Nothing was run. Deny its waiting calls, resolve any that were approved, and "
            "start a new run."
        )


def _apply_decisions(run: Run, state: RunState[Any], asked: list[ToolApprovalItem]) -> None:
    """The ledger's decision was recorded first, so it stands over one made in `state`."""
    with run.current() as session:
        live, calls = session.context(), {call.id: call for call in session.open_calls}
        is_paused = session.interrupted
    ids = {id(item): checked_text(item.call_id or "", "call id") for item in asked}
    local = [item for item in asked if _call_of(item).get("type") != "mcp_approval_request"]
    if local and not is_paused:
        raise CallConflict(
            f"Session {run.id} is no longer paused where this RunState is: it has gone on, or was "
            "cleared or erased. Nothing was run. Start a new run with the user's next message."
        )
    # The ledger knows an agent that runs as a tool by the outer call alone.
    outer = [call for call in calls.values() if call.id not in ids.values()]
    refused = [m for m in live[-1:] if m.result and m.result.outcome == "denied"]
    for item in local:
        call = calls.get(ids[id(item)])
        answer = None if call else answer_to(live, ids[id(item)])
        deciding = [call] if call else outer
        if answer or (not deciding and refused):
            state.reject(item, rejection_message=(answer or refused[0]).text)
        elif deciding and all(each.approved for each in deciding):
            state.approve(item)
    # The SDK calls no hook when it goes back into such an agent.
    if any(ids[id(item)] not in calls and not answer_to(live, ids[id(item)]) for item in local):
        for call in outer:
            run.before_tool(call.id)


def _call_of(item: ToolApprovalItem) -> Item:
    raw: Any = item.raw_item
    return raw if isinstance(raw, dict) else raw.model_dump(exclude_unset=True, by_alias=True)


def _answered_by(item: Item) -> str | None:
    is_output = isinstance(item, dict) and str(item.get("type")).endswith("_output")
    return item.get("call_id") if is_output else None


def _on_a_spare_loop(work: Any) -> None:
    """`asyncio.run` would unset the loop to which the host's clients are bound."""
    loop = asyncio.new_event_loop()
    try:
        loop.run_until_complete(work)
    finally:
        loop.close()
