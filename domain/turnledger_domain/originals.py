"""Keeps a host's own JSON on the message that was made from it, without a second copy of the text.

The message's `shape` holds the JSON with a hole wherever the message has the same thing. A hole is
its place in the JSON and the place in `content` to fill it from. With a third entry, the filling is
parsed as JSON (`json`), or follows what was left in place (`tail`), such as a data URL's prefix.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

import msgspec

from turnledger_domain.blocks import Block, ToolResult
from turnledger_domain.messages import Message
from turnledger_domain.values import clean_json, copy_json

_Place: TypeAlias = list[str | int]
_KEY = "original"
_encode = msgspec.json.encode
_FIELDS = ("text", "arguments", "data", "url", "signature", "encrypted", "value")


def with_original(message: Message, value: object) -> Message:
    """The message, carrying the JSON value that it was made from. The two are erased together."""
    holes: list[list[Any]] = []
    frame = _hollowed(clean_json(value), [], list(_fillings(message.content, [])), holes)
    return msgspec.structs.replace(message, shape={**(message.shape or {}), _KEY: [frame, *holes]})


def original_of(message: Message) -> Any:
    """A fresh copy of what `with_original` kept. None if it kept nothing that still applies."""
    if message.clipped or not message.shape or not (kept := message.shape.get(_KEY)):
        return None
    try:
        root = [copy_json(kept[0])]
        for hole in kept[1:]:
            holder: Any = root
            last, filling = 0, _at(message.content, hole[1])
            for step in hole[0]:
                holder, last = holder[last], step
            if len(hole) > 2:
                is_json = hole[2] == "json"
                filling = msgspec.json.decode(filling) if is_json else holder[last] + filling
            plain = type(filling) is str and filling.isascii()
            holder[last] = filling if plain else clean_json(filling)
    except (LookupError, AttributeError, TypeError, ValueError, msgspec.DecodeError):
        return None  # A rewrite gave the message other blocks.
    return root[0]


def _fillings(blocks: Sequence[Block], place: _Place) -> Iterator[tuple[Any, list[Any]]]:
    for index, block in enumerate(blocks):
        if isinstance(block, ToolResult):
            yield from _fillings(block.content, [*place, index, "content"])
        for name in _fields_of(type(block)):
            if value := clean_json(getattr(block, name)):
                yield value, [[*place, index, name]]
                if isinstance(value, str) and value[0] in "[{":
                    with suppress(msgspec.DecodeError, RecursionError):
                        yield msgspec.json.decode(value), [[*place, index, name], "json"]
        for name, value in (block.extra or {}).items():
            if value and isinstance(value, list | dict):
                yield value, [[*place, index, "extra", name]]


@cache
def _fields_of(kind: type[Block]) -> list[str]:
    return [name for name in _FIELDS if name in kind.__struct_fields__]


def _hollowed(
    value: Any, place: _Place, fillings: list[tuple[Any, list[Any]]], holes: list[list[Any]]
) -> Any:
    if not value or not isinstance(value, (str, list, dict)):
        return value
    for filling, source in fillings:
        # Equality alone would take 1 for True, and lose the order of keys.
        if filling == value and (type(value) is str or _encode(filling) == _encode(value)):
            holes.append([place, *source])
            return None
        is_data = source[-1][-1] == "data" and isinstance(filling, str)
        if is_data and isinstance(value, str) and value.endswith(filling):
            holes.append([place, *source, "tail"])
            return value.removesuffix(filling)
    if isinstance(value, dict):
        return {key: _hollowed(item, [*place, key], fillings, holes) for key, item in value.items()}
    if isinstance(value, list):
        return [_hollowed(item, [*place, n], fillings, holes) for n, item in enumerate(value)]
    return value


def _at(value: Any, place: Sequence[str | int]) -> Any:
    for step in place:
        if type(step) is int or type(value) is dict:
            value = value[step]
        elif step in value.__struct_fields__:
            value = getattr(value, str(step))
        else:
            raise KeyError(step)
    return value
