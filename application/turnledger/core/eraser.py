"""Carries an erasure out. Every step can be repeated, so any process can finish it."""

import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress

from eventsourcing.persistence import Notification
from msgspec.structs import replace

from turnledger.core import remains, telemetry
from turnledger.core.preserved import require_unpreserved, sparing
from turnledger.core.scope import Scope
from turnledger.core.watcher import NOTICE_SECONDS
from turnledger_domain.erasure import ErasureBegun, ErasureFinished, Target
from turnledger_domain.errors import (
    Conflict,
    LedgerError,
    Preserved,
    SessionQuarantined,
    StoreError,
    Unsupported,
)
from turnledger_domain.events import Event, Recorded, Source
from turnledger_domain.runs import Runs, includes, merged, overlaps, versions_in
from turnledger_domain.session.events import ContentErased, Forked
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.record.aliases import Names
from turnledger_infrastructure.record.erasures import ErasedVersions, has_ended
from turnledger_infrastructure.record.layout import header_or_none, split
from turnledger_infrastructure.record.ownership import opens_with_user, owner_of
from turnledger_infrastructure.record.verification import diagnose_own
from turnledger_infrastructure.stores.base import (
    FIRST,
    LAST,
    Head,
    Store,
    in_log_order,
    in_tenant_order,
    prefix_of,
)
from turnledger_projections.runner.access import waiting_at_most

_MOST_TRIES = 1000


def latest(scope: Scope) -> tuple[Head | None, Recorded | None]:
    """The head, and the last event if it begins an erasure. A damaged one is never acted on."""
    head = scope.log.store.head(ERASURES.name)
    try:
        last = head and next(scope.log.reader.backward(ERASURES, head, head.version))[1]
    except (SessionQuarantined, StopIteration):
        return head, None
    return head, last if last and isinstance(last.data, ErasureBegun) else None


class Targets:
    def __init__(self, store: Store, targets: Iterable[Target] = ()) -> None:
        self._store, self._names = store, Names(store)
        self._versions: dict[StreamId, Runs] = {}
        self._whole: set[StreamId] = set()
        self._openings: dict[StreamId, tuple[int, StreamId | None]] = {}
        for target in targets:
            if stream := StreamId.parse(target.stream):
                self.add(stream, target.versions, whole=target.whole)

    def __iter__(self) -> Iterator[tuple[StreamId, Runs, bool]]:
        return ((stream, runs, stream in self._whole) for stream, runs in self._versions.items())

    def __bool__(self) -> bool:
        return bool(self._versions)

    def listed(self) -> tuple[Target, ...]:
        return tuple(Target(stream.name, runs, whole) for stream, runs, whole in self)

    def add(self, stream: StreamId, versions: Runs, *, whole: bool = False) -> None:
        if versions or whole:
            # `spread` adds at the end, one version at a time, and must not sort all for each.
            held = self._versions.get(stream, ())
            settled = max(bisect_left(held, min(versions, default=(LAST, LAST))) - 1, 0)
            self._versions[stream] = held[:settled] + merged(held[settled:] + versions)
        if whole:
            self._whole.add(stream)

    def first_position(self) -> int:
        firsts = (
            self._store.read(stream.name, FIRST if whole else runs[0][0], LAST, 1)
            for stream, runs, whole in self
        )
        return min((rows[0][0] if rows else 1 for rows in firsts), default=1)

    def spread(self, after: int) -> tuple[int, bool]:
        """Add what was made from the targets, past a position.

        Return the position reached, and whether anything was added. One pass is enough, because
        an event always comes after its sources.
        """
        tenants, grew = {stream.tenant for stream in self._versions}, False
        after, end = max(after, 0), self._store.max_notification_id() or 0
        for found in self._events_of(tenants, after):
            version = found.originator_version
            stored, body = split(found.state)
            header = header_or_none(stored)
            # An unreadable header may have named anything before it.
            sources = header.sources if header else (Source(((1, version - 1),)),)
            if not sources or body is None:
                continue
            stream = StreamId.parse(str(found.originator_id))
            if not stream or stream.tenant not in tenants or self.has(stream, version, version):
                continue
            if any(self._reaches(stream, source) for source in sources):
                self.add(stream, ((version, version),))
                grew = True
        return max(after, end), grew

    def _events_of(self, tenants: set[str], after: int) -> Iterable[Notification]:
        if len(tenants) > 1:  # Only a copy of several tenants erases in more than one.
            return in_log_order(self._store, after)
        return (found for name in tenants for found in in_tenant_order(self._store, name, after))

    def holders(
        self, stream: StreamId, first: int, last: int
    ) -> Iterator[tuple[StreamId, int, int]]:
        """Split a range of a history among the streams that hold it."""
        holder: StreamId | None = stream
        seen = set()
        while holder and holder not in seen and first <= last:
            seen.add(holder)
            start, parent = self._opening(holder)
            if start <= last:
                yield holder, max(first, start), last
            holder, last = parent, min(last, start - 1)

    def has(self, stream: StreamId, first: int, last: int) -> bool:
        return stream in self._whole or overlaps(self._versions.get(stream, ()), first, last)

    def _reaches(self, stream: StreamId, source: Source) -> bool:
        named = self._names.stream(source.stream, stream)
        return named is not None and any(
            self.has(*part) for run in source.versions for part in self.holders(named, *run)
        )

    def _opening(self, stream: StreamId) -> tuple[int, StreamId | None]:
        if stream not in self._openings:
            rows = self._store.read(stream.name, FIRST, LAST, 1)
            header = header_or_none(rows[0][3]) if rows else None
            parent = StreamId.parse(header.parent) if header and header.parent else None
            same_tenant = parent is not None and parent.tenant == stream.tenant
            self._openings[stream] = (rows[0][1], parent) if same_tenant else (FIRST, None)
        return self._openings[stream]


def require_erasable(scope: Scope) -> None:
    if not scope.log.store.erases:
        raise Unsupported("This store cannot erase. Copy the log to one that can, and erase there.")


def run(
    scope: Scope, targets: Targets, searched: int, reason: str = "", *, quiet: bool = False
) -> None:
    begin(scope, ErasureBegun(targets.listed(), searched, reason, quiet), targets)


def begin(scope: Scope, begun: ErasureBegun, reach: Targets) -> None:
    """Every erasure starts here. A preservation moves the journal's head, so none is missed."""
    require_erasable(scope)
    for _ in range(_MOST_TRIES):
        head = finish(scope)
        require_unpreserved(scope, reach.listed())
        if _record(scope, ERASURES, head, begun):
            finish(scope)
            return
    raise _contended(ERASURES)


def conclude(scope: Scope) -> None:
    """The last step before a caller is told that text is gone, even if another process erased it.

    A follower's look at the journal is a lease, timed from before its query. This outwaits every
    lease that began before the journal's last entry. A delay on either side adds to the margin.
    """
    finish(scope)
    scope.log.store.confirm()
    time.sleep(NOTICE_SECONDS)


def fence(scope: Scope) -> None:
    """Once this returns, every erasure is either over or has yet to look for preservations."""
    for _ in range(_MOST_TRIES):
        if _record(scope, ERASURES, finish(scope), ErasureFinished()):
            return
    raise _contended(ERASURES)


def finish(scope: Scope) -> Head | None:
    """Complete the erasure that is under way, if any, and return the journal's head."""
    store = scope.log.store
    for _ in range(_MOST_TRIES):
        head, event = latest(scope)
        if event is None or not isinstance(begun := event.data, ErasureBegun):
            return head
        author = Scope(scope.log, scope.tenant, actor=event.actor)
        if begun.idle:
            ended = tuple(_end_if_idle(author, begun))
            _record(author, ERASURES, head, replace(begun, targets=ended, idle={}))
            continue
        targets = Targets(store, begun.targets)
        kin = remains.kin_of(store, (stream for stream, _, whole in targets if whole))
        for stream, versions, whole in targets:
            if begun.quiet:
                store.blank(stream.name, versions)
            else:
                _erase(author, stream, versions, whole, begun.reason, kin.get(stream))
        searched, grew = targets.spread(begun.searched)
        if grew:
            grown = sparing(author, begun.targets, targets.listed())
            _record(author, ERASURES, head, replace(begun, targets=grown, searched=searched))
            continue
        store.scrub([target.stream for target in begun.targets])
        store._destroy_keys(() if begun.withheld else begun.targets, quiet=begun.quiet)
        scope.runner.purge(sparing=True)
        if _record(author, ERASURES, head, ErasureFinished()):
            _note_finished(targets, event.version)
    raise _contended(ERASURES)


def _note_finished(targets: Targets, entry: int) -> None:
    """A log is beyond erasure, so it is told neither whose the data was nor the reason."""
    tenants, ended = sorted({s.tenant for s, _, _ in targets}), sum(w for _, _, w in targets)
    if tenants:
        counts = {"streams": len(targets.listed()), "whole": ended}
        log.info("erased", tenant=",".join(tenants), journal_version=entry, **counts)
        telemetry.count("turnledger.erasures")


def settle(scope: Scope) -> int:
    """Return the journal's version at a moment when no erasure is under way."""
    head = finish(scope)
    return head.version if head else 0


def finish_on_open(scope: Scope) -> None:
    """A reader that may not write must still be able to open the store."""
    try:
        with waiting_at_most(1):
            finish(scope)
    except LedgerError as error:
        log.warning("erasure_unfinished", detail=f"An erasure is still unfinished. {error}")


def erase_what_came_from(scope: Scope, erased: list[Target], after: int) -> None:
    """Catch events past a position that were made from text which has been erased meanwhile."""
    prefix = prefix_of(scope.tenant)
    targets = Targets(scope.log.store, (each for each in erased if each.stream.startswith(prefix)))
    searched, grew = targets.spread(after)
    while grew:
        with suppress(Preserved):  # One was placed meanwhile, and is spared the next time.
            grown = sparing(scope, (), targets.listed())
            return run(scope, Targets(scope.log.store, grown), searched)
    return None


def require_inheritance(scope: Scope, fork: StreamId, parent: StreamId) -> None:
    """Withdraw a fork that has just been written, if its parent is going or gone.

    A sweep looks for forks after it has begun, and this looks for a sweep after the fork is
    written, so at least one sees the other.
    """
    store, event = scope.log.store, latest(scope)[1]
    begun = event.data if event and isinstance(event.data, ErasureBegun) else None
    going = {*begun.idle, *(each.stream for each in begun.targets if each.whole)} if begun else ()
    if parent.name not in going and not has_ended(store, parent):
        return
    finish(scope)
    with suppress(Preserved):
        targets = Targets(store, [Target(fork.name, (), whole=True)])
        run(scope, targets, targets.first_position(), "Its parent was being erased.")
    if has_ended(store, parent):
        raise scope.not_found(parent, erased=True)
    raise Conflict(f"A sweep was looking at {parent}, so it was not forked. Fork it again.")


def _end_if_idle(scope: Scope, begun: ErasureBegun) -> Iterator[Target]:
    """The ending is a commit against the idle version, so it never takes a newer one with it.

    Forks go first, and one that stays, being new or woken, keeps all that it inherits from.
    """
    store, lineages = scope.log.store, Targets(scope.log.store)
    idle = {s: version for name, version in begun.idle.items() if (s := StreamId.parse(name))}
    kin, inherited = remains.kin_of(store, idle), set[StreamId]()

    def keep(stream: StreamId) -> None:
        inherited.update(holder for holder, _, _ in lineages.holders(stream, FIRST, LAST))

    for tenant in {stream.tenant for stream in idle}:
        for found in in_tenant_order(store, tenant, begun.searched, topics=[Forked.event_type]):
            fork = StreamId.parse(str(found.originator_id))
            if fork and fork not in idle and not has_ended(store, fork):
                keep(fork)
    for stream in sorted(idle, key=lambda each: -_began_at(store, each)):
        head = store.head(stream.name)
        if stream not in inherited and scope.log.writer.last_version(stream, head) == idle[stream]:
            ending = _erasure_of(scope, stream, head, (), True, begun.reason)
            if ending and not has_ended(store, stream):
                _record(scope, stream, head, replace(ending, kin=kin.get(stream)))
        if has_ended(store, stream):
            yield Target(stream.name, (), whole=True)
        else:
            keep(stream)


def _began_at(store: Store, stream: StreamId) -> int:
    return next((row[0] for row in store.read(stream.name, FIRST, LAST, 1)), 0)


def _erase(
    scope: Scope, stream: StreamId, versions: Runs, whole: bool, reason: str, kin: str | None
) -> None:
    """The event goes first, so that no reader ever meets a missing body without it."""
    store = scope.log.store
    for _ in range(_MOST_TRIES):
        head = store.head(stream.name)
        if has_ended(store, stream):
            last = scope.log.writer.last_version(stream, None)
            store.blank(stream.name, ((FIRST, last - 1),))
            return
        event = _erasure_of(scope, stream, head, versions, whole, reason)
        if event is None:
            store.blank(stream.name, versions)
            return
        _record(scope, stream, head, replace(event, kin=kin, restores=True))
    raise _contended(stream)


def _erasure_of(
    scope: Scope, stream: StreamId, head: Head | None, versions: Runs, whole: bool, reason: str
) -> ContentErased | None:
    store = scope.log.store
    opening = store.read(stream.name, FIRST, LAST, 1)
    if whole:
        last = scope.log.writer.last_version(stream, head)
        everything, damage = ((opening[0][1] if opening else 1, last),), diagnose_own(store, stream)
        ending = ContentErased(everything, True, None, reason, damage.version if damage else None)
        return remains.noted(scope, stream, ending)
    erased = ErasedVersions(store)

    def is_accounted_for(version: int) -> bool:
        if erased.include(stream, version, quietly=False):
            return True
        has_body = any(row[4] is not None for row in store.read(stream.name, version, version))
        return not has_body and erased.include(stream, version)

    if all(map(is_accounted_for, versions_in(versions))):
        return None
    unowned = opening and (not opens_with_user(opening[0]) or includes(versions, opening[0][1]))
    user = owner_of(store, stream)[0] if unowned else None
    return remains.noted(scope, stream, ContentErased(versions, False, user, reason))


def _record(scope: Scope, stream: StreamId, head: Head | None, event: Event) -> bool:
    return scope.log.writer.write_regardless(stream, head, event, scope.now(), scope.actor)


def _contended(stream: StreamId) -> StoreError:
    return StoreError(
        f"{stream} kept refusing the erasure's event. It will be tried again when the store is "
        "next opened.",
        retryable=True,
    )
