"""The list of sessions, most recently changed first."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

import msgspec
from sqlalchemy import BigInteger, Column, Connection, Index, LargeBinary, select, tuple_

from turnledger_domain.events import Recorded
from turnledger_domain.ports import Problem
from turnledger_domain.session.events import Forked
from turnledger_domain.streams import SESSION, StreamId
from turnledger_projections.catalog_entry import Entry
from turnledger_projections.columns import (
    AnyText,
    LabelTable,
    insert,
    microseconds,
    of_sessions,
    row_limit,
)
from turnledger_projections.projection import BadRows, Projection

_decoder = msgspec.json.Decoder(Entry)


def _decode(stored: bytes) -> Entry:
    try:
        return _decoder.decode(stored)
    except (ValueError, TypeError):
        raise BadRows("The catalog holds a row that cannot be read. Rebuild it.") from None


class CatalogQuery(msgspec.Struct, frozen=True, kw_only=True):
    """`before` is the position and id of the last entry on the previous page."""

    tenant: str
    user: str | None = None
    statuses: Collection[str] = ()
    labels: Mapping[str, str] = {}
    parent: str | None = None
    id_prefix: str | None = None
    idle_since: datetime | None = None
    before: tuple[int, str] | None = None
    limit: int | None = None


class Catalog(Projection):
    name = "catalog"

    def __init__(self) -> None:
        self._sessions = self.table(
            "sessions",
            Column("stream", AnyText, primary_key=True),
            Column("tenant", AnyText, nullable=False),
            Column("user", AnyText),
            Column("status", AnyText, nullable=False),
            Column("parent", AnyText),
            Column("position", BigInteger, nullable=False),
            Column("updated_at", BigInteger),
            Column("entry", LargeBinary, nullable=False),
            # With the stream too, an entry could be over PostgreSQL's limit of 2,704 bytes.
            Index(None, "tenant", "position"),
            Index(None, "tenant", "user", "position"),
            Index(None, "tenant", "status", "position"),
            Index(None, "tenant", "parent", "position"),
        )
        self._labels = LabelTable(self)

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        events = of_sessions(events)
        entries = self._load(connection, {event.stream for event in events})
        for event in events:
            entry = entries[event.stream]
            entry.apply(event)
            if isinstance(event.data, Forked):
                parent = StreamId(event.tenant, SESSION, event.data.parent, event.data.generation)
                entry.inherit(entries.get(parent) or self._load(connection, [parent])[parent])
        self._save(connection, entries)
        self._labels.apply(connection, events)

    def mark_damaged(self, connection: Connection, problem: Problem) -> None:
        stream, version = problem.stream, problem.version or 0
        affected = [stream] if stream and stream.kind == SESSION else []
        for stream in affected:
            entries = self._load(connection, [stream])
            entries[stream].damaged_at = version
            self._save(connection, entries)
            forks = self.find(connection, CatalogQuery(tenant=stream.tenant, parent=stream.id))
            affected += [
                StreamId(stream.tenant, SESSION, fork.id, fork.generation)
                for fork in forks
                if fork.parent_generation == stream.generation
                and (fork.forked_at or 0) >= version
                and (fork.damaged_at is None or fork.damaged_at > version)
            ]

    def get(self, connection: Connection, stream: StreamId) -> Entry | None:
        entry = self._load(connection, [stream])[stream]
        return entry if entry.version or entry.damaged_at is not None else None

    def find(self, connection: Connection, query: CatalogQuery) -> list[Entry]:
        c = self._sessions.c
        where = [c.tenant == query.tenant, *self._labels.match(c.stream, query.labels)]
        if query.user is not None:
            where.append(c.user == query.user)
        where.append(c.status.in_(query.statuses) if query.statuses else c.status != "erased")
        if query.parent is not None:
            where.append(c.parent == query.parent)
        if query.id_prefix:
            start = StreamId(query.tenant, SESSION, query.id_prefix).name
            where.append(c.stream.between(start, start + "\U0010ffff"))
        if query.idle_since:
            where.append(c.updated_at <= microseconds(query.idle_since))
        if query.before:
            last = StreamId(query.tenant, SESSION, query.before[1]).name
            where.append(tuple_(c.position, c.stream) < (query.before[0], last))
        newest = select(c.entry).where(*where).order_by(c.position.desc(), c.stream.desc())
        return list(map(_decode, connection.scalars(newest.limit(row_limit(query.limit)))))

    def _load(self, connection: Connection, streams: Collection[StreamId]) -> dict[StreamId, Entry]:
        c = self._sessions.c
        query = select(c.stream, c.entry).where(c.stream.in_([stream.name for stream in streams]))
        found = {row.stream: _decode(row.entry) for row in connection.execute(query)}
        return {
            stream: found.get(stream.name) or Entry(stream.id, stream.generation)
            for stream in streams
        }

    def _save(self, connection: Connection, entries: Mapping[StreamId, Entry]) -> None:
        names = [stream.name for stream in entries]
        connection.execute(self._sessions.delete().where(self._sessions.c.stream.in_(names)))
        rows = [
            {
                "stream": stream.name,
                "tenant": stream.tenant,
                "user": entry.user,
                "status": "erased" if entry.erased else entry.status,
                "parent": entry.parent,
                "position": entry.position,
                "updated_at": entry.updated_at and microseconds(entry.updated_at),
                "entry": msgspec.json.encode(entry),
            }
            for stream, entry in entries.items()
        ]
        insert(connection, self._sessions, rows)
