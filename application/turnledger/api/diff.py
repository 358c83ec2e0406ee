"""How two live contexts differ."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from os.path import commonprefix
from typing import Any, Self

import msgspec

from turnledger.api.replay import Replay
from turnledger.idempotency import fingerprint
from turnledger.text.describe import part
from turnledger_domain.blocks import Block, Opaque, ToolResult
from turnledger_domain.messages import Message

_SHORTEST_TAIL = 12  # Characters. Fewer may recur by chance.


class Clip(msgspec.Struct, frozen=True):
    """One message as each side shows it. `cuts` has each text that went, and what replaced it."""

    before: Message
    after: Message
    cuts: list[tuple[str, str]]

    @classmethod
    def between(cls, before: Message, after: Message) -> Self:
        """Work out the cuts."""
        return cls(before, after, _cuts(before, after))


class Diff(msgspec.Struct, frozen=True):
    """Messages are compared by content. `changed` has each property's old and new value.

    A message that is `clipped` otherwise on one side is not among the `kept`.
    """

    removed: list[Message]
    added: list[Message]
    kept: int
    changed: dict[str, tuple[Any, Any]]
    clipped: list[Clip] = []

    def __bool__(self) -> bool:
        return bool(self.removed or self.added or self.changed or self.clipped)


def diff(before: Replay, after: Replay) -> Diff:
    old, new = before.context(), after.context()
    removed, added = [], []
    # An event that both sides share matches only itself, however often its words recur.
    shared = set(map(_place, old)) & set(map(_place, new))
    keys = [
        [_place(m) if _place(m) in shared else _content(m) for m in side] for side in (old, new)
    ]
    matcher = SequenceMatcher(None, keys[0], keys[1])
    for change, start, end, other_start, other_end in matcher.get_opcodes():
        if change != "equal":
            removed += old[start:end]
            added += new[other_start:other_end]
    changed = {
        name: (getattr(before, name), getattr(after, name))
        for name in ("status", "title", "user", "labels", "pinned", "injected")
        if getattr(before, name) != getattr(after, name)
    }
    states = [{call.id: call.state for call in side.open_calls} for side in (before, after)]
    if states[0] != states[1]:
        changed["open_calls"] = (states[0], states[1])
    gone, now = set(map(_place, removed)), {_place(message): message for message in new}
    pairs = ((m, now[_place(m)]) for m in old if _place(m) in shared and _place(m) not in gone)
    clipped = [Clip.between(a, b) for a, b in pairs if a.content != b.content]
    return Diff(removed, added, len(old) - len(removed) - len(clipped), changed, clipped)


def _cuts(before: Message, after: Message) -> list[tuple[str, str]]:
    old, new = (list(_texts(message.content)) for message in (before, after))
    if len(old) != len(new):
        old, new = ["\n".join(old)], ["\n".join(new)]
    return [cut for a, b in zip(old, new, strict=True) if a != b for cut in _between(a, b)]


def _texts(blocks: Iterable[Block]) -> Iterator[str]:
    for block in blocks:
        if isinstance(block, ToolResult):
            yield from _texts(block.content)
        elif isinstance(block, Opaque):
            yield msgspec.json.encode(block.value).decode()
        else:
            caption, text = part(block)
            yield f"[{caption}] {text}".rstrip() if caption else text


def _between(old: str, new: str) -> list[tuple[str, str]]:
    """A clip keeps the start and the end of a text, and may add a note after them."""
    start = len(commonprefix([old, new]))  # noqa: RUF071
    old, new = old[start:], new[start:]
    # Where the longest end of the old text begins that the new one still has.
    tail = bisect_left(range(len(old)), True, key=lambda at: old[at:] in new)
    if len(old) - tail < _SHORTEST_TAIL:
        return [(old, new)]
    put, _, note = new.rpartition(old[tail:])
    return [cut for cut in [(old[:tail], put), ("", note)] if any(cut)]


def _place(message: Message) -> tuple[str, int]:
    return message.session_id, message.version


def _content(message: Message) -> bytes:
    return fingerprint([message.role, message.name, message.content])
