"""The check that every message passes on its way in, from a host or a foreign history."""

from datetime import datetime
from typing import Any

import msgspec

from turnledger_domain.blocks import Reasoning, ToolCall, ToolResult
from turnledger_domain.errors import InvalidMessage
from turnledger_domain.messages import Message
from turnledger_domain.values import checked_time, clean_json, refuse_oversized

_JSON_FIELDS = frozenset({"extra", "shape", "value"})
_SET_BY_THE_LEDGER = frozenset({"misfit", "erased", "clipped", "version", "session_id"})


def admit(message: object) -> Message:
    """Return a clean, well-typed copy of the message, without the fields that the ledger sets."""
    if not isinstance(message, Message):
        hint = "Pass each as its own argument" if isinstance(message, list | tuple) else None
        raise InvalidMessage(
            f"Expected a Message, not {type(message).__name__}. "
            f"{hint or 'Build one with Message.user(text) or Message.parse(format, value)'}."
        )
    try:
        admitted = msgspec.convert(_plain(message), Message)
    except (msgspec.ValidationError, RecursionError) as error:
        raise InvalidMessage(f"The message is malformed: {error}.") from None
    _check_blocks(admitted)
    refuse_oversized(admitted, "A message")
    return admitted


def _plain(value: Any) -> Any:
    # Structs do not check their fields' types when built, and msgspec would write bytes as
    # base64 and NaN as null without a word.
    if isinstance(value, msgspec.Struct):
        fields = {
            name: clean_json(item) if name in _JSON_FIELDS else _plain(item)
            for name in value.__struct_fields__
            if (item := getattr(value, name)) is not None and name not in _SET_BY_THE_LEDGER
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
    if message.usage and not all(0 <= n < 2**40 for n in msgspec.structs.astuple(message.usage)):
        raise InvalidMessage(f"These are not token counts: {message.usage}.")
