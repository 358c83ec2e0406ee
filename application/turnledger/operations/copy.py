"""Copies a log between any two stores, and verifies both ends.

This erases quietly, on the journal's word alone. An `erased` event of the destination's own would
take a version that the source goes on to use, and the two could never be reconciled again.
"""

from collections.abc import Callable, Iterator
from functools import cache

import msgspec

from turnledger.core import eraser
from turnledger.core.eraser import Targets
from turnledger.core.preserved import Cover, require_unpreserved
from turnledger.core.scope import Scope
from turnledger_domain.erasure import ErasureBegun, Target
from turnledger_domain.ports import Problem
from turnledger_domain.preservation import PRESERVATION
from turnledger_domain.runs import includes, to_runs, versions_in
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.encryption.store import EncryptedStore
from turnledger_infrastructure.record.anchors import check_removals
from turnledger_infrastructure.record.copier import Copier
from turnledger_infrastructure.record.erasures import (
    ErasedVersions,
    has_ended,
    is_written_off,
    streams_erased_in,
    withheld_in,
)
from turnledger_infrastructure.record.layout import hash_of
from turnledger_infrastructure.record.ownership import NAMES_THE_USER
from turnledger_infrastructure.record.verification import Diagnosis, verify_log
from turnledger_infrastructure.stores.base import FIRST, LAST, Store, rows_of


class Reconciliation:
    """It reads both stores when made. `withheld` are bodies that must not be copied."""

    def __init__(
        self, source: Store, destination: Scope, wanted: Callable[[StreamId], bool]
    ) -> None:
        self._source, self._scope, self._target = source, destination, destination.log.store
        self._gone, self._never_given = _erased_in(source, wanted), withheld_in(source)
        self._preserves = cache(lambda tenant: bool(Cover(Scope(destination.log, tenant)).orders))
        self.withheld = Targets(source)
        if self._target.head(ERASURES.name):
            for stream, versions in _erased_in(self._target, wanted).items():
                held = (v for v in versions if _still_holds(source, self._target, stream, v))
                self.withheld.add(stream, to_runs(held))
        if self.withheld:
            self.withheld.spread(self.withheld.first_position() - 1)

    def apply(self, copyable: Callable[[StreamId], bool]) -> None:
        """It can be applied again, to catch what has arrived since."""
        doomed, ended = Targets(self._target), []
        withheld = {stream: list(versions_in(runs)) for stream, runs, _ in self.withheld}
        for stream in self._gone.keys() | withheld.keys():
            versions = sorted({*self._gone.get(stream, ()), *withheld.get(stream, ())})
            to_come = self._first_to_come(stream) if copyable(stream) else None
            doomed.add(stream, to_runs(self._concerned(stream, versions, to_come)))
            if to_come is None and self._ended_only_in_source(stream):
                ended.append(stream)
        if doomed:
            doomed.spread(doomed.first_position() - 1)
        loud, quiet = self._split(doomed)
        for stream in ended:
            loud.add(stream, (), whole=True)
        require_unpreserved(self._scope, (*loud.listed(), *quiet.listed()))  # Or one might go.
        if self._needs_erasing(loud):
            eraser.run(self._scope, loud, loud.spread(loud.first_position() - 1)[0])
        if self._needs_erasing(quiet):
            eraser.run(self._scope, quiet, self._target.max_notification_id() or 0, quiet=True)
        self._account_for_withheld(copyable)
        if loud or quiet:
            eraser.conclude(self._scope)

    def _account_for_withheld(self, copyable: Callable[[StreamId], bool]) -> None:
        """What an export left out arrives blank, and takes nothing from a store that has it."""
        coming = Targets(self._target)
        for name, runs in self._never_given.items():
            stream = StreamId.parse(name)
            if stream and copyable(stream) and (first := self._first_to_come(stream)) is not None:
                coming.add(stream, to_runs(v for v in versions_in(runs) if v >= first))
        if self._needs_erasing(coming):
            end = self._target.max_notification_id() or 0
            begun = ErasureBegun(coming.listed(), end, quiet=True, withheld=True)
            eraser.begin(self._scope, begun, coming)

    def keeps_back(self, stream: StreamId, version: int) -> bool:
        """Asked before each event is copied. The source may only now have ended this stream."""
        if self._preserves(stream.tenant) and has_ended(self._source, stream):
            require_unpreserved(self._scope, [Target(stream.name, ((1, LAST),))])
        withheld = self.withheld.has(stream, version, version)
        return withheld and not _opens(self._source, stream, version)

    def _split(self, doomed: Targets) -> tuple[Targets, Targets]:
        """A session that loses its first body needs an event to say again whose it is."""
        loud, quiet = Targets(self._target), Targets(self._target)
        for stream, runs, _ in doomed:
            versions = list(versions_in(runs))
            first = versions[0]
            opens = _opens(self._target, stream, first) or _opens(self._source, stream, first)
            if opens and first not in self._gone.get(stream, ()):
                del versions[0]
                if _opens(self._target, stream, first):
                    loud.add(stream, ((first, first),))
            quiet.add(stream, to_runs(versions))
        return loud, quiet

    def _concerned(
        self, stream: StreamId, versions: list[int], to_come: int | None
    ) -> Iterator[int]:
        for version in versions:
            is_coming = to_come is not None and version >= to_come
            if is_coming or _still_holds(self._target, self._source, stream, version):
                yield version

    def _first_to_come(self, stream: StreamId) -> int | None:
        """The first version that the copy will add. None if the two histories have parted."""
        head = self._target.head(stream.name)
        if head is None:
            return FIRST
        rows = self._source.read(stream.name, head.version, head.version)
        return head.version + 1 if rows and hash_of(rows[0][3]) == head.hash else None

    def _ended_only_in_source(self, stream: StreamId) -> bool:
        if not has_ended(self._source, stream) or has_ended(self._target, stream):
            return False
        ours = {row[3] for row in self._target.read(stream.name, FIRST, LAST, 8)}
        return any(row[3] in ours for row in self._source.read(stream.name, FIRST, LAST, 8))

    def _needs_erasing(self, targets: Targets) -> bool:
        """A store that cannot erase may still be sent records that are already blank."""
        if self._target.erases:
            return bool(targets)
        return any(
            row[4] is not None and targets.has(stream, row[1], row[1])
            for stream, _, _ in targets
            for row in rows_of(self._target, stream.name)
        )


def _still_holds(store: Store, other: Store, stream: StreamId, version: int) -> bool:
    """Whether `store` has the body of the very event that `other` has at this version."""
    ours, theirs = (side.read(stream.name, version, version) for side in (store, other))
    return bool(ours and theirs) and ours[0][3] == theirs[0][3] and ours[0][4] is not None


def _opens(store: Store, stream: StreamId, version: int) -> bool:
    return any(row[2] in NAMES_THE_USER for row in store.read(stream.name, version, version))


def _erased_in(store: Store, wanted: Callable[[StreamId], bool]) -> dict[StreamId, list[int]]:
    """Missing bodies that an erasure accounts for. Any other is damage, and does not spread."""
    erased, found = ErasedVersions(store), {}
    withheld, announced = withheld_in(store), ErasedVersions(store)
    for stream in filter(wanted, streams_erased_in(store)):
        blanks = (
            version
            for _, version, _, _, body in rows_of(store, stream.name)
            if body is None
            and (
                not includes(withheld.get(stream.name, ()), version)
                or announced.include(stream, version, quietly=False)
            )
        )
        if versions := [version for version in blanks if erased.include(stream, version)]:
            found[stream] = versions
    return found


class Copied(msgspec.Struct, frozen=True):
    """`events` were new to the destination. Streams that were left out are listed.

    `damaged` ones are so in the source, or were found so in the destination afterwards.
    `conflicts` have another history in the destination, which stays as it is.
    """

    events: int
    damaged: list[Problem]
    conflicts: list[Problem]

    @property
    def ok(self) -> bool:
        return not (self.damaged or self.conflicts)


def copy(
    source: Store,
    destination: Scope,
    sees: Callable[[StreamId], bool],
    *,
    settle: Callable[[], int],
    progress: Callable[[int, int], None] | None = None,
) -> Copied:
    """`settle` finishes any erasure in the source, and returns the version of its journal.

    Each store has its own journal, so that is never copied.
    """
    # These grow with the number of sessions, so they hold names, which are smaller than ids.
    target, decided, copied = destination.log.store, dict[str, bool](), set[str]()

    def wanted(stream: StreamId) -> bool:
        if (name := stream.name) not in decided:
            # A session that was erased whole has no user, but its erasure must still arrive.
            decided[name] = stream != ERASURES and (
                sees(stream) or (target.head(name) is not None and has_ended(source, stream))
            )
        return decided[name]

    destination.log.writer.require_writable()
    damaged = verify_log(source, wanted).problems
    named = {problem.stream for problem in damaged}
    damaged += check_removals(source, None, lambda stream: stream not in named and wanted(stream))
    left_out, total = {problem.stream for problem in damaged}, source.max_notification_id() or 0

    def takes(stream: StreamId) -> bool:
        if wanted(stream) and stream not in left_out:
            copied.add(stream.name)
        return stream.name in copied

    def report(position: int) -> None:
        if progress:
            progress(position, max(total, position))

    def reconcile() -> Reconciliation:
        erasures = Reconciliation(source, destination, wanted)
        erasures.apply(takes)
        return erasures

    copier, mark = Copier(source, target), settle()
    # Releases go first and new preservations last, so neither stops what the source has erased.
    behind = _preservations_behind(source, target)
    if known := {stream for stream in behind if target.head(stream.name) and takes(stream)}:
        copier.run(known.__contains__, lambda *_: False, lambda _: None)
    erasures = reconcile()
    copier.run(takes, erasures.keeps_back, report)
    if any(stream.name in copied for stream in behind):
        eraser.fence(destination)
    if settle() != mark:  # The source erased something meanwhile.
        erasures = reconcile()
        copier.run(takes, erasures.keeps_back, report)
        destination.runner.purge()  # A view may have met a blank before its erasure came.
    if erasures.withheld:
        erasures.apply(takes)

    damaged = [problem for problem in damaged if not is_written_off(source, problem)]
    diagnosis = Diagnosis(target)
    for stream in filter(None, map(StreamId.parse, sorted(copied))):
        _skip_earlier_generations(destination, stream)
        if stream not in copier.refused:
            damaged += filter(None, [diagnosis.of(stream)])
    _destroy_keys_of_ended(destination, copied)
    conflicts = [
        p for s, p in copier.refused.items() if not (has_ended(source, s) and has_ended(target, s))
    ]
    target.confirm()  # What it seemed to have already was not written again.
    return Copied(copier.events, damaged, conflicts)


def _destroy_keys_of_ended(scope: Scope, names: set[str]) -> None:
    """A stream's end is copied after its bodies were erased, when it still needed its key."""
    store = scope.log.store
    if isinstance(store, EncryptedStore) and store.erases:
        streams = filter(None, map(StreamId.parse, sorted(names)))
        ended = (s for s in streams if has_ended(store, s) and not store._lost_ending(s))
        if targets := Targets(store, (Target(stream.name, (), True) for stream in ended)):
            eraser.run(scope, targets, store.max_notification_id() or 0, quiet=True)


def _preservations_behind(source: Store, target: Store) -> list[StreamId]:
    names = (name for each in source.tenants() for name in source.streams_of(each, PRESERVATION))
    behind = (name for name in names if source.head(name) != target.head(name))
    return list(filter(None, map(StreamId.parse, behind)))


def _skip_earlier_generations(scope: Scope, stream: StreamId) -> None:
    """An id that was reused is found only past its erased uses, which may not have come along."""
    for generation in range(1, stream.generation):
        earlier = msgspec.structs.replace(stream, generation=generation)
        if scope.log.store.head(earlier.name) is None:
            ended = ContentErased((), whole=True)
            scope.log.writer.write_regardless(earlier, None, ended, scope.now(), scope.actor)
