"""The check that every message passes on its way in, from a host or a foreign history."""

from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import astuple

from turnledger_domain.blocks import Block, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.briefing import sources_in
from turnledger_domain.errors import InvalidMessage
from turnledger_domain.messages import Message, Quoting
from turnledger_domain.values import (
    MAX_BYTES,
    checked_time,
    clean_json,
    clean_text,
    refuse_oversized,
)

_JSON_FIELDS = frozenset({"extra", "shape", "value"})
_SET_BY_THE_LEDGER = frozenset({"misfit", "erased", "clipped", "version", "session_id", "quotes"})
_SPEAKERS = frozenset({"system", "user", "context", "assistant"})
_SHORT = MAX_BYTES // 32  # Three such texts fit, even if JSON spends six bytes on each character.


def admit(message: object) -> Message:
    """Return the message clean and well typed, sharing nothing that can change, and
    without the fields that the ledger sets."""
    if not isinstance(message, Message):
        hint = "Pass each as its own argument" if isinstance(message, list | tuple) else None
        raise InvalidMessage(
            f"Expected a Message, not {type(message).__name__}. "
            f"{hint or 'Build one with Message.user(text) or Message.parse(format, value)'}."
        )
    if simple := _simple(message):
        return simple
    try:
        admitted = msgspec.convert(_plain(message), Message)
    except (msgspec.ValidationError, RecursionError) as error:
        raise InvalidMessage(f"The message is malformed: {error}.") from None
    _check_blocks(admitted)
    refuse_oversized(admitted, "A message")
    quotes = message.quotes if isinstance(message, Quoting) else sources_in(message.content)
    is_copy = bool(message.version) or (isinstance(message, Quoting) and message.is_copy)
    is_copy = is_copy and bool(admitted.usage or admitted.tool_calls)
    if not (quotes or is_copy):
        return admitted
    return Quoting(*astuple(admitted), quotes, is_copy)  # type: ignore[call-arg]


def _simple(message: Message) -> Message | None:
    """Most messages are a role and one block of clean text. Those need no walk and no copy."""
    role, content = message.role, message.content
    if type(role) is not str or type(content) is not tuple or len(content) != 1:
        return None
    block = content[0]
    if type(block) is ToolCall:
        sound = role == "assistant" and _is_bare(block, block.id, block.name, block.arguments)
    elif type(block) is ToolResult:
        sound = (
            role == "tool"
            and block.is_error is False
            and block.outcome is None
            and _is_bare(block, block.call_id)
            and type(block.content) is tuple
            and len(block.content) == 1
            and _is_text(block.content[0])
        )
    else:
        sound = role in _SPEAKERS and _is_text(block)
    return simple if sound and (simple := Message(role, content)) == message else None


def _is_text(block: object) -> bool:
    return type(block) is Text and _is_bare(block, block.text)


def _is_bare(block: Block, *texts: object) -> bool:
    for text in texts:
        if type(text) is not str or len(text) > _SHORT or clean_text(text) is not text:
            return False
    return block.extra is None and block.shape is None


def _plain(value: Any) -> Any:
    # Structs do not check their fields' types when built, and msgspec would write bytes as
    # base64 and NaN as null without a word.
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, msgspec.Struct):
        fields = {
            name: clean_json(item) if name in _JSON_FIELDS else _plain(item)
            for name, item in zip(value.__struct_fields__, astuple(value), strict=True)
            if item is not None and name not in _SET_BY_THE_LEDGER
        }
        if tag := value.__struct_config__.tag:
            fields["type"] = tag
        return fields
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, datetime):
        return checked_time(value, "sent_at")
    return clean_json(value)


def _check_blocks(message: Message) -> None:
    if message.role == "tool":
        if len(message.content) != 1 or message.result is None:
            raise InvalidMessage("A tool message holds one result. Use Message.tool_result.")
        return
    for block in message.content:
        if isinstance(block, ToolResult):
            raise InvalidMessage(f"A {message.role} message cannot hold a tool result.")
        if isinstance(block, ToolCall | Reasoning) and message.role != "assistant":
            raise InvalidMessage(f"A {message.role} message cannot hold a tool call or reasoning.")
    if message.usage and not all(0 <= n < 2**40 for n in astuple(message.usage)):
        raise InvalidMessage(f"These are not token counts: {message.usage}.")
