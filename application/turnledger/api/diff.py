"""How two live contexts differ."""

from difflib import SequenceMatcher
from typing import Any

import msgspec

from turnledger.api.replay import Replay
from turnledger.idempotency import fingerprint
from turnledger_domain.messages import Message


class Diff(msgspec.Struct, frozen=True):
    """Messages are compared by content. `changed` has each property's old and new value."""

    removed: list[Message]
    added: list[Message]
    kept: int
    changed: dict[str, tuple[Any, Any]]

    def __bool__(self) -> bool:
        return bool(self.removed or self.added or self.changed)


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
    return Diff(removed, added, len(old) - len(removed), changed)


def _place(message: Message) -> tuple[str, int]:
    return message.session_id, message.version


def _content(message: Message) -> bytes:
    return fingerprint([message.role, message.name, message.content])
