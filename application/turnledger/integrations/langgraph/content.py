"""The ledger's message for a LangChain message: what is searched, shown and rendered."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from langchain_core import messages as lc
from langchain_core.messages import BaseMessage

from turnledger import Media, Message, Reasoning, Text, ToolCall, ToolResult, Usage
from turnledger.extend import checked_text, with_original

ORIGIN = "langchain"

_Role = Literal["system", "user", "assistant"]
_ROLES: dict[str, _Role] = {
    "ai": "assistant",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
}
_MEDIA: dict[str, Literal["image", "document", "audio"]] = {
    "image": "image",
    "image_url": "image",
    "audio": "audio",
    "file": "document",
    "document": "document",
}


def ledger_message(message: BaseMessage, described: list[Any], *, is_edit: bool) -> Message:
    """Blocks that no other provider could use are kept in the original alone."""
    kind = described[0].removesuffix(" chunk")
    blocks = list(_blocks(message.content))
    shown = tuple(block for block in blocks if not isinstance(block, Reasoning))
    name = _text(message.name)
    if kind in ("tool", "function"):
        call_id = _text(getattr(message, "tool_call_id", name)) or ""
        result = ToolResult(call_id, shown, getattr(message, "status", None) == "error")
        made = Message("tool", (result,), name, origin=ORIGIN)
    elif isinstance(message, lc.AIMessage):
        calls = [
            ToolCall(_text(call.get("id")) or "", call["name"], _arguments(call["args"]))
            for call in message.tool_calls
        ]
        model = _text(message.response_metadata.get("model_name"))
        # An edit repeats the usage of the reply that it was made from.
        usage = None if is_edit else _usage(message)
        made = Message("assistant", (*blocks, *calls), name, None, model, usage, ORIGIN)
    else:
        role = _ROLES.get(message.role if isinstance(message, lc.ChatMessage) else kind, "user")
        made = Message(role, shown, name, origin=ORIGIN)
    return with_original(made, described)


def joined_text(message: Message) -> str:
    """What LangChain's `text` gives: unlike the ledger's, it has nothing between the blocks."""
    blocks = message.result.content if message.result else message.content
    return "".join(block.text for block in blocks if isinstance(block, Text))


def _blocks(content: Any) -> Iterator[Text | Media | Reasoning]:
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                if text:
                    yield Text(checked_text(text, "text"))
            case {"thinking": str(text)} | {"type": "reasoning", "reasoning": str(text)}:
                yield Reasoning(text)
            case {"type": str(kind)} if kind in _MEDIA:
                yield from _media(_MEDIA[kind], part)


def _media(kind: Literal["image", "document", "audio"], part: dict[str, Any]) -> Iterator[Media]:
    """It may be in LangChain's own form, OpenAI's or Anthropic's."""
    inner = part.get("source") or part.get(part["type"]) or part
    fields = inner if isinstance(inner, dict) else {"url": inner}
    url, data = _text(fields.get("url") or fields.get("file_data")), _text(fields.get("base64"))
    if "base64" in (fields.get("type"), fields.get("source_type")):
        data = _text(fields.get("data"))
    media_type = _text(fields.get("mime_type") or fields.get("media_type"))
    if url and url.startswith("data:") and ";base64," in url:
        (media_type, data), url = url.removeprefix("data:").split(";base64,", 1), None
    if url or data:
        yield Media(kind, media_type, data, url, _text(fields.get("filename")))


def _arguments(args: object) -> str:
    text = json.dumps(args, ensure_ascii=False, separators=(",", ":"), default=str, skipkeys=True)
    return checked_text(text, "arguments")


def _usage(message: lc.AIMessage) -> Usage | None:
    if not (used := message.usage_metadata):
        return None
    details = used.get("input_token_details") or {}
    read, written = details.get("cache_read") or 0, details.get("cache_creation") or 0
    counts = used["input_tokens"] - read - written, used["output_tokens"], read, written
    return Usage(*(max(count, 0) for count in counts))


def _text(value: object) -> str | None:
    return checked_text(value, "text") if isinstance(value, str) else None
