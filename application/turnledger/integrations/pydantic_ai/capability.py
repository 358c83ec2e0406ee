"""Records what a store hears of only after a run: each model call, and each tool before it runs."""

from collections.abc import Callable
from contextvars import ContextVar
from copy import copy
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any, Self, TypeVar

from pydantic_ai import AgentRunResult, DeferredToolRequests, RunContext, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapToolExecuteHandler
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models import ModelRequestContext

from turnledger import Failure
from turnledger.extend import Batch, in_thread
from turnledger.integrations._steps import first_of_each_id, start
from turnledger.integrations.pydantic_ai import recording, saving
from turnledger.integrations.pydantic_ai.messages import FORMAT, usage_of
from turnledger.integrations.pydantic_ai.pieces import call_id
from turnledger.integrations.pydantic_ai.reading import View
from turnledger.integrations.pydantic_ai.store import LAST_LOADED, LedgerConversationStore

R = TypeVar("R")

_CALLERS_SCOPE: ContextVar[str | None] = ContextVar("callers_scope", default=None)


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
            saving.require_ours(view)
            if saving.LABEL not in view.session.labels:
                batch.label([saving.LABEL])
            recording.drop_other_runs(view, batch, history)
            return view.session.user

        self._user = await self._write(ctx, begin)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        messages = list(ctx.messages)

        def begin(view: View, batch: Batch) -> int:
            recording.catch_up(view, batch, messages, ctx.run_id)
            return batch.begin_model_call(FORMAT, recording.request_of(request_context))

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
            recording.catch_up(view, batch, messages, ctx.run_id)
            for open_call in first_of_each_id(batch.open_calls):
                if open_call.id == call_id(call):
                    start(batch, open_call, self.lease)

        await self._write(ctx, begin)
        return args

    async def after_run(
        self, ctx: RunContext[Any], *, result: AgentRunResult[Any]
    ) -> AgentRunResult[Any]:
        def end(view: View, batch: Batch) -> None:
            recording.catch_up(view, batch, result.all_messages(), ctx.run_id)
            if isinstance(result.output, DeferredToolRequests):
                saving.await_approval(batch, result.output, just_asked=True)

        await self._write(ctx, end)
        return result

    async def _end(self, ctx: RunContext[Any], **facts: Any) -> None:
        number, self._attempt = self._attempt, None
        if number is not None:
            await self._write(ctx, lambda _, batch: batch.end_model_call(number, **facts))

    async def _write(self, ctx: RunContext[Any], build: Callable[[View, Batch], R]) -> R:
        id, conversations = str(ctx.conversation_id), self.store._conversations
        return await in_thread(lambda: conversations.write(id, self.scope or self._user, build))
