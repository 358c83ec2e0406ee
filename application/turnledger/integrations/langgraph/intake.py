"""Finds the version of each message in a commit, and collects those that are new."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from turnledger import Message
from turnledger.extend import checked_text, original_of
from turnledger.integrations.langgraph.content import ledger_message
from turnledger.integrations.langgraph.events import Listed, Span, Spelled
from turnledger.integrations.langgraph.messages import describe, is_message, meant_by, restore, same
from turnledger.integrations.langgraph.quotable import Quotable
from turnledger.integrations.langgraph.thread import Thread

_MOST_RANGES = 8


class Intake:
    """The `new` messages will follow version `after`. `edits` maps some to what they replace.

    `meant` has the version and content for each string, pair or dict, by the object's identity.
    """

    def __init__(self, thread: Thread, after: int, serde: SerializerProtocol) -> None:
        self.thread, self.serde, self._after = thread, serde, after
        self.new: dict[int, Message] = {}
        self.edits: dict[int, int] = {}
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
        return next((v for v in versions if original_of(self.message(v)) == described), None)

    def _add(self, message: Message, namesakes: list[int]) -> int:
        version = self._after + len(self.new) + 1
        self.new[version] = message
        if namesakes:
            self.edits[version] = namesakes[-1]
        self._quotable.add(version, message)
        return version
