"""Pydantic AI's messages as JSON, cut into the pieces that become one ledger message each.

A piece is one part of a request, or a response with all its parts. What is left of a message, such
as its instructions and metadata, is its envelope.
"""

import json
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, TypeAlias

from pydantic import TypeAdapter
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ToolCallPart
from pydantic_core import PydanticSerializationError

from turnledger import InvalidMessage
from turnledger.extend import checked_text

Json: TypeAlias = dict[str, Any]

_STANDARD_BASE64 = str.maketrans("-_", "+/")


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
