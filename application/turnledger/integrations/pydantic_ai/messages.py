"""Pieces as ledger messages, and any ledger message as a piece.

A piece is one part of a request, or a response with all its parts. What is left of a message, such
as its instructions and metadata, is its envelope.
"""

import json
from collections.abc import Callable, Iterator, Reversible, Sequence
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any, Literal, TypeAlias

from pydantic import TypeAdapter
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ToolCallPart
from pydantic_core import PydanticSerializationError

from turnledger import (
    Block,
    InvalidMessage,
    Media,
    Message,
    Opaque,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from turnledger.extend import checked_text, original_of, with_original
from turnledger.integrations._shared import told

Json: TypeAlias = dict[str, Any]

_STANDARD_BASE64 = str.maketrans("-_", "+/")

FORMAT = "pydantic-ai"

_MEDIA: dict[str, Literal["image", "audio", "document"]] = {"image": "image", "audio": "audio"}
_OUTCOMES: dict[str, Literal["unknown", "denied"]] = {"interrupted": "unknown", "denied": "denied"}


def as_json(adapter: TypeAdapter[Any], value: object) -> Any:
    try:
        return json.loads(adapter.dump_json(value))
    except PydanticSerializationError:
        # It refuses a lone surrogate. Replace it as the ledger will, to match the stored copy.
        try:
            text = json.dumps(adapter.dump_python(value, mode="json"), ensure_ascii=False)
        except UnicodeEncodeError as error:
            raise InvalidMessage(
                "Pydantic cannot write a nested key that has a lone surrogate. Replace it first."
            ) from error
        return json.loads(checked_text(text, "message"))


def split(message: ModelMessage) -> tuple[Json, list[Json]]:
    (whole,) = as_json(ModelMessagesTypeAdapter, [message])
    parts = whole.pop("parts")
    for part in parts:
        _respell_files(part.get("content"))
    envelope = {name: value for name, value in whole.items() if value is not None}
    if message.kind == "request":
        return envelope, parts
    # With its time, a response is told apart from an earlier one that said the same.
    return envelope, [{"kind": "response", "timestamp": whole["timestamp"], "parts": parts}]


def join(envelope: Json, pieces: Sequence[Json]) -> Json:
    if envelope["kind"] == "request":
        return {**envelope, "parts": list(pieces)}
    return {**envelope, "parts": [part for piece in pieces for part in piece["parts"]]}


def grouped(pieces: Sequence[Json]) -> list[ModelMessage]:
    """Messages for pieces that have no envelope."""
    wholes: list[Json] = []
    for piece in pieces:
        if "part_kind" not in piece:
            wholes.append(piece)
        elif wholes and wholes[-1]["kind"] == "request":
            wholes[-1]["parts"].append(piece)
        else:
            wholes.append({"kind": "request", "parts": [piece]})
    return ModelMessagesTypeAdapter.validate_json(json.dumps(wholes))


def key_of(piece: Json) -> bytes:
    return sha256(json.dumps(piece, sort_keys=True).encode()).digest()


def is_summary(piece: Json | None) -> bool:
    parts = piece.get("parts", [piece]) if isinstance(piece, dict) else []
    return any(part.get("part_kind") == "compaction" for part in parts)


def call_id(call: ToolCallPart) -> str:
    """As the ledger stores it."""
    return checked_text(call.tool_call_id, "call id")


def is_file(item: object) -> bool:
    return (
        isinstance(item, dict)
        and item.get("kind") == "binary"
        and {"identifier", "vendor_metadata"} <= item.keys()
        and all(isinstance(item.get(name), str) for name in ("data", "media_type"))
    )


def _respell_files(content: Any) -> None:
    """Pydantic writes URL-safe base64 and reads either kind. Providers read only the other."""
    for item in content if isinstance(content, list) else [content]:
        if is_file(item):
            item["data"] = item["data"].translate(_STANDARD_BASE64)


def to_message(envelope: Json, piece: Json) -> Message:
    return with_original(_part(piece) if "part_kind" in piece else _reply(envelope, piece), piece)


def to_piece(
    message: Message, before: Callable[[Message], Reversible[Message]] = lambda _: ()
) -> Json:
    """What the host stored, or else the nearest thing, which is the same each time."""
    piece: Json | None = original_of(message)
    if piece is not None and message.origin == FORMAT:
        return piece
    if message.role == "assistant":
        piece = {"kind": "response", "parts": list(_reply_parts(message))}
    elif (result := message.result) and result.outcome != "late":
        calls = (call for earlier in reversed(before(message)) for call in earlier.tool_calls)
        piece = {
            "part_kind": "tool-return",
            "tool_name": next((call.name for call in calls if call.id == result.call_id), "erased"),
            "tool_call_id": result.call_id,
            "content": result.text,
            "outcome": _outcome(result),
        }
    else:
        kind = "system-prompt" if message.role == "system" else "user-prompt"
        piece = {"part_kind": kind, "content": told(message)}
    time = made_up_time(message.version, erased=message.erased)
    return split(grouped([piece | {"timestamp": time.isoformat()}])[0])[1][0]


def made_up_time(version: int, *, erased: bool) -> datetime:
    """Pieces are matched by their content, so without this all erased ones would be the same."""
    return datetime(1970, 1, 2 if erased else 1, tzinfo=UTC) + timedelta(microseconds=version)


def usage_of(counts: Json) -> Usage:
    read, written = counts.get("cache_read_tokens", 0), counts.get("cache_write_tokens", 0)
    uncached = max(counts.get("input_tokens", 0) - read - written, 0)
    return Usage(uncached, counts.get("output_tokens", 0), read, written)


def _part(part: Json) -> Message:
    kind, content = part["part_kind"], part.get("content")
    if kind in ("user-prompt", "system-prompt"):
        role: Literal["user", "system"] = "user" if kind == "user-prompt" else "system"
        return Message(role, tuple(_said(content)), origin=FORMAT)
    if part.get("tool_name") and part.get("tool_call_id") is not None:
        outcome = part.get("outcome", "failed")
        answer = part["tool_call_id"], tuple(_returned(content)), outcome != "success"
        return Message("tool", (ToolResult(*answer, _OUTCOMES.get(outcome)),), origin=FORMAT)
    if kind == "speech":
        return Message("user", (_opaque(part),), origin=FORMAT)
    if kind == "retry-feedback":
        return Message("context", (Text(_text(content)),), origin=FORMAT)
    # What a capability adds comes from the host, and opens no turn.
    return Message("context", (_opaque(part),), origin=FORMAT)


def _reply(envelope: Json, piece: Json) -> Message:
    blocks, usage = tuple(map(_block, piece["parts"])), usage_of(envelope.get("usage", {}))
    return Message("assistant", blocks, None, None, envelope.get("model_name"), usage, FORMAT)


def _block(part: Json) -> Block:
    kind, content = part["part_kind"], part.get("content")
    if kind == "text":
        return Text(part["content"])
    if kind == "thinking":
        return Reasoning(part["content"], part.get("signature"))
    if "args" in part and not kind.startswith("builtin"):
        arguments = "{}" if part["args"] is None else _text(part["args"])
        return ToolCall(part["tool_call_id"], part["tool_name"], arguments)
    return _file(part["content"]) if is_file(content) else _opaque(part)


def _said(content: Any) -> Iterator[Text | Media | Opaque]:
    for item in [content] if isinstance(content, str) else content:
        if isinstance(item, str):
            yield Text(item)
        elif is_file(item):
            yield _file(item)
        elif isinstance(item.get("url"), str):
            kind = _MEDIA.get(str(item.get("kind")).removesuffix("-url"), "document")
            yield Media(kind, item.get("media_type"), url=item["url"])
        else:
            yield Text(text) if isinstance(text := item.get("content"), str) else Opaque(item)


def _returned(content: Any) -> Iterator[Text | Media]:
    has_files = isinstance(content, list) and any(map(is_file, content))
    for item in content if has_files else [] if content is None else [content]:
        yield _file(item) if is_file(item) else Text(_text(item))


def _file(item: Json) -> Media:
    kind = _MEDIA.get(item["media_type"].partition("/")[0], "document")
    return Media(kind, item["media_type"], item["data"])


def _opaque(part: Json) -> Opaque:
    text = part.get("content") or part.get("transcript")
    return Opaque(part, text if isinstance(text, str) else "")


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _reply_parts(message: Message) -> Iterator[Json]:
    if message.text:
        yield {"part_kind": "text", "content": message.text}
    for call in message.tool_calls:
        made = {"tool_name": call.name, "args": call.arguments, "tool_call_id": call.id}
        yield {"part_kind": "tool-call", **made}


def _outcome(result: ToolResult) -> str:
    named = (theirs for theirs, ours in _OUTCOMES.items() if ours == result.outcome)
    return next(named, "failed" if result.is_error else "success")
