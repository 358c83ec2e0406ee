"""Adds up the deltas of a Chat Completions message, with fields that only some servers send."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from turnledger_infrastructure.formats.spelling import Json

# Any other text, such as a role, an id or a name, comes whole and may be repeated in every chunk.
_IN_PIECES = frozenset(
    {"content", "refusal", "arguments", "input", "transcript", "data"}
    | {"reasoning", "reasoning_content", "reasoning_text", "text", "summary"}
)
_ITEMS_IN_PIECES = ("text", "reasoning.text", "reasoning.summary")


class Deltas:
    """The deltas of one object. They are joined only when asked for, which keeps adding linear."""

    def __init__(self) -> None:
        self._fields: dict[str, list[Any]] = {}

    def add(self, delta: Mapping[str, Any]) -> None:
        for key, value in delta.items():
            if value is not None:
                self._fields.setdefault(key, []).append(value)

    def total(self) -> Json:
        totals = {key: _total(key, values) for key, values in self._fields.items()}
        # Servers open a stream with empty text for fields that the reply then never has.
        return {key: total for key, total in totals.items() if total != ""}


def _total(key: str, values: list[Any]) -> Any:
    values = [value for value in values if value != ""] or [""]
    if all(isinstance(value, Mapping) for value in values):
        return _merged(values)
    if key in _IN_PIECES and all(isinstance(value, str) for value in values):
        return "".join(values)
    if any(isinstance(value, list) for value in values):
        return _items(values)
    return values[0] if key == "id" else values[-1]


def _merged(objects: list[Any]) -> Json:
    deltas = Deltas()
    for delta in objects:
        deltas.add(delta)
    return deltas.total()


def _items(values: list[Any]) -> list[Any]:
    """A list grows by whole items, or by pieces of one, as OpenRouter's reasoning does."""
    # Mistral sends content as parts while it reasons, and as text afterwards.
    items = [
        item
        for value in values
        for item in (value if isinstance(value, list) else [{"type": "text", "text": value}])
    ]
    joined: list[Any] = []
    for identity, run in groupby(items, _identity):
        pieces = list(run)
        joined += [_merged(pieces)] if identity else pieces
    return joined


def _identity(item: object) -> tuple[object, object] | None:
    if isinstance(item, Mapping) and item.get("type") in _ITEMS_IN_PIECES:
        return item["type"], item.get("index")
    return None
