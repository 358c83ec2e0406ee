"""Which events a graph's present state is read from, so that no erasure takes one unasked."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from turnledger_domain.erasure import CHECKPOINT
from turnledger_infrastructure.record.layout import Body


class _Metadata(msgspec.Struct):
    counters_since_delta_snapshot: dict[str, Any] = {}


class _Checkpoint(msgspec.Struct):
    """`kept` has the versions of the events that hold its unchanged values."""

    id: str
    metadata: _Metadata
    namespace: str = ""
    parent: str | None = None
    values: dict[str, msgspec.Raw] = {}
    kept: dict[str, int] = {}


class _Wrote(msgspec.Struct):
    checkpoint: str
    writes: list[tuple[int, str, msgspec.Raw]]


_read_checkpoint = msgspec.json.Decoder(Body[_Checkpoint]).decode
_read_writes = msgspec.json.Decoder(Body[_Wrote]).decode


class GraphState:
    def __init__(self) -> None:
        self._checkpoints: dict[str | None, tuple[int, _Checkpoint]] = {}
        self._latest: dict[str, str] = {}
        self._writes = defaultdict[str | None, list[tuple[int, str]]](list)

    def add(self, version: int, topic: str, body: bytes) -> None:
        if topic != CHECKPOINT:
            wrote = _read_writes(body).data
            self._writes[wrote.checkpoint] += ((version, name) for _, name, _ in wrote.writes)
            return
        step = _read_checkpoint(body).data
        self._checkpoints[step.id] = version, step
        if ":" not in step.namespace:  # A subgraph that is named for a task ends with that task.
            self._latest[step.namespace] = step.id

    def rests_on(self) -> set[int]:
        return {version for id in self._latest.values() for version in self._behind(id)}

    def _behind(self, id: str) -> Iterator[int]:
        """A `DeltaChannel` is read through every checkpoint and write back to its last snapshot."""
        unread = dict(self._checkpoints)
        version, step = unread.pop(id)
        yield from (version, *step.kept.values())
        deltas = set(step.metadata.counters_since_delta_snapshot)
        while (deltas := deltas.difference(step.values, step.kept)) and step.parent in unread:
            yield from (at for at, channel in self._writes[step.parent] if channel in deltas)
            version, step = unread.pop(step.parent)
            yield version
