"""The things that a Codex context is a list of. They hold places in the file, and no text."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import astuple

from turnledger_domain.messages import Role, Usage
from turnledger_infrastructure.formats.spelling import Json
from turnledger_infrastructure.transcripts.agents.content import list_of, object_of
from turnledger_infrastructure.transcripts.agents.lines import Place
from turnledger_infrastructure.transcripts.codex import items


class Item(NamedTuple):
    """An item's place. If it is in a compaction's history, `within` is its index there."""

    key: str
    place: Place
    likeness: str = ""
    within: int | None = None

    def read(self) -> tuple[Json, Json]:
        """The record, and the item."""
        record = self.place.read()
        payload = object_of(record.get("payload", record))
        if self.within is not None:
            return record, object_of(list_of(payload.get("replacement_history"))[self.within])
        return record, items.as_item(payload) if record.get("type") == "event_msg" else payload


class Unit(msgspec.Struct, eq=False):
    """A prompt, a response with its `outputs`, an output that answers no call, or a summary.

    A prompt's `runs` divide its parts into messages. `before` is the context that a summary ended.
    A response's `counts` each have the index of the item that they were written after.
    """

    kind: Literal["prompt", "response", "stray", "summary"]
    items: list[Item]
    runs: list[tuple[Role, int, int]] = []
    outputs: list[Item] = []
    calls: list[str] = []
    model: str | None = None
    counts: list[tuple[int, Usage]] = []
    before: "list[Unit] | None" = None

    @property
    def opens_a_turn(self) -> bool:
        return any(role == "user" for role, _, _ in self.runs)

    def usage_of(self, wanted: Sequence[int]) -> Usage | None:
        """An earlier import took the counts of the items that it stored."""
        counts = [astuple(usage) for at, usage in self.counts if at in wanted]
        return Usage(*map(sum, zip(*counts, strict=True))) if counts else None
