"""What a session knows, folded from its events."""

import copy
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import Generic, Self, TypeVar

import msgspec
from msgspec.structs import replace

from turnledger_domain.blocks import ToolCall
from turnledger_domain.calls import OpenCall
from turnledger_domain.errors import NewerFormat
from turnledger_domain.events import Event, Recorded, UnknownEvent, is_core
from turnledger_domain.exchange import CallRef, Exchange, Slot
from turnledger_domain.folds import Aggregate, Owned
from turnledger_domain.messages import Message
from turnledger_domain.runs import to_runs, versions_in
from turnledger_domain.session import events as ev
from turnledger_domain.streams import SESSION, StreamId


class Progress(msgspec.Struct):
    """What has happened to a call since it was made, and the `versions` that say so."""

    asked: bool = False
    approved: bool | None = None
    decided_at: int = 0
    started_at: datetime | None = None
    lease_until: datetime | None = None
    versions: list[int] = []
    reason: str = ""

    @property
    def waiting(self) -> bool:
        return self.asked and self.approved is None


class SessionState(Aggregate):
    """Applying an event has two halves.

    `_remember` takes its content, and `_advance` moves the conversation. A resume point sets
    everything that `_advance` keeps, so the events that it carries need only be remembered.

    `salts` has a random value for the content of each known message, which erasure destroys.
    """

    kind = SESSION
    events = ev.CORE_EVENTS

    def __init__(self) -> None:
        self.id = ""
        self.version = 0
        self.user: str | None = None
        self.title: str | None = None
        self.labels: dict[str, str] = {}
        self.parent: tuple[str, int] | None = None
        self.known: dict[int, Message] = {}
        self.salts: dict[int, bytes] = {}
        self.stand_ins: set[int] = set()
        self.progress: dict[CallRef, Progress] = {}
        self.turn: ev.Claim | None = None
        self._clipped_by: dict[int, int] = {}
        self._call_hashes: dict[int, bytes] = {}
        self._set_by: dict[tuple[str, ...], int] = {}

        self.live: dict[int, Message] = {}
        self.exchange = Exchange()
        self.tally = ev.Tally()
        self.pinned: set[int] = set()
        self.stale: set[int] = set()
        self.injected: list[int] = []
        self.unknown: list[Slot] = []
        self.is_archived = False
        self.archived_because = ""

    def __copy__(self) -> Self:
        """Applying an event to one leaves the other alone."""
        twin = object.__new__(type(self))
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        twin.exchange = self.exchange.copy()
        return twin

    def apply(self, event: Recorded) -> None:
        self.version = version = event.version
        data = event.data
        if type(data) is not ev.Appended:
            self._remember(event)
            self._advance(event)
            return
        message = replace(data.message, version=version, session_id=event.stream.id)
        self._remember_message(message, event)
        self.tally.add(message)
        if data.staged:
            return
        self.live[version] = message
        self.unknown = self.follow(self.exchange, self.unknown, message, version)
        if data.delivers:
            self.injected.remove(data.delivers)
        if data.corrects:
            self.unknown = [slot for slot in self.unknown if slot.ref != data.corrects]

    # Events of other types move the version, and one of an unknown core type stops the load.
    _offer = apply

    def _restore(self, carried: Sequence[Recorded]) -> None:
        for event in carried:
            self._remember(event)

    def _lacks(self, event: Event | None) -> Sequence[int]:
        if type(event) is not ev.Placed:
            return ()
        return [version for version in versions_in(event.placed) if version not in self.known]

    def _moved_by(self, event: Recorded) -> bool:
        edit = ev.Compacted | ev.Clipped | ev.Rewritten | ev.Retracted | ev.Placed
        return isinstance(event.data, ev.Appended | edit) and not ev.is_restoration(event.data)

    def _remember_message(self, message: Message, event: Recorded) -> None:
        self.known[event.version] = message
        self.salts[event.version] = event.salt
        if message.role == "assistant":
            self._call_hashes[event.version] = event.hash

    def _remember(self, event: Recorded) -> None:
        self.turn = ev.advance_claim(self.turn, event)
        match data := event.data:
            case ev.Appended() | ev.Compacted() if message := ev.message_of(event):
                self._remember_message(message, event)
                if isinstance(data, ev.Compacted) and data.origin in ev.STAND_INS:
                    self.stand_ins.add(event.version)
            case ev.Clipped(version=version, content=tuple(content)):
                whole = self.known[version]
                self.known[version] = replace(whole, content=content, clipped=True)
                self.salts[version], self._clipped_by[version] = event.salt, event.version
            case ev.Injected():
                self.known[event.version] = Message.context(data.text)
            case ev.Created() | ev.Forked():
                self.id, self.user, self.title = event.stream.id, data.user, data.title
                self.labels = dict(data.labels)
                if isinstance(data, ev.Forked):
                    self.parent = (data.parent, event.version - 1)
                self._set_by = {("opening",): event.version}
            case ev.Retitled():
                self.title = data.title
                self._set_by["title",] = event.version
            case ev.Labelled():
                self.labels.update(data.labels)
                for name in data.removed:
                    self.labels.pop(name, None)
                for name in (*data.labels, *data.removed):
                    self._set_by["label", name] = event.version
            case ev.ContentErased(user=str(user)) | Owned(user=user):
                self.user = user
                self._set_by["user",] = event.version
            case ev.CallStarted():
                progress = self._progress(data.call, event)
                progress.started_at, progress.lease_until = event.time, data.lease_until
            case ev.LeaseRenewed():
                self._progress(data.call, event).lease_until = data.lease_until
            case ev.ApprovalRequested():
                # A tool that stops to ask is no longer running, and needs a new decision.
                versions = self._progress(data.call, event).versions
                self.progress[data.call] = Progress(
                    asked=True, versions=versions, reason=data.reason
                )
            case ev.WaitEnded():
                self._progress(data.call, event).asked = False
            case ev.CallDecided():
                progress = self._progress(data.call, event)
                progress.approved, progress.decided_at = data.approved, event.version
            case UnknownEvent() if is_core(event.type):
                raise NewerFormat(
                    f"{event.stream} cannot be read at version {event.version}: {data.problem}. "
                    "Upgrade Turnledger."
                )

    def _progress(self, call: CallRef, event: Recorded) -> Progress:
        # A draft shares these with the real state, so none is changed in place.
        earlier = self.progress.get(call) or Progress()
        versions = [*earlier.versions, event.version]
        self.progress[call] = replace(earlier, versions=versions)
        return self.progress[call]

    def follow(
        self, exchange: Exchange, unknown: list[Slot], message: Message, version: int
    ) -> list[Slot]:
        """Add a message to `exchange`, and return the calls whose outcome is then unknown."""
        if exchange.open and exchange.abandons(message):
            unknown = unknown + self._started(exchange.open)
        answered = exchange.add(message, version)
        if answered and (result := message.result) and result.outcome == "unknown":
            return [*unknown, Slot(answered.id, answered.ref)]
        if unknown and (ids := {call.id for call in message.tool_calls}):
            return [Slot(s.id, s.ref, reused=s.reused or s.id in ids) for s in unknown]
        return unknown

    def _started(self, slots: Iterable[Slot]) -> list[Slot]:
        """A lenient command may drop a call that was started. It may have run all the same."""
        return [
            Slot(slot.id, slot.ref)
            for slot in slots
            if slot.ref in self.progress and self.progress[slot.ref].started_at
        ]

    def _advance(self, event: Recorded) -> None:
        if isinstance(event.data, ev.Retracted | ev.Placed):
            self.unknown = self._still_unknown(event.data.exchange)
        self.exchange = ev.advance_exchange(self.exchange, event)
        match data := event.data:
            case ev.Injected():
                self.injected.append(event.version)
            case ev.Clipped():
                self.live[data.version] = self.known[data.version]
                self.stale.update(versions_in(data.stale))
            case ev.Pinned(pinned=True):
                self.pinned.add(data.version)
            case ev.Pinned():
                self.pinned.discard(data.version)
            case ev.Archived() | ev.Forked():
                self.is_archived = isinstance(data, ev.Archived)
                self.archived_because = data.reason if isinstance(data, ev.Archived) else ""
            case ev.Compacted(point=point) | ev.Rewritten(point=point):
                self._settle(point)
            case ev.Retracted(point=ev.ResumePoint() as point):
                self._settle(point)
            case ev.Retracted() | ev.Placed():
                for version in versions_in(data.replaced):
                    del self.live[version]
                    self.pinned.discard(version)
                    self.stale.discard(version)
                for version in versions_in(data.placed if isinstance(data, ev.Placed) else ()):
                    self.live.pop(version, None)
                    self.live[version] = self.known[version]
                self.stale.update(versions_in(data.stale))
                if self.unknown and isinstance(data, ev.Placed):
                    answered = self._answered()
                    self.unknown = [slot for slot in self.unknown if slot.ref not in answered]

    def _answered(self) -> set[CallRef]:
        """The calls that have a real result in the live context, which a placement may bring."""
        exchange, answered = Exchange(), set[CallRef]()
        for version, message in self.live.items():
            slot = exchange.add(message, version)
            if slot and message.result and message.result.outcome != "unknown":
                answered.add(slot.ref)
        return answered

    def _settle(self, point: ev.ResumePoint) -> None:
        self.live = {version: self.known[version] for version in versions_in(point.live)}
        self.tally = replace(point.tally)
        self.pinned = set(versions_in(point.pinned))
        self.stale = set(versions_in(point.stale))
        self.injected = list(versions_in(point.injected))
        self.unknown = list(point.unknown)
        kept = {*versions_in(point.carries), self.version}
        self.known = {v: message for v, message in self.known.items() if v in kept}
        self.stand_ins &= kept
        self.salts = {v: salt for v, salt in self.salts.items() if v in kept}
        self._clipped_by = {v: by for v, by in self._clipped_by.items() if by in kept}
        self._call_hashes = {v: value for v, value in self._call_hashes.items() if v in kept}
        self.progress = {ref: p for ref, p in self.progress.items() if ref[0] in kept}

    def _still_unknown(self, exchange: Exchange) -> list[Slot]:
        reopened = {slot.ref for slot in exchange.open}
        unknown = self.unknown + self._started(self.exchange.open)
        return [slot for slot in unknown if slot.ref not in reopened]

    def resume_point(
        self, live: Sequence[int], exchange: Exchange, stale: Iterable[int], *, minted: int = 0
    ) -> ev.ResumePoint:
        """Describe the session with `live` as its context. `minted` is the version of a summary."""
        staying = set(live)
        unknown = self._still_unknown(exchange)
        carries = {*self.injected, *self._set_by.values()}
        if claim := self.turn:
            carries |= {claim.version, claim.changed_at}
        callers = staying.union(slot.ref[0] for slot in unknown)
        carries |= callers - {minted}
        carries.update(by for version, by in self._clipped_by.items() if version in callers)
        for (version, _), progress in self.progress.items():
            if version in callers:
                carries.update(progress.versions)
        tally = replace(self.tally)
        if minted:
            tally.add(Message("summary"))
        return ev.ResumePoint(
            live=to_runs(live),
            carries=to_runs(sorted(carries)),
            exchange=exchange.copy(),
            tally=tally,
            pinned=to_runs(sorted(self.pinned & staying)),
            stale=to_runs(sorted((self.stale & staying).union(stale))),
            injected=to_runs(self.injected),
            unknown=tuple(unknown),
        )

    def is_running(self, now: Callable[[], datetime]) -> bool:
        """Whether a turn's owner is alive, as far as its lease shows."""
        claim = self.turn
        return claim is not None and claim.outcome is None and claim.is_live(now())

    @property
    def metadata_versions(self) -> list[int]:
        return list(self._set_by.values())

    @property
    def was_claimed(self) -> bool:
        """Whether its user was named after its first event."""
        return ("user",) in self._set_by

    @property
    def titled_at(self) -> int:
        return self._set_by.get(("title",)) or self._set_by["opening",]

    def set_at(self, label: str) -> int:
        """The version of the event that gave a label its value."""
        return self._set_by.get(("label", label)) or self._set_by["opening",]

    def key_of(self, ref: CallRef) -> str:
        # An event's hash covers a random salt, so no other call in any log shares this.
        return f"{self._call_hashes[ref[0]][:16].hex()}-{ref[1]}"

    def describe(self, ref: CallRef) -> OpenCall:
        return self._describe(ref, self.known[ref[0]].tool_calls[ref[1]])

    def describe_all(self, slots: Sequence[Slot]) -> list[OpenCall]:
        """It lists each message's calls once, where `describe` lists them for every call."""
        calls = {v: self.known[v].tool_calls for v in {slot.ref[0] for slot in slots}}
        return [self._describe(slot.ref, calls[slot.ref[0]][slot.ref[1]]) for slot in slots]

    def _describe(self, ref: CallRef, call: ToolCall) -> OpenCall:
        progress = self.progress.get(ref) or Progress()
        return OpenCall(
            call.id,
            call.name,
            call.arguments,
            "started" if progress.started_at else "waiting" if progress.waiting else "requested",
            self.key_of(ref),
            ref[0],
            progress.approved,
            progress.started_at,
            progress.lease_until,
            progress.reason,
        )

    @property
    def open_calls(self) -> list[OpenCall]:
        return self.describe_all(self.exchange.open)


_NEVER = datetime.min.replace(tzinfo=UTC)


S = TypeVar("S", bound=SessionState)


class Draft(Generic[S]):
    """Collects events, shows the state that they would lead to, and leaves the real one alone."""

    def __init__(self, base: S) -> None:
        self.events: list[Event] = []
        self._base = base
        self._scratch: S | None = None

    @property
    def next_version(self) -> int:
        return self._base.version + len(self.events) + 1

    def state(self) -> S:
        """The first call costs as much as the live context."""
        if self._scratch is None:
            self._scratch = copy.copy(self._base)
        for version in range(self._scratch.version + 1, self.next_version):
            self._scratch.apply(self.recorded(version))
        return self._scratch

    def recorded(self, version: int) -> Recorded:
        """One of the draft's own events, as yet with no time or hash."""
        event = self.events[version - self._base.version - 1]
        stream = StreamId("", SESSION, self._base.id)
        return Recorded(stream, version, event.event_type, _NEVER, b"", event)
