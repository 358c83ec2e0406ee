"""Copies a log between any two stores, and verifies both ends."""

from collections.abc import Callable

import msgspec

from turnledger.erasure.reconciling import Reconciliation
from turnledger.scope import Scope
from turnledger_domain.ports import Problem
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.record.copying import Copier
from turnledger_infrastructure.record.diagnosis import Diagnosis
from turnledger_infrastructure.record.erasures import has_ended, is_written_off
from turnledger_infrastructure.record.verification import verify_log
from turnledger_infrastructure.stores.base import Store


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
    target, decided, copied = destination.parts.store, dict[str, bool](), set[str]()

    def wanted(stream: StreamId) -> bool:
        if (name := stream.name) not in decided:
            # A session that was erased whole has no user, but its erasure must still arrive.
            decided[name] = stream != ERASURES and (
                sees(stream) or (target.head(name) is not None and has_ended(source, stream))
            )
        return decided[name]

    damaged = verify_log(source, wanted).problems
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
    erasures = reconcile()
    copier.run(takes, erasures.keeps_back, report)
    if settle() != mark:  # The source erased something meanwhile.
        erasures = reconcile()
        copier.run(takes, erasures.keeps_back, report)
        destination.parts.runner.purge()  # A view may have met a blank before its erasure came.
    if erasures.withheld:
        erasures.apply(takes)

    damaged = [problem for problem in damaged if not is_written_off(source, problem)]
    diagnosis = Diagnosis(target)
    for stream in filter(None, map(StreamId.parse, sorted(copied))):
        _skip_earlier_generations(destination, stream)
        if stream not in copier.refused:
            damaged += filter(None, [diagnosis.of(stream)])
    conflicts = [
        p for s, p in copier.refused.items() if not (has_ended(source, s) and has_ended(target, s))
    ]
    target.confirm()  # What it seemed to have already was not written again.
    return Copied(copier.events, damaged, conflicts)


def _skip_earlier_generations(scope: Scope, stream: StreamId) -> None:
    """An id that was reused is found only past its erased uses, which may not have come along."""
    for generation in range(1, stream.generation):
        earlier = msgspec.structs.replace(stream, generation=generation)
        if scope.parts.store.head(earlier.name) is None:
            ended = ContentErased((), whole=True)
            scope.parts.writer.write_regardless(earlier, None, ended, scope.now(), scope.actor)
