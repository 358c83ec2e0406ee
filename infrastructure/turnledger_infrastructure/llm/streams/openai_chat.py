"""OpenAI's Chat Completions stream, and those of compatible servers."""

from collections.abc import Mapping
from typing import Any

from turnledger_infrastructure.formats.endings import json_object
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
    | {"reasoning", "reasoning_content", "reasoning_text", "text", "summary", "thinking"}
)
_ITEMS_IN_PIECES = ("text", "thinking", "reasoning.text", "reasoning.summary")


class Deltas:
    """The deltas of one object. They are joined only when asked for, which keeps adding linear."""

    def __init__(self) -> None:
        self._fields: dict[str, list[Any]] = {}

    def add(self, delta: Mapping[str, Any]) -> None:
        for key, value in delta.items():
            if value is not None:
                self._fields.setdefault(key, []).append(value)

    def total(self) -> Json:
        return {key: _total(key, values) for key, values in self._fields.items()}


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
    runs: list[list[Any]] = []
    for item in items:
        if runs and _continues(runs[-1][-1], item):
            runs[-1].append(item)
        else:
            runs.append([item])
    return [_merged(run) if len(run) > 1 else run[0] for run in runs]


def _continues(last: object, item: object) -> bool:
    kind, index = at(item, "type"), at(item, "index")
    if not isinstance(item, Mapping) or kind not in _ITEMS_IN_PIECES:
        return False
    # Where items are not numbered, a signature is what ends one.
    is_ended = index is None and bool(at(last, "signature"))
    return (at(last, "type"), at(last, "index")) == (kind, index) and not is_ended


class _Call:
    """One call's deltas. Some servers give every call one index or none, and one id or none."""

    def __init__(self) -> None:
        self.id = self.name = ""
        self._deltas = Deltas()
        self._arguments: list[str] = []
        self._is_parsed = False
        # These name the call again. What follows shows whether they open another like it.
        self._repeats: list[Json] = []

    def take(self, delta: Json, *, numbered: bool) -> "_Call":
        """Add the delta to this call or to a new one, and return that call."""
        call_id, name = text_at(delta, "id"), _name(delta)
        if name and self.name:
            is_renamed = name != self.name
            is_bare = not (call_id or delta.get("type") or self._arguments or self._is_parsed)
            if is_renamed and is_bare and (numbered or self.id):
                self.name += name
                return self._add(delta)
            if is_renamed or (call_id and self.id and call_id != self.id):
                return _Call()._add(delta)
        arguments = at(delta, "function", "arguments")
        if not (self._repeats or (name and self.name)):
            return self._add(delta)
        self._repeats.append(delta)
        if not arguments or (isinstance(arguments, str) and arguments.isspace()):
            return self
        opens = not isinstance(arguments, str) or arguments.lstrip().startswith("{")
        call = _Call() if opens and self._is_whole() else self
        repeats, self._repeats = self._repeats, []
        for repeat in repeats:
            call._add(repeat)
        return call

    def _add(self, delta: Json) -> "_Call":
        self.id, self.name = self.id or text_at(delta, "id"), self.name or _name(delta)
        if arguments := text_at(delta, "function", "arguments"):
            self._arguments.append(arguments)
        self._is_parsed |= isinstance(at(delta, "function", "arguments"), Mapping)
        self._deltas.add(delta)
        return self

    def _is_whole(self) -> bool:
        return self._is_parsed or json_object("".join(self._arguments)) is not None

    def built(self) -> Json:
        """A stream can stop before any of these fields, and the call must still be reported."""
        call = self._deltas.total()
        call = (_merged([call, *self._repeats]) if self._repeats else call) | {"id": self.id}
        if "custom" in call or call.get("type") == "custom":
            custom = {"input": ""} | fields_at(call, "custom") | {"name": self.name}
            return call | {"type": "custom", "custom": custom}
        function = _function(call, "function") | {"name": self.name}
        return call | {"type": call.get("type") or "function", "function": function}


def _name(delta: Json) -> str:
    return text_at(delta, "function", "name") or text_at(delta, "custom", "name")


class ChatAssembler(Assembler):
    format = "openai-chat"

    def __init__(self) -> None:
        super().__init__()
        self._message = Deltas()
        self._calls: dict[_Call, str] = {}
        self._by_index: dict[str, _Call] = {}
        self._by_id: dict[tuple[str, str], _Call] = {}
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
        number = delta.pop("index", None)
        index, call_id = str(number), text_at(delta, "id")
        known = self._by_id.get((index, call_id)) or self._by_index.get(index) or _Call()
        call = self._by_index[index] = known.take(delta, numbered=number is not None)
        self._calls[call] = index
        if call.id:
            self._by_id[index, call.id] = call

    def _content(self) -> Json:
        message = self._message.total() | {"role": "assistant"}
        if message.get("function_call"):
            message["function_call"] = _function(message, "function_call")
        calls: list[tuple[str, Json]] = []
        for call, index in self._calls.items():
            # A call that is sent again whole, under its own id and index, must not run twice.
            if (built := (index, call.built())) not in calls or not call.id:
                calls.append(built)
        if calls:
            message["tool_calls"] = [call for _, call in calls]
        return {"choices": [{"message": message, "finish_reason": self._reason}]}


def _function(owner: Json, key: str) -> Json:
    return {"name": "", "arguments": ""} | fields_at(owner, key)
