"""The SDK's items as messages, one each, and any message as items."""

import json
from contextlib import suppress
from typing import Any, TypeAlias

from turnledger import InvalidMessage, Media, Message, Opaque, Text, ToolCall, ToolResult
from turnledger.extend import original_of, with_original
from turnledger.integrations._wording import told

Item: TypeAlias = Any

FORMAT = "openai-agents"
# To the Responses format these are opaque. The SDK runs them locally, so here they are calls.
_LOCAL_TOOLS = ("shell", "local_shell", "computer", "apply_patch")


def to_message(item: Item) -> Message:
    return with_original(_read(item), item)


def to_items(message: Message) -> list[Item]:
    """What the host stored, or else the nearest thing that its model can be sent."""
    if (original := original_of(message)) is not None:
        return [original]
    result = message.result
    if result and result.outcome != "late":
        return [{"type": "function_call_output", "call_id": result.call_id, "output": result.text}]
    calls = [
        {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
        for c in message.tool_calls
    ]
    if (calls and message.erased) or not (content := _content(message)):
        return calls
    role = message.role if message.role in ("system", "assistant") else "user"
    return [{"role": role, "content": content}, *calls]


def _read(item: Item) -> Message:
    if not isinstance(item, dict):
        return Message("assistant", (Opaque({"item": item}),), origin=FORMAT)
    tool, _, ending = str(item.get("type")).partition("_call")
    if tool in _LOCAL_TOOLS and isinstance(call_id := item.get("call_id", item.get("id")), str):
        return _result(call_id, item.get("output")) if ending else _call(call_id, tool, item)
    with suppress(InvalidMessage):
        return Message.parse("openai-responses", [item])[0]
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


def _content(message: Message) -> str | list[Item]:
    urls = [
        block.url or f"data:{block.media_type};base64,{block.data}"
        for block in message.content
        if isinstance(block, Media) and block.kind == "image" and message.role == "user"
    ]
    if not urls:
        return told(message)
    images = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in urls]
    return [{"type": "input_text", "text": told(message)}, *images]
