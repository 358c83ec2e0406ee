"""Chains events onto a stream and commits them together."""

import os
from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec
from eventsourcing.persistence import IntegrityError, StoredEvent

from turnledger_domain.charges import Verdict
from turnledger_domain.events import Event, Recorded
from turnledger_domain.runs import versions_in
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.encrypted import is_encrypted, needs_keyring, require_plain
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
    `charges` is empty, or has one for each event.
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
    charges: Sequence[Verdict | None] = ()
    traceparent: str | None = None


class Writer:
    """A `keyless` one is of a process with no keyring. Until the store has an event, another
    process may make it an encrypted one, so this looks before and after its first commit.
    """

    def __init__(self, store: Store, mapper: RecordMapper, *, keyless: bool = False) -> None:
        self._store = store
        self._mapper = mapper
        self._is_unsure = keyless

    def require_writable(self) -> None:
        if self._is_unsure:
            require_plain(self._store)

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
        stream, name = commit.stream, commit.stream.name
        version, prev = commit.after or (0, b"")
        parent = commit.parent.name if commit.parent else None
        first, last = version + 1, version + len(commit.events)
        random = os.urandom(_SALT_BYTES * len(commit.events))
        stored: list[StoredEvent] = []
        recorded: list[Recorded] = []
        for index, event in enumerate(commit.events):
            version += 1
            salt = random[index * _SALT_BYTES : (index + 1) * _SALT_BYTES]
            new = Unsealed(stream, name, version, event, commit.time, prev, salt, version < last)
            new.parent, new.actor, new.traceparent = parent, commit.actor, commit.traceparent
            if commit.charges:
                new.charge = commit.charges[index]
            if (runs := event._carries()) is not None:
                hashes = (
                    recorded[v - first].hash if v >= first else commit.hashes[v]
                    for v in versions_in(runs)
                )
                new.carry = Carry(runs, carry_digest(hashes))
            if version == last and commit.key is not None:
                new.key = commit.key
                new.fingerprint = seal_fingerprint(commit.fingerprint or b"", [random])
            record, read_back = self._mapper.seal(new)
            stored.append(record)
            recorded.append(read_back)
            prev, parent = read_back.hash, None
        self.require_writable()
        try:
            advance = Advance(name, expected, Head(version, prev))
            positions = self._store.insert_events(stored, advance=advance)
        except IntegrityError:
            return None
        if self._is_unsure:
            self._settle(name, first, last)
        for event_read, position in zip(recorded, positions or (), strict=False):
            msgspec.structs.force_setattr(event_read, "position", position)
        return recorded

    def _settle(self, stream: str, first: int, last: int) -> None:
        if is_encrypted(self._store):
            if self._store.erases:
                self._store.blank(stream, ((first, last),))
                self._store.scrub([stream])
            raise needs_keyring()
        self._is_unsure = False
