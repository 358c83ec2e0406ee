"""Reads one field of a dict or an SDK's object, without copying the rest.

`Fields` dumps a whole object, and an SDK's stream event may carry a snapshot of all that came
before it, so dumping every event would make a stream quadratic.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from turnledger_infrastructure.formats.fields import Fields
from turnledger_infrastructure.formats.spelling import Json


def at(value: object, *path: str) -> Any:
    """What lies at the end of the path, or None if any step is missing."""
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else getattr(value, key, None)
    return value


def text_at(value: object, *path: str) -> str:
    found = at(value, *path)
    return found if isinstance(found, str) else ""


def list_at(value: object, *path: str) -> Sequence[Any]:
    found = at(value, *path)
    return found if isinstance(found, list | tuple) else ()


def is_object(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(type(value), "model_dump")


def fields_at(value: object, *path: str) -> Json:
    """A shallow copy of the object there, which is empty if there is none."""
    found = at(value, *path)
    return Fields(found, ".".join(path)).left if is_object(found) else {}
