"""Reads a tenant's preservations from the log, and says what they keep from an erasure."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import takewhile

from turnledger.core.scope import Scope
from turnledger_domain.erasure import Target
from turnledger_domain.errors import SessionQuarantined
from turnledger_domain.events import Recorded
from turnledger_domain.preservation import PRESERVATION, Order, PreservationReleased, refusal
from turnledger_domain.runs import Runs, to_runs, versions_in
from turnledger_domain.session.events import ContentErased, Forked
from turnledger_domain.streams import SESSION, StreamId
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.record.erasures import has_ended
from turnledger_infrastructure.record.ownership import owner_of
from turnledger_infrastructure.record.verification import opening_of
from turnledger_infrastructure.stores.base import FIRST, LAST, in_tenant_order, rows_of


def orders(scope: Scope) -> list[Order]:
    """Code that knows no preservation may have ended one's stream, so every generation counts."""
    streams = defaultdict[str, list[StreamId]](list)
    for stream in scope.streams(PRESERVATION):
        streams[stream.id].append(stream)
    found = []
    for id, generations in sorted(streams.items()):
        first = StreamId(scope.tenant, PRESERVATION, id)
        releases = (
            _verified(scope, stream, row[1])
            for stream in generations
            for row in rows_of(scope.log.store, stream.name)
            if row[2] == PreservationReleased.event_type
        )
        released = (e for e in releases if e and e.type == PreservationReleased.event_type)
        found.append(Order(first, _verified(scope, first, 1), next(released, None)))
    return found


def _verified(scope: Scope, stream: StreamId, version: int) -> Recorded | None:
    with suppress(SessionQuarantined):
        return scope.log.reader.at(stream, version)
    return None


class Cover:
    """The preservations that are in force in one tenant, as they stood when this was made."""

    def __init__(self, scope: Scope, lifted: Container[StreamId] = ()) -> None:
        self._scope, self._store = scope, scope.log.store
        self.orders = [o for o in orders(scope) if not (o.released or o.stream in lifted)]

    def of(self, stream: StreamId) -> set[str]:
        """The ids of those whose scope has this stream."""
        by_user = any(order.terms and order.terms.user for order in self.orders)
        owner, sound = owner_of(self._store, stream) if by_user else (None, True)
        return {o.stream.id for o in self.orders if o.covers(stream, owner, owner_is_known=sound)}

    def against(self, stream: StreamId, versions: Runs, whole: bool = False) -> set[str]:
        """The ids of those that would lose something, in the stream or in a fork of it."""
        if not self.orders:
            return set()
        reaches = [(LAST, self.of(stream)), *self._inherited.get(stream, ())]
        if not any(ids for _, ids in reaches):
            return set()
        if whole and not has_ended(self._store, stream):
            first = FIRST
        else:
            first = next(self._bodies(stream, ((1, LAST),) if whole else versions), LAST + 1)
        return {id for last, ids in reaches if first <= last for id in ids}

    def _bodies(self, stream: StreamId, versions: Runs) -> Iterator[int]:
        for first, last in versions:
            rows = rows_of(self._store, stream.name, first)
            for row in takewhile(lambda row, last=last: row[1] <= last, rows):  # type: ignore[misc]
                if row[4] is not None and row[2] != ContentErased.event_type:
                    yield row[1]

    @cached_property
    def _inherited(self) -> dict[StreamId, list[tuple[int, set[str]]]]:
        """For each stream, how far preserved forks inherit from it."""
        found = defaultdict[StreamId, list[tuple[int, set[str]]]](list)
        for event in in_tenant_order(self._store, self._scope.tenant, topics=[Forked.event_type]):
            fork = StreamId.parse(str(event.originator_id))
            if not fork or fork.kind != SESSION or has_ended(self._store, fork):
                continue
            ids, holder, seen = self.of(fork), fork, {fork}
            while ids and (opening := opening_of(self._store, holder)) and opening.parent:
                parent = StreamId.parse(opening.parent)
                if parent is None or parent in seen:
                    break
                found[parent].append((opening.version - 1, ids))
                seen.add(holder := parent)
        return found


def _judged(
    scope: Scope, targets: Iterable[Target], lifted: Container[StreamId] = ()
) -> Iterator[tuple[Target, StreamId, set[str]]]:
    covers = dict[str, Cover]()
    for target in targets:
        if stream := StreamId.parse(target.stream):
            if stream.tenant not in covers:
                covers[stream.tenant] = Cover(Scope(scope.log, stream.tenant), lifted)
            cover = covers[stream.tenant]
            yield target, stream, cover.against(stream, target.versions, target.whole)


def require_unpreserved(
    scope: Scope, targets: Iterable[Target], lifted: Container[StreamId] = ()
) -> None:
    """One user is told of no preservation's id, and of nobody else's session.

    The preservations that are `lifted` are about to be released.
    """
    if kept := [(stream, ids) for _, stream, ids in _judged(scope, targets, lifted) if ids]:
        if scope.user is not None:
            raise refusal([stream for stream, _ in kept if scope.sees(stream)], [])
        raise refusal([stream for stream, _ in kept], sorted({i for _, ids in kept for i in ids}))


def sparing(scope: Scope, begun: Iterable[Target], grown: Iterable[Target]) -> tuple[Target, ...]:
    """An erasure that has begun cannot be refused, but it grows into nothing that is preserved."""
    listed, grown = {target.stream: target for target in begun}, list(grown)
    spared = set[str]()
    for target, stream, ids in _judged(scope, (_added(listed, target) for target in grown)):
        if ids:
            spared.add(target.stream)
            detail = f"{stream} is preserved, so it keeps what it quotes of erased text."
            log.warning("erasure_spared", tenant=stream.tenant, session=stream.id, detail=detail)
    kept = (listed.get(each.stream) if each.stream in spared else each for each in grown)
    return tuple(filter(None, kept))


def _added(listed: dict[str, Target], target: Target) -> Target:
    earlier = listed.get(target.stream)
    if earlier is None or (target.whole and not earlier.whole):
        return target
    new = set(versions_in(target.versions)).difference(versions_in(earlier.versions))
    return Target(target.stream, to_runs(sorted(new)))
