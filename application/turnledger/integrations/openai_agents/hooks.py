"""Records what the SDK never tells a session: each model call, and each tool before it runs."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from agents import (
    Agent,
    ApplyPatchTool,
    ComputerTool,
    LocalShellTool,
    ModelResponse,
    RunContextWrapper,
    RunHooks,
    ShellTool,
    Tool,
)
from agents.tool_context import ToolContext
from msgspec.structs import replace

from turnledger import Message, OpenCall, SessionHandle, Usage
from turnledger.extend import Batch, checked_text, in_thread
from turnledger.integrations import _shared
from turnledger.integrations._shared import Link
from turnledger.integrations.openai_agents import live_context
from turnledger.integrations.openai_agents.messages import FORMAT, Item, to_items, to_message

_LOCAL_TOOLS = {
    ShellTool: "shell",
    LocalShellTool: "local_shell",
    ComputerTool: "computer",
    ApplyPatchTool: "apply_patch",
}

_CONCURRENT_RUNS = 16


@dataclass(eq=False)
class Response:
    """`versions` is where the hooks recorded it, if one of its tools has started."""

    items: list[Item]
    usage: Usage
    model: str | None
    versions: Sequence[int] = ()

    def messages(self, items: list[Item]) -> list[Message]:
        # On a later item, usage would read as the start of a new response, and cut off reasoning.
        first, *others = map(to_message, items)
        return [replace(first, usage=self.usage, model=self.model), *others]


class Intent:
    """A tool that is about to run. For its built-in tools the SDK does not say which call it is."""

    def __init__(self, context: RunContextWrapper[Any], tool: Tool) -> None:
        self._context = context if isinstance(context, ToolContext) else None
        self._name = next((n for cls, n in _LOCAL_TOOLS.items() if isinstance(tool, cls)), None)

    def among(self, calls: list[OpenCall]) -> OpenCall | None:
        calls = _shared.first_of_each_id(calls)
        if self._context:
            id = checked_text(self._context.tool_call_id, "call id")
            return next((call for call in calls if call.id == id), None)
        named = sorted((c for c in calls if c.name == self._name), key=lambda c: bool(c.started_at))
        return named[0] if named else None

    def response(self, responses: list[Response]) -> Response | None:
        return next((r for r in responses if any(map(self._is_call, r.items))), None)

    def messages(self, response: Response | None) -> list[Message]:
        config = self._context and self._context.run_config
        omit_ids = bool(config and config.reasoning_item_id_policy == "omit")
        if response:
            return response.messages([as_stored(item, omit_ids) for item in response.items])
        # A run that was resumed in another process has only the call itself.
        if self._context and self._context.tool_call:
            call = self._context.tool_call.model_dump(exclude_unset=True, by_alias=True)
            return [to_message(as_stored(call, omit_ids))]
        return []

    def _is_call(self, item: Item) -> bool:
        if self._context:
            return bool(item.get("call_id") == self._context.tool_call_id)
        return bool(item.get("type") == f"{self._name}_call")


def as_stored(item: Item, omit_ids: bool) -> Item:
    """As the runner will spell it when it adds it."""
    left_out = {"status"} if item.get("status") is None else set()
    if omit_ids and item.get("type") == "reasoning":
        left_out.add("id")
    return {key: value for key, value in item.items() if key not in left_out}


class LedgerHooks(RunHooks[Any]):
    def __init__(self, link: Link, user: str | None, lease: float) -> None:
        self._link, self._user, self._lease = link, user, lease
        self._attempts: WeakKeyDictionary[RunContextWrapper[Any], int] = WeakKeyDictionary()
        self._postponed: WeakKeyDictionary[RunContextWrapper[Any], Item] = WeakKeyDictionary()
        self.input_is_due = False
        self._unstored: deque[Response] = deque(maxlen=_CONCURRENT_RUNS)

    async def on_llm_start(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[Item],
    ) -> None:
        request: dict[str, Any] = {"instructions": system_prompt, "input": list(input_items)}

        def begin() -> None:
            # A streamed run stores its input just after this hook, and before it calls the model.
            # Recorded now, that input would be a copy that erasing the message does not reach.
            if self.input_is_due and input_items and input_items[-1:] != self._last_item():
                self._postponed[context] = request
            else:
                self._begin(context, request)

        await in_thread(begin)

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse
    ) -> None:
        # The response waits here, not in the log: a guardrail may yet keep it out of the session.
        reply = Response(response.to_input_items(), _usage(response), _model(agent))
        self._unstored.appendleft(reply)
        if request := self._postponed.pop(context, None):
            await in_thread(lambda: self._begin(context, request))
        if (number := self._attempts.pop(context, None)) is None:
            return

        def end(_: SessionHandle, batch: Batch) -> None:
            batch.end_model_call(
                number,
                outcome="replied" if reply.items else "empty",
                usage=reply.usage,
                model=reply.model,
                response_id=response.response_id,
            )

        await in_thread(lambda: self._link.write(end, user=self._user))

    async def on_tool_start(
        self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool
    ) -> None:
        intent = Intent(context, tool)
        response = intent.response(list(self._unstored))

        def start(session: SessionHandle, batch: Batch) -> None:
            if intent.among(batch.open_calls) is None:
                versions = live_context.record_ahead(session, batch, intent.messages(response))
                if response:
                    response.versions = versions
            if call := intent.among(batch.open_calls):
                _shared.start(batch, call, self._lease)

        await in_thread(lambda: self._link.write(start, user=self._user))

    def input_was_stored(self) -> None:
        self.input_is_due = False
        for context in list(self._postponed):
            if request := self._postponed.pop(context, None):
                self._begin(context, request)

    def _begin(self, context: RunContextWrapper[Any], request: Item) -> None:
        self._attempts[context] = self._link.write(
            lambda _, batch: batch.begin_model_call(FORMAT, request), user=self._user
        )

    def _last_item(self) -> list[Item]:
        with self._link.current(user=self._user) as session:
            live = session.context() if session else []
        return to_items(live[-1])[-1:] if live else []

    def take_response(self, items: list[Item]) -> Response | None:
        """The response that the host is storing with these items, if the hooks saw it."""
        for response in list(self._unstored):
            if response.items and as_stored(response.items[0], False) == items[0]:
                with suppress(ValueError):  # Another thread may have taken it.
                    self._unstored.remove(response)
                return response
        return None


def _usage(response: ModelResponse) -> Usage:
    usage = response.usage
    read = usage.input_tokens_details.cached_tokens or 0
    written = getattr(usage.input_tokens_details, "cache_write_tokens", 0) or 0
    return Usage(max(usage.input_tokens - read - written, 0), usage.output_tokens, read, written)


def _model(agent: Agent[Any]) -> str | None:
    name = getattr(agent.model, "model", agent.model)
    return name if isinstance(name, str) else None
