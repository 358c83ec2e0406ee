"""A thread's checkpoints, pending writes and messages, folded from its session."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.types import INTERRUPT, RESUME

from turnledger import Message
from turnledger.extend import Appended, Fold, Recorded, message_of
from turnledger.integrations.langgraph.events import (
    Checkpointed,
    Deleted,
    Dropped,
    Listed,
    Paused,
    Resumed,
    SetAside,
    Span,
    Spelled,
    Wrote,
)
from turnledger.integrations.langgraph.messages import joined_text

ROOT = ""
PAUSE = "pause"
"""Stands among the interrupted tasks for a stop that is none of theirs."""

THE_CALLER = "00000000-0000-0000-0000-000000000000"


class Quotable:
    """Versions by whole text, and each call's version and index by its id, which may repeat."""

    def __init__(self) -> None:
        self.by_text = defaultdict[str, list[int]](list)
        self.by_call = defaultdict[str, list[tuple[int, int]]](list)

    def add(self, version: int, message: Message) -> None:
        for text in {message.text, joined_text(message)}:
            self.by_text[text].append(version)
        for index, call in enumerate(message.tool_calls):
            self.by_call[call.id].append((version, index))


class Write(NamedTuple):
    path: str
    channel: str
    value: Any
    version: int


@dataclass
class Step:
    """A checkpoint and its writes, which may arrive first."""

    checkpoint: Checkpointed | None = None
    version: int = 0
    writes: dict[tuple[str, int], Write] = field(default_factory=dict)
    updates: list[Wrote] = field(default_factory=list)
    is_dropped: bool = False


class Thread(Fold):
    """Messages go by version. `subgraphs` has the namespaces that ran under each root checkpoint.

    `waiting` has the path of each interrupted task, by its step's namespace and id.
    `examples` is a cache, which an erasure drops with the rest.
    """

    events = (
        *(Appended, Checkpointed, Wrote, Listed, Spelled),
        *(Paused, Resumed, SetAside, Dropped, Deleted),
    )

    def __init__(self) -> None:
        self.lists: list[Span] = []
        self.deleted_at = 0
        self._hears_of_runs = False
        self._start()

    def _start(self) -> None:
        self.steps: dict[tuple[str, str], Step] = {}
        self.latest: dict[str, str] = {}
        self.subgraphs = defaultdict[str, set[str]](set)
        self.waiting: dict[tuple[str, str], dict[str, str]] = {}
        self.aside: tuple[int, ...] = ()
        self.checkpoints: dict[int, Checkpointed] = {}
        self.messages: dict[int, Message] = {}
        self.order: list[int] = []
        self.ids: dict[int, tuple[str, int]] = {}
        self.by_id = defaultdict[str, list[int]](list)
        self.quotable = Quotable()
        self.list_from: dict[int, int] = {}
        self.spellings = defaultdict[int, list[tuple[int, Any]]](list)
        self.examples: dict[int, BaseMessage] = {}

    def apply(self, event: Recorded) -> None:
        data = event.data
        if event.type == Deleted.event_type:
            self._start()
            self.deleted_at = event.version
        elif message := message_of(event):
            self._add(message)
        elif isinstance(data, Listed):
            self.lists.append(data.span)
            self.list_from[self._first_of(data.span)] = len(self.lists)
        elif isinstance(data, Spelled):
            self.spellings[data.message].append((event.version, data.value))
        elif isinstance(data, Checkpointed):
            self._checkpointed(data, event.version)
        elif isinstance(data, Wrote):
            self._wrote(data, event.version)
        elif isinstance(data, SetAside):
            self.aside = data.versions
        elif isinstance(data, Dropped):
            self._drop(data.steps)
        elif event.type == Paused.event_type:
            self.waiting[ROOT, self.latest.get(ROOT, "")] = {PAUSE: ""}
        elif event.type == Resumed.event_type:
            self.waiting, self._hears_of_runs = {}, True

    def step(self, namespace: str, id: str | None) -> Step:
        """An empty one if there is none."""
        return self.steps.get((namespace, id or "")) or Step()

    def last_step(self, namespace: str) -> Step:
        return self.step(namespace, self.latest.get(namespace))

    def kept_steps(self) -> list[tuple[tuple[str, str], Step]]:
        return [(key, s) for key, s in self.steps.items() if s.checkpoint and not s.is_dropped]

    def is_latest(self, step: Step) -> bool:
        return step.checkpoint is not None and step is self.last_step(step.checkpoint.namespace)

    def under_way(self) -> list[Step]:
        """The last step of the root, and of each subgraph running within it, outermost first."""
        steps = map(self.last_step, self.subgraphs.get(self.latest.get(ROOT, ""), ()))
        inner = {
            (len(parents), step.version): step
            for step in steps
            if step.checkpoint and (parents := parents_of(step.checkpoint))
            if parents.items() <= self.latest.items()
        }
        return [self.last_step(ROOT), *(inner[key] for key in sorted(inner))]

    def waiting_at(self, step: Step) -> dict[str, str]:
        stored = step.checkpoint
        return self.waiting.get((stored.namespace, stored.id), {}) if stored else {}

    def values_of(self, step: Step) -> dict[str, tuple[Any, int]]:
        """Each channel's packed value, and the version of the event that holds it."""
        if not (stored := step.checkpoint):
            return {}
        values = {name: (packed, step.version) for name, packed in stored.values.items()}
        for name, version in stored.kept.items():
            if holder := self.checkpoints.get(version):  # If not, it was erased.
                values[name] = holder.values[name], version
        return values

    def versions(self, span: Span) -> list[int]:
        chain, found = [span], []
        while chain[-1].number:
            chain.append(self.lists[chain[-1].number - 1])
        for first, last in (pair for link in reversed(chain) for pair in link.ranges):
            found += self.order[bisect_left(self.order, first) : bisect_right(self.order, last)]
        return found

    def id_of(self, version: int, *, at: int | None = None) -> str | None:
        """A reducer may give a message its id later, and earlier writes still have none."""
        id, since = self.ids.get(version, (None, 0))
        return id if at is None or since <= at else None

    def spelling(self, message: Message, version: int, *, at: int | None = None) -> Any:
        """The packed dict that stands for the message with that version."""
        for since, value in reversed(self.spellings.get(version, ())):
            if at is None or since <= at:
                return value
        return {"role": message.role, "content": {"$content": version}}

    def _checkpointed(self, data: Checkpointed, version: int) -> None:
        self._name(data.ids, version)
        step = self.steps.setdefault((data.namespace, data.id), Step())
        step.checkpoint, step.version, step.is_dropped = data, version, False
        self.checkpoints[version] = data
        self.latest[data.namespace] = max(data.id, self.latest.get(data.namespace, ""))
        if data.namespace != ROOT and (root := parents_of(data).get(ROOT)):
            self.subgraphs[root].add(data.namespace)
        # A pause lasts through a person's edits of the state.
        was_paused = PAUSE in self.waiting.get((data.namespace, data.parent or ""), ())
        match data.metadata:
            case {"source": "update"} if was_paused:
                self.waiting[data.namespace, data.id] = {PAUSE: ""}

    def _wrote(self, data: Wrote, version: int) -> None:
        self._name(data.ids, version)
        step = self.steps.setdefault(key := (data.namespace, data.checkpoint), Step())
        for index, channel, value in data.writes:
            step.writes[data.task, index] = Write(data.path, channel, value, version)
        step.updates.append(data)
        channels = {channel for _, channel, _ in data.writes}
        if INTERRUPT in channels:
            self.waiting.setdefault(key, {})[data.task] = data.path
        # This write is saved in the background, and may come after the next interrupt.
        elif RESUME in channels and data.task == THE_CALLER and not self._hears_of_runs:
            self.waiting = {}
        else:
            self.waiting.get(key, {}).pop(data.task, None)

    def _drop(self, steps: Iterable[tuple[str, str]]) -> None:
        """They are still needed by their children, for unchanged values and a delta's writes."""
        for key in steps:
            self.steps.get(key, Step()).is_dropped = True
            self.waiting.pop(key, None)
        self.latest = dict(sorted(key for key, _ in self.kept_steps()))

    def _add(self, message: Message) -> None:
        self.messages[message.version] = message
        self.order.append(message.version)
        if message.erased:
            # Its own id may have gone with it, and a reducer would make up another on each run.
            self._name({message.version: f"erased-{message.version}"}, 0)
            return
        self.quotable.add(message.version, message)

    def _name(self, ids: dict[int, str], at: int) -> None:
        for version, id in ids.items():
            self.ids[version] = (id, at)
            self.by_id[id].append(version)

    def _first_of(self, span: Span) -> int:
        while span.number:
            span = self.lists[span.number - 1]
        return span.ranges[0][0]


def parents_of(checkpoint: Checkpointed) -> dict[str, str]:
    """The id of the checkpoint that each enclosing graph was at, by namespace."""
    match checkpoint.metadata:
        case {"parents": dict(parents)}:
            return {space: id for space, id in parents.items() if isinstance(id, str)}
    return {}
