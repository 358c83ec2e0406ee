"""Hears what the SDK never tells a session: each model call, and each tool before it runs."""

from collections.abc import Callable
from functools import cache
from typing import Any

from agents import Agent, AgentsException, ModelResponse, RunContextWrapper, RunHooks, Tool
from agents.tool_context import ToolContext

from turnledger import LedgerError
from turnledger.extend import in_thread
from turnledger.integrations.openai_agents.messages import Item
from turnledger.integrations.openai_agents.recorder import Recorder

Context = RunContextWrapper[Any]


class LedgerHooks(RunHooks[Any]):
    """`recorder_of` blocks, and gives None if the run is recorded already. `host` is told too."""

    def __init__(
        self, recorder_of: Callable[[Context], Recorder | None], host: RunHooks[Any] | None = None
    ) -> None:
        self._recorder_of, self._host = recorder_of, host or RunHooks[Any]()

    async def on_llm_start(
        self,
        context: Context,
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[Item],
    ) -> None:
        await self._host.on_llm_start(context, agent, system_prompt, input_items)
        items, nested = list(input_items), isinstance(context, ToolContext)
        await self._tell(context, lambda r: r.model_starts(system_prompt, items, nested=nested))

    async def on_llm_end(
        self, context: Context, agent: Agent[Any], response: ModelResponse
    ) -> None:
        await self._tell(context, lambda recorder: recorder.model_ended(agent, response))
        await self._host.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Context, agent: Agent[Any], tool: Tool) -> None:
        # The host's hook goes first: if it raises, the tool has not started.
        await self._host.on_tool_start(context, agent, tool)
        try:
            await self._tell(context, lambda recorder: recorder.tool_starts(context, tool))
        except LedgerError as error:
            kind: Any = type(error)
            error.__class__ = _passed_on(kind)
            raise

    async def on_tool_end(self, *arguments: Any, **named: Any) -> None:
        await self._host.on_tool_end(*arguments, **named)

    async def on_agent_start(self, *arguments: Any, **named: Any) -> None:
        await self._host.on_agent_start(*arguments, **named)

    async def on_agent_end(self, *arguments: Any, **named: Any) -> None:
        await self._host.on_agent_end(*arguments, **named)

    async def on_handoff(self, *arguments: Any, **named: Any) -> None:
        await self._host.on_handoff(*arguments, **named)

    async def _tell(self, context: Context, tell: Callable[[Recorder], object]) -> None:
        await in_thread(lambda: (recorder := self._recorder_of(context)) and tell(recorder))


@cache
def _passed_on(kind: Any) -> Any:
    """The SDK turns any error around a tool into a `UserError`, unless it is one of its own."""

    def reduce(error: LedgerError) -> tuple[Any, ...]:
        revive, (_, arguments), state = kind.__reduce__(error)
        return revive, (kind, arguments), {k: v for k, v in state.items() if k != "run_data"}

    members = {"__module__": kind.__module__, "__reduce__": reduce, "run_data": None}
    return type(kind.__name__, (kind, AgentsException), members)
