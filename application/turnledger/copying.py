"""Copies a log between any two stores, and verifies both ends."""

from collections.abc import Callable
from functools import cache

import msgspec

from turnledger.erasure import eraser
from turnledger.erasure.targets import Targets
from turnledger.scope import Scope
from turnledger_domain.ports import Problem
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.record.copying import Copier
from turnledger_infrastructure.record.diagnosis import diagnose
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
    progress: Callable[[int, int], None] | None = None,
) -> Copied:
    """Each store has its own journal of erasures, so that is never copied."""
    wanted = cache(lambda stream: stream != ERASURES and sees(stream))
    damaged, _, _ = verify_log(source, wanted)
    left_out, total = {problem.stream for problem in damaged}, source.max_notification_id() or 0
    target, copied = destination.parts.store, set[StreamId]()

    def takes(stream: StreamId) -> bool:
        if wanted(stream) and stream not in left_out:
            copied.add(stream)
        return stream in copied

    def report(position: int) -> None:
        if progress:
            progress(position, max(total, position))

    before = target.max_notification_id() or 0
    copier = Copier(source, target)
    copier.run(takes, report)
    for stream in copied:
        _skip_earlier_generations(destination, stream)
    if copier.to_erase:
        targets = Targets(target, copier.to_erase)
        eraser.run(destination, targets, targets.spread(targets.first_position() - 1)[0])
    if copier.erased_there:
        eraser.erase_what_came_from(destination, copier.erased_there, before)
    known: dict[StreamId, Problem | None] = {}
    arrived = sorted(copied - copier.refused.keys(), key=lambda stream: stream.name)
    damaged += filter(None, (diagnose(target, stream, known) for stream in arrived))
    return Copied(copier.events, damaged, list(copier.refused.values()))


def _skip_earlier_generations(scope: Scope, stream: StreamId) -> None:
    """An id that was reused is found only past its erased uses, which may not have come along."""
    for generation in range(1, stream.generation):
        earlier = msgspec.structs.replace(stream, generation=generation)
        if scope.parts.store.head(earlier.name) is None:
            ended = ContentErased((), whole=True)
            scope.parts.writer.write_regardless(earlier, None, ended, scope.now(), scope.actor)
