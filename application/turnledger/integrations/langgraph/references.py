"""Packs values with references in place of messages and their text, and follows them again."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from enum import Enum
from itertools import chain
from typing import Any

import msgspec
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, writes_sort_key
from langgraph.checkpoint.serde.base import SerializerProtocol

from turnledger import Message
from turnledger.extend import checked_text, is_quotable, original_of
from turnledger.integrations.langgraph.events import Listed, Span, Spelled
from turnledger.integrations.langgraph.messages import (
    COLLECTIONS,
    Packer,
    Unpacker,
    describe,
    dict_for_erased,
    equal,
    is_message,
    joined_text,
    ledger_message,
    meant_by,
    restore,
    same,
    sealed_message,
    unsealed,
)
from turnledger.integrations.langgraph.thread import Quotable, Step, Thread

_MOST_RANGES = 8
_SHORTEST_QUOTE = 12  # Shorter text may be inside another by chance.


class Intake:
    """The `new` messages will follow version `after`. `edits` maps some to what they replace.

    `meant` has the version and content for each string, pair or dict, by the object's identity.
    """

    def __init__(
        self, thread: Thread, after: int, serde: SerializerProtocol, *, sealed: bool = False
    ) -> None:
        self.thread, self.serde, self._after, self._is_sealed = thread, serde, after, sealed
        self.new: dict[int, Message] = {}
        self.edits: dict[int, int | Message] = {}
        self.ids: dict[int, str] = {}
        self.lists: list[Listed] = []
        self.spellings: dict[int, Spelled] = {}
        self.meant: dict[int, tuple[int, Any]] = {}
        self._by_id: dict[str, list[int]] = {}
        self._quotable = Quotable()
        self._nameless: set[int] = set()

    def take(self, items: Iterable[Any], *, apart_from: Iterable[int] = ()) -> list[int]:
        """What is no message is left out. One with no id goes by its content, and may repeat."""
        versions, taken = [], set(apart_from)
        for item in items:
            if not (message := item if is_message(item) else meant_by(item)):
                continue
            versions.append(self._familiar(message) or self._find(message, taken, message is item))
            taken.add(versions[-1])
            if message is not item:
                self.meant[id(item)] = versions[-1], message.content
        return versions

    def message(self, version: int) -> Message:
        return self.new.get(version) or self.thread.messages[version]

    def id_of(self, version: int) -> str | None:
        return self.ids.get(version) or self.thread.id_of(version)

    def saying(self, text: str) -> list[int]:
        return self.thread.quotable.by_text.get(text, []) + self._quotable.by_text.get(text, [])

    def longest_within(self, text: str) -> str | None:
        """The longest whole text of a message that it contains."""
        said = chain(self.thread.quotable.by_text, self._quotable.by_text)
        found = (each for each in said if _SHORTEST_QUOTE <= len(each) < len(text) and each in text)
        return max(found, key=len, default=None)

    def said_since(self, version: int) -> list[Message]:
        stored = self.thread.order[bisect_right(self.thread.order, version) :]
        return [*map(self.message, stored), *self.new.values()]

    def calls(self, id: str) -> list[tuple[int, int]]:
        return self.thread.quotable.by_call.get(id, []) + self._quotable.by_call.get(id, [])

    def span(self, versions: Sequence[int]) -> Span:
        span = Span(self._ranges(versions))
        if len(span.ranges) <= _MOST_RANGES:
            return span
        if number := self.thread.list_from.get(versions[0]):
            start = self.thread.versions(Span((), number))
            if start == versions[: len(start)]:
                span = Span(self._ranges(versions[len(start) :]), number)
        if len(span.ranges) <= _MOST_RANGES:
            return span
        if Listed(span) not in self.lists:
            self.lists.append(Listed(span))
        return Span((), len(self.thread.lists) + self.lists.index(Listed(span)) + 1)

    def _ranges(self, versions: Sequence[int]) -> tuple[tuple[int, int], ...]:
        order, previous = self.thread.order, -2
        ranges: list[tuple[int, int]] = []
        for version in versions:
            rank = bisect_left(order, version) + max(version - self._after - 1, 0)
            ranges.append((ranges.pop()[0] if rank == previous + 1 else version, version))
            previous = rank
        return tuple(ranges)

    def _familiar(self, message: BaseMessage) -> int | None:
        """Nodes change messages in place, so having seen the object before proves nothing."""
        thread = self.thread
        for version in reversed(thread.by_id.get(message.id or "", ())):
            if version not in thread.examples:
                thread.examples[version] = restore(thread.messages[version], message.id, self.serde)
            if same(thread.examples[version], message):
                return version
        return None

    def _find(self, message: BaseMessage, taken: set[int], exact: bool) -> int:
        """What came as a string, pair or dict need not be `exact` in having no id."""
        id = None if message.id is None else checked_text(str(message.id), "message id")
        described = describe(message, self.serde)
        namesakes = [] if id is None else self.thread.by_id.get(id, []) + self._by_id.get(id, [])
        if version := self._same(described, namesakes):
            return version
        # A run that was under way still holds the text, and must not bring it back.
        if erased := [version for version in namesakes if self.message(version).erased]:
            return erased[-1]
        made = ledger_message(message, described, is_edit=bool(namesakes))
        if self._is_sealed:
            made = sealed_message(made, described, self.serde)
        alike = [
            version
            for version in self.saying(made.text)
            if version not in taken and (self.id_of(version) is None or (id is None and not exact))
            if id is None or version not in self._nameless
        ]
        version = self._same(described, alike) or self._add(made, namesakes)
        if id is not None:
            self.ids[version] = id
            self._by_id.setdefault(id, []).append(version)
        elif exact:
            self._nameless.add(version)
        return version

    def _same(self, described: list[Any], versions: Iterable[int]) -> int | None:
        originals = ((v, unsealed(original_of(self.message(v)), self.serde)) for v in versions)
        return next((version for version, value in originals if value == described), None)

    def _add(self, message: Message, namesakes: list[int]) -> int:
        version = self._after + len(self.new) + 1
        self.new[version] = message
        if namesakes:
            self.edits[version] = namesakes[-1]
        self._quotable.add(version, message)
        return version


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
        tag = f"${type(value).__name__}"
        if COLLECTIONS.get(tag) is type(value):
            before = self.references
            items = [self.pack(item, depth + 1) for item in value]
            # A tuple comes back as a list, which a set cannot hold.
            if self.references > before and not any(isinstance(item, list) for item in items):
                return {tag: items}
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
        if _is_text(value):
            return self._quote(checked_text(value, "text"))
        if isinstance(value, dict) and all(map(_is_text, value)):
            # A short key is more likely a field's name than a copy.
            keys = [len(key) >= _SHORTEST_QUOTE and self._reference(key) for key in value]
            if any(keys):
                items = zip(keys, value.items(), strict=True)
                return {
                    "$keyed": [[quote or self.pack(k), self.pack(v)] for quote, (k, v) in items]
                }
        return None

    def _quote(self, text: str) -> dict[str, Any] | None:
        if not is_quotable(text):
            return None
        if versions := self._intake.saying(text):
            tag = "$text" if self._intake.message(versions[-1]).text == text else "$joined"
            return {tag: versions[-1]}
        if len(text) < _SHORTEST_QUOTE or not (inner := self._intake.longest_within(text)):
            return None
        quote, rest = self._quote(inner), (self._quote(part) or part for part in text.split(inner))
        parts = [each for part in rest for each in (quote, *_parts_of(part))]
        return {"$parts": [part for part in parts[1:] if part]}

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
        if repr(packed) != repr(unsealed(intake.thread.spelling(message, version), self.serde)):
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


def _is_text(value: object) -> bool:
    return isinstance(value, str) and not isinstance(value, Enum)


def _parts_of(packed: Any) -> list[Any]:
    return packed.get("$parts", [packed]) if isinstance(packed, dict) else [packed]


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


def address(thread_id: object, namespace: str, id: str) -> RunnableConfig:
    place = {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": id}
    return {"configurable": place}


def load(
    thread_id: str, thread: Thread, step: Step, serde: SerializerProtocol
) -> CheckpointTuple | None:
    if not (stored := step.checkpoint):
        return None

    def value(packed: Any, version: int) -> Any:
        return Follower(thread, version, serde).unpack(packed)

    values = {name: value(*held) for name, held in thread.values_of(step).items()}
    writes = sorted(step.writes.items(), key=lambda item: writes_sort_key(item[1].path, *item[0]))
    return CheckpointTuple(
        address(thread_id, stored.namespace, stored.id),
        Unpacker(serde).unpack(stored.frame) | {"id": stored.id, "channel_values": values},
        Unpacker(serde).unpack(stored.metadata),
        address(thread_id, stored.namespace, stored.parent) if stored.parent else None,
        [(task, write.channel, value(write.value, write.version)) for (task, _), write in writes],
    )
