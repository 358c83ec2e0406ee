"""The list of sessions, most recently changed first."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from graphlib import TopologicalSorter
from typing import Literal, TypeAlias

import msgspec
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Index,
    Select,
    exists,
    select,
    tuple_,
)
from sqlalchemy.sql.functions import coalesce

from turnledger_domain.events import Recorded
from turnledger_domain.exchange import Exchange
from turnledger_domain.folds import Owned
from turnledger_domain.messages import Message
from turnledger_domain.ports import Problem
from turnledger_domain.runs import Runs, includes
from turnledger_domain.session import events as ev
from turnledger_domain.session.billing import charge_of
from turnledger_domain.session.events import Forked
from turnledger_domain.streams import SESSION, StreamId
from turnledger_projections.columns import (
    AnyText,
    SecretBytes,
    SecretText,
    digest,
    few_joins,
    insert,
    label_changes,
    microseconds,
    of_sessions,
    row_limit,
)
from turnledger_projections.projection import (
    BadRows,
    Erase,
    Overtaken,
    Projection,
    Reading,
    StreamFeed,
)

Status: TypeAlias = Literal[
    "active", "running", "interrupted", "waiting", "held", "archived", "damaged"
]

_TITLE_LENGTH = 80
_NAMING_A_USER = {cls.event_type for cls in (ev.Created, Forked, Owned, ev.ContentErased)}


class SessionInfo(msgspec.Struct, frozen=True):
    """One row of the catalog.

    A fork's counts include what it inherits, but its tokens are only those spent since, as
    `usage` counts them. `input_tokens` includes both cache counts. Times are None
    only for a session that is damaged from its first event.
    """

    id: str
    title: str
    status: Status
    user: str | None
    labels: dict[str, str]
    parent: str | None
    forked_at: int | None
    version: int
    messages: int
    turns: int
    tool_calls: int
    compactions: int
    input_tokens: int
    output_tokens: int
    tokens: int
    created_at: datetime | None
    updated_at: datetime | None


class Entry(msgspec.Struct, omit_defaults=True):
    """`blanked` has erased versions that may have named its user, until an event covers them."""

    id: str
    generation: int = 1
    version: int = 0
    position: int = 0
    user: str | None = None
    title: str | None = None
    first_request: tuple[int, str] | None = None
    labels: dict[str, str] = {}
    parent: str | None = None
    forked_at: int | None = None
    exchange: Exchange = msgspec.field(default_factory=Exchange)
    tally: ev.Tally = msgspec.field(default_factory=ev.Tally)
    input_tokens: int = 0
    output_tokens: int = 0
    created_at: datetime | None = None
    updated_at: datetime | None = None
    archived: bool = False
    erased: bool = False
    parent_generation: int = 1
    damaged_at: int | None = None
    turn: ev.Claim | None = None
    cleared: bool = False
    blanked: tuple[int, ...] = ()

    def apply(self, event: Recorded) -> None:
        self.version, self.position, self.updated_at = event.version, event.position, event.time
        self.exchange = ev.advance_exchange(self.exchange, event)
        self.turn = ev.advance_claim(self.turn, event)
        if charge := charge_of(event, imports=True):
            self.input_tokens += charge.usage.total - charge.usage.output_tokens
            self.output_tokens += charge.usage.output_tokens
        match data := event.data:
            case ev.Appended():
                self._count(data.message, event.version)
            case ev.Compacted():
                self.tally.add(Message("summary"))
            case ev.Created() | ev.Forked():
                self.user, self.title, self.labels = data.user, data.title, dict(data.labels)
                self.created_at = event.time
                if isinstance(data, ev.Forked):
                    self.parent, self.forked_at = data.parent, event.version - 1
                    self.parent_generation = data.generation
                    self.tally = msgspec.structs.replace(data.tally)
            case Owned():
                self.user = data.user
            case ev.Retitled():
                self.title = data.title
            case ev.Labelled():
                self.labels.update(data.labels)
                for name in data.removed:
                    self.labels.pop(name, None)
            case ev.Cleared():
                self.first_request, self.cleared = None, True
            case ev.Archived():
                self.archived = True
            case ev.ContentErased():
                self.user, self.erased = data.user or self.user, data.whole
                self.blanked = tuple(v for v in self.blanked if not includes(data.versions, v))
        if event.erased and event.type in _NAMING_A_USER:
            self.blanked += (event.version,)

    @property
    def is_hidden(self) -> bool:
        """Until the erasure's own event is read, a user's session would look like nobody's."""
        lacks_its_user = self.user is None and bool(self.blanked) and self.damaged_at is None
        return self.erased or lacks_its_user

    def parent_in(self, tenant: str) -> StreamId | None:
        if self.parent is None:
            return None
        return StreamId(tenant, SESSION, self.parent, self.parent_generation)

    @property
    def inherits_its_request(self) -> bool:
        return self.first_request is not None and self.first_request[0] <= (self.forked_at or 0)

    def inherit(self, parent: "Entry") -> None:
        upto = self.forked_at or 0
        if parent.first_request and parent.first_request[0] <= upto and not self.cleared:
            self.first_request = parent.first_request
        if parent.damaged_at is not None and parent.damaged_at <= upto:
            self.damaged_at = parent.damaged_at

    def _count(self, message: Message, version: int) -> None:
        self.tally.add(message)
        is_request = message.role == "user" and not message.erased
        if is_request and not self.first_request and (title := _title_from(message.text)):
            self.first_request = (version, title)

    @property
    def status(self) -> Status:
        if self.damaged_at is not None:
            return "damaged"
        return "archived" if self.archived else self.exchange.status

    @property
    def running_until(self) -> datetime | None:
        """A turn stops running when its lease ends, which no event records."""
        if not self.turn or self.turn.outcome or self.damaged_at is not None or self.is_hidden:
            return None
        return self.turn.lease_until

    def info(self, now: Callable[[], datetime]) -> SessionInfo:
        until = self.running_until
        return SessionInfo(
            id=self.id,
            title=self.title or (self.first_request[1] if self.first_request else ""),
            status="running" if until and now() < until else self.status,
            user=self.user,
            labels=self.labels,
            parent=self.parent,
            forked_at=self.forked_at,
            version=self.version,
            **msgspec.structs.asdict(self.tally),
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            tokens=self.input_tokens + self.output_tokens,
            created_at=self.created_at,
            updated_at=self.updated_at,
        )


def _title_from(request: str) -> str:
    line = " ".join(request.lstrip()[: _TITLE_LENGTH * 10].split())
    return line if len(line) <= _TITLE_LENGTH else line[: _TITLE_LENGTH - 1].rstrip() + "…"


_FEW = 500


class LabelIndex:
    def __init__(self, catalog: Projection) -> None:
        self._table = catalog.table(
            "labels",
            Column("stream", AnyText, primary_key=True),
            Column("name", SecretBytes(comparable=True), primary_key=True),
            Column("value", SecretBytes(comparable=True), nullable=False),
            Index(None, "name", "value"),
            sqlite_with_rowid=False,
        )

    def save(self, connection: Connection, labels: Mapping[StreamId, Mapping[str, str]]) -> None:
        """Replace all the labels of these sessions."""
        if not labels:
            return
        names = [stream.name for stream in labels]
        connection.execute(self._table.delete().where(self._table.c.stream.in_(names)))
        rows = [
            {"stream": s.name, "name": digest(s.tenant, name), "value": digest(s.tenant, value)}
            for s, pairs in labels.items()
            for name, value in pairs.items()
        ]
        insert(connection, self._table, rows)

    def few_with(
        self, connection: Connection, tenant: str, labels: Mapping[str, str]
    ) -> list[str] | None:
        """The streams that have the first of these labels that is rare. None if all are common."""
        for label in labels.items():
            having = select(self._table.c.stream).where(*self._is(tenant, *label))
            if len(streams := list(connection.scalars(having.limit(_FEW + 1)))) <= _FEW:
                return streams
        return None

    def match(
        self, stream: ColumnElement[str], tenant: str, labels: Mapping[str, str]
    ) -> list[ColumnElement[bool]]:
        its_own = self._table.c.stream == stream
        return few_joins(
            exists().where(its_own, *self._is(tenant, *label)) for label in labels.items()
        )

    def _is(self, tenant: str, name: str, value: str) -> list[ColumnElement[bool]]:
        """A name that is asked for with no value matches whatever value it has."""
        c = self._table.c
        named = c.name == digest(tenant, name)
        return [named, c.value == digest(tenant, value)] if value else [named]


_decoder = msgspec.json.Decoder(Entry)

# An erasure that reaches more sessions than this has the catalog rebuilt.
_MOST_REFOLDED = 5000


def _decode(stored: bytes) -> Entry:
    try:
        return _decoder.decode(stored)
    except (ValueError, TypeError):
        raise BadRows("The catalog holds a row that cannot be read. Rebuild it.") from None


class CatalogQuery(msgspec.Struct, frozen=True, kw_only=True):
    """`before` is the position and id of the last entry on the previous page.

    `statuses` are as of `now`. The streams in `unmarked` are damaged, whatever their rows say.
    """

    tenant: str
    user: str | None = None
    statuses: Collection[str] = ()
    now: datetime | None = None
    unmarked: Collection[str] = ()
    labels: Mapping[str, str] = {}
    parent: str | None = None
    id_prefix: str | None = None
    idle_since: datetime | None = None
    before: tuple[int, str] | None = None
    limit: int | None = None


class Catalog(Projection):
    name = "catalog"
    version = 5
    per_tenant = True

    def __init__(self) -> None:
        self._sessions = self.table(
            "sessions",
            Column("stream", AnyText, primary_key=True),
            Column("tenant", AnyText, nullable=False),
            Column("user", SecretText),
            Column("status", AnyText, nullable=False),
            Column("parent", AnyText),
            Column("position", BigInteger, nullable=False),
            Column("updated_at", BigInteger),
            Column("running_until", BigInteger),
            Column("entry", SecretBytes, nullable=False),
            # With the stream too, an entry could be over PostgreSQL's limit of 2,704 bytes.
            Index(None, "tenant", "position"),
            Index(None, "tenant", "user", "position"),
            Index(None, "tenant", "status", "position"),
            Index(None, "tenant", "parent", "position"),
            Index(None, "tenant", "running_until"),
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
            if self._reached(connection, erased) != stale:
                raise Overtaken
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
            for fork, entry in self.forks(connection, stream).items():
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

    def forks(self, connection: Connection, stream: StreamId) -> dict[StreamId, Entry]:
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
                for fork, entry in self.forks(connection, stream).items()
                if (entry.forked_at or 0) >= version
                and (entry.damaged_at is None or entry.damaged_at > version)
            ]

    def get(self, connection: Connection, stream: StreamId) -> Entry | None:
        entry = self._load(connection, [stream])[stream]
        return entry if entry.version or entry.damaged_at is not None else None

    def find(self, connection: Connection, query: CatalogQuery) -> list[Entry]:
        few = self._labels.few_with(connection, query.tenant, query.labels)
        return list(map(_decode, connection.scalars(self._newest(query, few))))

    def at_a_glance(
        self, query: CatalogQuery, glance: Callable[[Select[bytes]], list[bytes] | None]
    ) -> list[Entry] | None:
        """What `find` gives, if one statement can give it."""
        if query.labels or (rows := glance(self._newest(query, None))) is None:
            return None
        try:
            entries = list(map(_decode, rows))
        except BadRows:
            return None

        def order(entry: Entry) -> tuple[int, str]:
            return entry.position, StreamId(query.tenant, SESSION, entry.id, entry.generation).name

        return sorted(entries, key=order, reverse=True)

    def _newest(self, query: CatalogQuery, few: Sequence[str] | None) -> Select[bytes]:
        c = self._sessions.c
        where = self._labels.match(c.stream, query.tenant, query.labels)
        # With a rare label the tenant goes unsaid, or SQLite would read all its sessions.
        where.append(c.tenant == query.tenant if few is None else c.stream.in_(few))
        if query.user is not None:
            where.append(c.user == query.user)
        where.append(self._is_wanted(query))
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
        return newest.limit(row_limit(query.limit))

    def _is_wanted(self, query: CatalogQuery) -> ColumnElement[bool]:
        c = self._sessions.c
        if not query.statuses:
            return c.status != "erased"
        if not query.unmarked:
            return self._has_status(query)
        unmarked = c.stream.in_(query.unmarked) & (c.status != "erased")
        if "damaged" in query.statuses:
            return self._has_status(query) | unmarked
        return self._has_status(query) & ~unmarked

    def _has_status(self, query: CatalogQuery) -> ColumnElement[bool]:
        c, now = self._sessions.c, microseconds(query.now) if query.now else 0
        at_rest = c.status.in_(query.statuses) & (coalesce(c.running_until, 0) <= now)
        if "running" not in query.statuses:
            return at_rest
        return (
            c.running_until > now if len(query.statuses) == 1 else at_rest | (c.running_until > now)
        )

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
                "status": "erased" if entry.is_hidden else entry.status,
                "parent": entry.parent,
                "position": entry.position,
                "updated_at": entry.updated_at and microseconds(entry.updated_at),
                "running_until": entry.running_until and microseconds(entry.running_until),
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
