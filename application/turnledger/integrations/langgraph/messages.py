"""LangChain's messages and other values, as the ledger's messages and as JSON.

An object whose only key starts with `$` is a tag. What JSON cannot hold goes to the serializer,
which alone decides what types may be loaded. Text is packed as the ledger will store it, with
U+FFFD for a lone surrogate, so that a value still equals its stored copy.
"""

import copy
import dataclasses
import json
import math
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any, Literal

from langchain_core import messages as lc
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send
from pydantic import BaseModel

from turnledger import (
    Block,
    Media,
    Message,
    NewerFormat,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from turnledger.extend import checked_text, original_of, with_original
from turnledger.integrations._shared import told

_DEEPEST = 40  # With its tags, this stays within the ledger's limit on nesting.

_CLASSES: dict[str, type[BaseMessage]] = {
    "human": lc.HumanMessage,
    "ai": lc.AIMessage,
    "system": lc.SystemMessage,
    "tool": lc.ToolMessage,
    "function": lc.FunctionMessage,
    "chat": lc.ChatMessage,
    "human chunk": lc.HumanMessageChunk,
    "ai chunk": lc.AIMessageChunk,
    "system chunk": lc.SystemMessageChunk,
    "tool chunk": lc.ToolMessageChunk,
    "function chunk": lc.FunctionMessageChunk,
    "chat chunk": lc.ChatMessageChunk,
    "base": BaseMessage,
}
_KINDS = {cls: kind for kind, cls in _CLASSES.items()}

ORIGIN = "langchain"

_SEALED_TEXT = "[encrypted]"

COLLECTIONS: dict[str, Any] = {"$set": set, "$frozenset": frozenset, "$deque": deque}

_MEDIA: dict[str, Literal["image", "document", "audio"]] = {
    "image": "image",
    "image_url": "image",
    "audio": "audio",
    "file": "document",
    "document": "document",
}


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
            case "$sealed":
                return self.unpack(unsealed({tag: body}, self.serde))
            case "$set" | "$frozenset" | "$deque":
                return COLLECTIONS[tag](self.unpack(body))
            case "$keyed":
                return {self.unpack(key): self.unpack(item) for key, item in body}
            case "$parts":
                return "".join(self.unpack(body))
            case "$object":
                return _with_fields(self.unpack(body[0]), self.unpack(body[1]))
        raise NewerFormat(f"A checkpoint holds a value tagged {tag!r}. Upgrade Turnledger.")


def sealed(
    packed: Any, serde: SerializerProtocol, call_ids: Iterable[str] = (), *, may_quote: bool = True
) -> Any:
    """A packed value, as the serializer hides it. The ids of the calls that it names stay plain.

    It ends in `false` if it can hold no copy of a message, for an eraser that cannot look inside.
    """
    kind, data = serde.dumps_typed(packed)
    return {"$sealed": [kind, b64encode(data).decode(), *(call_ids if may_quote else [False])]}


def unsealed(packed: Any, serde: SerializerProtocol) -> Any:
    match packed:
        case {"$sealed": [kind, data, *_]}:
            return serde.loads_typed((kind, b64decode(data)))
    return packed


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


def is_message(value: object) -> bool:
    return isinstance(value, BaseMessage) and not isinstance(value, lc.RemoveMessage)


def meant_by(item: object) -> BaseMessage | None:
    """The message that a reducer would make of a string, a pair or a dict."""
    if type(item) is str or isinstance(item, tuple | list | dict):
        with suppress(ValueError, TypeError, KeyError, AttributeError, NotImplementedError):
            return next(filter(is_message, lc.convert_to_messages([item])), None)
    return None


def same(one: BaseMessage, other: BaseMessage) -> bool:
    """LangChain's own `==` overlooks some ids, and is many times slower."""
    return type(one) is type(other) and equal(
        (vars(one), one.model_extra), (vars(other), other.model_extra)
    )


def describe(message: BaseMessage, serde: SerializerProtocol) -> list[Any]:
    """Its kind, its fields, and for a subclass a blank one, which the serializer may load."""
    cls, packer = type(message), Packer(serde)
    defaults = _defaults(cls)
    fields = {
        name: value
        for name, value in (vars(message) | (message.model_extra or {})).items()
        if name != "id" and not (name in defaults and equal(value, defaults[name]))
    }
    kind = next(_KINDS[base] for base in cls.__mro__ if base in _KINDS)
    subclass = [] if cls in _KINDS else [packer.serialized(cls.model_construct(content=""))]
    return [kind, packer.pack(fields), *subclass]


def restore(stored: Message, id: str | None, serde: SerializerProtocol) -> BaseMessage:
    if stored.erased:
        return _stand_in(stored, id)
    if (original := original_of(stored)) is None and stored.result:
        return _from_the_ledger(stored, stored.result, id)
    kind, fields, *subclass = Unpacker(serde).unpack(original)
    cls: Any = next((type(blank) for blank in subclass if is_message(blank)), _CLASSES[kind])
    defaults = {
        name: value.copy() if isinstance(value, dict | list) else value
        for name, value in _defaults(cls).items()
    }
    # Validators would bring back calls that a node had removed.
    message: BaseMessage = cls.model_construct(**defaults | fields | {"id": id})
    return message


def _from_the_ledger(stored: Message, result: ToolResult, id: str | None) -> BaseMessage:
    if result.outcome == "late":  # Its call has a result already.
        return lc.HumanMessage(told(stored), id=id)
    status = "error" if result.is_error else "success"
    return lc.ToolMessage(stored.text, id=id, tool_call_id=result.call_id, status=status)


def dict_for_erased(erased: Message, id: str | None) -> dict[str, Any]:
    stand_in: dict[str, Any] = lc.convert_to_openai_messages([_stand_in(erased, None)])[0]
    return stand_in | ({"id": id} if id else {})


def _stand_in(erased: Message, id: str | None) -> BaseMessage:
    """It keeps its place in a tool exchange, so that a model still accepts the conversation."""
    if result := erased.result:
        return lc.ToolMessage(erased.text, id=id, tool_call_id=result.call_id)
    if erased.role == "assistant":
        calls = [lc.ToolCall(name=call.name, args={}, id=call.id) for call in erased.tool_calls]
        return lc.AIMessage(erased.text, id=id, tool_calls=calls)
    return (lc.SystemMessage if erased.role == "system" else lc.HumanMessage)(erased.text, id=id)


@lru_cache(maxsize=256)
def _defaults(cls: type[BaseMessage]) -> dict[str, Any]:
    """Those that are the same in every process, and so need not be stored."""
    return {
        name: field.default_factory() if field.default_factory else field.default  # type: ignore[call-arg]
        for name, field in cls.model_fields.items()
        if field.default_factory in (dict, list)
        or field.default is None
        or (name in ("type", "status") and not field.is_required())
    }


_Role = Literal["system", "user", "assistant"]
_ROLES: dict[str, _Role] = {
    "ai": "assistant",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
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
            ToolCall(_text(call.get("id")) or "", call["name"], arguments_of(call["args"]))
            for call in message.tool_calls
        ]
        model = _text(message.response_metadata.get("model_name"))
        # An edit repeats the usage of the reply that it was made from.
        usage = None if is_edit else usage_of(message)
        made = Message("assistant", (*blocks, *calls), name, None, model, usage, ORIGIN)
    else:
        role = _ROLES.get(message.role if isinstance(message, lc.ChatMessage) else kind, "user")
        made = Message(role, shown, name, origin=ORIGIN)
    return with_original(made, described)


def sealed_message(made: Message, described: list[Any], serde: SerializerProtocol) -> Message:
    """Only its role, its usage and its calls' ids and names stay plain, so that it can hold."""
    hidden = (Text(_SEALED_TEXT),)
    calls = (ToolCall(call.id, call.name, "{}") for call in made.tool_calls)
    result = made.result and ToolResult(made.result.call_id, hidden, made.result.is_error)
    content: tuple[Block, ...] = (result,) if result else (*hidden, *calls)
    shell = Message(made.role, content, model=made.model, usage=made.usage, origin=ORIGIN)
    return with_original(shell, sealed(described, serde))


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


def arguments_of(args: object) -> str:
    text = json.dumps(args, ensure_ascii=False, separators=(",", ":"), default=str, skipkeys=True)
    return checked_text(text, "arguments")


def usage_of(message: lc.AIMessage) -> Usage | None:
    if not (used := message.usage_metadata):
        return None
    details = used.get("input_token_details") or {}
    read, written = details.get("cache_read") or 0, details.get("cache_creation") or 0
    counts = used["input_tokens"] - read - written, used["output_tokens"], read, written
    return Usage(*(max(count, 0) for count in counts))


def _text(value: object) -> str | None:
    return checked_text(value, "text") if isinstance(value, str) else None
