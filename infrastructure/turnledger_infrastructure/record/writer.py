"""Chains events onto a stream and commits them together."""

from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec
from eventsourcing.persistence import IntegrityError

from turnledger_domain.events import Event, Recorded
from turnledger_domain.runs import versions_in
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.layout import Carry, carry_digest
from turnledger_infrastructure.record.mapper import RecordMapper, Unsealed
from turnledger_infrastructure.stores.base import Advance, Head, Store


class Commit(msgspec.Struct, frozen=True):
    """`after` is the commit token from the load: None for a new stream, the parent's for a fork.

    `hashes` has those of the earlier events that a resume point among `events` may carry.
    """

    stream: StreamId
    after: Head | None
    events: Sequence[Event]
    time: datetime
    hashes: Mapping[int, bytes]
    parent: StreamId | None = None
    actor: str | None = None
    key: str | None = None
    fingerprint: bytes | None = None


class Writer:
    def __init__(self, store: Store, mapper: RecordMapper) -> None:
        self._store = store
        self._mapper = mapper

    def write(self, commit: Commit) -> list[Recorded] | None:
        """Return the events as a reader will see them, or None if the stream has moved on."""
        name = commit.stream.name
        version, prev = commit.after or (0, b"")
        parent = commit.parent.name if commit.parent else None
        stored, recorded, fresh = [], [], dict[int, bytes]()
        for number, event in enumerate(commit.events, 1):
            version, more = version + 1, number < len(commit.events)
            carry = None
            if (runs := event._carries()) is not None:
                hashes = (fresh.get(v) or commit.hashes[v] for v in versions_in(runs))
                carry = Carry(runs, carry_digest(hashes))
            key = (None, None) if more or commit.key is None else (commit.key, commit.fingerprint)
            new = Unsealed(
                name, version, event, commit.time, prev, more, parent, carry, commit.actor, *key
            )
            stored.append(self._mapper.to_stored_event(new))
            # Decoding before the write means that nothing unreadable is ever stored.
            recorded.append(self._mapper.to_domain_event(stored[-1]))
            prev = fresh[version] = recorded[-1].hash
            parent = None
        advance = Advance(name, None if commit.parent else commit.after, Head(version, prev))
        try:
            positions = self._store.insert_events(stored, advance=advance)
        except IntegrityError:
            return None
        for event_read, position in zip(recorded, positions or (), strict=False):
            msgspec.structs.force_setattr(event_read, "position", position)
        return recorded
