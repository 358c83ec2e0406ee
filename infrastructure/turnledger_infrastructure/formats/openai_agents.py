"""An item of the OpenAI Agents SDK as a message, which keeps the item itself."""

import json
from contextlib import suppress
from typing import Any, TypeAlias

from turnledger_domain.blocks import Media, Opaque, Text, ToolCall, ToolResult
from turnledger_domain.errors import InvalidMessage
from turnledger_domain.messages import Message
from turnledger_domain.originals import with_original
from turnledger_infrastructure import formats

Item: TypeAlias = Any

FORMAT = "openai-agents"
# To the Responses format these are opaque. The SDK runs them locally, so here they are calls.
_LOCAL_TOOLS = ("shell", "local_shell", "computer", "apply_patch")


def to_message(item: Item) -> Message:
    return with_original(_read(item), item)


def _read(item: Item) -> Message:
    if not isinstance(item, dict):
        return Message("assistant", (Opaque({"item": item}),), origin=FORMAT)
    tool, _, ending = str(item.get("type")).partition("_call")
    if tool in _LOCAL_TOOLS and isinstance(call_id := item.get("call_id", item.get("id")), str):
        return _result(call_id, item.get("output")) if ending else _call(call_id, tool, item)
    with suppress(InvalidMessage):
        return formats.read("openai-responses", [item])[0]
    return Message("assistant", (Opaque(item),), origin=FORMAT)


def _call(call_id: str, tool: str, item: Item) -> Message:
    asked = item.get("action") or item.get("operation") or {"actions": item.get("actions")}
    return Message("assistant", (ToolCall(call_id, tool, _text(asked)),), origin=FORMAT)


def _result(call_id: str, output: Any) -> Message:
    url = output.get("image_url") if isinstance(output, dict) else None
    shown = Media("image", url=url) if isinstance(url, str) else Text(_text(output))
    return Message("tool", (ToolResult(call_id, (shown,)),), origin=FORMAT)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
