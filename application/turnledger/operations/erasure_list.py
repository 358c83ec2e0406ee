"""The list of what has been erased, to be applied again to a store that was restored.

It names events by their hashes, which are salted. A restored store may have given the same ids and
versions to other events since, and those are left alone. It also has the preservations, which
a restore would otherwise lose or bring back.
"""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import msgspec

from turnledger.core import eraser
from turnledger.core.eraser import Targets
from turnledger.core.preserved import orders, require_unpreserved
from turnledger.core.scope import Scope
from turnledger.operations import reach
from turnledger.operations.erase import Erasure, as_part
from turnledger.operations.preserve import release
from turnledger_domain.errors import InvalidArgument, NewerFormat
from turnledger_domain.preservation import PRESERVATION, Order, PreservationPlaced
from turnledger_domain.runs import includes, to_runs
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import StreamId
from turnledger_domain.values import checked_text, checked_time
from turnledger_infrastructure.record.erasures import (
    ErasedVersions,
    ending_of,
    has_ended,
    mark_of,
    streams_erased_in,
    withheld_in,
)
from turnledger_infrastructure.record.layout import UNREADABLE
from turnledger_infrastructure.stores.base import FIRST, LAST, Store, rows_of


class _Format(msgspec.Struct):
    turnledger_erasures: int


class _InForce(msgspec.Struct):
    terms: PreservationPlaced
    time: datetime
    actor: str | None


class _Manifest(_Format, omit_defaults=True):
    """`preservations` go by their streams. A released one is None, and so names nobody."""

    streams: int
    preservations: dict[str, _InForce | None] = {}


class _Line(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """`events` has the start of each erased event's hash. A `whole` one needs only a few."""

    stream: str
    events: dict[int, bytes]
    whole: bool = False
    keys: tuple[str, ...] = ()


def export(scope: Scope, all_tenants: bool) -> Iterator[bytes]:
    _require_no_user(scope)
    eraser.settle(scope)
    store = scope.log.store
    erased, withheld, lines = ErasedVersions(store), withheld_in(store), list[_Line]()
    for stream in filter(scope.visible(all_tenants), streams_erased_in(store)):
        if ending := ending_of(store, stream):
            first = {row[1]: mark_of(row[3]) for row in store.read(stream.name, FIRST, LAST, 8)}
            lines.append(_Line(stream.name, first, True, tuple(ending.keys)))
        elif events := {
            version: mark_of(stored)
            for _, version, _, stored, body in rows_of(store, stream.name)
            if body is None
            and erased.include(stream, version)
            and not includes(withheld.get(stream.name, ()), version)
        }:
            lines.append(_Line(stream.name, events))
    tenants = scope.tenants() if all_tenants else [scope.tenant]
    kept = {
        order.stream.name: None if order.released else _in_force(scope, order)
        for tenant in tenants
        for order in orders(Scope(scope.log, tenant))
    }
    return (msgspec.json.encode(line) + b"\n" for line in (_Manifest(1, len(lines), kept), *lines))


def _in_force(scope: Scope, order: Order) -> _InForce:
    if order.placed and order.terms:
        return _InForce(order.terms, order.placed.time, order.placed.actor)
    return _InForce(PreservationPlaced("Its record was unreadable."), scope.now(), None)


def apply(scope: Scope, path: Path, reason: str, all_tenants: bool, dry_run: bool) -> Erasure:
    _require_no_user(scope)
    reason, store = checked_text(reason, "reason"), scope.log.store
    listed, kept = _read(path)
    lifted = {stream for stream, order in kept.items() if order is None}
    if not all_tenants and (
        others := {stream.tenant for stream in (*listed, *kept)} - {scope.tenant}
    ):
        raise InvalidArgument(
            f"{path} lists erasures of tenant {min(others)}, so nothing was erased. "
            "Apply it as that tenant, or to all tenants."
        )
    eraser.require_erasable(scope)
    if not dry_run:
        eraser.finish(scope)
    by_tenant = defaultdict[str, Targets](lambda: Targets(store))
    for stream, line in listed.items():
        _add(store, by_tenant[stream.tenant], stream, line)
    plans = []
    for tenant, targets in by_tenant.items():
        if targets:
            theirs = Scope(scope.log, tenant, actor=scope.actor)
            reach.add_parts(theirs, targets)
            plans.append((theirs, targets, targets.spread(targets.first_position() - 1)[0]))
            require_unpreserved(theirs, targets.listed(), lifted)
    parts = [as_part(scope, *target) for _, targets, _ in plans for target in targets]
    if not dry_run:
        for stream in filter(scope.last_version, lifted):
            theirs = Scope(scope.log, stream.tenant, actor=scope.actor)
            release(theirs, stream.id, "It had been released before the store was restored.")
        for theirs, targets, searched in plans:
            eraser.run(theirs, targets, searched, reason)
        for stream, line in listed.items():
            if line.whole and not scope.last_version(stream):
                _mark_as_erased(scope, stream, line)
        # What they cover was erased before they were placed, so they come last.
        for stream, order in kept.items():
            if order and not scope.last_version(stream):
                placed = order.terms, checked_time(order.time, "A preservation's time"), order.actor
                scope.log.writer.write_regardless(stream, None, *placed)
                eraser.fence(scope)
        eraser.conclude(scope)
    count = sum(last - first + 1 for part in parts for first, last in part.versions)
    return Erasure(parts, count, [], scope.now(), dry_run)


def _add(store: Store, targets: Targets, stream: StreamId, line: _Line) -> None:
    rows = (
        row for version in sorted(line.events) for row in store.read(stream.name, version, version)
    )
    same = [row for row in rows if mark_of(row[3]) == line.events[row[1]]]
    if line.whole:
        targets.add(stream, (), whole=bool(same) and not has_ended(store, stream))
    else:
        targets.add(stream, to_runs(row[1] for row in same if row[4] is not None))


def _mark_as_erased(scope: Scope, stream: StreamId, line: _Line) -> None:
    """It began after the backup was made. A retry or an import must still find that it went."""
    ending = ContentErased((), whole=True, keys=dict.fromkeys(line.keys, 0))
    scope.log.writer.write_regardless(stream, None, ending, scope.now(), scope.actor)


def _read(path: Path) -> tuple[dict[StreamId, _Line], dict[StreamId, _InForce | None]]:
    try:
        first, *rest = path.read_bytes().splitlines() or [b""]
        if msgspec.json.decode(first, type=_Format).turnledger_erasures != 1:
            raise NewerFormat(f"{path} was written by a later release. Upgrade Turnledger.")
        manifest = msgspec.json.decode(first, type=_Manifest)
        lines = [msgspec.json.decode(line, type=_Line) for line in rest if line.strip()]
    except OSError as error:
        raise InvalidArgument(f"{path} cannot be read: {error.strerror}.") from None
    except UNREADABLE:
        raise InvalidArgument(
            f"{path} is not a list of erasures. Write one with `turnledger erasures -o FILE`."
        ) from None
    streams = ((StreamId.parse(line.stream), line) for line in lines)
    listed = {stream: line for stream, line in streams if stream and stream.tenant}
    named = ((StreamId.parse(name), order) for name, order in manifest.preservations.items())
    kept = {s: order for s, order in named if s and s.tenant and s.kind == PRESERVATION}
    if len(kept) != len(manifest.preservations):
        raise InvalidArgument(f"{path} misnames a preservation. Use an unedited copy of it.")
    if len(listed) != (due := manifest.streams):
        raise InvalidArgument(
            f"{path} should list {due} streams and has {len(listed)}, so nothing was erased. "
            "Use a whole copy of it."
        )
    return listed, kept


def _require_no_user(scope: Scope) -> None:
    if scope.user is not None:
        raise InvalidArgument(
            "This ledger is for one user, and the list of erasures is the tenant's."
        )
