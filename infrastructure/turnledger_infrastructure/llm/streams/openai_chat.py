"""OpenAI's Chat Completions stream, and those of compatible servers."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from turnledger_infrastructure.formats.fields import Json
from turnledger_infrastructure.llm.replies import (
    at,
    error_in,
    fields_at,
    list_at,
    text_at,
    unexplained,
)
from turnledger_infrastructure.llm.streams.base import Assembler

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


class ChatAssembler(Assembler):
    format = "openai-chat"

    def __init__(self) -> None:
        super().__init__()
        self._message = Deltas()
        self._calls: list[Deltas] = []
        self._by_index: dict[str, tuple[str, Deltas]] = {}
        self._reason: str | None = None

    def take(self, event: object) -> None:
        self._opening = False
        # The manager wraps each chunk, and its other events say the same again.
        chunk = at(event, "chunk") if at(event, "type") == "chunk" else event
        self._error = self._error or error_in(chunk)
        if at(chunk, "choices") is None and at(chunk, "usage") is None:
            return
        for key in ("id", "model"):
            self._head[key] = self._head.get(key) or text_at(chunk, key) or None
        if usage := fields_at(chunk, "usage"):
            self._head["usage"] = usage
        for choice in list_at(chunk, "choices"):
            if not at(choice, "index"):
                self._take_choice(choice)

    def _take_choice(self, choice: object) -> None:
        delta = fields_at(choice, "delta")
        for call in list_at(delta, "tool_calls"):
            self._take_call(fields_at(call))
        delta.pop("tool_calls", None)
        self._message.add(delta)
        self._reason = text_at(choice, "finish_reason") or self._reason
        self._error = self._error or error_in(choice)
        if self._reason == "error":
            self._error = self._error or unexplained()
        self._finished = self._reason is not None and self._error is None

    def _take_call(self, delta: Json) -> None:
        index, call_id = str(delta.pop("index", None)), text_at(delta, "id")
        known_id, call = self._by_index.get(index, ("", None))
        # Some servers give every call one index, or none, and only the id tells them apart.
        is_another = bool(known_id and call_id and text_at(delta, "function", "name"))
        if call is None or (is_another and call_id != known_id):
            known_id, call = "", Deltas()
            self._calls.append(call)
        self._by_index[index] = known_id or call_id, call
        call.add(delta)

    def _content(self) -> Json:
        message = self._message.total() | {"role": "assistant"}
        if "function_call" in message:
            message["function_call"] = _function(message, "function_call")
        if self._calls:
            message["tool_calls"] = [_call(call.total()) for call in self._calls]
        return {"choices": [{"message": message, "finish_reason": self._reason}]}


def _call(call: Json) -> Json:
    """A stream can stop before any of these fields, and the call must still be reported."""
    if "custom" in call or call.get("type") == "custom":
        custom = {"name": "", "input": ""} | fields_at(call, "custom")
        return {"id": ""} | call | {"type": "custom", "custom": custom}
    return {"id": ""} | call | {"function": _function(call, "function")}


def _function(owner: Json, key: str) -> Json:
    return {"name": "", "arguments": ""} | fields_at(owner, key)
