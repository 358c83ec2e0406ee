"""Works out what a sweep by age may take: what is old, less all that something else rests on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

import msgspec

from turnledger.core.commit import Stream
from turnledger.core.eraser import Targets
from turnledger.core.preserved import Cover
from turnledger.core.scope import Scope
from turnledger_domain import retention as rules
from turnledger_domain.errors import (
    InvalidArgument,
    NewerFormat,
    SessionNotFound,
    SessionQuarantined,
)
from turnledger_domain.events import Source
from turnledger_domain.runs import Runs, to_runs, versions_in
from turnledger_domain.session.aggregate import Session
from turnledger_domain.streams import SESSION, StreamId
from turnledger_infrastructure.record.aliases import Names
from turnledger_infrastructure.record.erasures import has_ended
from turnledger_infrastructure.record.layout import Header, facts_of, header_or_none
from turnledger_infrastructure.stores.base import LAST, in_tenant_order, rows_of


class Policy(NamedTuple):
    """`trims` takes the old conversation of sessions that live on.

    `ties` has the labels by which a session names a stream that it rests on, with that one's kind.
    """

    cutoff: datetime
    trims: bool
    ties: Mapping[str, str]


class Outline(msgspec.Struct):
    """A stream as its headers show it. `old` is its old conversation."""

    position: int = 0
    last: int = 0
    is_active: bool = False
    bodies: Runs = ()
    old: Runs = ()
    may_stand: Runs = ()
    sources: dict[int, tuple[Source, ...]] = {}


class Survey:
    """`whole` may go, each if it is still at its last version. Newest first, so a fork leads.

    What was chosen and is old, but has to stay, is in `preserved` or `in_use`.
    """

    def __init__(
        self,
        scope: Scope,
        policy: Policy,
        streams: Callable[[], Iterable[StreamId]],
        chosen: Callable[[StreamId], bool],
    ) -> None:
        self._scope, self._store, self._policy = scope, scope.log.store, policy
        self._holders, self._names = Targets(self._store).holders, Names(self._store)
        self._needed = defaultdict[StreamId, set[int]](set)
        self._living, self._covered = set[StreamId](), set[StreamId]()
        self._orders = set[StreamId]()
        self._quoted_at: dict[StreamId, int] = {}
        self.position = self._store.last_position_of(scope.tenant)
        self.outlines = {s: self._outline(s) for s in streams() if self._has_content(s)}
        newest_first = sorted(self.outlines, key=lambda s: -self.outlines[s].position)
        self._chosen = list(filter(chosen, newest_first))
        self.whole = dict.fromkeys(s for s in self._chosen if not self.outlines[s].is_active)
        self._idle, self.preserved = set(self.whole), set[StreamId]()
        self._heed_preservations()
        self._keep(stream for stream in self.outlines if stream not in self.whole)

    @property
    def in_use(self) -> set[StreamId]:
        return (self._idle & self._living) - self.preserved

    def trimmed(self) -> Iterator[tuple[StreamId, Runs]]:
        for stream in self._chosen if self._policy.trims else ():
            if stream.kind == SESSION and stream in self._living:
                old, needed = self.outlines[stream].old, self._needed[stream]
                yield stream, to_runs(v for v in versions_in(old) if v not in needed)

    def first_quotation(self, streams: Iterable[StreamId]) -> int:
        """No other stream's event before this position was made from these."""
        return min(self._quoted_at.get(stream, self.position + 1) for stream in streams)

    def catch_up(self) -> None:
        """Take in what has been written, and what has been preserved, since the last look."""
        moved = set[StreamId]()
        for found in in_tenant_order(self._store, self._scope.tenant, self.position):
            self.position, stream = found.id, StreamId.parse(str(found.originator_id))
            if stream and rules.is_activity(found.topic):
                moved.add(stream)
            elif stream in self.whole and stream not in moved:
                self.outlines[stream].last = found.originator_version
        moved = set(filter(self._has_content, moved))
        for stream in moved:
            self.outlines[stream] = self._outline(stream)
        self._living -= moved
        self._covered -= moved
        self._heed_preservations(moved)
        self._keep(moved)

    def _has_content(self, stream: StreamId) -> bool:
        """A sweep that was killed, and finished by older code, can leave an ended stream's text."""
        if not has_ended(self._store, stream):
            return True
        rows = self._store.read(stream.name, 1, LAST, 2, desc=True)
        return len(rows) == 2 and rows[1][4] is not None

    def _outline(self, stream: StreamId) -> Outline:
        outline, now = Outline(), self._scope.now()
        bodies, old, may_stand, is_leased = list[int](), list[int](), list[int](), False
        for position, version, topic, stored, body in rows_of(self._store, stream.name):
            header = header_or_none(stored)
            outline.position, outline.last = outline.position or position, version
            if header and rules.is_activity(topic) and header.time >= self._policy.cutoff:
                outline.is_active = True
            facts = facts_of(header) if header and stream.kind == SESSION else {}
            is_leased = is_leased or _lasts_past(facts.get("lease_until"), now)
            if body is None:
                continue
            bodies.append(version)
            if not outline.is_active and (header is None or topic in rules.CONVERSATION):
                old.append(version)
            if rules.may_stand(topic, facts.get("role")):
                may_stand.append(version)
            self._note_sources(stream, outline, position, version, header)
        outline.bodies, outline.old, outline.may_stand = map(to_runs, (bodies, old, may_stand))
        # A head past the rows is damage, unless it is a commit that has only now landed.
        head = self._store.head(stream.name)
        if head and not self._store.read(stream.name, outline.last + 1, LAST, 1):
            outline.last = max(outline.last, head.version)
        if is_leased and not outline.is_active and (session := self._session(stream)):
            outline.is_active = rules.is_at_work(session, now)
        return outline

    def _note_sources(
        self, stream: StreamId, outline: Outline, position: int, version: int, header: Header | None
    ) -> None:
        if sources := header.sources if header else (Source(((1, version - 1),)),):
            outline.sources[version] = sources
            for holder, _, _ in self._resolved(stream, sources):
                if holder != stream:
                    self._quoted_at[holder] = min(self._quoted_at.get(holder, LAST), position)

    def _resolved(
        self, stream: StreamId, sources: Iterable[Source]
    ) -> Iterator[tuple[StreamId, int, int]]:
        for source in sources:
            if named := self._names.stream(source.stream, stream):
                for run in source.versions:
                    yield from self._holders(named, *run)

    def _session(self, stream: StreamId) -> Session | None:
        with suppress(SessionQuarantined, NewerFormat, SessionNotFound):
            return Stream(self._scope, stream, Session, self._scope.head(stream)).state
        return None

    def _heed_preservations(self, moved: Iterable[StreamId] = ()) -> None:
        cover = Cover(self._scope)
        orders = {order.stream for order in cover.orders}
        unjudged = moved if orders <= self._orders else self.outlines
        self._orders |= orders
        reached = dict[StreamId, set[int]]()
        for stream in [s for s in unjudged if orders and s not in self._covered and cover.of(s)]:
            self._covered.add(stream)
            self._need(stream, ((1, self.outlines[stream].last),), reached)
        for stream in self._chosen if reached else ():
            old = versions_in(self.outlines[stream].old) if self._policy.trims else ()
            if stream in reached and (
                stream in self.whole or (stream.kind == SESSION and reached[stream] & set(old))
            ):
                self.preserved.add(stream)
        self._keep(reached)

    def _need(self, stream: StreamId, versions: Runs, found: dict[StreamId, set[int]]) -> None:
        """These have to stay, and so has all that they were made from, or it would take them."""
        pending = list(self._resolved(stream, [Source(versions)]))
        while pending:
            holder, first, last = pending.pop()
            if (outline := self.outlines.get(holder)) is None:
                continue
            seen = found.setdefault(holder, set())
            new = set(range(first, min(last, outline.last) + 1)) - seen
            seen |= new
            self._needed[holder] |= new
            for version in new & outline.sources.keys():
                pending += self._resolved(holder, outline.sources[version])

    def _keep(self, streams: Iterable[StreamId]) -> None:
        """These live on, and so does each stream that one of them rests on."""
        pending = list(streams)
        while pending:
            stream = pending.pop()
            if stream in self._living or (outline := self.outlines.get(stream)) is None:
                continue
            self._living.add(stream)
            self.whole.pop(stream, None)
            reached, versions = dict[StreamId, set[int]](), outline.bodies
            if stream.kind == SESSION:
                session = self._session(stream)
                versions = (
                    to_runs(sorted(rules.standing(session))) if session else outline.may_stand
                )
                pending += (holder for holder, _, _ in self._holders(stream, 1, outline.last))
                pending += self._tied_to(session.labels if session else {})
            self._need(stream, versions, reached)
            pending += reached

    def _tied_to(self, labels: Mapping[str, str]) -> Iterator[StreamId]:
        for label, kind in self._policy.ties.items():
            if id := labels.get(label):
                with suppress(InvalidArgument):  # Anyone can set a label, to any text.
                    yield self._scope.stream(id, kind)


def _lasts_past(lease: object, now: datetime) -> bool:
    with suppress(TypeError, ValueError):
        return isinstance(lease, str) and datetime.fromisoformat(lease) > now
    return False
