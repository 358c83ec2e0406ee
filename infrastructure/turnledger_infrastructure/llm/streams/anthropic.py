"""Anthropic's Messages stream."""

from collections import defaultdict

from turnledger_infrastructure.formats.endings import json_object
from turnledger_infrastructure.formats.fields import Json
from turnledger_infrastructure.llm.replies import (
    at,
    error_in,
    fields_at,
    list_at,
    text_at,
)
from turnledger_infrastructure.llm.streams.base import Assembler

_GROWING = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


class _Block:
    def __init__(self, start: Json) -> None:
        self.fields = start
        self.stopped = False
        self.incomplete = False
        self._pieces: dict[str, list[str]] = defaultdict(list)
        self._citations: list[Json] = []

    def add(self, delta: object) -> None:
        kind = text_at(delta, "type")
        if key := _GROWING.get(kind):
            self._pieces[key].append(text_at(delta, key))
        elif kind == "citations_delta":
            self._citations.append(fields_at(delta, "citation"))
        elif kind in ("signature_delta", "compaction_delta"):
            # These come whole, and replace what the block started with.
            self.fields |= {key: value for key, value in fields_at(delta).items() if key != "type"}

    def built(self, *, finished: bool) -> Json | None:
        """None if the block does not belong in the content."""
        if self.incomplete:
            return None
        block = dict(self.fields)
        for key in self._pieces.keys() - {"partial_json"}:
            block[key] = text_at(block, key) + "".join(self._pieces[key])
        if self._citations:
            block["citations"] = [*list_at(block, "citations"), *self._citations]
        if text_at(block, "type").endswith("tool_use"):
            arguments = self._arguments()
            block["input"] = json_object(arguments) if arguments.strip() else block.get("input", {})
            if block["input"] is None or not (self.stopped or finished):
                return None
        return block

    def left_out(self) -> Json:
        """The block as a whole reply lists it under `incomplete_content`."""
        return {
            "type": f"incomplete_{self.fields.get('type')}",
            "tool_use_id": self.fields.get("id"),
            "name": self.fields.get("name"),
            "partial_json": self._arguments(),
        }

    def _arguments(self) -> str:
        return "".join(self._pieces.get("partial_json", ()))


class AnthropicAssembler(Assembler):
    format = "anthropic"

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[_Block] = []
        self._by_index: dict[str, _Block] = {}

    def take(self, event: object) -> None:
        self._opening = False
        index = str(at(event, "index"))
        match at(event, "type"):
            case "message_start":
                message = fields_at(event, "message")
                self._head = {key: message.get(key) for key in ("id", "model", "stop_reason")}
                self._count(fields_at(message, "usage"))
                # A call made from the server's code execution arrives whole, here.
                self._blocks = [_Block(fields_at(block)) for block in list_at(message, "content")]
            case "content_block_start":
                self._start(index, fields_at(event, "content_block"))
            case "content_block_delta" if index in self._by_index:
                self._by_index[index].add(at(event, "delta"))
            case "content_block_stop" if index in self._by_index:
                self._by_index[index].stopped = True
                self._by_index[index].incomplete = at(event, "incomplete") is True
            case "message_delta":
                if reason := text_at(event, "delta", "stop_reason"):
                    self._head["stop_reason"] = reason
                self._count(fields_at(event, "usage"))
            case "message_stop":
                self._finished = self._error is None
            case "error":
                self._error = error_in(event)

    def _start(self, index: str, start: Json) -> None:
        if self._blocks and self._blocks[-1].incomplete:
            # Another model took over, and the reply goes on without that block.
            self._blocks.pop()
        if start.get("type") == "fallback":
            self._head["model"] = text_at(start, "to", "model") or self._head.get("model")
        self._by_index[index] = _Block(start)
        self._blocks.append(self._by_index[index])

    def _count(self, usage: Json) -> None:
        # Each count is a running total, and one that has not changed may be null.
        if counts := {key: count for key, count in usage.items() if count is not None}:
            self._head["usage"] = self._head.get("usage", {}) | counts

    def _content(self) -> Json:
        content, incomplete = [], []
        for block in self._blocks:
            if built := block.built(finished=self._finished):
                content.append(built)
            else:
                incomplete.append(block.left_out())
        return {"content": content, "incomplete_content": incomplete}
