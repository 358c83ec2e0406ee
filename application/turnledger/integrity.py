"""Verifying the log, and rebuilding what is derived from it."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from turnledger.following import visible
from turnledger.scope import Scope
from turnledger_domain.errors import InvalidArgument, StoreError
from turnledger_domain.ports import Problem
from turnledger_domain.streams import ERASURES, SESSION, StreamId
from turnledger_infrastructure.record import anchors
from turnledger_infrastructure.record.diagnosis import diagnose
from turnledger_infrastructure.record.erasures import is_written_off
from turnledger_infrastructure.record.ownership import owner_of
from turnledger_infrastructure.record.verification import verify_log
from turnledger_projections.projection import Projection
from turnledger_projections.runner import ViewStatus

_GLANCED_AT = 16


class Report(msgspec.Struct, frozen=True):
    """`problems` names the first bad event of each damaged stream.

    `warnings` do not change `ok`. They are damage to streams that have since been erased whole,
    and, until `rebuild`, signs from the views that the log was replaced or set back.
    """

    problems: list[Problem]
    streams: int
    events: int
    warnings: list[str] = []

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(
    scope: Scope,
    session_id: str | None,
    anchor: Path | None,
    save_anchor: Path | None,
    *,
    all_tenants: bool = False,
) -> Report:
    """`all_tenants` costs the same one walk of the log. An anchor is still of this tenant alone."""
    store, sees = scope.parts.store, visible(scope, all_tenants)
    if (anchor or save_anchor) and (session_id is not None or scope.user is not None):
        raise InvalidArgument("An anchor covers a whole tenant, not one session or user.")
    anchored = anchor and anchors.load(anchor, scope.tenant)
    # The heads are read first, so that the new anchor vouches for nothing unverified.
    fresh = save_anchor and anchors.take(store, scope.tenant, scope.sees)
    if session_id is None:
        problems, streams, events = verify_log(store, sees)
        problems += _of_unknown_user(scope)
        warnings = _tell_views(scope, problems, lambda s: s == ERASURES or sees(s))
    else:
        stream = scope.locate(session_id, even_erased=True)
        problems = list(filter(None, [diagnose(store, stream)]))
        streams, events = 1, scope.last_version(stream)
        warnings = _tell_views(scope, problems, lambda s: s == stream)
    named = {problem.stream for problem in problems}
    written_off = [problem for problem in problems if is_written_off(store, problem)]
    problems = [problem for problem in problems if not is_written_off(store, problem)]
    warnings += [f"{problem} It has since been erased whole." for problem in written_off]
    if anchored:
        problems += anchors.check(store, anchored, lambda stream: stream not in named)
    if fresh and save_anchor and not problems:
        anchors.save(fresh, save_anchor)
    return Report(problems, streams, events, warnings)


def tenants_instead(scope: Scope) -> list[str]:
    """The store's tenants, if this one has stored nothing.

    Listing them reads every stream's name, which a glance at the latest events usually spares.
    """
    store = scope.parts.store
    start = max((store.max_notification_id() or 0) - _GLANCED_AT, 0) + 1
    for found in store.select_notifications(start, _GLANCED_AT):
        if (stream := StreamId.parse(str(found.originator_id))) and stream.tenant == scope.tenant:
            return []
    tenants = scope.tenants()
    return [] if scope.tenant in tenants else tenants


def _of_unknown_user(scope: Scope) -> list[Problem]:
    """A user is not shown others' sessions, but must not be told that all of theirs are sound."""
    store = scope.parts.store
    for stream in map(StreamId.parse, store.streams() if scope.user else ()):
        if stream and stream.tenant == scope.tenant:
            owner, sound = owner_of(store, stream)
            if not sound and owner != scope.user:
                what = "a session" if stream.kind == SESSION else "an aggregate"
                return [Problem(None, None, f"{what} is so damaged that its user is unknown")]
    return []


def _tell_views(
    scope: Scope, problems: list[Problem], checked: Callable[[StreamId], bool]
) -> list[str]:
    """Have the views mark new damage and forget what was repaired. Return their warnings."""
    runner = scope.parts.runner
    try:
        warnings = runner.notices()
        still_damaged = {problem.stream for problem in problems}
        marked = {StreamId.parse(name) for name in runner.damaged(scope.parts.catalog)}
        if any(s and checked(s) for s in marked - still_damaged):
            for projection in runner.projections.values():
                runner.forget(projection)
        runner.mark_damaged(problems)
    except StoreError as error:
        return [str(error)]
    return warnings


def rebuild(scope: Scope, name: str | None) -> list[ViewStatus]:
    runner = scope.parts.runner
    chosen = list(runner.projections.values()) if name is None else [named(scope, name)]
    reported = runner.notices()
    runner.rebuild(*chosen)
    if name is None:
        runner.clear_notices(reported)
    return [runner.status(projection) for projection in chosen]


def named(scope: Scope, projection: Projection | str) -> Projection:
    known = scope.parts.runner.projections
    name = projection if isinstance(projection, str) else getattr(projection, "name", "")
    if name not in known:
        raise InvalidArgument(
            f"This ledger has no view {name!r}, only {', '.join(known)}. "
            "Add your own with Ledger(projections=[...])."
        )
    return known[name]
