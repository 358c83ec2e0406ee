"""OpenAI's Chat Completions stream, and those of compatible servers."""

from turnledger_infrastructure.formats.spelling import Json
from turnledger_infrastructure.models.attributes import at, fields_at, list_at, text_at
from turnledger_infrastructure.models.endings import error_in, unexplained
from turnledger_infrastructure.models.streams.base import Assembler
from turnledger_infrastructure.models.streams.deltas import Deltas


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
