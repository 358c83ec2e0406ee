"""The load, decide, commit loop that every aggregate shares."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from time import perf_counter
from typing import Generic, TypeVar

from turnledger.idempotency import KeyWindow, Receipt, repeat_of
from turnledger.scope import Scope
from turnledger_domain.errors import Conflict, LedgerError
from turnledger_domain.events import Event, Recorded
from turnledger_domain.folds import Aggregate
from turnledger_domain.runs import versions_in
from turnledger_domain.streams import StreamId
from turnledger_domain.values import checked_id
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.record.writer import Commit
from turnledger_infrastructure.stores.base import Head

A = TypeVar("A", bound=Aggregate)


class Stream(Generic[A]):
    """An aggregate's state, and the commit token that goes with it."""

    def __init__(self, scope: Scope, id: StreamId, state: A, end: Head | None) -> None:
        self.scope, self.id, self.state = scope, id, state
        self.head: Head | None = None
        self.time: datetime | None = None
        self._hashes: dict[int, bytes] = {}
        self._keys = KeyWindow()
        self._keys_unread: Head | None = None
        self._out_of_date = False
        if end:
            self._load(end)

    @property
    def version(self) -> int:
        return self.head.version if self.head else 0

    def refresh(self) -> None:
        self._take(self._unseen())
        self._out_of_date = False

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
            return repeat_of(first, fingerprint)
        while True:
            refusal, events = None, None
            try:
                if exclusive and self._out_of_date:
                    raise self._conflict()
                events = decide(self.state)
            except LedgerError as error:
                refusal = error
            if events and self._write(events, key, fingerprint):
                return Receipt(self.version)

            # A refusal, or having nothing to do, is also a verdict on state that may be old.
            unseen = self._unseen()
            if not unseen:
                if refusal or events:
                    raise refusal or self.scope.parts.reader.damage(self.id)
                return Receipt(self.version)
            if key is not None and (receipt := self._repeat_among(unseen, key, fingerprint)):
                return receipt
            moved = any(map(self.state._moved_by, unseen))
            if moved and exclusive:
                raise self._conflict()
            self._take(unseen)
            self._out_of_date |= moved

    def start(self, opening: Sequence[Event]) -> bool:
        """Write a stream's first commit. False if its id is taken."""
        return self._write(opening, None, None)

    def branch(self, id: StreamId, opening: Sequence[Event]) -> Head | None:
        """Start a stream that chains to this one's head. None if its id is taken."""
        # If this version is itself inherited, the link goes to the stream that holds it.
        holder = self.scope.parts.reader.lineage(self.id, self.version)[0].stream
        commit = Commit(id, self.head, opening, self._now(), {}, holder, self.scope.actor)
        recorded = self.scope.parts.writer.write(commit)
        return Head(recorded[-1].version, recorded[-1].hash) if recorded else None

    def _load(self, end: Head) -> None:
        started = perf_counter()
        carried, events, self._keys_unread = self.scope.parts.reader.load(self.id, end)
        if carried:
            self.state._restore(carried)
            self._hashes = {event.version: event.hash for event in carried}
        self._take(events)
        self._log("loaded", len(carried) + len(events), started)

    def _write(self, events: Sequence[Event], key: str | None, fingerprint: bytes | None) -> bool:
        started, actor = perf_counter(), self.scope.actor
        commit = Commit(
            self.id, self.head, events, self._now(), self._hashes, None, actor, key, fingerprint
        )
        recorded = self.scope.parts.writer.write(commit)
        if recorded:
            self._take(recorded)
            self._log("committed", len(recorded), started)
        return recorded is not None

    def _take(self, events: Iterable[Recorded]) -> None:
        last = None
        try:
            for event in events:
                self.state._offer(event)
                self._keys.add(event)
                if event.data is not None and (carries := event.data._carries()) is not None:
                    self._hashes = {v: self._hashes[v] for v in versions_in(carries)}
                self._hashes[event.version] = event.hash
                last = event
        finally:
            if last:
                self.head, self.time = Head(last.version, last.hash), last.time

    def _unseen(self) -> list[Recorded]:
        reader = self.scope.parts.reader
        end = reader.head(self.id)
        if end == self.head:
            return []
        if end is None or end.version <= self.version:
            raise reader.damage(self.id)
        return list(reader.forward(self.id, self.version + 1, end, self.head and self.head.hash))

    def _keyed(self, key: str) -> Recorded | None:
        # Keys from before the resume point are read only if a key is ever used.
        if self._keys_unread and not self._keys.get(key):
            older = self.scope.parts.reader.backward(self.id, self._keys_unread)
            self._keys.add_older(event for _, event in older)
            self._keys_unread = None
        return self._keys.get(key)

    def _repeat_among(
        self, unseen: list[Recorded], key: str, fingerprint: bytes | None
    ) -> Receipt | None:
        start = 0
        for index, event in enumerate(unseen):
            if event.key == key:
                receipt = repeat_of(event, fingerprint)
                # The caller knows what that commit holds, so it alone leaves nobody out of date.
                if not any(map(self.state._moved_by, unseen[:start])):
                    self._take(unseen[: index + 1])
                return receipt
            if event.ends_commit:
                start = index + 1
        return None

    def _now(self) -> datetime:
        # A stream's times never run backwards, so that any moment names one version.
        now = self.scope.now()
        return max(now, self.time) if self.time else now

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
