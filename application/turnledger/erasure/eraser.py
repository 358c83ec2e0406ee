"""Carries an erasure out. Every step can be repeated, so any process can finish it."""

from msgspec.structs import replace

from turnledger.erasure import journal
from turnledger.erasure.targets import Targets
from turnledger.scope import Scope
from turnledger_domain.erasure import ErasureBegun, ErasureFinished, Target
from turnledger_domain.errors import LedgerError, StoreError, Unsupported
from turnledger_domain.events import Event
from turnledger_domain.runs import Runs, includes, versions_in
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.record.diagnosis import diagnose_own
from turnledger_infrastructure.record.erasures import ErasedVersions, has_ended
from turnledger_infrastructure.record.ownership import opens_with_user, owner_of
from turnledger_infrastructure.stores.base import FIRST, LAST, Head

_MOST_TRIES = 1000


def require_erasable(scope: Scope) -> None:
    if not scope.parts.store.erases:
        raise Unsupported("This store cannot erase. Copy the log to one that can, and erase there.")


def run(
    scope: Scope, targets: Targets, searched: int, reason: str = "", *, quiet: bool = False
) -> None:
    require_erasable(scope)
    for _ in range(_MOST_TRIES):
        head = finish(scope)
        if _record(scope, ERASURES, head, ErasureBegun(targets.listed(), searched, reason, quiet)):
            finish(scope)
            return
    raise _contended(ERASURES)


def finish(scope: Scope) -> Head | None:
    """Complete the erasure that is under way, if any, and return the journal's head."""
    parts = scope.parts
    for _ in range(_MOST_TRIES):
        head, event = journal.latest(parts)
        if event is None or not isinstance(begun := event.data, ErasureBegun):
            return head
        author = Scope(parts, scope.tenant, actor=event.actor)
        targets = Targets(parts.store, begun.targets)
        for stream, versions, whole in targets:
            if begun.quiet:
                parts.store.blank(stream.name, versions)
            else:
                _erase(author, stream, versions, whole, begun.reason)
        searched, grew = targets.spread(begun.searched)
        if grew:
            _record(
                author, ERASURES, head, replace(begun, targets=targets.listed(), searched=searched)
            )
            continue
        parts.store.scrub([target.stream for target in begun.targets])
        parts.runner.purge(sparing=True)
        _record(author, ERASURES, head, ErasureFinished())
    raise _contended(ERASURES)


def settle(scope: Scope) -> int:
    """Return the journal's version at a moment when no erasure is under way."""
    head = finish(scope)
    return head.version if head else 0


def finish_on_open(scope: Scope) -> None:
    """A reader that may not write must still be able to open the store."""
    try:
        finish(scope)
    except LedgerError as error:
        log.warning("erasure_unfinished", detail=f"An erasure is still unfinished. {error}")


def erase_what_came_from(scope: Scope, erased: list[Target], after: int) -> None:
    """Catch events past a position that were made from text which has been erased meanwhile."""
    targets = Targets(scope.parts.store, erased)
    searched, grew = targets.spread(after)
    if grew:
        run(scope, targets, searched)


def _erase(scope: Scope, stream: StreamId, versions: Runs, whole: bool, reason: str) -> None:
    """The event goes first, so that no reader ever meets a missing body without it."""
    store = scope.parts.store
    for _ in range(_MOST_TRIES):
        head = store.head(stream.name)
        if has_ended(store, stream):
            last = scope.parts.writer.last_version(stream, None)
            store.blank(stream.name, ((FIRST, last - 1),))
            return
        event = _erasure_of(scope, stream, head, versions, whole, reason)
        if event is None:
            store.blank(stream.name, versions)
            return
        _record(scope, stream, head, event)
    raise _contended(stream)


def _erasure_of(
    scope: Scope, stream: StreamId, head: Head | None, versions: Runs, whole: bool, reason: str
) -> ContentErased | None:
    store = scope.parts.store
    opening = store.read(stream.name, FIRST, LAST, 1)
    if whole:
        last = scope.parts.writer.last_version(stream, head)
        everything, damage = ((opening[0][1] if opening else 1, last),), diagnose_own(store, stream)
        return ContentErased(everything, True, None, reason, damage.version if damage else None)
    erased = ErasedVersions(store)
    if all(erased.include(stream, version) for version in versions_in(versions)):
        return None
    unowned = opening and (not opens_with_user(opening[0]) or includes(versions, opening[0][1]))
    user = owner_of(store, stream)[0] if unowned else None
    return ContentErased(versions, False, user, reason)


def _record(scope: Scope, stream: StreamId, head: Head | None, event: Event) -> bool:
    return scope.parts.writer.write_regardless(stream, head, event, scope.now(), scope.actor)


def _contended(stream: StreamId) -> StoreError:
    return StoreError(
        f"{stream} kept refusing the erasure's event. It will be tried again when the store is "
        "next opened.",
        retryable=True,
    )
