"""OpenAI's Responses stream.

Each item is sent again whole when it is done, and the response again at the end. So deltas matter
only for the items that a stream stops in.
"""

from collections import defaultdict

from turnledger_infrastructure.formats.fields import Json
from turnledger_infrastructure.llm.replies import SHAPES, at, error_in, fields_at, list_at, text_at
from turnledger_infrastructure.llm.streams.base import Assembler

_PREAMBLE = ("response.created", "response.in_progress", "response.queued")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_DELTAS = {
    "response.output_text.delta": "output_text",
    "response.refusal.delta": "refusal",
    "response.function_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "input",
}
_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}


class _Item:
    def __init__(self, fields: Json, *, done: bool) -> None:
        self.fields = fields
        self.done = done
        self.pieces: dict[tuple[str, str], list[str]] = defaultdict(list)

    def built(self) -> Json:
        if self.done:
            return self.fields
        item = self.fields | {"status": "incomplete"}
        texts = [(kind, "".join(pieces)) for (kind, _), pieces in self.pieces.items()]
        if key := _CALLS.get(text_at(item, "type")):
            item[key] = "".join(text for _, text in texts)
            item |= {key: text_at(item, key) for key in ("call_id", "name")}
        elif item.get("type") == "message":
            item |= {"role": "assistant", "content": [_part(kind, text) for kind, text in texts]}
        elif item.get("type") == "reasoning":
            # What an item is announced with is not the encrypted content that it ends with.
            item["encrypted_content"] = None
        return item


def _part(kind: str, text: str) -> Json:
    if kind == "refusal":
        return {"type": kind, "refusal": text}
    return {"type": "output_text", "text": text, "annotations": []}


class ResponsesAssembler(Assembler):
    format = "openai-responses"

    def __init__(self) -> None:
        super().__init__()
        self._items: dict[str, _Item] = {}
        self._output: list[Json] = []

    def take(self, event: object) -> None:
        kind = text_at(event, "type")
        if kind in _PREAMBLE:
            self._note(at(event, "response"))
            return
        if kind in _ENDINGS:
            self._end(kind.removeprefix("response."), fields_at(event, "response"))
        elif kind in ("response.output_item.added", "response.output_item.done"):
            if item := fields_at(event, "item"):
                self._items[_place(event)] = _Item(item, done=kind.endswith("done"))
        elif kind in _DELTAS:
            self._add(_DELTAS[kind], event)
        elif error := error_in(event):
            self._error = error
        else:
            return
        self._opening = False

    def _note(self, response: object) -> None:
        for key in ("id", "model"):
            self._head[key] = text_at(response, key) or self._head.get(key)
        if usage := fields_at(response, "usage"):
            self._head["usage"] = usage

    def _add(self, kind: str, event: object) -> None:
        place = _place(event)
        if place not in self._items and kind in ("output_text", "refusal"):
            self._items[place] = _Item({"type": "message"}, done=False)
        if item := self._items.get(place):
            item.pieces[kind, str(at(event, "content_index"))].append(text_at(event, "delta"))

    def _end(self, status: str, response: Json) -> None:
        self._note(response)
        if status == "completed":
            # Some servers end every stream with this event, and tell the truth inside it.
            status = text_at(response, "status") or status
        self._head |= {"status": status, "incomplete_details": response.get("incomplete_details")}
        self._output = [fields_at(item) for item in list_at(response, "output")]
        self._error = self._error or SHAPES[self.format].ending(response | self._head).error
        self._finished = self._error is None

    def _content(self) -> Json:
        # Some servers leave the output out of the last event.
        if not self._output:
            return {"output": [item.built() for item in self._items.values()]}
        # The encrypted content to send back is that of `output_item.done`.
        proofs = {
            item_id: {"encrypted_content": proof}
            for item in self._items.values()
            if item.done
            and (item_id := text_at(item.fields, "id"))
            and (proof := item.fields.get("encrypted_content"))
        }
        return {"output": [item | proofs.get(text_at(item, "id"), {}) for item in self._output]}


def _place(event: object) -> str:
    """Some servers number no items, and others change an item's id from event to event."""
    index = at(event, "output_index")
    if index is None:
        ids = at(event, "item_id"), at(event, "item", "id"), at(event, "item", "call_id")
        return str(next(filter(None, ids), None))
    return str(index)
