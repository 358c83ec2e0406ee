"""The events of session notes, the bridge and handoff."""

from typing import Literal, TypeAlias

from turnledger_domain.events import Event, Source
from turnledger_domain.memory.knowledge import Remembered

# The labels that link a session to the one before it, and to the one after.
HANDOFF_FROM = "turnledger.handoff_from"
HANDOFF_TO = "turnledger.handoff_to"

Trigger: TypeAlias = Literal["request", "task", "topic", "compaction", "end"]
Passage: TypeAlias = Literal["summary", "call", "reply"]


class Checkpointed(Event, frozen=True):
    """What a checkpoint changed. `completed` is added to, and any other field given is replaced."""

    event_type = "turnledger.checkpointed"

    goal: str | None = None
    state: str | None = None
    completed: tuple[str, ...] = ()
    in_progress: tuple[str, ...] | None = None
    blockers: tuple[str, ...] | None = None
    notes: str | None = None
    load: tuple[str, ...] | None = None
    log: str | None = None


class Bridged(Event, frozen=True):
    """A snapshot is due, here or when the open calls are answered.

    An extractor has read the messages up to version `extracted_until`.
    """

    event_type = "turnledger.bridged"
    permanent = ("trigger", "extracted_until")

    trigger: Trigger
    extracted_until: int = 0


class Extracted(Event, frozen=True):
    """An extractor that read up to `until` found work done or under way in the cited message."""

    event_type = "turnledger.extracted"

    kind: Literal["completed", "in_progress"]
    text: str
    cites: int
    until: int

    def sources(self) -> tuple[Source, ...]:
        return (Source.of(self.cites),)


class Continued(Event, frozen=True):
    """What this session takes over in a handoff. It points at earlier sessions and copies no text.

    `kept` has their checkpoints, knowledge, requests and file calls, and `pinned` their pins.
    `briefing` is a version of this session. `wrote_back` passes the gate at its end.
    """

    event_type = "turnledger.continued"

    kept: tuple[Source, ...] = ()
    pinned: tuple[Source, ...] = ()
    briefing: int = 0
    wrote_back: bool = False


class TakenOver(Event, frozen=True):
    """The predecessor's summary, its last reply, or a call whose outcome it never learned."""

    event_type = "turnledger.taken_over"

    kind: Passage
    text: str
    made_from: tuple[Source, ...]

    def sources(self) -> tuple[Source, ...]:
        return self.made_from


EVENTS = (Checkpointed, Remembered, Bridged, Extracted, Continued, TakenOver)
