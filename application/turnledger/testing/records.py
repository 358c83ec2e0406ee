"""Small records for the cases to store."""

from collections.abc import Sequence
from hashlib import sha256

from eventsourcing.persistence import StoredEvent

from turnledger_infrastructure.record.layout import join
from turnledger_infrastructure.stores.base import FIRST, LAST, Advance, Head, Store


def header(version: int) -> bytes:
    return b'{"version":%d}' % version


def head_at(version: int) -> Head:
    return Head(version, sha256(header(version)).digest())


def record(stream: str, version: int, body: bytes | None = b"{}") -> StoredEvent:
    state = join(header(version), body)
    return StoredEvent(originator_id=stream, originator_version=version, topic="t", state=state)


def commit(store: Store, stream: str, after: int, bodies: Sequence[bytes | None]) -> list[int]:
    """Append to a stream whose head is at version `after`, or to a new one if that is 0."""
    records = [record(stream, version, body) for version, body in enumerate(bodies, after + 1)]
    advance = Advance(stream, head_at(after) if after else None, head_at(after + len(bodies)))
    return list(store.insert_events(records, advance=advance))


def version_of(store: Store, stream: str) -> int:
    head = store.head(stream)
    return head.version if head else 0


def bodies_of(store: Store, stream: str) -> list[bytes | None]:
    return [row[4] for row in store.read(stream, FIRST, LAST)]
