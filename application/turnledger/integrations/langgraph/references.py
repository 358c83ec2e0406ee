"""Packs values with references in place of messages and their text, and follows them again."""

import json
from enum import Enum
from typing import Any

import msgspec
from langgraph.checkpoint.serde.base import SerializerProtocol

from turnledger.extend import checked_text
from turnledger.integrations.langgraph.content import joined_text
from turnledger.integrations.langgraph.events import Span, Spelled
from turnledger.integrations.langgraph.intake import Intake
from turnledger.integrations.langgraph.messages import dict_for_erased, is_message, restore
from turnledger.integrations.langgraph.packing import Packer, Unpacker, equal
from turnledger.integrations.langgraph.thread import Thread

# Shorter text may match by chance, and a route such as "FINISH" must outlive an erasure.
_SHORTEST_QUOTE = 12


class Referrer(Packer):
    def __init__(self, intake: Intake) -> None:
        super().__init__(intake.serde)
        self._intake = intake
        self._spellings: dict[int, str] = {}

    def pack(self, value: Any, depth: int = 0) -> Any:
        if reference := self._reference(value):
            self.references += 1
            return reference
        packed = super().pack(value, depth)
        if isinstance(packed, dict) and "args" in packed and (call := self._call(value)):
            self.references += 1
            return packed | {"args": {"$arguments": call}}
        return packed

    def other(self, value: Any, depth: int) -> Any:
        return self.opened(value, depth)

    def _reference(self, value: Any) -> Any:
        intake = self._intake
        if is_message(value):
            return {"$message": intake.take([value])[0]}
        if type(value) in (list, tuple) and value and all(map(is_message, value)):
            return {"$messages": msgspec.to_builtins(intake.span(intake.take(value)))}
        if type(value) is list and value and all(map(self._spell, value)):
            versions = [intake.meant[id(item)][0] for item in value]
            return {"$dicts": msgspec.to_builtins(intake.span(versions))}
        # Every empty string is the same object.
        if (meant := intake.meant.get(id(value))) and value:
            if self._spell(value):
                return {"$dict": meant[0]}
            return _ContentReferrer(self.serde, *meant).pack(value)
        is_text = isinstance(value, str) and not isinstance(value, Enum)
        if is_text and len(value) >= _SHORTEST_QUOTE:
            return self._quote(checked_text(value, "text"))
        return None

    def _quote(self, text: str) -> dict[str, int] | None:
        if not (versions := self._intake.saying(text)):
            return None
        tag = "$text" if self._intake.message(versions[-1]).text == text else "$joined"
        return {tag: versions[-1]}

    def _spell(self, value: Any) -> bool:
        """Make this dict the one that its message stands for. A commit has one for each message."""
        intake = self._intake
        if not isinstance(value, dict) or id(value) not in intake.meant:
            return False
        version, content = intake.meant[id(value)]
        if (message := intake.message(version)).erased:
            return True
        packed = _ContentReferrer(self.serde, version, content).pack(value)
        if self._spellings.setdefault(version, repr(packed)) != repr(packed):
            return False
        if repr(packed) != repr(intake.thread.spelling(message, version)):
            intake.spellings[version] = Spelled(version, packed)
        return True

    def _call(self, value: dict[str, Any]) -> list[int] | None:
        """A tool call on its way to a tool node."""
        id = "" if value.get("id") is None else value["id"]
        if not isinstance(id, str) or not (calls := self._intake.calls(checked_text(id, "id"))):
            return None
        pack = Packer(self.serde).pack
        sent = repr(pack(value["args"]))
        for version, index in reversed(calls):
            arguments = self._intake.message(version).tool_calls[index].arguments
            if repr(pack(json.loads(arguments))) == sent:
                return [version, index]
        return None


class _ContentReferrer(Packer):
    """Packs the string, pair or dict that a message was made from, without its content."""

    def __init__(self, serde: SerializerProtocol, version: int, content: Any) -> None:
        super().__init__(serde)
        self._version, self._content = version, content

    def pack(self, value: Any, depth: int = 0) -> Any:
        if type(value) is type(self._content) and equal(value, self._content):
            return {"$content": self._version}
        return super().pack(value, depth)


class Follower(Unpacker):
    """Reads the values of the event at version `at`."""

    def __init__(self, thread: Thread, at: int, serde: SerializerProtocol) -> None:
        super().__init__(serde)
        self._thread, self._at = thread, at

    def tagged(self, tag: str, body: Any) -> Any:
        thread = self._thread
        match tag:
            case "$message":
                return restore(thread.messages[body], thread.id_of(body, at=self._at), self.serde)
            case "$messages" | "$dicts":
                versions = thread.versions(msgspec.convert(body, Span))
                return [self.tagged(tag.removesuffix("s"), version) for version in versions]
            case "$dict" if thread.messages[body].erased:
                return dict_for_erased(thread.messages[body], thread.id_of(body, at=self._at))
            case "$dict":
                return self.unpack(thread.spelling(thread.messages[body], body, at=self._at))
            case "$content":
                return restore(thread.messages[body], None, self.serde).content
            case "$text":
                return thread.messages[body].text
            case "$joined":
                return joined_text(thread.messages[body])
            case "$arguments":
                return json.loads(thread.messages[body[0]].tool_calls[body[1]].arguments)
        return super().tagged(tag, body)
