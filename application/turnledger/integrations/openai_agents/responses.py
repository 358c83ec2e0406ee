"""A response that the runner has not stored yet, and the call in it that a tool answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agents import (
    ApplyPatchTool,
    ComputerTool,
    LocalShellTool,
    RunContextWrapper,
    ShellTool,
    Tool,
)
from agents.tool_context import ToolContext
from msgspec.structs import replace

from turnledger import Message, OpenCall, Usage
from turnledger.extend import checked_text
from turnledger.integrations import _steps
from turnledger.integrations.openai_agents.items import Item, to_message

_LOCAL_TOOLS = {
    ShellTool: "shell",
    LocalShellTool: "local_shell",
    ComputerTool: "computer",
    ApplyPatchTool: "apply_patch",
}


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
        calls = _steps.first_of_each_id(calls)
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
