"""Verifying the log, and getting out of a quarantine."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from time import perf_counter

import msgspec

from turnledger.core.scope import Scope
from turnledger.core.sessions import branch, load_at
from turnledger.operations.anchoring import Anchoring
from turnledger_domain.calls import OpenCall
from turnledger_domain.errors import InvalidArgument, StoreError
from turnledger_domain.ports import Problem
from turnledger_domain.streams import ERASURES, SESSION, StreamId
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.record import anchors
from turnledger_infrastructure.record.erasures import is_written_off
from turnledger_infrastructure.record.ownership import owner_of
from turnledger_infrastructure.record.verification import (
    diagnose,
    verify_log,
    verify_tenant,
    with_origin,
)
from turnledger_infrastructure.stores.urls import path_in
from turnledger_projections.catalog import Catalog
from turnledger_projections.runner.access import waiting_at_most
from turnledger_projections.runner.runner import ViewStatus

_PATIENCE = 2


class Report(msgspec.Struct, frozen=True):
    """`problems` names the first bad event of each damaged stream.

    `warnings` do not change `ok`. They are damage to streams that have since been erased whole,
    what an anchor left unchecked and, until `rebuild`, signs from the views that the log was
    replaced or set back. `anchor` is the one that was saved, if any. `doubts` are what an earlier
    anchor showed, which may have been the wrong anchor. Each is also a warning.
    """

    problems: list[Problem]
    streams: int
    events: int
    warnings: list[str] = []
    anchor: bytes | None = None
    doubts: list[Problem] = []

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(
    scope: Scope,
    session_id: str | None,
    anchoring: Anchoring,
    *,
    all_tenants: bool = False,
) -> Report:
    store, sees = scope.log.store, scope.visible(all_tenants)
    anchoring.begin(session_id)
    began = scope.now(), scope.log.feed.last_position()
    if session_id is None:
        problems, streams, events = (
            verify_log(store, sees, indexed=lambda _: True)
            if all_tenants
            else verify_tenant(store, scope.tenant, sees)
        )
        problems += _of_unknown_user(scope)
        origins = problems
    else:
        stream = scope.locate(session_id, even_erased=True)
        problems = list(filter(None, [diagnose(store, stream)]))
        streams, events = 1, scope.last_version(stream)
        origins = [each for problem in problems for each in with_origin(store, problem)]
    if problems:
        scope.log.cache.clear()

    def is_checked(each: StreamId) -> bool:
        return sees(each) if session_id is None else each == stream

    named = {problem.stream for problem in problems}
    breaches, doubts = anchoring.problems(lambda s: s not in named and is_checked(s))
    warnings = _tell_views(
        scope,
        origins + breaches + doubts,
        lambda s: is_checked(s) or (s == ERASURES and session_id is None),
    )
    written_off = [problem for problem in problems if is_written_off(store, problem)]
    problems = [problem for problem in problems if not is_written_off(store, problem)]
    warnings += [f"{problem} It has since been erased whole." for problem in written_off]
    warnings += [f"{doubt} If that anchor was wrong, rebuild the views." for doubt in doubts]
    problems += breaches
    named.update(problem.stream for problem in breaches)
    if session_id is None:
        problems += _removed(scope, all_tenants, named)
    elif not named:
        problems += anchors.check_removals(store, scope.tenant, lambda s: s == stream)
    if session_id is None and scope.user is None:
        _note(scope, *began, problems, all_tenants)
    problems[:0] = filter(None, [anchoring.unproven])
    warnings += anchoring.warnings()
    anchor = None if problems else anchoring.issue()
    return Report(problems, streams, events, warnings, anchor, doubts)


def _removed(scope: Scope, all_tenants: bool, named: set[StreamId | None]) -> Iterator[Problem]:
    """A stream that is gone, or was begun afresh, no longer says whose it was."""
    tenant = None if all_tenants else scope.tenant
    for problem in anchors.check_removals(scope.log.store, tenant, lambda s: s not in named):
        if scope.user is None or (problem.stream and scope.sees(problem.stream)):
            yield problem
        elif problem.version == 1 or problem.cause == "diverged":
            yield Problem(None, None, "a session whose user is unknown was removed", "missing")


def _note(
    scope: Scope, time: datetime, position: int, problems: list[Problem], all_tenants: bool
) -> None:
    """Views that cannot be written keep an earlier time, which claims less than is true."""
    counts = Counter(problem.stream and problem.stream.tenant for problem in problems)
    tenants = {scope.tenant, *(scope.tenants() if all_tenants else ())}
    with suppress(StoreError), waiting_at_most(_PATIENCE):
        if end := scope.log.feed.cursor_at(position):
            scope.runner.note_verification(
                time, end, {t: counts[t] + counts[None] for t in tenants}
            )


def tenants_instead(scope: Scope) -> list[str]:
    """The store's tenants, if this one has stored nothing."""
    if scope.log.feed.last_position(scope.tenant):
        return []
    tenants = scope.tenants()
    return [] if scope.tenant in tenants else tenants


def _of_unknown_user(scope: Scope) -> list[Problem]:
    """A user is not shown others' sessions, but must not be told that all of theirs are sound."""
    store = scope.log.store
    for stream in scope.streams() if scope.user else ():
        owner, sound = owner_of(store, stream)
        if not sound and owner != scope.user:
            what = "a session" if stream.kind == SESSION else "an aggregate"
            return [Problem(None, None, f"{what} is so damaged that its user is unknown")]
    return []


def _tell_views(
    scope: Scope, problems: list[Problem], checked: Callable[[StreamId], bool]
) -> list[str]:
    """Have the views mark new damage and forget what was repaired. Return their warnings."""
    runner = scope.runner
    runner.mark_damaged(problems)
    try:
        warnings = runner.notices()
        still_damaged = {problem.stream for problem in problems}
        marked = {StreamId.parse(name) for name in runner.damaged(runner.named(Catalog.name))}
        if any(s and checked(s) for s in marked - still_damaged):
            for projection in runner.projections.values():
                runner.forget(projection)
    except StoreError as error:
        return [str(error)]
    return warnings


def rebuild(scope: Scope, name: str | None) -> list[ViewStatus]:
    runner = scope.runner
    chosen = list(runner.projections.values()) if name is None else [runner.named(name)]
    reported = runner.notices()
    if name is None:
        with suppress(StoreError):  # Views can be rebuilt from a log that is read-only.
            scope.log.store.reindex()
        runner.note_breaches(dict.fromkeys(runner.breaches()))
    started = perf_counter()
    runner.rebuild(*chosen)
    took = round((perf_counter() - started) * 1000, 3)
    log.info("views_rebuilt", views=[projection.name for projection in chosen], ms=took)
    if name is None:
        runner.clear_notices(reported)
    return [runner.status(projection) for projection in chosen]


class Recovery(msgspec.Struct, frozen=True):
    """`problem` is None for a sound session.

    Versions up to `sound_until` can be salvaged, and the `lost` events after it cannot: any tool
    calls among them may have run. `open_calls` will hold the `salvaged` session until resolved.
    """

    session_id: str
    problem: Problem | None
    sound_until: int
    lost: int
    open_calls: list[OpenCall] = []
    salvaged: str | None = None


def recover(scope: Scope, session_id: str, salvage: bool, new_id: str | None) -> Recovery:
    if new_id is not None and not salvage:
        raise InvalidArgument("A new id is used only when salvaging.")
    stream, store = scope.locate(session_id), scope.log.store
    last = scope.last_version(stream)
    problem = diagnose(store, stream)
    if problem is None:
        if salvage:
            raise InvalidArgument(f"{stream} is not damaged. Resume it, or fork it.")
        return Recovery(stream.id, None, last, 0)
    scope.runner.mark_damaged(with_origin(store, problem))
    sound = _last_whole_step(scope, stream, (problem.version or 1) - 1)
    if not sound:
        if salvage:
            raise InvalidArgument(
                f"{problem} Nothing before that can be salvaged. Restore a backup."
            )
        return Recovery(stream.id, problem, 0, last)
    base = load_at(scope, stream.id, sound)
    salvaged = None
    if salvage:
        salvaged = branch(base, new_id, None, {"salvaged_at": str(sound)}, salvage=True).id.id
    return Recovery(stream.id, problem, sound, last - sound, base.state.open_calls, salvaged)


def _last_whole_step(scope: Scope, stream: StreamId, version: int) -> int:
    """Step back out of a rewrite, or from between a context and its user message."""
    while version > 0 and load_at(scope, stream.id, version).state.is_mid_step:
        version -= 1
    return max(version, 0)


def rebuild_order(url: str) -> int:
    """Make a JSONL store's order file afresh from its streams, and return the last position.

    This takes a URL because such a store refuses to open without that file.
    """
    if not (isinstance(url, str) and url.startswith("jsonl://")):
        raise InvalidArgument("Only a jsonl:/// store has an order file to rebuild.")
    from turnledger_infrastructure.stores import jsonl  # It loads only on POSIX.

    return jsonl.rebuild_order(path_in(url))
