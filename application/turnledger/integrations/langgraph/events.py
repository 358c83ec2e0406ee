"""What a thread records beside its messages. Values are JSON, as `references` packs it."""

from typing import Any

import msgspec

from turnledger.extend import Event, Source


class Span(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """A list of messages: the `Listed` with that `number`, if any, and then these ranges.

    A range is every message from one version to another, whatever other events lie between.
    """

    ranges: tuple[tuple[int, int], ...] = ()
    number: int = 0


class Listed(Event, frozen=True):
    """Gives a scattered list the next number, from 1, so that checkpoints need not repeat it."""

    event_type = "turnledger.langgraph.listed"
    permanent = ("span",)

    span: Span


class Spelled(Event, frozen=True):
    """The dict that a message came as, from this event on, if it had more than role and content."""

    event_type = "turnledger.langgraph.spelled"

    message: int
    value: Any

    def sources(self) -> tuple[Source, ...]:
        return (Source.of(self.message),)


class Checkpointed(Event, frozen=True):
    """`frame` is the checkpoint without its id and values.

    `kept` names the event that holds each unchanged channel. `ids` gives messages their LangChain
    ids from this event on: held here, an id outlives the erasure of its message.
    """

    event_type = "turnledger.langgraph.checkpointed"

    id: str
    frame: Any
    metadata: Any
    namespace: str = ""
    parent: str | None = None
    values: dict[str, Any] = {}
    kept: dict[str, int] = {}
    conversation: Span = Span()
    ids: dict[int, str] = {}


class Wrote(Event, frozen=True):
    """A task's pending writes, each an index, a channel and a value.

    They take the ids in `removed` out of the conversation, and then add what was `said`.
    """

    event_type = "turnledger.langgraph.wrote"

    checkpoint: str
    task: str
    writes: list[tuple[int, str, Any]]
    namespace: str = ""
    path: str = ""
    removed: tuple[str, ...] = ()
    said: Span = Span()
    ids: dict[int, str] = {}
    may_quote: tuple[int, ...] = ()

    def sources(self) -> tuple[Source, ...]:
        return (Source.of(*self.may_quote),) if self.may_quote else ()


class Paused(Event, frozen=True):
    """The graph has stopped at its latest checkpoint for `interrupt_before` or the like."""

    event_type = "turnledger.langgraph.paused"


class Resumed(Event, frozen=True):
    """A run has begun, so whatever was paused or interrupted no longer is."""

    event_type = "turnledger.langgraph.resumed"


class SetAside(Event, frozen=True):
    """The live messages that are not the conversation's, but subgraphs' unanswered exchanges."""

    event_type = "turnledger.langgraph.set_aside"
    permanent = ("versions",)

    versions: tuple[int, ...] = ()


class Dropped(Event, frozen=True):
    """These checkpoints, each a namespace and an id, are no longer the thread's."""

    event_type = "turnledger.langgraph.dropped"
    permanent = ("steps",)

    steps: tuple[tuple[str, str], ...] = ()


class Deleted(Event, frozen=True):
    """The thread starts afresh. Its session lives on, because a fork inherits from it."""

    event_type = "turnledger.langgraph.deleted"
