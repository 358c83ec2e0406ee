"""The core events. What the rules need is permanent, so a session folds with every body erased."""

from datetime import datetime
from typing import Any, Literal, Self

import msgspec

from turnledger_domain.blocks import Block, Text, ToolCall, ToolResult
from turnledger_domain.events import Event, Recorded, Source
from turnledger_domain.exchange import CallRef, Exchange, Slot
from turnledger_domain.messages import Message, Quoting, unquoted
from turnledger_domain.runs import Runs

ERASED_TEXT = "[erased]"

STAND_INS = ("fallback", "restored")
"""The origins of plain summaries that stand in until a summarizer has read the same messages."""


class Tally(msgspec.Struct, omit_defaults=True):
    """Counts over the whole history, a fork's inherited part included."""

    messages: int = 0
    turns: int = 0
    tool_calls: int = 0
    compactions: int = 0

    def add(self, message: Message) -> None:
        self.messages += 1
        if (role := message.role) == "user":
            self.turns += 1
        elif role == "assistant":
            for block in message.content:
                if isinstance(block, ToolCall):
                    self.tool_calls += 1
        elif role == "summary":
            self.compactions += 1


class ResumePoint(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that a load needs to skip the earlier history. It names events and copies no text."""

    live: Runs
    carries: Runs
    exchange: Exchange
    tally: Tally
    pinned: Runs = ()
    stale: Runs = ()
    injected: Runs = ()
    unknown: tuple[Slot, ...] = ()


class Created(Event, frozen=True):
    """The first event of a session."""

    event_type = "created"
    _imports = True

    user: str | None = None
    title: str | None = None
    labels: dict[str, str] = {}

    @classmethod
    def _erased(cls, facts: dict[str, Any]) -> Self:
        return cls()


class Forked(Event, frozen=True):
    """The first event of a fork, numbered on from the parent's version.

    `generation` is the parent's, and `made_from` the events that its title and labels came from.
    """

    event_type = "forked"
    permanent = ("parent", "generation", "exchange", "tally")

    parent: str
    exchange: Exchange
    tally: Tally
    user: str | None = None
    title: str | None = None
    labels: dict[str, str] = {}
    generation: int = 1
    made_from: Source | None = None

    def sources(self) -> tuple[Source, ...]:
        return (self.made_from,) if self.made_from else ()


class Appended(Event, frozen=True, gc=False):
    """One message. A `staged` one is not live until a rewrite or a placement gives it a place.

    `delivers` is the injection that it carries out, `corrects` the call whose unknown outcome it
    settles, and `made_from` the message that it is an edit of, or those that it summarises.
    """

    event_type = "appended"

    message: Message
    staged: bool = False
    delivers: int | None = None
    corrects: CallRef | None = None
    made_from: Source | None = None

    def sources(self) -> tuple[Source, ...]:
        if self.delivers:
            return (Source.of(self.delivers),)
        return (self.made_from, *self._briefed()) if self.made_from else self._briefed()

    def _briefed(self) -> tuple[Source, ...]:
        return self.message.quotes if isinstance(self.message, Quoting) else ()

    def _as_stored(self) -> Self:
        return msgspec.structs.replace(self, message=unquoted(self.message))

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"role": self.message.role}
        for block in self.message.content:
            if isinstance(block, ToolCall):
                facts.setdefault("calls", []).append(block.id)
            elif isinstance(block, ToolResult):
                facts["answers"] = [block.call_id]
                if block.outcome:
                    facts["outcome"] = block.outcome
        if self.staged:
            facts["staged"] = True
        if self.delivers:
            facts["delivers"] = self.delivers
        if self.corrects:
            facts["corrects"] = self.corrects
        return facts

    @classmethod
    def _erased(cls, facts: dict[str, Any]) -> Self:
        content: list[Block] = [Text(ERASED_TEXT)]
        content += [ToolCall(call_id, "erased") for call_id in facts.get("calls", ())]
        if answers := facts.get("answers"):
            content = [ToolResult(answers[0], (Text(ERASED_TEXT),), outcome=facts.get("outcome"))]
        corrects = facts.get("corrects")
        return cls(
            Message(facts["role"], tuple(content), erased=True),
            staged=facts.get("staged", False),
            delivers=facts.get("delivers"),
            corrects=(corrects[0], corrects[1]) if corrects else None,
        )


class Injected(Event, frozen=True):
    """Context held for the next user message, and the events that it quotes."""

    event_type = "injected"

    text: str
    made_from: tuple[Source, ...] = ()

    def sources(self) -> tuple[Source, ...]:
        return self.made_from

    @classmethod
    def _erased(cls, facts: dict[str, Any]) -> Self:
        return cls(ERASED_TEXT)


class Compacted(Event, frozen=True):
    """A summary, which has this event's version, took the place of the `replaced` messages.

    `origin` says who wrote it: `summarizer`, `plain`, `fallback` (the plain one, standing in for a
    summarizer that failed), `restored` (the plain one, in place of one that was erased), or where
    a foreign summary came from. It may also quote `made_from`.
    """

    event_type = "compacted"
    permanent = ("replaced", "point")

    replaced: Runs
    point: ResumePoint
    summary: Message | None = None
    origin: str = ""
    made_from: tuple[Source, ...] = ()

    def sources(self) -> tuple[Source, ...]:
        return (Source(self.replaced), *self.made_from) if self.replaced else self.made_from

    def _carries(self) -> Runs:
        return self.point.carries


class Clipped(Event, frozen=True):
    """From here on the live context shows `content` for the message at `version`."""

    event_type = "clipped"
    permanent = ("version", "stale")

    version: int
    stale: Runs = ()
    content: tuple[Block, ...] | None = None

    def sources(self) -> tuple[Source, ...]:
        return (Source.of(self.version),)


class Rewritten(Event, frozen=True):
    """The live context was set anew, without the `replaced` messages."""

    event_type = "rewritten"
    permanent = ("replaced", "point")

    replaced: Runs
    point: ResumePoint
    reason: str = ""

    def _carries(self) -> Runs:
        return self.point.carries


class Retracted(Event, frozen=True):
    """The `replaced` messages left the live context, and nothing took their place."""

    event_type = "retracted"
    permanent = ("replaced", "exchange", "stale", "point")

    replaced: Runs
    exchange: Exchange
    stale: Runs = ()
    point: ResumePoint | None = None
    reason: str = ""

    def _carries(self) -> Runs | None:
        return self.point.carries if self.point else None


class Placed(Event, frozen=True):
    """The `replaced` messages left the live context, and the `placed` ones now end it.

    Those may come from anywhere in the history, the live context included, and are not copied.
    """

    event_type = "placed"
    permanent = ("placed", "replaced", "exchange", "stale")

    placed: Runs
    exchange: Exchange
    replaced: Runs = ()
    stale: Runs = ()
    reason: str = ""


class Cleared(Event, frozen=True):
    """The chat starts afresh. What was said before is in the history, and is quoted nowhere."""

    event_type = "cleared"

    @classmethod
    def _erased(cls, facts: dict[str, Any]) -> Self:
        return cls()


class Pinned(Event, frozen=True):
    """Compaction keeps this message word for word, or with `pinned` false, no longer does."""

    event_type = "pinned"
    permanent = ("version", "pinned")

    version: int
    pinned: bool = True


class Retitled(Event, frozen=True):
    """The session was given a title, perhaps the one that another had at `made_from`."""

    event_type = "retitled"

    title: str
    made_from: Source | None = None

    def sources(self) -> tuple[Source, ...]:
        return (self.made_from,) if self.made_from else ()


class Labelled(Event, frozen=True):
    """Labels were set or removed. `made_from` is where another session got them."""

    event_type = "labelled"

    labels: dict[str, str] = {}
    removed: tuple[str, ...] = ()
    made_from: Source | None = None

    def sources(self) -> tuple[Source, ...]:
        return (self.made_from,) if self.made_from else ()


class Archived(Event, frozen=True):
    """The session is closed for good."""

    event_type = "archived"

    reason: str = ""

    @classmethod
    def _erased(cls, facts: dict[str, Any]) -> Self:
        return cls()


class CallStarted(Event, frozen=True):
    """A worker is about to run the tool, and expects to be done by `lease_until`."""

    event_type = "call_started"
    permanent = ("call", "lease_until")

    call: CallRef
    lease_until: datetime


class LeaseRenewed(Event, frozen=True):
    """The worker is still running the tool."""

    event_type = "lease_renewed"
    permanent = ("call", "lease_until")

    call: CallRef
    lease_until: datetime


class ApprovalRequested(Event, frozen=True):
    """The call may not start until a person decides."""

    event_type = "approval_requested"
    permanent = ("call",)

    call: CallRef
    reason: str = ""


class WaitEnded(Event, frozen=True):
    """The call waits no longer, and may run. What a person chose is known to the host alone."""

    event_type = "wait_ended"
    permanent = ("call",)

    call: CallRef


class CallDecided(Event, frozen=True):
    """A person chose. A denial is followed, in the same commit, by the result that says so."""

    event_type = "call_decided"
    permanent = ("call", "approved")

    call: CallRef
    approved: bool
    reason: str = ""


class TurnStarted(Event, frozen=True):
    """A worker owns the conversation until `lease_until`. It follows the turn's own messages."""

    event_type = "turn_started"
    permanent = ("lease_until",)

    lease_until: datetime


class TurnRenewed(Event, frozen=True):
    """The owner is still alive."""

    event_type = "turn_renewed"
    permanent = ("lease_until",)

    lease_until: datetime


class TurnEnded(Event, frozen=True):
    """The owner left, perhaps by an error, or another writer went on after its lease `lapsed`."""

    event_type = "turn_ended"
    permanent = ("outcome",)

    outcome: Literal["finished", "failed", "lapsed"]


class Claim(msgspec.Struct, frozen=True):
    """The latest turn: the versions that started it and last changed it, and how it ended."""

    version: int
    changed_at: int
    lease_until: datetime
    outcome: str | None = None

    def is_live(self, now: datetime) -> bool:
        return self.outcome is None and now < self.lease_until


class ContentErased(Event, frozen=True):
    """The bodies of these versions of this stream, of whatever kind, were removed.

    If `whole`, the stream has ended and its id is free. If the session lives on without the body of
    its first event, `user` says again whose it is. `damaged_at` is damage that was there already.
    If it `restores`, the next read of an erased summary writes that summary again.

    The rest keeps the erasure from being undone. `keys` has a digest of each idempotency key that
    went, with its version. `retired` has the facts that the erased events had replaced.
    `kin` names another stream of the same user, so that whoever follows that user hears of an end.
    """

    event_type = "erased"
    permanent = ("versions", "whole", "damaged_at", "restores", "keys", "retired", "kin")

    versions: Runs
    whole: bool = False
    user: str | None = None
    reason: str = ""
    damaged_at: int | None = None
    restores: bool = False
    keys: dict[str, int] = {}
    retired: tuple[str, ...] = ()
    kin: str | None = None


CORE_EVENTS: tuple[type[Event], ...] = (
    Created,
    Forked,
    Appended,
    Injected,
    Compacted,
    Clipped,
    Rewritten,
    Retracted,
    Placed,
    Cleared,
    Pinned,
    Retitled,
    Labelled,
    Archived,
    CallStarted,
    LeaseRenewed,
    ApprovalRequested,
    WaitEnded,
    CallDecided,
    TurnStarted,
    TurnRenewed,
    TurnEnded,
    ContentErased,
)


def is_restoration(event: Event | None) -> bool:
    """It only makes up for an erasure, and like one it is in no other writer's way."""
    return isinstance(event, Compacted) and event.origin == "restored"


def message_of(event: Recorded) -> Message | None:
    """The message that the event adds to the history, with its version and session id."""
    data = event.data
    if type(data) is Appended:
        message = data.message
    elif type(data) is Compacted:
        message = data.summary or Message("summary", (Text(ERASED_TEXT),), erased=True)
    else:
        return None
    return msgspec.structs.replace(message, version=event.version, session_id=event.stream.id)


def advance_exchange(exchange: Exchange, event: Recorded) -> Exchange:
    """Where the conversation stands after the event. May change `exchange` in place."""
    match event.data:
        case Appended(message=message, staged=False):
            exchange.add(message, event.version)
        case ApprovalRequested(call=call):
            exchange.set_waiting(call, True)
        case CallDecided(call=call) | WaitEnded(call=call):
            exchange.set_waiting(call, False)
        case Forked(exchange=after) | Retracted(exchange=after) | Placed(exchange=after):
            return after.copy()
        case Compacted(point=point) | Rewritten(point=point):
            return point.exchange.copy()
    return exchange


def advance_claim(claim: Claim | None, event: Recorded) -> Claim | None:
    match event.data:
        case TurnStarted(lease_until=until):
            return Claim(event.version, event.version, until)
        case TurnRenewed(lease_until=until) if claim:
            return Claim(claim.version, event.version, until)
        case TurnEnded(outcome=outcome) if claim:
            return Claim(claim.version, event.version, claim.lease_until, outcome)
        case Forked() | Archived():
            return None
    return claim
