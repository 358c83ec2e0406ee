"""Turns a request to erase into targets, and gives the receipt."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from enum import Enum
from itertools import islice
from typing import NamedTuple

import msgspec

from turnledger.core import eraser
from turnledger.core.eraser import Targets
from turnledger.core.preserved import require_unpreserved
from turnledger.core.scope import Scope
from turnledger.operations import reach
from turnledger.operations.retention import Policy, Survey
from turnledger_domain import values
from turnledger_domain.erasure import ErasureBegun, Target
from turnledger_domain.errors import InvalidArgument, Preserved
from turnledger_domain.preservation import PRESERVATION
from turnledger_domain.retention import idle_since, is_activity
from turnledger_domain.runs import Runs, to_runs, versions_in
from turnledger_domain.streams import SESSION, StreamId, require_version
from turnledger_infrastructure.record.erasures import has_ended
from turnledger_infrastructure.record.layout import facts_of, header_or_none
from turnledger_infrastructure.record.ownership import owner_of
from turnledger_infrastructure.record.verification import walk_order, walk_tenant
from turnledger_infrastructure.stores.base import rows_of

BATCH = 500
_MOST_TRIES = 20


class Unset(Enum):
    """Tells a selector that was left out from one that came out as None by mistake."""

    UNSET = "unset"


UNSET = Unset.UNSET


class ErasedPart(msgspec.Struct, frozen=True):
    """`versions` are inclusive ranges. If `whole`, the session is gone and its id is free."""

    id: str
    kind: str
    versions: Runs
    whole: bool


class Erasure(msgspec.Struct, frozen=True):
    """A receipt, which holds no erased text.

    `unreadable` names sessions in which damage hid the user, or a version that was asked for.
    A sweep lists what was old enough and has stayed: as `preserved`, or as `in_use` if it has woken
    or something that lives on rests on it. For a user, `in_use` has each stream that still names
    them as an actor: in another user's conversation, a team's state or a preservation.
    """

    parts: list[ErasedPart]
    events: int
    unreadable: list[str]
    time: datetime
    dry_run: bool
    preserved: list[str] = []
    in_use: list[str] = []


class Selection(NamedTuple):
    """What the selectors name, before sources are followed, and the sessions of unknown user."""

    targets: Targets
    unreadable: list[str]
    saw_gaps: bool


def erase(
    scope: Scope,
    *,
    session_id: str | Unset,
    versions: Iterable[int] | Unset,
    user: str | Unset,
    before: datetime | str | Unset,
    reason: str,
    dry_run: bool,
    kind: str = SESSION,
    idle_for: timedelta | float | Unset = UNSET,
    tenant: str | Unset = UNSET,
    ties: Mapping[str, str] = {},
    progress: Callable[[int, int], None] | None = None,
) -> Erasure:
    """With another `kind`, `session_id` is the id of an aggregate. For `ties`, see `Policy`."""
    ages = [age for age in (before, idle_for) if age is not UNSET]
    is_selected = bool(ages) or session_id is not UNSET or user is not UNSET
    if tenant is not UNSET:
        _require_whole_tenant(scope, tenant, is_selected)
    elif not is_selected:
        raise InvalidArgument(
            "Say what to erase: a session_id, a work, a user, a time as before, or idle_for."
        )
    if versions is not UNSET and (session_id is UNSET or ages):
        raise InvalidArgument(
            "Versions are chosen within one session_id or work, and with no time."
        )
    if len(ages) > 1:
        raise InvalidArgument("Give either before or idle_for.")
    reason, policy = values.checked_text(reason, "reason"), None
    if before is not UNSET:
        policy = Policy(values.checked_time(before, "before"), True, ties)
    elif idle_for is not UNSET:
        policy = Policy(idle_since(scope.now(), idle_for), False, ties)
    owner = None if user is UNSET else values.checked_id(user, "user to erase")
    session = None if session_id is UNSET else values.checked_id(session_id, f"{kind} id")
    chosen = None if versions is UNSET else _checked_versions(versions)
    if policy and not policy.trims and kind not in _ends_when_idle(policy):
        raise InvalidArgument("idle_for takes sessions and works. Erase an aggregate by its id.")
    eraser.require_erasable(scope)
    if not dry_run:
        eraser.finish(scope)

    targets, unreadable, saw_gaps = _select(scope, session, chosen, owner, kind)
    kept: list[list[str]] = []
    acts = None
    if policy:
        sweep = _Sweep(scope, policy, targets, reason, dry_run)
        parts = sweep.run(progress)
        kept = [sorted(stream.id for stream in each) for each in sweep.kept()]
    else:
        if tenant is not UNSET:
            _add_preservations(scope, targets)
        reach.add_parts(scope, targets)
        if owner is not None and session is None and scope.user_filter(owner)[1]:
            acts = reach.Acts(scope, owner, targets)
            scope = replace(scope, actor=None) if scope.actor == owner else scope
            for stream, runs, _ in acts.events:
                targets.add(stream, runs)
        searched, _ = targets.spread(targets.first_position() - 1) if targets else (0, False)
        if chosen and session is not None and targets:
            reach.require_sound_state(scope, targets, scope.stream(session, kind), chosen)
        parts = [as_part(scope, stream, runs, whole) for stream, runs, whole in targets]
        if dry_run:
            require_unpreserved(scope, targets.listed())
        elif targets:
            eraser.run(scope, targets, searched, reason)
        if acts and acts.records and not dry_run:
            eraser.run(scope, acts.records, scope.log.feed.last_position(), quiet=True)
        if acts and acts.needed and scope.user is None:
            kept = [[], sorted(stream.id for stream, _, _ in acts.needed)]
    if not dry_run:
        eraser.conclude(scope)  # A retry may have found everything erased already.
    if not dry_run and session is None and (saw_gaps or scope.runner.notices()):
        scope.runner.purge()  # The views may hold the text of a session removed by hand.
    count = sum(last - first + 1 for part in parts for first, last in part.versions)
    return Erasure(parts, count, unreadable, scope.now(), dry_run, *kept)


class _Sweep:
    """Each batch is an erasure of its own, so a sweep that is killed has only to be run again."""

    def __init__(
        self, scope: Scope, policy: Policy, selected: Targets, reason: str, dry_run: bool
    ) -> None:
        self._scope, self._store, self._reason = scope, scope.log.store, reason
        self._dry_run, self._woken = dry_run, set[StreamId]()
        self._ended: dict[StreamId, Runs] = {}
        self._trimmed = Targets(self._store)
        kinds = _ends_when_idle(policy)

        def is_chosen(stream: StreamId) -> bool:
            is_left_over = scope.user is None and has_ended(self._store, stream)
            is_selected = selected.has(stream, 1, 1) or is_left_over
            return is_selected and (policy.trims or stream.kind in kinds)

        self._survey = Survey(
            scope, policy, lambda: _candidates(scope, None, SESSION)[0], is_chosen
        )

    def kept(self) -> tuple[set[StreamId], set[StreamId]]:
        survey = self._survey
        return survey.preserved, (survey.in_use | self._woken) - survey.preserved

    def run(self, progress: Callable[[int, int], None] | None) -> list[ErasedPart]:
        survey = self._survey
        total = len(survey.whole)
        while True:
            if progress:
                progress(total - len(survey.whole), total)
            if not survey.whole:
                break
            self._until_done(self._end_some)
        self._until_done(self._trim)
        parts = [ErasedPart(s.id, s.kind, runs, True) for s, runs in self._ended.items()]
        parts += (
            ErasedPart(stream.id, stream.kind, runs, whole)
            for stream, runs, whole in self._trimmed
            if stream not in self._ended
        )
        return sorted(parts, key=lambda part: (part.kind, part.id))

    def _until_done(self, step: Callable[[], None]) -> None:
        """A preservation that lands just before an erasure begins is seen at the next look."""
        for _ in range(_MOST_TRIES):
            self._survey.catch_up()
            with suppress(Preserved):
                return step()
        return step()

    def _end_some(self) -> None:
        survey = self._survey
        if not (batch := list(islice(survey.whole, BATCH))):
            return
        reached = Targets(self._store, (Target(stream.name, (), True) for stream in batch))
        searched = survey.first_quotation(batch) - 1
        reached.spread(searched)
        if not self._dry_run:
            idle = {stream.name: survey.outlines[stream].last for stream in batch}
            eraser.begin(self._scope, ErasureBegun((), searched, self._reason, idle=idle), reached)
        for stream in batch:
            del survey.whole[stream]
            if self._dry_run or has_ended(self._store, stream):
                self._ended[stream] = survey.outlines[stream].bodies
            else:
                self._woken.add(stream)
        for stream, runs, _ in reached:
            gone = (v for v in versions_in(runs) if self._dry_run or self._is_blank(stream, v))
            self._trimmed.add(stream, to_runs(gone))

    def _trim(self) -> None:
        targets = Targets(self._store)
        for stream, runs in self._survey.trimmed():
            targets.add(stream, runs)
        if not targets:
            return
        searched, _ = targets.spread(targets.first_position() - 1)
        if not self._dry_run:
            eraser.run(self._scope, targets, searched, self._reason)
        for stream, runs, whole in targets:
            self._trimmed.add(stream, runs, whole=whole)

    def _is_blank(self, stream: StreamId, version: int) -> bool:
        return all(row[4] is None for row in self._store.read(stream.name, version, version))


def _ends_when_idle(policy: Policy) -> set[str]:
    return {SESSION, *policy.ties.values()}


def _require_whole_tenant(scope: Scope, tenant: str, is_narrowed: bool) -> None:
    if is_narrowed or scope.user is not None:
        raise InvalidArgument(
            "A tenant is erased whole: with no other selector, by a ledger that is for no one user."
        )
    if values.checked_id(tenant, "tenant to erase") != scope.tenant:
        raise InvalidArgument(
            f"This ledger is for tenant {scope.tenant}, so nothing was erased. "
            "Call for_tenant first, with the same name."
        )


def _add_preservations(scope: Scope, targets: Targets) -> None:
    """Their records name users. One that is in force covers its own, and so stops the erasure."""
    for stream in scope.streams(PRESERVATION):
        rows = rows_of(scope.log.store, stream.name)
        held = (row[1] for row in rows if row[4] is not None and is_activity(row[2]))
        targets.add(stream, to_runs(held))


def _checked_versions(versions: Iterable[int]) -> set[int]:
    chosen = {values.checked_count(v, "version", least=1) for v in values.checked_list(versions)}
    if not chosen:
        raise InvalidArgument("No versions were given. Leave `versions` out to erase the session.")
    return chosen


def _select(
    scope: Scope,
    session_id: str | None,
    versions: set[int] | None,
    user: str | None,
    kind: str = SESSION,
) -> Selection:
    store, targets, unreadable = scope.log.store, Targets(scope.log.store), []
    user, possible = scope.user_filter(user)
    candidates, saw_gaps = _candidates(scope, session_id, kind) if possible else ((), False)
    for stream in candidates:
        if stream.kind == PRESERVATION:
            continue
        owner, sound = (None, True) if user is None else owner_of(store, stream)
        if (owner != user and sound and session_id is None) or has_ended(store, stream):
            continue
        if owner != user:
            if session_id is not None:
                raise scope.not_found(stream)
            unreadable += [] if scope.user else [stream.id]
            continue
        if versions:
            unreadable += [] if _add_versions(scope, targets, stream, versions) else [stream.id]
        else:
            targets.add(stream, (), whole=True)
    return Selection(targets, unreadable, saw_gaps)


def _candidates(scope: Scope, session_id: str | None, kind: str) -> tuple[Iterable[StreamId], bool]:
    """The streams to look at, and whether the search for them met a gap in the log."""
    if session_id is not None:
        stream = scope.stream(session_id, kind)
        if scope.last_version(stream):
            return [stream], False
        # Nothing says whose it was, so to one user it is as any session that is not theirs.
        if stream.generation > 1 and scope.user is None:
            return [], False
        raise scope.not_found(stream)
    # A damaged stream may have rows and no head, or no event that still names its user.
    counts, saw_gaps = walk_tenant(scope.log.store, scope.tenant), False
    if counts is None:
        order = walk_order(scope.log.store)
        counts, saw_gaps = order.counts, bool(order.gaps)
    streams = filter(None, map(StreamId.parse, sorted(counts)))
    return (stream for stream in streams if stream.tenant == scope.tenant), saw_gaps


def _add_versions(scope: Scope, targets: Targets, stream: StreamId, versions: set[int]) -> bool:
    """Return whether every one of them was found."""
    store, unfound = scope.log.store, set(versions)
    require_version(stream, max(versions), scope.last_version(stream))
    pending, found = [(stream, v) for v in sorted(versions)], dict[StreamId, set[int]]()
    for history, version in pending:
        for holder, _, _ in targets.holders(history, version, version):
            for _, _, _, stored, body in store.read(holder.name, version, version):
                unfound -= {version} if history == stream else set()
                if version in found.get(holder, ()):
                    continue
                if body is not None:
                    found.setdefault(holder, set()).add(version)
                pending += reach.originals(scope, targets, holder, body)
                pending += ((holder, v) for v in reach.drafts(store, holder, version, body))
                # A delivered context is a copy of its injection, which no transcript shows.
                header = header_or_none(stored)
                delivers = header and facts_of(header).get("delivers")
                if isinstance(delivers, int) and 0 < delivers < version:
                    pending.append((holder, delivers))
    for holder, held in found.items():
        targets.add(holder, to_runs(sorted(held)))
    return not unfound


def as_part(scope: Scope, stream: StreamId, runs: Runs, whole: bool) -> ErasedPart:
    if whole:
        rows = rows_of(scope.log.store, stream.name)
        runs = to_runs(version for _, version, _, _, body in rows if body is not None)
    return ErasedPart(stream.id, stream.kind, runs, whole)
