"""Reads whose a stream is from raw rows, so that a damaged one still has a user if it can."""

from collections.abc import Iterator

import msgspec

from turnledger_domain.folds import Owned
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import SESSION, StreamId
from turnledger_infrastructure.record.erasures import rows_backward
from turnledger_infrastructure.record.layout import UNREADABLE, hash_of, header_or_none, split
from turnledger_infrastructure.stores.base import (
    FIRST,
    LAST,
    OWNER_TOPICS,
    Row,
    Store,
    every_row,
    in_tenant_order,
)

NAMES_THE_USER = ("created", "forked", Owned.event_type)
_NAMES_THE_USER_LATER = (Owned.event_type, ContentErased.event_type)


class _Owned(msgspec.Struct):
    user: str | None = None


class _OwnedBody(msgspec.Struct):
    data: _Owned


def owner_of(store: Store, stream: StreamId) -> tuple[str | None, bool]:
    """A stream's user as far as it can be read, and whether that reading is sound."""
    rows = store.read(stream.name, FIRST, LAST, 1)
    if not rows or rows[0][2] not in NAMES_THE_USER:
        # An aggregate that opens with any other event is the tenant's.
        return None, stream.kind != SESSION and bool(rows) and rows[0][1] == 1
    if rows[0][4] is not None:
        user, sound = _owner_in(rows[0])
        return _named_later(store, stream) if sound and user is None else (user, sound)
    for row in rows_backward(store, stream):
        if row[2] in _NAMES_THE_USER_LATER and row[4] is not None:
            return _owner_in(row)
    return None, False


def streams_owned_by(store: Store, tenant: str, user: str) -> list[StreamId]:
    """The index only nominates, by the events that name a user. `owner_of` decides."""
    named = set[str]()
    for found in in_tenant_order(store, tenant, topics=OWNER_TOPICS):
        if _owner_in((found.id, 0, found.topic, *split(found.state)))[0] == user:
            named.add(str(found.originator_id))
    streams = filter(None, map(StreamId.parse, sorted(named)))
    return [s for s in streams if s.tenant == tenant and owner_of(store, s)[0] == user]


def streams_and_owners(store: Store, tenant: str) -> Iterator[tuple[StreamId, str]]:
    """Each event that still names a user, oldest first. It is unverified."""
    for found in in_tenant_order(store, tenant, topics=OWNER_TOPICS):
        stream = StreamId.parse(str(found.originator_id))
        if stream and (user := _owner_in((found.id, 0, found.topic, *split(found.state)))[0]):
            yield stream, user


def named_since(store: Store, stream: StreamId, version: int) -> str | None:
    """The user that an event past this version names, at the cost of those events alone."""
    for row in rows_backward(store, stream, version + 1):
        if row[2] in _NAMES_THE_USER_LATER and (user := _owner_in(row)[0]) is not None:
            return user
    return None


def opens_with_user(opening: Row) -> bool:
    return _owner_in(opening)[0] is not None


def _named_later(store: Store, stream: StreamId) -> tuple[str | None, bool]:
    sound = True
    for row in every_row(store, stream.name):
        if row[2] in _NAMES_THE_USER_LATER and (found := _owner_in(row))[0] is not None:
            return found
        sound = sound and row[2] != Owned.event_type
    return None, sound


def _owner_in(row: Row) -> tuple[str | None, bool]:
    header, body = header_or_none(row[3]), row[4] or b""
    try:
        user = msgspec.json.decode(body, type=_OwnedBody).data.user
    except UNREADABLE:
        return None, False
    return user, header is not None and header.digest == hash_of(body)
