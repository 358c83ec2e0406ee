"""Places, lists and releases preservations."""

from datetime import UTC, datetime
from secrets import token_hex

from turnledger.core import eraser, preserved
from turnledger.core.scope import Scope
from turnledger_domain.errors import InvalidArgument, StoreError
from turnledger_domain.events import Event
from turnledger_domain.preservation import (
    PRESERVATION,
    Order,
    Preservation,
    PreservationPlaced,
    PreservationReleased,
    checked_reason,
)
from turnledger_domain.streams import SESSION, StreamId
from turnledger_domain.values import checked_id
from turnledger_infrastructure.record.erasures import has_ended
from turnledger_infrastructure.stores.base import Head

_MOST_TRIES = 100
_LONG_AGO = datetime.min.replace(tzinfo=UTC)


def preserve(
    scope: Scope, *, user: str | None, kind: str, id: str | None, everything: bool, reason: str
) -> Preservation:
    _require_tenant(scope)
    if [user is not None, id is not None, everything is not False].count(True) != 1 or (
        not isinstance(everything, bool)
    ):
        raise InvalidArgument(
            "Say what to preserve, with just one of user, session_id, work and everything=True."
        )
    user = None if user is None else checked_id(user, "user to preserve")
    reason = checked_reason(reason)
    eraser.finish(scope)
    named = None if id is None else scope.locate(id, kind=kind)
    placed = PreservationPlaced(reason, user, *((named.kind, named.id) if named else ()))
    stream = StreamId(scope.tenant, PRESERVATION, token_hex(6))
    while not _record(scope, stream, None, placed):
        stream = StreamId(scope.tenant, PRESERVATION, token_hex(6))
    eraser.fence(scope)
    if named and has_ended(scope.log.store, named):
        release(scope, stream.id, "An erasure had begun first.")
        raise scope.not_found(named, erased=True)
    return _described(Order(stream, scope.log.reader.at(stream, 1)))


def preservations(scope: Scope, *, session_id: str | None, released: bool) -> list[Preservation]:
    _require_tenant(scope)
    found = [order for order in preserved.orders(scope) if released or not order.released]
    if session_id is not None:
        ids = preserved.Cover(scope).against(scope.locate(session_id), (), whole=True)
        found = [order for order in found if order.stream.id in ids]
    found.sort(key=lambda o: (o.placed.time, o.placed.position) if o.placed else (_LONG_AGO, 0))
    return list(map(_described, found))


def release(scope: Scope, id: str, reason: str) -> Preservation:
    _require_tenant(scope)
    id, released = checked_id(id, "preservation's id"), PreservationReleased(checked_reason(reason))
    for _ in range(_MOST_TRIES):
        stream = scope.stream(id, PRESERVATION)
        head = scope.log.store.head(stream.name)
        order = next((each for each in preserved.orders(scope) if each.stream.id == id), None)
        if order is None:
            raise InvalidArgument(
                f"Tenant {scope.tenant} has no preservation {id}. "
                "Check the id with `turnledger preservations`."
            )
        if order.released:
            scope.log.store.confirm()
            return _described(order)
        _record(scope, stream, head, released)
    raise StoreError(f"Preservation {id} kept refusing its release. Try again.", retryable=True)


def _require_tenant(scope: Scope) -> None:
    if scope.user is not None:
        raise InvalidArgument(
            "This ledger is for one user, and cannot place, list or release preservations. "
            "Use the tenant's ledger."
        )


def _record(scope: Scope, stream: StreamId, head: Head | None, event: Event) -> bool:
    return scope.log.writer.write_regardless(stream, head, event, scope.now(), scope.actor)


def _described(order: Order) -> Preservation:
    placed, released, terms = order.placed, order.released, order.terms or PreservationPlaced("")
    ending = released and released.data
    return Preservation(
        order.stream.id,
        terms.reason,
        placed.time if placed else None,
        placed.actor if placed else None,
        user=terms.user,
        session_id=terms.id if terms.kind == SESSION else None,
        work=terms.id if terms.kind != SESSION else None,
        everything=terms.user is None and terms.id is None,
        unreadable=order.terms is None,
        released_at=released.time if released else None,
        released_by=released.actor if released else None,
        release_reason=ending.reason if isinstance(ending, PreservationReleased) else None,
    )
