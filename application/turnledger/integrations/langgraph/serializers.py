"""What LangGraph's serializer may load, and whether it hides what it is given."""

import dataclasses
import os
import sys
from collections import deque
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any
from uuid import UUID

import msgspec
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from turnledger import InvalidArgument

# The kinds of class that LangGraph writes by name.
_BASES = (Enum, Path, UUID, Decimal, set, frozenset, deque, date, time, timedelta)
_METHODS = ("model_dump", "get_secret_value", "dict", "_asdict")

_PROBE = "Is this text stored as it is? " * 8


class ImportedTypes(JsonPlusSerializer):
    """Loads the data classes that the program has imported itself, and imports nothing."""

    def __init__(self) -> None:
        super().__init__(allowed_msgpack_modules=None)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        named = _named_in(data[1]) if data[0] == "msgpack" else ()
        allowed = self.with_msgpack_allowlist(name for name in named if _is_data_class(*name))
        return JsonPlusSerializer.loads_typed(allowed, data)


def default_serializer() -> SerializerProtocol:
    """In LangGraph's strict mode, only the types in the state's schema are to load."""
    is_strict = os.getenv("LANGGRAPH_STRICT_MSGPACK", "").lower() in ("1", "true", "yes")
    return JsonPlusSerializer(allowed_msgpack_modules=None) if is_strict else ImportedTypes()


def conceals(serde: SerializerProtocol) -> bool:
    """A host may have written its own encrypting serializer, so this goes by what it does."""
    is_known = isinstance(serde, EncryptedSerializer)
    return is_known or _PROBE.encode() not in serde.dumps_typed(_PROBE)[1]


def _named_in(data: bytes) -> set[tuple[str, str]]:
    named = set[tuple[str, str]]()

    def visit(_: int, inner: memoryview) -> None:
        match decode(inner):
            case [str(module), str(name), _, *_]:
                named.add((module, name))

    decode = msgspec.msgpack.Decoder(ext_hook=lambda code, inner: visit(code, inner)).decode
    decode(data)
    return named


def _is_data_class(module: str, name: str) -> bool:
    if module not in sys.modules:
        if _is_installed(module):
            raise InvalidArgument(
                f"A checkpoint holds a {module}.{name}, and loading imports nothing. "
                f"Import {module} before you use this thread."
            )
        return False  # The class is gone, and the stock savers too give its plain data.
    cls = vars(sys.modules[module]).get(name)  # A module's `__getattr__` may import.
    return isinstance(cls, type) and (
        dataclasses.is_dataclass(cls)
        or issubclass(cls, _BASES)
        or any(hasattr(cls, method) for method in _METHODS)
    )


def _is_installed(module: str) -> bool:
    """`importlib.util.find_spec` would import the packages above it."""
    parent, _, name = module.rpartition(".")
    if not parent:
        return PathFinder.find_spec(name) is not None
    if parent not in sys.modules:
        return _is_installed(parent)
    return PathFinder.find_spec(module, vars(sys.modules[parent]).get("__path__", [])) is not None
