"""Chains events onto a stream and commits them together."""

import os
from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec
from eventsourcing.persistence import IntegrityError

from turnledger_domain.events import Event, Recorded
from turnledger_domain.runs import versions_in
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.layout import (
    Carry,
    carry_digest,
    header_or_none,
    seal_fingerprint,
)
from turnledger_infrastructure.record.mapper import RecordMapper, Unsealed
from turnledger_infrastructure.stores.base import LAST, Advance, Head, Store

_SALT_BYTES = 15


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
        return self._write(commit, expected=None if commit.parent else commit.after)

    def write_regardless(
        self, stream: StreamId, head: Head | None, event: Event, time: datetime, actor: str | None
    ) -> bool:
        """Add an event after whatever the stream holds, even if it is damaged.

        It chains to the stored head, so damage at the stream's end stays in evidence.
        """
        last = self.last_version(stream, head)
        for row in self._store.read(stream.name, last, last):
            header = header_or_none(row[3])
            time = max(time, header.time) if header and header.time.tzinfo else time
        after = Head(last, head.hash if head else b"")
        return self._write(Commit(stream, after, [event], time, {}, actor=actor), head) is not None

    def last_version(self, stream: StreamId, head: Head | None) -> int:
        rows = self._store.read(stream.name, 1, LAST, 1, desc=True)
        return max(head.version if head else 0, rows[0][1] if rows else 0)

    def _write(self, commit: Commit, expected: Head | None) -> list[Recorded] | None:
        name = commit.stream.name
        version, prev = commit.after or (0, b"")
        parent = commit.parent.name if commit.parent else None
        salts = [os.urandom(_SALT_BYTES) for _ in commit.events]
        keyed = None if commit.key is None else seal_fingerprint(commit.fingerprint or b"", salts)
        stored, recorded, fresh = [], [], dict[int, bytes]()
        for number, (event, salt) in enumerate(zip(commit.events, salts, strict=True), 1):
            version, more = version + 1, number < len(salts)
            carry = None
            if (runs := event._carries()) is not None:
                hashes = (fresh.get(v) or commit.hashes[v] for v in versions_in(runs))
                carry = Carry(runs, carry_digest(hashes))
            key = (None, None) if more else (commit.key, keyed)
            new = Unsealed(
                name,
                version,
                event,
                commit.time,
                prev,
                salt,
                more,
                parent,
                carry,
                commit.actor,
                *key,
            )
            stored.append(self._mapper.to_stored_event(new))
            # Decoding before the write means that nothing unreadable is ever stored.
            recorded.append(self._mapper.to_domain_event(stored[-1]))
            prev = fresh[version] = recorded[-1].hash
            parent = None
        try:
            advance = Advance(name, expected, Head(version, prev))
            positions = self._store.insert_events(stored, advance=advance)
        except IntegrityError:
            return None
        for event_read, position in zip(recorded, positions or (), strict=False):
            msgspec.structs.force_setattr(event_read, "position", position)
        return recorded
