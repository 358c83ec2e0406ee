"""The load, decide, commit loop that every aggregate shares."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from datetime import datetime
from functools import reduce
from operator import attrgetter
from time import perf_counter
from typing import Any, Generic, Self, TypeVar

import msgspec

from turnledger.core import eraser, quotes, remains, telemetry
from turnledger.core.cache import FEW_ERASURES, Kept
from turnledger.core.scope import Scope
from turnledger.idempotency import KeyWindow, key_digest, key_of_earlier_use, repeat_of
from turnledger_domain.errors import Conflict, LedgerError, SessionHeld
from turnledger_domain.events import Event, Recorded
from turnledger_domain.folds import Aggregate, Receipt
from turnledger_domain.runs import merged, to_runs, versions_in
from turnledger_domain.session import billing, turns
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import (
    Appended,
    Claim,
    ContentErased,
    advance_claim,
)
from turnledger_domain.streams import StreamId
from turnledger_domain.values import checked_id
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.otel import is_configured
from turnledger_infrastructure.record.erasures import erasures_of, has_ended
from turnledger_infrastructure.record.writer import Commit
from turnledger_infrastructure.stores.base import Head

A = TypeVar("A", bound=Aggregate)

_sources = attrgetter("sources")

_RECENT = 32
_BYTES_AN_EVENT = 600  # About what Python takes to hold one, apart from its text.
_GAP_WORTH_READING = 16  # Each run costs several queries to find a hash to trust.


def _nothing(_: Aggregate) -> Sequence[Event]:
    return ()


class Stream(Generic[A]):
    """An aggregate's state, and the commit token that goes with it.

    `behind_since` is the last that the caller saw, if a command has taken in changes since.
    `recent` has the last events taken, so that folds can follow without reading them again.
    `owner` is set while this handle is in a turn, whose rules then stand in for `behind_since`.
    A turn, claimed or not, takes a reload to mean that its text was erased, and so `is_exact`:
    it never reloads just to save reading about the erasures of others.
    `activity` is the turn or compaction that is being traced. A turn that `is_entering` may wait.
    """

    activity: telemetry.Activity | None = None
    is_entering = False

    def __init__(self, scope: Scope, id: StreamId, aggregate: type[A], end: Head | None) -> None:
        self.scope, self.id, self._aggregate = scope, id, aggregate
        self.behind_since: Head | None = None
        self.owner: turns.Owner | None = None
        self.is_past = self.uses_cache = self.is_exact = False
        self._confirmed: Head | None = None
        self._measured: tuple[int, int, int] = 0, 0, 0
        self.folds: dict[type, Any] = {}
        self.erasures = scope.log.feed.erasures()
        self._load(end)

    def twin(self, scope: Scope) -> Self:
        """A stream at the same version, which shares nothing that either will change."""
        twin = copy(self)
        twin.scope, twin.folds, twin.owner, twin.behind_since = scope, {}, None, None
        twin.is_exact, twin.is_entering, twin.activity = False, False, None
        twin.state, twin._keys = copy(self.state), copy(self._keys)
        twin._hashes, twin.recent = dict(self._hashes), copy(self.recent)
        return twin

    def keep(self) -> None:
        """Leave the state in the cache, for the next handle on this session."""
        cache, state = self.scope.log.cache, self.state
        assert self.head is not None and isinstance(state, Session)
        self.uses_cache = True
        # Measuring is as dear as loading, so only what is new is measured until some of it goes.
        since, count, text = self._measured
        new = [message for version, message in state.known.items() if version > since]
        if len(state.known) != count + len(new):
            new, text = list(state.known.values()), 0
        text += len(msgspec.json.encode(new))
        self._measured = self.version, len(state.known), text
        size = 2 * text + _BYTES_AN_EVENT * (len(self._hashes) + len(self._keys) + _RECENT)
        cache.put(Kept(self.id, self.head, self.erasures, self.twin(self.scope), size))

    @property
    def version(self) -> int:
        return self.head.version if self.head else 0

    def has(self, head: Head) -> bool:
        """Whether that event is in this history. It must be no later than this handle's."""
        known = self._hashes.get(head.version)
        return head.hash == (known or self.scope.log.reader.tip(self.id, head.version).hash)

    def refresh(self) -> None:
        self.heed_erasures()
        self._take(self._unseen())
        self.behind_since = None

    def heed_erasures(self) -> bool:
        """Load again, at the same version, if any process has erased from this history since."""
        feed = self.scope.log.feed
        mark = feed.erasures()
        if mark == self.erasures:
            return False
        if mark < self.erasures:
            self.scope.log.cache.clear()
        self.scope.log.cache.heed(mark)
        few = self.is_exact or mark - self.erasures <= FEW_ERASURES
        targets = feed.targets_since(self.erasures) if few else None
        if has_ended(self.scope.log.store, self.id):
            self.state, self._keys = self._aggregate(), KeyWindow()
            raise self.scope.not_found(self.id, erased=True)
        mine = (
            {name for name, _ in self.scope.lineage(self.id, self.version)} if self.head else set()
        )
        touched = targets is None or any(target.stream in mine for target in targets)
        if touched:
            self._reload(self.head)
        self.erasures = mark
        return touched

    def commit(
        self,
        decide: Callable[[A], Sequence[Event]],
        *,
        exclusive: bool = False,
        key: str | None = None,
        fingerprint: bytes | None = None,
    ) -> Receipt:
        """Decide again on the latest state whenever another writer gets in first.

        An `exclusive` command rests on what the caller last saw, so it is refused if that has moved
        on. Other commands take in the change, and leave the handle out of date until `refresh`.
        """
        key = None if key is None else checked_id(key, "idempotency key")
        if key is not None and (first := self._keyed(key)):
            return self._repeat(first, fingerprint)
        if key is not None and (version := self._erased_key(key)) is not None:
            if not version:
                raise key_of_earlier_use(self.id)
            return Receipt(version, duplicate=True)
        while True:
            refusal, events = None, None
            try:
                if exclusive and self.behind_since and not self.owner:
                    raise self._busy([]) or self._conflict()
                events = self._admitted(decide)
                quotes.require_unerased(self.scope, events)
            except LedgerError as error:
                refusal, events = error, None
            # Only events that may repeat earlier text make a commit look for erasures.
            if events and any(e.sources() for e in events) and self._missed_an_erasure():
                continue
            if events and self._write(events, key, fingerprint):
                return Receipt(self.version)

            # A refusal, or having nothing to do, is also a verdict on state that may be old.
            if self.heed_erasures():
                continue
            unseen = self._unseen()
            if not unseen:
                if refusal or events:
                    raise self.refused(refusal or self.scope.log.reader.damage(self.id))
                if decide is not _nothing:  # It may be a retry, which finds its work done.
                    self._confirm(self.head)
                return Receipt(self.version)
            if key is not None and (receipt := self._repeat_among(unseen, key, fingerprint)):
                return receipt
            moved = any(map(self.state._moved_by, unseen))
            if moved and exclusive and not self.owner:
                busy = None if events and turns.only_reports(events) else self._busy(unseen)
                raise self.refused(busy or self._conflict())
            before = self.head
            self._take(unseen)
            if moved and not (self.owner and self.owner.holds(self._claim())):
                self.behind_since = self.behind_since or before

    def refused(self, error: LedgerError) -> LedgerError:
        """Report an error that is about to be raised."""
        telemetry.refused(self, error, will_retry=self.is_entering)
        return error

    def require_current(self) -> None:
        """Meet any conflict now, before paying for a model call or acting on what was read."""
        self.commit(_nothing, exclusive=True)
        try:
            self.require_free()
        except LedgerError as error:
            self.refused(error)
            raise

    def require_free(self) -> None:
        """Raise if, as far as this handle has read, the conversation is another worker's."""
        if isinstance(self.state, Session):
            turns.require_free(self.state, self.owner, self.scope.now)

    def start(
        self, opening: Sequence[Event], key: str | None = None, fingerprint: bytes | None = None
    ) -> bool:
        """Write a stream's first commit. False if its id is taken."""
        return self._write(opening, key, fingerprint)

    def branch(self, id: StreamId, opening: Sequence[Event]) -> Head | None:
        """Start a stream that chains to this one's head. None if its id is taken."""
        # If this version is itself inherited, the link goes to the stream that holds it.
        holder = self.scope.log.reader.holder(self.id, self.version).stream
        commit = Commit(id, self.head, opening, self._now(), {}, holder, self.scope.actor)
        recorded = (
            telemetry.write(self, commit)
            if is_configured()
            else self.scope.log.writer.write(commit)
        )
        if recorded is None:
            return None
        eraser.require_inheritance(self.scope, id, self.id)
        self._catch_erasure_race(recorded)
        return Head(recorded[-1].version, recorded[-1].hash)

    def recall(self, versions: Iterable[int]) -> list[Recorded]:
        """Read events that a resume point left behind, so that a later one can carry them."""
        reader, wanted, events = self.scope.log.reader, set(versions), list[Recorded]()
        for first, last in merged(to_runs(sorted(wanted)), gap=_GAP_WORTH_READING):
            run = reader.forward(self.id, first, reader.tip(self.id, last))
            events += (event for event in run if event.version in wanted)
        self._hashes.update((event.version, event.hash) for event in events)
        return events

    def _admitted(self, decide: Callable[[A], Sequence[Event]]) -> Sequence[Event]:
        try:
            events = decide(self.state)
        except SessionHeld:  # Calls that a live worker has open are no sign of a crash.
            self.require_free()
            raise
        if events and isinstance(self.state, Session) and (self.owner or self.state.turn):
            return turns.admit(self.state, events, self.owner, self.scope.now)
        return events

    def _claim(self) -> Claim | None:
        return self.state.turn if isinstance(self.state, Session) else None

    def _missed_an_erasure(self) -> bool:
        """One in any stream counts, since a command may quote another stream."""
        seen = self.erasures
        self.heed_erasures()
        return self.erasures != seen

    def _load(self, end: Head | None) -> None:
        self.state = self._aggregate()
        self.head: Head | None = None
        self.time: datetime | None = None
        self.recent: deque[Recorded] = deque(maxlen=_RECENT)
        self._hashes: dict[int, bytes] = {}
        self._keys = KeyWindow()
        self._keys_unread: Head | None = None
        self._has_earlier_keys = False
        if end is None:
            return
        started = perf_counter()
        carried, events, self._keys_unread = self.scope.log.reader.load(self.id, end)
        if carried:
            self.state._restore(carried)
            self._hashes = {event.version: event.hash for event in carried}
        self._apply(events)
        self._log("loaded", len(carried) + len(events), started)

    def _reload(self, end: Head | None) -> None:
        fresh = Stream(self.scope, self.id, self._aggregate, end)
        vars(self).update(
            vars(fresh),
            behind_since=self.behind_since,
            owner=self.owner,
            is_past=self.is_past,
            is_exact=self.is_exact,
            uses_cache=self.uses_cache,
        )

    def _write(self, events: Sequence[Event], key: str | None, fingerprint: bytes | None) -> bool:
        started, actor, claim = perf_counter(), self.scope.actor, None
        if isinstance(self.state, Session):
            claim = self.state.turn
            events = quotes.concealed(self.scope, self.id, self.state.user, events)
        marks = actor, key, fingerprint, billing.verdicts(events, self._newest_first)
        commit = Commit(self.id, self.head, events, self._now(), self._hashes, None, *marks)
        recorded = (
            telemetry.write(self, commit)
            if is_configured()
            else self.scope.log.writer.write(commit)
        )
        if recorded:
            self._take(recorded)
            if claim and claim.outcome is None:
                telemetry.note_takeover(self, claim, self._claim())
            self._confirmed = self.head
            if self.owner:
                self.owner.note(recorded)
            self._log("committed", len(recorded), started)
            self._catch_erasure_race(recorded)
        return recorded is not None

    def _newest_first(self) -> Iterator[Recorded]:
        yield from reversed(self.recent)
        if self.recent and (oldest := self.recent[0]).version > 1:
            older = self.scope.log.reader.backward(self.id, Head(oldest.version, oldest.hash))
            yield from (event for _, event in older if event.version < oldest.version)

    def _catch_erasure_race(self, recorded: list[Recorded]) -> None:
        # An eraser searches after it has begun, and we look after we have written, so at least
        # one of us sees the other.
        if any(map(_sources, recorded)) and self.scope.log.feed.erasures() != self.erasures:
            erased = self.scope.log.feed.targets_since(self.erasures) or []
            first = recorded[0]  # It has no position if it was numbered after its commit.
            rows = self.scope.log.store.read(first.stream.name, first.version, first.version)
            eraser.erase_what_came_from(self.scope, erased, rows[0][0] - 1 if rows else 0)

    def _repeat(self, first: Recorded, fingerprint: bytes | None) -> Receipt:
        end = Head(first.version, first.hash)
        history = self.scope.log.reader.backward(self.id, end, page=8)
        receipt = repeat_of((event for _, event in history), fingerprint)
        self._confirm(end, first.stream)
        return receipt

    def _confirm(self, seen: Head | None, holder: StreamId | None = None) -> None:
        """A commit that was only read may not be durable yet."""
        if seen and seen != self._confirmed:
            self.scope.log.store.confirm(((holder or self.id).name, seen))
            self._confirmed = seen

    def _take(self, events: list[Recorded]) -> None:
        before = self.head
        try:
            self._apply(events)
        except BaseException as error:
            # An interrupt can leave an event applied but not counted, to be applied again.
            if not isinstance(error, LedgerError):
                self._reload(before)
            raise

    def _apply(self, events: list[Recorded]) -> None:
        offer, count = self.state._offer, 0
        try:
            for event in events:
                if type(event.data) is Appended:
                    offer(event)
                else:
                    self._take_other(event)
                self._hashes[event.version] = event.hash
                count += 1
        finally:
            if taken := events[:count]:
                self._keys.add(taken)
                self.recent.extend(taken)
                last = taken[-1]
                self.head, self.time = Head(last.version, last.hash), last.time

    def _take_other(self, event: Recorded) -> None:
        """Unlike a message, it may bring earlier events back, or leave them behind."""
        if lacking := self.state._lacks(event.data):
            self.state._restore(self.recall(lacking))
        self.state._offer(event)
        if event.data is not None and (carries := event.data._carries()) is not None:
            self._hashes = {v: self._hashes[v] for v in versions_in(carries)}

    def _unseen(self) -> list[Recorded]:
        reader = self.scope.log.reader
        end = reader.head(self.id)
        if end == self.head:
            return []
        if end is None or end.version <= self.version:
            raise reader.damage(self.id)
        events = list(reader.forward(self.id, self.version + 1, end, self.head and self.head.hash))
        if isinstance(last := events[-1].data, ContentErased) and last.whole:
            raise self.scope.not_found(self.id, erased=True)
        return events

    def _keyed(self, key: str) -> Recorded | None:
        # Keys from before the resume point are read only if a key is ever used.
        if self._keys_unread and not self._keys.get(key):
            older = self.scope.log.reader.backward(self.id, self._keys_unread)
            self._keys.add_older(event for _, event in older)
            self._keys_unread = None
            if self.uses_cache:
                self.keep()
        return self._keys.get(key)

    def _erased_key(self, key: str) -> int | None:
        """The version that had it, or 0 if that was in an earlier use of this id."""
        store, keys = self.scope.log.store, self._keys
        if self.id.generation > 1 and not self._has_earlier_keys:
            keys.erased = dict.fromkeys(remains.earlier_keys(store, self.id), 0) | keys.erased
            self._has_earlier_keys = True
        for holder, last in keys.lost_in.items():
            for erasure in erasures_of(store, holder) if holder != self.id else ():
                keys.erased |= {each: v for each, v in erasure.keys.items() if 0 < v <= last}
        keys.lost_in = {}
        return keys.erased.get(key_digest(self.id, key)) if keys.erased else None

    def _repeat_among(
        self, unseen: list[Recorded], key: str, fingerprint: bytes | None
    ) -> Receipt | None:
        start = 0
        for index, event in enumerate(unseen):
            if event.key == key:
                receipt = self._repeat(event, fingerprint)
                # The caller knows what that commit holds, so it alone leaves nobody out of date.
                if not any(map(self.state._moved_by, unseen[:start])):
                    self._take(unseen[: index + 1])
                return receipt
            erased = event.data.keys if isinstance(event.data, ContentErased) else None
            if erased and (version := erased.get(key_digest(self.id, key))):
                return Receipt(version, duplicate=True)
            if event.ends_commit:
                start = index + 1
        return None

    def _now(self) -> datetime:
        # A stream's times never run backwards, so that any moment names one version.
        now = self.scope.now()
        return max(now, self.time) if self.time else now

    def _busy(self, unseen: Sequence[Recorded]) -> LedgerError | None:
        """While a turn runs, to read again and retry would not help."""
        claim = reduce(advance_claim, unseen, self._claim())
        return turns.busy(self.id.id, claim) if claim and claim.is_live(self.scope.now()) else None

    def _conflict(self) -> Conflict:
        return Conflict(
            f"{self.id} has moved on since this handle read it, so nothing was written. "
            "Call refresh(), read what changed, and decide again."
        )

    def _log(self, event: str, count: int, started: float) -> None:
        took = round((perf_counter() - started) * 1000, 3)
        stream, version = self.id, self.version
        log.debug(
            event, tenant=stream.tenant, session=stream.id, version=version, events=count, ms=took
        )
