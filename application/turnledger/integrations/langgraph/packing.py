"""Any value of a graph's state as JSON, and back.

An object whose only key starts with `$` is a tag. What JSON cannot hold goes to the serializer,
which alone decides what types may be loaded. Text is packed as the ledger will store it, with
U+FFFD for a lone surrogate, so that a value still equals its stored copy.
"""

import copy
import dataclasses
import math
from base64 import b64decode, b64encode
from collections.abc import Iterable
from enum import Enum
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send
from pydantic import BaseModel

from turnledger import NewerFormat
from turnledger.extend import checked_text

_DEEPEST = 40  # With its tags, this stays within the ledger's limit on nesting.


class Packer:
    """Subclasses turn some values into references, and count them in `references`."""

    def __init__(self, serde: SerializerProtocol) -> None:
        self.serde = serde
        self.references = 0

    def pack(self, value: Any, depth: int = 0) -> Any:
        if value is None or type(value) is bool:
            return value
        if (type(value) is int and abs(value) < 2**63) or (
            type(value) is float and math.isfinite(value)
        ):
            return value
        if depth > _DEEPEST or isinstance(value, Enum):
            return self.serialized(value)
        if isinstance(value, str):
            return checked_text(value, "text")
        if isinstance(value, list) or type(value) is tuple:
            return [self.pack(item, depth + 1) for item in value]
        if isinstance(value, dict):
            if all(type(key) is str and not key.startswith("$") for key in value):
                return {_key(k): self.pack(item, depth + 1) for k, item in value.items()}
            if all(type(key) in (str, int) for key in value):
                return {"$pairs": [[_key(k), self.pack(v, depth + 1)] for k, v in value.items()]}
        return self.other(value, depth)

    def other(self, value: Any, depth: int) -> Any:
        return self.serialized(value)

    def serialized(self, value: Any) -> Any:
        kind, data = self.serde.dumps_typed(value)
        return {"$serialized": [kind, b64encode(data).decode()]}

    def opened(self, value: Any, depth: int) -> Any:
        """Serialize an object without the fields that hold references, and pack those beside it."""
        fields = {}
        for name in _field_names(value):
            before = self.references
            try:
                packed = self.pack(getattr(value, name), depth + 1)
            except TypeError:  # The object may know how to dump a field that cannot go alone.
                continue
            if self.references > before or isinstance(value, Send):
                fields[name] = packed
        if not fields:
            return self.serialized(value)
        shell = _with_fields(value, {name: _emptied(getattr(value, name)) for name in fields})
        # A validator may refuse the emptied fields. A copy is then better than a changed value.
        if not self._survives(shell) and self._survives(value):
            return self.serialized(value)
        return {"$object": [self.serialized(shell), fields]}

    def _survives(self, value: Any) -> bool:
        return equal(self.serde.loads_typed(self.serde.dumps_typed(value)), value)


class Unpacker:
    def __init__(self, serde: SerializerProtocol) -> None:
        self.serde = serde

    def unpack(self, packed: Any) -> Any:
        if isinstance(packed, list):
            return [self.unpack(item) for item in packed]
        if not isinstance(packed, dict):
            return packed
        if len(packed) == 1 and (tag := next(iter(packed))).startswith("$"):
            return self.tagged(tag, packed[tag])
        return {key: self.unpack(item) for key, item in packed.items()}

    def tagged(self, tag: str, body: Any) -> Any:
        match tag:
            case "$pairs":
                return {key: self.unpack(item) for key, item in body}
            case "$serialized":
                return self.serde.loads_typed((body[0], b64decode(body[1])))
            case "$object":
                return _with_fields(self.unpack(body[0]), self.unpack(body[1]))
        raise NewerFormat(f"A checkpoint holds a value tagged {tag!r}. Upgrade Turnledger.")


def equal(one: object, other: object) -> bool:
    try:
        return bool(one == other)
    except (ValueError, TypeError, RuntimeError):  # Arrays and tensors refuse to say.
        return False


def _key(key: str | int) -> str | int:
    return checked_text(key, "key") if isinstance(key, str) else key


def _field_names(value: Any) -> Iterable[str]:
    if isinstance(value, Send):
        return ["arg"]
    if isinstance(value, BaseModel):
        return [name for name, field in type(value).model_fields.items() if not field.exclude]
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    return getattr(value, "_fields", ()) if isinstance(value, tuple) else ()


def _emptied(value: object) -> object:
    return next((kind() for kind in (list, dict, str) if isinstance(value, kind)), None)


def _with_fields(value: Any, fields: dict[str, Any]) -> Any:
    if isinstance(value, dict):  # The serializer gives the fields of a type that it may not load.
        return value | fields
    if isinstance(value, tuple):
        return type(value)(**dict(zip(_field_names(value), value, strict=True)) | fields)
    changed = copy.copy(value)
    for name in fields.keys() & set(_field_names(value)):
        object.__setattr__(changed, name, fields[name])
    return changed
