"""Seals events into records and opens them again, upcasting on the way out."""

from datetime import datetime
from hashlib import sha256
from typing import Any

import msgspec
from eventsourcing.persistence import StoredEvent

from turnledger_domain.charges import Verdict
from turnledger_domain.errors import InvalidArgument, InvalidMessage
from turnledger_domain.events import Event, Recorded, UnknownEvent, is_built_in
from turnledger_domain.messages import Message
from turnledger_domain.session.events import Appended
from turnledger_domain.streams import StreamId
from turnledger_domain.values import clean_json, refuse_oversized
from turnledger_infrastructure.record import layout
from turnledger_infrastructure.record.layout import Body, Carry, Header
from turnledger_infrastructure.record.registry import Registry

_encode = msgspec.json.Encoder().encode
_decode_untyped_body = msgspec.json.Decoder(Body[Any]).decode


class Unsealed(msgspec.Struct, gc=False):
    """An event and its place in a chain."""

    stream: StreamId
    originator_id: str
    originator_version: int
    event: Event
    time: datetime
    prev: bytes
    salt: bytes
    more: bool = False
    parent: str | None = None
    carry: Carry | None = None
    actor: str | None = None
    key: str | None = None
    fingerprint: bytes | None = None
    charge: Verdict | None = None
    traceparent: str | None = None


class RecordMapper:
    """eventsourcing's own mapper imports whatever a stored topic names. This one cannot."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry

    def to_domain_event(self, stored_event: StoredEvent) -> Recorded:
        """Open a record that needs no verifying."""
        stored, body = layout.split(stored_event.state)
        header = layout.decode_header(stored)
        stream = StreamId.parse(header.stream)
        assert stream is not None
        position = getattr(stored_event, "id", 0)
        return self.open(stream, header, layout.hash_of(stored), body, position)

    def seal(self, new: Unsealed) -> tuple[StoredEvent, Recorded]:
        """The record, and the event read back from it, so that nothing unreadable is stored."""
        event = new.event
        if type(event) is Appended:  # Its message was cleaned and measured on the way in.
            facts = event._facts()
            kept = event if type(event.message) is Message else event._as_stored()
            body = _encode(
                Body(new.salt, kept, new.actor, new.key, new.fingerprint, new.traceparent)
            )
        else:
            fields, facts = self._fields(event)
            body = _encode(
                Body(new.salt, fields, new.actor, new.key, new.fingerprint, new.traceparent)
            )
            refuse_oversized(body, "An event")
        stored = _encode(
            Header(
                new.originator_id,
                new.originator_version,
                event.event_type,
                new.time,
                new.prev,
                sha256(body).digest(),
                event.schema_version,
                new.more,
                new.parent,
                event.sources(),
                new.carry,
                msgspec.Raw(_encode(facts)) if facts else layout.NO_FACTS,
                new.charge,
            )
        )
        record = StoredEvent(
            originator_id=new.originator_id,
            originator_version=new.originator_version,
            topic=event.event_type,
            state=layout.join(stored, body),
        )
        header = layout.decode_header(stored)
        return record, self.open(new.stream, header, sha256(stored).digest(), body, 0)

    def open(
        self, stream: StreamId, header: Header, hash: bytes, body: bytes | None, position: int
    ) -> Recorded:
        """Decode a verified record. No `body` means that it was erased."""
        entry = self.registry.get(header.type)
        if body is None:
            opened = self._erased(header)
        elif entry and entry.whole_at == header.schema:
            try:
                opened = entry.decode_body(body)
            except msgspec.ValidationError:
                opened = self._assembled(header, body)
        else:
            opened = self._assembled(header, body)
        return Recorded(
            stream,
            header.version,
            header.type,
            header.time,
            hash,
            opened.data,
            position,
            opened.actor,
            header.sources,
            body is None,
            not header.more,
            opened.key,
            opened.fingerprint,
            opened.salt,
            self._permanent(header) if body is None else None,
            opened.traceparent,
            header.charge,
        )

    def _permanent(self, header: Header) -> dict[str, Any]:
        entry, facts = self.registry.get(header.type), layout.facts_of(header)
        if entry is None or header.schema > entry.cls.schema_version or is_built_in(header.type):
            return facts
        return entry.cls._permanent(facts)

    def _fields(self, event: Event) -> tuple[dict[str, Any], dict[str, Any]]:
        """The event's share of the body, and of the header."""
        entry = self.registry.get(getattr(event, "event_type", ""))
        if entry is None or entry.cls is not type(event):
            raise InvalidArgument(
                f"{type(event).__name__} is not an event type of this ledger. "
                "List it in the `events` of the fold, or in Ledger(events=[...])."
            )
        try:
            fields = clean_json(msgspec.to_builtins(event, builtin_types=[bytes], str_keys=True))
            msgspec.convert(fields, type(event), str_keys=True)
        except (TypeError, RecursionError, msgspec.ValidationError) as error:
            raise InvalidMessage(f"{type(event).__name__} cannot be stored: {error}.") from None
        return fields, {name: fields.pop(name) for name in event.permanent if name in fields}

    def _assembled(self, header: Header, body: bytes) -> Body[Any]:
        opened = _decode_untyped_body(body)
        fields = (
            opened.data
            if header.type == Appended.event_type
            else layout.facts_of(header) | opened.data
        )
        opened.data = self._event(header, fields)
        return opened

    def _event(self, header: Header, fields: dict[str, Any]) -> Event:
        entry = self.registry.get(header.type)
        if entry is None:
            return UnknownEvent(fields, f"the event type {header.type!r} {UnknownEvent._NO_CLASS}")
        cls = entry.cls
        if header.schema > cls.schema_version:
            newer = (
                f"{header.type!r} is at schema {header.schema}, and {cls.schema_version} is known"
            )
            return UnknownEvent(fields, newer)
        upcast = dict(fields)
        try:
            for schema in range(header.schema, cls.schema_version):
                upcast = cls.upcasters[schema](upcast)
            return msgspec.convert(upcast, cls, str_keys=True)
        except (
            Exception
        ) as error:  # A team's upcaster may raise anything, and must block no resume.
            cause = error if isinstance(error, msgspec.ValidationError) else type(error).__name__
            unfit = (
                f"schema {header.schema} of {header.type!r} does not fit {cls.__name__} ({cause})"
            )
            return UnknownEvent(fields, unfit)

    def _erased(self, header: Header) -> Body[Any]:
        entry = self.registry.get(header.type)
        if entry is None or header.schema > entry.cls.schema_version:
            return Body(b"", self._event(header, layout.facts_of(header)))
        return Body(b"", entry.cls._erased(layout.facts_of(header)))
