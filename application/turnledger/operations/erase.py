"""Turns a request to erase into targets, and gives the receipt."""

from collections.abc import Iterable
from datetime import datetime
from enum import Enum
from typing import NamedTuple

import msgspec

from turnledger.core import eraser
from turnledger.core.eraser import Targets
from turnledger.core.scope import Scope
from turnledger_domain import values
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.runs import Runs, to_runs
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import SESSION, StreamId, require_version
from turnledger_infrastructure.record.erasures import has_ended
from turnledger_infrastructure.record.layout import facts_of, header_or_none
from turnledger_infrastructure.record.ownership import owner_of
from turnledger_infrastructure.record.verification import walk_order, walk_tenant
from turnledger_infrastructure.stores.base import rows_of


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
    """

    parts: list[ErasedPart]
    events: int
    unreadable: list[str]
    time: datetime
    dry_run: bool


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
) -> Erasure:
    """With another `kind`, `session_id` is the id of an aggregate."""
    if session_id is UNSET and user is UNSET and before is UNSET:
        raise InvalidArgument(
            "Say what to erase: a session_id, a work, a user, or a time as before."
        )
    if versions is not UNSET and (session_id is UNSET or before is not UNSET):
        raise InvalidArgument(
            "Versions are chosen within one session_id or work, and with no time."
        )
    reason = values.checked_text(reason, "reason")
    cutoff = None if before is UNSET else values.checked_time(before, "before")
    owner = None if user is UNSET else values.checked_id(user, "user to erase")
    session = None if session_id is UNSET else values.checked_id(session_id, f"{kind} id")
    chosen = None if versions is UNSET else _checked_versions(versions)
    eraser.require_erasable(scope)
    if not dry_run:
        eraser.finish(scope)

    targets, unreadable, saw_gaps = _select(scope, session, chosen, owner, cutoff, kind)
    searched, _ = targets.spread(targets.first_position() - 1) if targets else (0, False)
    parts = [_part(scope, stream, runs, whole) for stream, runs, whole in targets]
    if targets and not dry_run:
        eraser.run(scope, targets, searched, reason)
    if not dry_run:
        scope.log.store.confirm()  # A retry may have found everything erased already.
    if not dry_run and session is None and (saw_gaps or scope.runner.notices()):
        scope.runner.purge()  # The views may hold the text of a session removed by hand.
    count = sum(last - first + 1 for part in parts for first, last in part.versions)
    return Erasure(parts, count, unreadable, scope.now(), dry_run)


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
    before: datetime | None,
    kind: str = SESSION,
) -> Selection:
    store, targets, unreadable = scope.log.store, Targets(scope.log.store), []
    user, possible = scope.user_filter(user)
    candidates, saw_gaps = _candidates(scope, session_id, kind) if possible else ((), False)
    for stream in candidates:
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
        elif before:
            _add_older(scope, targets, stream, before)
        else:
            targets.add(stream, (), whole=True)
    return Selection(targets, unreadable, saw_gaps)


def _candidates(scope: Scope, session_id: str | None, kind: str) -> tuple[Iterable[StreamId], bool]:
    """The streams to look at, and whether the search for them met a gap in the log."""
    if session_id is not None:
        stream = scope.stream(session_id, kind)
        if scope.last_version(stream):
            return [stream], False
        if stream.generation > 1:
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
    pending, found = sorted(versions), dict[StreamId, set[int]]()
    for version in pending:
        for holder, _, _ in targets.holders(stream, version, version):
            for _, _, _, stored, body in store.read(holder.name, version, version):
                unfound.discard(version)
                if body is not None:
                    found.setdefault(holder, set()).add(version)
                # A delivered context is a copy of its injection, which no transcript shows.
                header = header_or_none(stored)
                delivers = header and facts_of(header).get("delivers")
                if isinstance(delivers, int) and 0 < delivers < version:
                    pending.append(delivers)
    for holder, held in found.items():
        targets.add(holder, to_runs(sorted(held)))
    return not unfound


def _add_older(scope: Scope, targets: Targets, stream: StreamId, before: datetime) -> None:
    older, lives_on = [], False
    for _, version, topic, stored, body in rows_of(scope.log.store, stream.name):
        header = header_or_none(stored)
        if header and header.time >= before:
            lives_on = topic != ContentErased.event_type
        elif body is not None:
            older.append(version)
        if lives_on:
            break
    targets.add(stream, to_runs(older), whole=not lives_on)


def _part(scope: Scope, stream: StreamId, runs: Runs, whole: bool) -> ErasedPart:
    if whole:
        rows = rows_of(scope.log.store, stream.name)
        runs = to_runs(version for _, version, _, _, body in rows if body is not None)
    return ErasedPart(stream.id, stream.kind, runs, whole)
