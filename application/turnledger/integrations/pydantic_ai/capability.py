"""Records what a store hears of only after a run: each model call, and each tool before it runs."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AsyncExitStack
from contextvars import ContextVar
from copy import copy
from dataclasses import KW_ONLY, asdict, dataclass, field
from functools import partial
from typing import Any, Protocol, Self

from pydantic_ai import (
    AgentRunResult,
    DeferredToolRequests,
    RunContext,
    SkipToolExecution,
    ToolDefinition,
    ToolDenied,
)
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    WrapRunHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.conversation_store import ConversationConflict
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart
from pydantic_ai.models import ModelRequestContext
from pydantic_core import to_jsonable_python

from turnledger import Failure, Message, SessionHandle
from turnledger.extend import Batch, in_thread
from turnledger.integrations._run import Run, Terms, stand_in, withdraw, withheld
from turnledger.integrations._shared import first_of_each_id, settle
from turnledger.integrations.pydantic_ai import save
from turnledger.integrations.pydantic_ai.conversations import (
    LAST_LOADED,
    WATCHED,
    Conversations,
    Loaded,
    Underway,
)
from turnledger.integrations.pydantic_ai.erased import changed_since_load, require_none_run
from turnledger.integrations.pydantic_ai.load import View
from turnledger.integrations.pydantic_ai.messages import (
    FORMAT,
    Json,
    call_id,
    key_of,
    split,
    to_message,
    usage_of,
)
from turnledger.integrations.pydantic_ai.save import stored_once

_CALLER: ContextVar["LedgerCapability | None"] = ContextVar("caller", default=None)
_NOT_KEPT = (
    "This call ran, but its arguments and its result were not saved. Check before running it again."
)


class Store(Protocol):
    """A `LedgerConversationStore`."""

    _conversations: Conversations
    _terms: Terms


def left_outside(history: Sequence[ModelMessage], view: View) -> list[str]:
    """The calls that an earlier run ended on, for the host to execute."""
    responses = [message for message in history if isinstance(message, ModelResponse)]
    seen = {call_id(call) for last in responses[-1:] for call in last.tool_calls}
    seen = set() if view.recovered() else seen
    calls = (c.id for c in view.session.open_calls if c.id in seen and not c.approved)
    return [*view.deferred_calls(), *calls]


def require_current(view: View, history: Sequence[ModelMessage], loaded: Loaded) -> None:
    """The host loads a conversation before its turn begins, and it may change in between."""
    saved, id = view.tree.saved, view.session.id
    has_moved = loaded.revision != (saved and saved.revision)
    erased = [m for m in view.live.values() if m.erased and m.version not in loaded.erased]
    ran = [m for m in view.unsaved if m.result and m.origin == FORMAT and not m.erased]
    ran = [message for message in ran if message.version not in loaded.recovered]
    if loaded.id != id or not (has_moved or erased or ran):
        return
    given = _keys(history)
    if any(view.key_of(message) not in given for message in erased):
        raise changed_since_load(view)
    if any(view.key_of(message) not in given for message in ran):
        text = f"A tool has run in conversation {id!r} since it was loaded. Load it again."
        raise ConversationConflict(id, message=text)
    last = view.tree.line(saved.head_id, 1) if saved else []
    head = [version for entry in last for version in entry.versions]
    is_ahead = head and view.key_of(view.message(head[-1])) in given
    if has_moved and not is_ahead and (head or history):
        raise ConversationConflict(id)


def drop_other_runs(view: View, batch: Batch, history: Sequence[ModelMessage]) -> None:
    """What an unsaved run left is not this one's context. The answer to a call that stays is."""
    if not (unsaved := view.unsaved):
        return
    given = _keys(history)
    left = {message.version for message in unsaved if view.key_of(message) not in given}
    stay = set[str]()
    for version, message in view.live.items():
        if message.role in ("user", "assistant"):
            stay = {call.id for call in message.tool_calls if version not in left}
        elif message.result and message.result.call_id in stay:
            left.discard(version)
    batch.retract(left, reason="Its run was never saved.")


def catch_up(view: View, batch: Batch, messages: Sequence[ModelMessage], run_id: object) -> None:
    """Go on from the last piece that the session has. Earlier ones may have been trimmed."""
    live, new, end = list(view.live), [], 0
    places = {view.key_of(message): n for n, message in enumerate(view.live.values(), 1)}
    for envelope, piece in _newest_first(messages):
        if end := places.get(key_of(piece), 0):
            break
        new.append((envelope, piece))
    else:
        new = [(e, piece) for e, piece in new if not live or e.get("run_id") == run_id]
    # A result that the run was given from the ledger comes back in Pydantic AI's own spelling.
    echoed = {piece.get("tool_call_id") for _, piece in new}
    later = {v: view.live[v] for v in live[end:]}
    gone = {v for v, m in later.items() if m.result and m.result.call_id in echoed}
    gone |= {m.version for m in view.unsaved if m.origin == FORMAT and m.version in later}
    kept = [version for version in live if version not in gone]
    # The responses of earlier runs were paid for then.
    wanted = stored_once(view, new[::-1], lambda envelope: envelope.get("run_id") != run_id)
    settle(batch, [*kept, *wanted], "The run's history changed.")


def end_stand_ins(batch: Batch, ids: Collection[str], messages: Sequence[ModelMessage]) -> None:
    """A call that has ended stays until the save, so that a run which fails does not forget it."""
    ended = {message.result.call_id for message in _results(messages) if message.result}
    calls = [call for call in first_of_each_id(batch.open_calls) if call.id in ids]
    batch.adopt(Message.tool_result(call.id, _NOT_KEPT) for call in calls if call.id in ended)
    withdraw(batch, [call.version for call in calls if call.id not in ended])


def request_of(context: ModelRequestContext) -> dict[str, Any]:
    parameters = context.model_request_parameters
    tools = [
        {"name": t.name, "description": t.description, "parameters": t.parameters_json_schema}
        for t in (*parameters.function_tools, *parameters.output_tools)
    ]
    return {
        **to_jsonable_python(context.model_settings or {}, fallback=lambda v: type(v).__name__),
        "model": context.model.model_name,
        "instructions": "\n\n".join(p.content for p in parameters.instruction_parts or ()) or None,
        "tools": tools,
        "input": [piece for message in context.messages for piece in split(message)[1]],
    }


def _newest_first(messages: Sequence[ModelMessage]) -> Iterator[tuple[Json, Json]]:
    for message in reversed(messages):
        envelope, own = split(message)
        yield from ((envelope, piece) for piece in reversed(own))


def _keys(messages: Sequence[ModelMessage]) -> set[bytes]:
    return {key_of(piece) for _, piece in _newest_first(messages)}


def _results(messages: Sequence[ModelMessage]) -> Iterator[Message]:
    for envelope, own in map(split, messages[-1:]):
        yield from (to_message(envelope, piece) for piece in own)


@dataclass
class LedgerCapability(AbstractCapability[Any]):
    """Makes each run a turn, for code that loads and saves by itself. `store.run` adds its own.

    `scope` owns the conversation, and a run in another's is refused. It defaults to the one that
    this task loaded it with, or else to that of the run whose tool began this one. With no owner
    known, no text is recorded until the save. `lease` defaults to the store's.
    """

    store: Store
    _: KW_ONLY
    scope: str | None = None
    lease: float | None = None
    _run: Run | None = field(default=None, init=False, repr=False, compare=False)
    _loaded: Loaded = field(default_factory=Loaded, init=False, repr=False, compare=False)
    _owner_is_known: bool = field(default=False, init=False, repr=False, compare=False)
    _attempt: int | None = field(default=None, init=False, repr=False, compare=False)
    _stand_ins: tuple[str, ...] = field(default=(), init=False, repr=False, compare=False)

    @classmethod
    def get_serialization_name(cls) -> None:
        """No agent spec can name a ledger."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        own = copy(self)
        own._loaded, caller = LAST_LOADED.get(), _CALLER.get()
        if own.scope is None and own._loaded.id == ctx.conversation_id:
            own.scope = own._loaded.scope
        elif own.scope is None and caller:
            own.scope, own._owner_is_known = caller.scope, caller._owner_is_known
        return own

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        id, conversations = str(ctx.conversation_id), self.store._conversations
        history = list(ctx.messages)
        async with AsyncExitStack() as stack:
            if (underway := conversations.underway(id)) is None:
                # It is too late to resolve a call here: the run's history would not show it.
                terms = self.store._terms._replace(unanswered="hold")
                terms = terms if self.lease is None else terms._replace(lease=self.lease)
                outside = partial(left_outside, history)
                turn = conversations.turn(id, self.scope, terms, opening=False, answering=outside)
                underway = await stack.enter_async_context(turn)
            if underway.recorder is None:
                underway.recorder, self._run = self, underway.run
                await in_thread(lambda: self._begin(underway, history))
            if not (self._run and self._owner_is_known):
                WATCHED.append(str(ctx.run_id))
            result = await handler()
            if self._run:
                await in_thread(lambda: self._finish(ctx, result))
                underway.result = result
            return result

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        messages = list(ctx.messages)

        def begin(run: Run) -> int:
            request, record = request_of(request_context), self._catching_up(ctx, messages)
            request = request if self._owner_is_known else withheld(request)
            results, provider = self._results(messages), request_context.model.system
            return run.begin_model_call(FORMAT, request, record, results=results, provider=provider)

        if run := self._run:
            self._attempt = await in_thread(partial(begin, run))
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        outcome = "replied" if response.parts else "empty"
        await self._end(
            outcome="cut_off" if response.finish_reason == "length" else outcome,
            usage=usage_of(asdict(response.usage)),
            model=response.model_name,
            response_id=response.provider_response_id,
            stop_reason=response.finish_reason,
        )
        return response

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        status = code if isinstance(code := getattr(error, "status_code", None), int) else None
        failure = Failure("rate_limit" if status == 429 else "other", type(error).__name__, status)
        await self._end(outcome="failed", failure=failure)
        raise error

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        # An agent that the tool runs gets a session too, which erasing this user must reach.
        token = _CALLER.set(self if self._run else _CALLER.get())
        try:
            return await handler(args)
        finally:
            _CALLER.reset(token)

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any
    ) -> Any:
        if (run := self._run) is None:
            return args
        id, record = call_id(call), self._catching_up(ctx, list(ctx.messages))

        def stand(_: SessionHandle, batch: Batch) -> None:
            if all(other.id != id for other in batch.open_calls):
                batch.adopt([stand_in(id, call.tool_name)])

        if not self._owner_is_known:
            self._stand_ins, record = (*self._stand_ins, id), stand
        if answer := await in_thread(lambda: run.before_tool(id, record)):
            is_denied = answer.result and answer.result.outcome == "denied"
            raise SkipToolExecution(ToolDenied(answer.text) if is_denied else answer.text)
        return args

    def _begin(self, underway: Underway, history: Sequence[ModelMessage]) -> None:
        def begin(session: SessionHandle, batch: Batch) -> None:
            save.require_ours(view := View(session))
            require_none_run(view, history)
            require_current(view, history, self._loaded)
            if save.LABEL not in session.labels:
                batch.label([save.LABEL])
            drop_other_runs(view, batch, history)
            self.scope = session.user
            self._owner_is_known |= underway.owner_is_known or bool(session.user or view.tree.saved)

        underway.run.write(begin)

    def _finish(self, ctx: RunContext[Any], result: AgentRunResult[Any]) -> None:
        messages = result.all_messages()

        def end(session: SessionHandle, batch: Batch) -> None:
            self._catching_up(ctx, messages)(session, batch)
            if isinstance(result.output, DeferredToolRequests):
                save.await_approval(batch, result.output, just_asked=True)

        if self._run:
            self._run.write(end, results=self._results(messages))

    def _catching_up(
        self, ctx: RunContext[Any], messages: Sequence[ModelMessage]
    ) -> Callable[[SessionHandle, Batch], None]:
        if self._owner_is_known:
            return lambda session, batch: catch_up(View(session), batch, messages, ctx.run_id)
        return lambda _, batch: end_stand_ins(batch, self._stand_ins, messages)

    def _results(self, messages: Sequence[ModelMessage]) -> Iterator[Message]:
        return _results(messages if self._owner_is_known else ())

    async def _end(self, **facts: Any) -> None:
        number, self._attempt = self._attempt, None
        if (run := self._run) and number is not None:
            await in_thread(lambda: run.end_model_call(number, **facts))
