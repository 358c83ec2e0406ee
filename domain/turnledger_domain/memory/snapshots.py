"""The bridge's first layer: each stretch of a session, as items that point into the log."""

from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec

from turnledger_domain.briefing import Place, Quote
from turnledger_domain.events import Recorded
from turnledger_domain.memory.events import Checkpointed, Extracted, Trigger
from turnledger_domain.memory.knowledge import Remembered
from turnledger_domain.memory.note import log_line, sections_of, update
from turnledger_domain.memory.notebook import Notebook, Touch
from turnledger_domain.session.events import Appended

_DECIDED = ("decision", "fact", "lesson", "feedback")
_MADE = ("artifact", "changed")


class SnapshotItem(msgspec.Struct, frozen=True):
    """`kind` is request, log, completed, read, changed, in_progress, blocker, or that of knowledge.

    `version` is the event in which to find it whole. `time` is a message's `sent_at`, if any.
    """

    kind: str
    text: str
    version: int
    time: datetime


class Snapshot(msgspec.Struct, frozen=True):
    """It covers versions `first` to `last`, and the next one goes on from there, so none is lost.

    `decided` has the decisions and the other knowledge. `in_progress` is as it stood at the end.
    """

    session_id: str
    trigger: Trigger
    first: int
    last: int
    time: datetime
    happened: tuple[SnapshotItem, ...]
    decided: tuple[SnapshotItem, ...]
    made: tuple[SnapshotItem, ...]
    in_progress: tuple[SnapshotItem, ...]


class Snapshots(Notebook):
    def __init__(self) -> None:
        super().__init__()
        self.taken: list[Snapshot] = []
        self._items: list[SnapshotItem] = []
        self._sections = sections_of(())
        self._times: dict[int, datetime] = {}

    def take(self, event: Recorded) -> None:
        # A turn that a handoff moved here is in the snapshots of the session where it happened.
        if isinstance(data := event.data, Appended) and data.made_from and data.made_from.stream:
            return
        super().take(event)
        match data:
            case Checkpointed():
                update(self._sections, event)
                self._times[event.version] = event.time
                if data.log or not data.completed:
                    self._add("log", log_line(data), event)
                for text in data.completed:
                    self._add("completed", text, event)
            case Remembered() | Extracted():
                self._add(data.kind, data.text, event)

    def _request(self, request: Quote, event: Recorded) -> None:
        self._add("request", request.text, event)

    def _touch(self, touch: Touch, places: tuple[Place, ...], event: Recorded) -> None:
        kind = "changed" if touch.changed else "read"
        self._items.append(SnapshotItem(kind, touch.path, places[0][1], _time_of(event)))

    def _add(self, kind: str, text: str, event: Recorded) -> None:
        self._items.append(SnapshotItem(kind, text, event.version, _time_of(event)))

    def _bridge(self, trigger: Trigger, event: Recorded) -> None:
        items, self._items = self._items, []
        first = self.taken[-1].last + 1 if self.taken else 1
        snapshot = Snapshot(
            *(event.stream.id, trigger, first, event.version, event.time),
            happened=tuple(i for i in items if i.kind not in (*_DECIDED, *_MADE, "in_progress")),
            decided=tuple(item for item in items if item.kind in _DECIDED),
            made=tuple(item for item in items if item.kind in _MADE),
            in_progress=(*(item for item in items if item.kind == "in_progress"), *self._open()),
        )
        self.taken.append(snapshot)

    def _open(self) -> Iterator[SnapshotItem]:
        for kind, name in (("in_progress", "in_progress"), ("blocker", "blockers")):
            for text, ((_, version),) in self._sections[name]:
                yield SnapshotItem(kind, text, version, self._times[version])


def _time_of(event: Recorded) -> datetime:
    """An imported conversation belongs to the days on which it took place."""
    sent_at = event.data.message.sent_at if isinstance(event.data, Appended) else None
    return sent_at.astimezone(UTC) if sent_at else event.time
