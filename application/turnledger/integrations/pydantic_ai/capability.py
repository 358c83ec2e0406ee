"""Records what a store hears of only after a run: each model call, and each tool before it runs."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any, Self, TypeVar

from pydantic_ai import AgentRunResult, DeferredToolRequests, RunContext, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapToolExecuteHandler
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart
from pydantic_ai.models import ModelRequestContext
from pydantic_core import to_jsonable_python

from turnledger import Failure
from turnledger.extend import Batch, in_thread
from turnledger.integrations._shared import first_of_each_id, settle, start
from turnledger.integrations.pydantic_ai import save
from turnledger.integrations.pydantic_ai.load import View
from turnledger.integrations.pydantic_ai.messages import (
    FORMAT,
    Json,
    call_id,
    key_of,
    split,
    usage_of,
)
from turnledger.integrations.pydantic_ai.save import stored_once
from turnledger.integrations.pydantic_ai.store import LAST_LOADED, LedgerConversationStore

R = TypeVar("R")

_CALLERS_SCOPE: ContextVar[str | None] = ContextVar("callers_scope", default=None)


def drop_other_runs(view: View, batch: Batch, history: Sequence[ModelMessage]) -> None:
    """What an unsaved run left is not this one's context. A call that it started stays unknown."""
    if unsaved := view.unsaved:
        given = {key_of(piece) for m in history for piece in split(m)[1]}
        left = [message.version for message in unsaved if view.key_of(message) not in given]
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
    # Anything unsaved after that piece is from a run that overlaps this one.
    others = {m.version for m in view.unsaved if m.origin == FORMAT}.intersection(live[end:])
    kept = [version for version in live if version not in others]
    settle(batch, [*kept, *stored_once(view, new[::-1])], "Another run took its turn.")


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


@dataclass
class LedgerCapability(AbstractCapability[Any]):
    """Records a run in its conversation's session as it goes. Saving it then repeats nothing.

    `scope` owns the conversation, and a run in another's is refused. It defaults to the one that
    this task loaded it with, or else to that of the run whose tool began this one.
    `lease` is how many seconds a tool may take.
    """

    store: LedgerConversationStore
    _: KW_ONLY
    scope: str | None = None
    lease: float = 60
    _user: str | None = field(default=None, init=False, repr=False, compare=False)
    _attempt: int | None = field(default=None, init=False, repr=False, compare=False)

    @classmethod
    def get_serialization_name(cls) -> None:
        """No agent spec can name a ledger."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        own, (id, scope) = copy(self), LAST_LOADED.get()
        if own.scope is None:
            own.scope = scope if id == ctx.conversation_id else _CALLERS_SCOPE.get()
        return own

    async def before_run(self, ctx: RunContext[Any]) -> None:
        history = list(ctx.messages)

        def begin(view: View, batch: Batch) -> str | None:
            save.require_ours(view)
            if save.LABEL not in view.session.labels:
                batch.label([save.LABEL])
            drop_other_runs(view, batch, history)
            return view.session.user

        self._user = await self._write(ctx, begin)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        messages = list(ctx.messages)

        def begin(view: View, batch: Batch) -> int:
            catch_up(view, batch, messages, ctx.run_id)
            return batch.begin_model_call(FORMAT, request_of(request_context))

        self._attempt = await self._write(ctx, begin)
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        outcome = "replied" if response.parts else "empty"
        await self._end(
            ctx,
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
        await self._end(ctx, outcome="failed", failure=failure)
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
        token = _CALLERS_SCOPE.set(self._user)
        try:
            return await handler(args)
        finally:
            _CALLERS_SCOPE.reset(token)

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any
    ) -> Any:
        messages = list(ctx.messages)

        def begin(view: View, batch: Batch) -> None:
            catch_up(view, batch, messages, ctx.run_id)
            for open_call in first_of_each_id(batch.open_calls):
                if open_call.id == call_id(call):
                    start(batch, open_call, self.lease)

        await self._write(ctx, begin)
        return args

    async def after_run(
        self, ctx: RunContext[Any], *, result: AgentRunResult[Any]
    ) -> AgentRunResult[Any]:
        def end(view: View, batch: Batch) -> None:
            catch_up(view, batch, result.all_messages(), ctx.run_id)
            if isinstance(result.output, DeferredToolRequests):
                save.await_approval(batch, result.output, just_asked=True)

        await self._write(ctx, end)
        return result

    async def _end(self, ctx: RunContext[Any], **facts: Any) -> None:
        number, self._attempt = self._attempt, None
        if number is not None:
            await self._write(ctx, lambda _, batch: batch.end_model_call(number, **facts))

    async def _write(self, ctx: RunContext[Any], build: Callable[[View, Batch], R]) -> R:
        id, conversations = str(ctx.conversation_id), self.store._conversations
        return await in_thread(lambda: conversations.write(id, self.scope or self._user, build))
