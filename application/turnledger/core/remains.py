"""The little that an erasure keeps, so that nothing undoes it. None of it is made from text."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import takewhile

from msgspec.structs import replace

from turnledger.core.scope import Scope
from turnledger.idempotency import WINDOW, key_digest
from turnledger_domain.erasure import BY_HASH
from turnledger_domain.events import Event, Searchable
from turnledger_domain.runs import Runs, includes
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.erasures import ending_of, erasures_of, has_ended
from turnledger_infrastructure.record.layout import (
    UNREADABLE,
    hash_of,
    header_or_none,
    marks_in,
    split,
)
from turnledger_infrastructure.record.mapper import RecordMapper
from turnledger_infrastructure.record.ownership import owner_of, streams_and_owners
from turnledger_infrastructure.stores.base import Row, Store, in_tenant_order, rows_of


def noted(scope: Scope, stream: StreamId, erasure: ContentErased) -> ContentErased:
    """The event, with the keys and the replacements of the bodies that are about to go."""
    store, keys, retired = scope.log.store, dict[str, int](), set[str]()
    if erasure.whole:  # The next use of the id reads only this event.
        keys = dict.fromkeys(earlier_keys(store, stream), 0)
        for earlier in erasures_of(store, stream):
            keys |= earlier.keys
        if lost := store._lost_ending(stream):
            keys, retired = lost.keys | keys, set(lost.retired)
    replacing = dict[str, int]()
    for position, version, topic, stored, body in _rows(store, stream, erasure.versions):
        if body is not None:
            if fact := _own_fact(scope, stream, topic, stored, body):
                replacing |= dict.fromkeys(fact.replaces, position)
            if (key := marks_in(body).key) is not None:
                keys[key_digest(stream, key)] = version
            retired.update(_retired_by(scope, topic, body))
    retired.update(_replaced(scope, stream, erasure, replacing) if replacing else ())
    latest = sorted(keys.items(), key=lambda item: item[1])[-WINDOW:]
    return replace(erasure, keys=dict(latest), retired=tuple(sorted(retired)))


def earlier_keys(store: Store, stream: StreamId) -> list[str]:
    """The digests of the keys that were erased with earlier uses of this id."""
    earlier = replace(stream, generation=stream.generation - 1)
    ending = ending_of(store, earlier) if earlier.generation else None
    return list(ending.keys) if ending else []


def _rows(store: Store, stream: StreamId, versions: Runs) -> Iterator[Row]:
    for first, last in versions:
        rows = rows_of(store, stream.name, first)
        yield from takewhile(lambda row, last=last: row[1] <= last, rows)  # type: ignore[misc]


def _retired_by(scope: Scope, topic: str, body: bytes) -> tuple[str, ...]:
    entry = scope.log.registry.get(topic)
    if entry and entry.cls._retires is not Event._retires:
        with suppress(*UNREADABLE):
            event: Event = entry.decode_body(body).data
            return event._retires()
    return ()


def _replaced(
    scope: Scope, stream: StreamId, erasure: ContentErased, replacing: Mapping[str, int]
) -> Iterator[str]:
    """A team's facts that the erased ones hid, by hash, since a team's id may be personal data.

    `replacing` has the last position at which each id was replaced.
    """
    store, last = scope.log.store, max(replacing.values())
    owner = cache(lambda each: owner_of(store, each)[0])
    topics = [cls.event_type for cls in scope.log.registry.classes() if _is_own_fact(cls)]
    for found in in_tenant_order(store, stream.tenant, topics=topics):
        if found.id >= last:
            return
        holder, (stored, body) = StreamId.parse(str(found.originator_id)), split(found.state)
        if holder == stream and includes(erasure.versions, found.originator_version):
            continue
        fact = holder and body and _own_fact(scope, holder, found.topic, stored, body)
        is_named = fact and fact.id is not None and found.id < replacing.get(fact.id, 0)
        if fact and is_named and (fact.shared or owner(holder) == owner(stream)):
            yield BY_HASH + hash_of(stored).hex()


def _is_own_fact(cls: type[Event]) -> bool:
    return cls.searchable is not Event.searchable and cls._retires is Event._retires


def _own_fact(
    scope: Scope, stream: StreamId, topic: str, stored: bytes, body: bytes
) -> Searchable | None:
    cls = scope.log.registry.class_of(topic)
    if cls and _is_own_fact(cls) and (header := header_or_none(stored)):
        with suppress(Exception):  # Neither damage nor a fault in a team's code stops an erasure.
            event = RecordMapper(scope.log.registry).open(stream, header, b"", body, 0).data
            fact = event and event.searchable()
            return fact if isinstance(fact, Searchable) else None
    return None


def kin_of(store: Store, ending: Iterable[StreamId]) -> dict[StreamId, str]:
    """For each stream that is about to end, one of the same user's that ends later or not at all.

    So a user's ended streams lead to a living one, or all to the same last one, with no name kept.
    """
    owners = {s: owner_of(store, s)[0] for s in ending if not has_ended(store, s)}
    later = {(s.tenant, user): s for s, user in owners.items() if user is not None}
    unmatched = set(later)
    for tenant in {tenant for tenant, _ in later}:
        for stream, user in streams_and_owners(store, tenant):
            if (
                (tenant, user) in unmatched
                and stream not in owners
                and not has_ended(store, stream)
            ):
                later[tenant, user] = stream
                unmatched.remove((tenant, user))
                if not unmatched:
                    break
    found = ((s, later[s.tenant, user]) for s, user in owners.items() if user is not None)
    return {stream: kin.name for stream, kin in found if kin != stream}


def last_of_kin(store: Store, stream: StreamId) -> StreamId:
    passed = {stream}
    while (ending := ending_of(store, stream)) and (kin := StreamId.parse(ending.kin or "")):
        if kin in passed:
            break
        passed.add(stream := kin)
    return stream
