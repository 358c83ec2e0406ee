"""A model's response, which waits to be stored, and the call in it that a tool is about to run."""

import weakref
from dataclasses import dataclass
from operator import sub
from typing import Any

from agents import (
    Agent,
    ApplyPatchTool,
    ComputerTool,
    LocalShellTool,
    ModelResponse,
    RunContextWrapper,
    ShellTool,
    Tool,
)
from agents.tool_context import ToolContext
from msgspec.structs import astuple, replace

from turnledger import Message, OpenCall, Usage
from turnledger.extend import checked_text
from turnledger.integrations.openai_agents.messages import Item, to_message

_LOCAL_TOOLS = {
    ShellTool: "shell",
    LocalShellTool: "local_shell",
    ComputerTool: "computer",
    ApplyPatchTool: "apply_patch",
}


@dataclass(eq=False)
class Response:
    items: list[Item]
    usage: Usage
    model: str | None

    def messages(self, items: list[Item]) -> list[Message]:
        # On a later item, usage would read as the start of a new response, and cut off reasoning.
        first, *others = map(to_message, items)
        return [replace(first, usage=self.usage, model=self.model), *others]


class Intent:
    """A tool that is about to run. For its built-in tools the SDK does not say which call it is."""

    def __init__(self, context: RunContextWrapper[Any], tool: Tool) -> None:
        self._context = context if isinstance(context, ToolContext) else None
        self._name = next((n for cls, n in _LOCAL_TOOLS.items() if isinstance(tool, cls)), None)

    def call_id(self, response: Response | None, calls: list[OpenCall], taken: set[str]) -> str:
        """Calls of one built-in tool run in order, so it is the first that has not been `taken`."""
        if self._context:
            return checked_text(self._context.tool_call_id, "call id")
        items = filter(self._is_call, response.items if response else ())
        ids = [checked_text(item["call_id"], "call id") for item in items]
        ids = ids or [call.id for call in calls if call.name == self._name]
        ids = [id for id in ids if id not in taken]
        return ids[0] if ids else ""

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


class Meter:
    """How much of a run's usage is recorded. Without hooks, its running total is all there is."""

    def __init__(self, recorded: Usage) -> None:
        self.recorded = recorded

    @classmethod
    def of(cls, context: RunContextWrapper[Any]) -> "Meter":
        """What a run has used before any session hears of it was recorded before its pause."""
        if (key := id(context.usage)) not in _meters:
            _meters[key] = cls(usage_of(context))
            weakref.finalize(context.usage, _meters.pop, key, None)
        return _meters[key]

    def charge(self, context: RunContextWrapper[Any], messages: list[Message]) -> list[Message]:
        """Put all that is new on the first reply among these, if there is one."""
        total = usage_of(context)
        new = Usage(*map(sub, astuple(total), astuple(self.recorded)))
        for index, message in enumerate(messages if new.total > 0 else ()):
            if message.role == "assistant":
                self.recorded = total
                return [*messages[:index], replace(message, usage=new), *messages[index + 1 :]]
        return messages


_meters: dict[int, Meter] = {}


def usage_of(source: ModelResponse | RunContextWrapper[Any]) -> Usage:
    usage = source.usage
    read = usage.input_tokens_details.cached_tokens or 0
    written = getattr(usage.input_tokens_details, "cache_write_tokens", 0) or 0
    return Usage(max(usage.input_tokens - read - written, 0), usage.output_tokens, read, written)


def model_of(agent: Agent[Any]) -> str | None:
    name = getattr(agent.model, "model", agent.model)
    return name if isinstance(name, str) else None
