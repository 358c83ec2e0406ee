"""Verifying the log, copying it, and rebuilding what is derived from it."""

from functools import cache

import msgspec

from turnledger.scope import Scope
from turnledger_domain.errors import (
    InvalidArgument,
    ProjectionFailed,
    SessionQuarantined,
    StoreError,
)
from turnledger_domain.ports import Problem
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.copying import copy_records
from turnledger_infrastructure.record.diagnosis import diagnose
from turnledger_infrastructure.record.reader import quarantine
from turnledger_infrastructure.record.verification import verify_log
from turnledger_projections.projection import Projection
from turnledger_projections.runner import ViewStatus


class Report(msgspec.Struct, frozen=True):
    """`problems` names the first bad event of each damaged stream.

    `warnings` are signs from the views that the log was replaced or set back. They last until
    `rebuild`, and do not change `ok`, which speaks of the log alone.
    """

    problems: list[Problem]
    streams: int
    events: int
    warnings: list[str] = []

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(scope: Scope, session_id: str | None) -> Report:
    if session_id is None:
        problems, streams, events = verify_log(scope.parts.store, scope.sees_if_readable)
    else:
        problems, streams, events = _verify_one(scope, session_id)
    runner = scope.parts.runner
    try:
        warnings = runner.notices()
        still_damaged = {problem.stream for problem in problems}
        marked = {StreamId.parse(name) for name in runner.damaged(scope.parts.catalog)}
        if any(s and not diagnose(scope.parts.store, s) for s in marked - still_damaged):
            for projection in runner.projections.values():
                runner.forget(projection)
        runner.mark_damaged(problems)
    except StoreError as error:
        warnings = [str(error)]
    return Report(problems, streams, events, warnings)


def _verify_one(scope: Scope, session_id: str) -> tuple[list[Problem], int, int]:
    try:
        stream, head = scope.find(session_id)
    except SessionQuarantined as error:
        return [Problem(scope.stream(session_id), error.version, error.reason)], 1, 0
    problem = diagnose(scope.parts.store, stream)
    return [problem] if problem else [], 1, head.version


def copy(source: Scope, destination: Scope) -> int:
    sees = cache(source.sees_if_readable)
    problems, _, _ = verify_log(source.parts.store, sees)
    if damaged := [problem for problem in problems if problem.stream]:
        raise quarantine(damaged[0])
    return copy_records(source.parts.store, destination.parts.store, sees)


def rebuild(scope: Scope, name: str | None) -> list[ViewStatus]:
    runner = scope.parts.runner
    chosen = list(runner.projections.values()) if name is None else [named(scope, name)]
    reported, failures = runner.notices(), []
    for projection in chosen:
        try:
            runner.rebuild(projection)
        except ProjectionFailed as failure:
            failures.append(failure)
    if failures:
        raise failures[0]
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
