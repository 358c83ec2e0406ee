"""Records what the SDK never tells a session: each model call, and each tool before it runs."""

from collections import deque
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from agents import (
    Agent,
    ModelResponse,
    RunContextWrapper,
    RunHooks,
    Tool,
)

from turnledger import SessionHandle, Usage
from turnledger.extend import Batch, in_thread
from turnledger.integrations import _steps
from turnledger.integrations._link import Link
from turnledger.integrations.openai_agents import history
from turnledger.integrations.openai_agents.items import FORMAT, Item, to_items
from turnledger.integrations.openai_agents.responses import Intent, Response, as_stored

_CONCURRENT_RUNS = 16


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
                versions = history.record_ahead(session, batch, intent.messages(response))
                if response:
                    response.versions = versions
            if call := intent.among(batch.open_calls):
                _steps.start(batch, call, self._lease)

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
