"""The list of sessions, most recently changed first."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from graphlib import TopologicalSorter

import msgspec
from sqlalchemy import BigInteger, Column, Connection, Index, LargeBinary, select, tuple_

from turnledger_domain.events import Recorded
from turnledger_domain.ports import Problem
from turnledger_domain.runs import Runs
from turnledger_domain.session.events import Forked
from turnledger_domain.streams import SESSION, StreamId
from turnledger_projections.catalog_entry import Entry
from turnledger_projections.catalog_labels import LabelIndex
from turnledger_projections.columns import (
    AnyText,
    insert,
    label_changes,
    microseconds,
    of_sessions,
    row_limit,
)
from turnledger_projections.projection import BadRows, Erase, Projection, Reading, StreamFeed

_decoder = msgspec.json.Decoder(Entry)

# An erasure that reaches more sessions than this has the catalog rebuilt.
_MOST_REFOLDED = 5000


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
    version = 2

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
        self._labels = LabelIndex(self)

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        events = of_sessions(events)
        entries = self._load(connection, {event.stream for event in events})
        for event in events:
            entry = entries[event.stream]
            entry.apply(event)
            if isinstance(event.data, Forked):
                self._inherit(connection, event.tenant, entry, entries)
        self._save(connection, entries)
        relabelled = {e.stream: entries[e.stream].labels for e in events if label_changes(e)}
        self._labels.save(connection, relabelled)

    def _prepare_erasure(
        self, erased: Mapping[StreamId, Runs], reading: Reading, feed: StreamFeed
    ) -> Erase:
        """An entry does not say which events it came from, so its session is folded again."""
        with reading() as connection:
            stale = self._reached(connection, erased)
        if stale is None:
            return lambda *_: False
        entries = {stream: _folded_again(feed, stream, old) for stream, old in stale.items()}

        def erase(connection: Connection, _: object) -> bool:
            if self._reached(connection, erased) != stale:  # The view has moved meanwhile.
                return False
            for stream in _parents_first(entries):
                self._inherit(connection, stream.tenant, entries[stream], entries)
            self._save(connection, entries)
            self._labels.save(connection, {s: entry.labels for s, entry in entries.items()})
            return True

        return erase

    def _reached(
        self, connection: Connection, erased: Collection[StreamId]
    ) -> dict[StreamId, Entry] | None:
        """The erased sessions and the forks that take a title from them. None if too many."""
        streams = [stream for stream in erased if stream.kind == SESSION]
        if len(streams) > _MOST_REFOLDED:
            return None
        reached = {
            s: entry for s, entry in self._load(connection, streams).items() if entry.version
        }
        pending = list(reached)
        for stream in pending:
            for fork, entry in self._forks(connection, stream).items():
                if fork not in reached and entry.inherits_its_request:
                    reached[fork] = entry
                    pending.append(fork)
            if len(reached) > _MOST_REFOLDED:
                return None
        return reached

    def _inherit(
        self, connection: Connection, tenant: str, entry: Entry, unsaved: Mapping[StreamId, Entry]
    ) -> None:
        if parent := entry.parent_in(tenant):
            entry.inherit(unsaved.get(parent) or self._load(connection, [parent])[parent])

    def _forks(self, connection: Connection, stream: StreamId) -> dict[StreamId, Entry]:
        """Those erased whole are included, as their own forks may live on."""
        c = self._sessions.c
        query = select(c.entry).where(c.tenant == stream.tenant, c.parent == stream.id)
        return {
            StreamId(stream.tenant, SESSION, fork.id, fork.generation): fork
            for fork in map(_decode, connection.scalars(query))
            if fork.parent_generation == stream.generation
        }

    def mark_damaged(self, connection: Connection, problem: Problem) -> None:
        stream, version = problem.stream, problem.version or 0
        affected = [stream] if stream and stream.kind == SESSION else []
        for stream in affected:
            entries = self._load(connection, [stream])
            entries[stream].damaged_at = version
            self._save(connection, entries)
            affected += [
                fork
                for fork, entry in self._forks(connection, stream).items()
                if (entry.forked_at or 0) >= version
                and (entry.damaged_at is None or entry.damaged_at > version)
            ]

    def get(self, connection: Connection, stream: StreamId) -> Entry | None:
        entry = self._load(connection, [stream])[stream]
        return entry if entry.version or entry.damaged_at is not None else None

    def find(self, connection: Connection, query: CatalogQuery) -> list[Entry]:
        c = self._sessions.c
        where = self._labels.match(c.stream, query.tenant, query.labels)
        # With a rare label the tenant goes unsaid, or SQLite would read all its sessions.
        few = self._labels.few_with(connection, query.tenant, query.labels)
        where.append(c.tenant == query.tenant if few is None else c.stream.in_(few))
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


def _folded_again(feed: StreamFeed, stream: StreamId, old: Entry) -> Entry:
    entry = Entry(stream.id, stream.generation, damaged_at=old.damaged_at)
    for event in feed.events_of(stream, (old.forked_at or 0) + 1, old.version):
        entry.apply(event)
    return entry


def _parents_first(entries: Mapping[StreamId, Entry]) -> Iterable[StreamId]:
    parents = {stream: [entry.parent_in(stream.tenant)] for stream, entry in entries.items()}
    return (s for s in TopologicalSorter(parents).static_order() if s and s in entries)
