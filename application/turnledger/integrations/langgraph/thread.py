"""A thread's checkpoints, pending writes and messages, folded from its session."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.types import INTERRUPT, RESUME

from turnledger import Message
from turnledger.extend import Appended, Fold, Recorded, message_of
from turnledger.integrations.langgraph.events import (
    Checkpointed,
    Deleted,
    Listed,
    Span,
    Spelled,
    Wrote,
)

ROOT = ""
_THE_CALLER = "00000000-0000-0000-0000-000000000000"


class Write(NamedTuple):
    path: str
    channel: str
    value: Any
    version: int


@dataclass
class Step:
    """A checkpoint and its writes, which may arrive first. `waiting` maps tasks to their paths."""

    checkpoint: Checkpointed | None = None
    version: int = 0
    writes: dict[tuple[str, int], Write] = field(default_factory=dict)
    updates: list[Wrote] = field(default_factory=list)
    waiting: dict[str, str] = field(default_factory=dict)


class Thread(Fold):
    """Messages go by version. `subgraphs` has the namespaces that ran under each root checkpoint.

    `examples` is a cache, which an erasure drops with the rest.
    """

    events = (Appended, Checkpointed, Wrote, Listed, Spelled, Deleted)

    def __init__(self) -> None:
        self.lists: list[Span] = []
        self.deleted_at = 0
        self._start()

    def _start(self) -> None:
        self.steps: dict[tuple[str, str], Step] = {}
        self.latest: dict[str, str] = {}
        self.subgraphs = defaultdict[str, set[str]](set)
        self.checkpoints: dict[int, Checkpointed] = {}
        self.messages: dict[int, Message] = {}
        self.order: list[int] = []
        self.ids: dict[int, tuple[str, int]] = {}
        self.by_id = defaultdict[str, list[int]](list)
        self.by_text = defaultdict[str, list[int]](list)
        self.by_call: dict[str, tuple[int, int]] = {}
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
            self._name(data.ids, event.version)
            step = self.steps.setdefault((data.namespace, data.id), Step())
            step.checkpoint, step.version = data, event.version
            self.checkpoints[event.version] = data
            self.latest[data.namespace] = max(data.id, self.latest.get(data.namespace, ""))
            if data.namespace != ROOT and (root := parents_of(data).get(ROOT)):
                self.subgraphs[root].add(data.namespace)
        elif isinstance(data, Wrote):
            self._name(data.ids, event.version)
            step = self.steps.setdefault((data.namespace, data.checkpoint), Step())
            for index, channel, value in data.writes:
                step.writes[data.task, index] = Write(data.path, channel, value, event.version)
            step.updates.append(data)
            step.waiting = still_waiting(step.waiting, data)

    def step(self, namespace: str, id: str | None) -> Step:
        """An empty one if there is none."""
        return self.steps.get((namespace, id or "")) or Step()

    def last_step(self, namespace: str) -> Step:
        return self.step(namespace, self.latest.get(namespace))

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

    def _add(self, message: Message) -> None:
        self.messages[message.version] = message
        self.order.append(message.version)
        if message.erased:
            # Its own id may have gone with it, and a reducer would make up another on each run.
            self._name({message.version: f"erased-{message.version}"}, 0)
            return
        self.by_text[message.text].append(message.version)
        for index, call in enumerate(message.tool_calls):
            self.by_call[call.id] = (message.version, index)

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


def still_waiting(waiting: dict[str, str], wrote: Wrote) -> dict[str, str]:
    channels = {channel for _, channel, _ in wrote.writes}
    if INTERRUPT in channels:
        return waiting | {wrote.task: wrote.path}
    if RESUME in channels and wrote.task == _THE_CALLER:
        return {}
    return {task: path for task, path in waiting.items() if task != wrote.task}
