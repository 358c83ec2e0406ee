"""What the memory index and the vector index share: whose each passage is, and where.

Nothing that they hold is returned. A hit's text is read from the log and checked against its hash.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    CompoundSelect,
    Connection,
    Index,
    LargeBinary,
    Select,
    Table,
    Text,
    and_,
    bindparam,
    exists,
    false,
    func,
    or_,
    select,
    text,
    true,
    union_all,
)

from turnledger_domain.erasure import BY_HASH
from turnledger_domain.events import Recorded, Searchable
from turnledger_domain.folds import Owned
from turnledger_domain.ports import Problem
from turnledger_domain.runs import Runs
from turnledger_domain.session.events import Cleared, ContentErased, Created, Forked
from turnledger_domain.streams import StreamId
from turnledger_projections.columns import (
    AnyText,
    LabelTable,
    SecretBytes,
    SecretText,
    in_history,
    insert,
    is_postgres,
    label_changes,
    microseconds,
    of_sessions,
    position_key,
    row_limit,
)
from turnledger_projections.projection import Projection
from turnledger_projections.search.analyzer import name_terms, word_count
from turnledger_projections.search.passages import FACT, Coverage, Passage, UnreadTypes
from turnledger_projections.search.query import Pointer, SearchQuery

_NO_FACT = Searchable("")
_FOR_GOOD = ""  # In place of the stream of a replacement that has been erased.
_IS_SHARED = text("shared_in IS NOT NULL")


class SessionTables:
    def __init__(self, projection: Projection) -> None:
        self.table = projection.table(
            "sessions",
            Column("stream", AnyText, primary_key=True),
            Column("tenant", AnyText, nullable=False),
            Column("user", SecretText),
            Column("version", BigInteger, nullable=False),  # Of the event that named the user.
            Column("places", BigInteger, nullable=False, default=0),
            Column("damaged", Boolean, nullable=False, default=False),
            Index(None, "tenant", "user"),
            sqlite_with_rowid=False,
        )
        self.labels = LabelTable(projection)
        # Erasing a change brings back the labels from before it.
        self._labelled = projection.table(
            "labelled",
            Column("stream", AnyText, primary_key=True),
            Column("version", BigInteger, primary_key=True),
            Column("changes", SecretBytes, nullable=False),
        )

    def apply(
        self,
        connection: Connection,
        events: Sequence[Recorded],
        has_place: Callable[[Recorded], bool],
    ) -> dict[int, int]:
        """Return the place in its stream of each event that has one, by position."""
        opened, labelled = [], []
        for event in events:
            at = {"stream": event.stream.name, "version": event.version}
            if isinstance(event.data, Created | Forked):
                opened.append({**at, "tenant": event.tenant, "user": event.data.user})
            if changes := label_changes(event):
                labelled.append({**at, "changes": msgspec.json.encode(changes)})
        insert(connection, self.table, opened)
        insert(connection, self._labelled, labelled)
        for event in events:
            if isinstance(event.data, ContentErased | Owned) and event.data.user:
                owned = self.table.update().filter_by(stream=event.stream.name)
                connection.execute(owned, {"user": event.data.user, "version": event.version})
        self.labels.apply(connection, events)
        return self._number(connection, list(filter(has_place, events)))

    def erase(self, connection: Connection, stream: str, first: int, last: int) -> None:
        def erased(table: Table) -> ColumnElement[bool]:
            return and_(table.c.stream == stream, table.c.version.between(first, last))

        connection.execute(self.table.update().where(erased(self.table)), {"user": None})
        if connection.execute(self._labelled.delete().where(erased(self._labelled))).rowcount:
            c = self._labelled.c
            left = connection.scalars(
                select(c.changes).filter_by(stream=stream).order_by(c.version)
            )
            steps = [(stream, msgspec.json.decode(changes)) for changes in left]
            self.labels.clear(connection, stream)
            self.labels.change(connection, steps)

    def mark_damaged(self, connection: Connection, stream: StreamId) -> None:
        connection.execute(self.table.update().filter_by(stream=stream.name), {"damaged": True})

    def _number(self, connection: Connection, events: Sequence[Recorded]) -> dict[int, int]:
        if not events:
            return {}
        c, places = self.table.c, {}
        counts = dict.fromkeys((event.stream.name for event in events), 0)
        counts.update(
            connection.execute(select(c.stream, c.places).where(c.stream.in_(counts))).all()
        )
        for event in events:
            counts[event.stream.name] += 1
            places[event.position] = counts[event.stream.name]
        counted = self.table.update().filter_by(stream=bindparam("s"))
        connection.execute(counted, [{"s": name, "places": n} for name, n in counts.items()])
        return places


class PassageIndex(Projection):
    per_tenant = True

    def __init__(self, coverage: Coverage) -> None:
        self.coverage = coverage
        self._sessions = SessionTables(self)
        self._unread = UnreadTypes(self)
        self._shared = Index(None, "shared_in", sqlite_where=_IS_SHARED)
        self._passages = self.table(
            "passages",
            position_key(),
            Column("stream", AnyText, nullable=False),
            Column("version", BigInteger, nullable=False),
            Column("hash", LargeBinary, nullable=False),
            Column("place", BigInteger),
            Column("time", BigInteger, nullable=False),
            Column("words", BigInteger, nullable=False),
            Column("speaker", SecretText, nullable=False),
            Column("fact", SecretBytes(comparable=True)),
            Column("role", Text, nullable=False),
            Column("outlasts_clearing", Boolean, nullable=False),
            Column("shared_in", AnyText),  # The tenant, for a fact that all its users find.
            Index(None, "stream", "version"),
            self._shared,
        )
        self._replaced = self.table(
            "replaced",
            Column("fact", SecretBytes(comparable=True), primary_key=True),
            Column("position", BigInteger, primary_key=True),
            Column("stream", AnyText, nullable=False),
            Index(None, "position"),
        )
        self._retired = self.table("retired", Column("hash", LargeBinary, primary_key=True))
        self._cleared = self.table(
            "cleared",
            Column("stream", AnyText, primary_key=True),
            Column("version", BigInteger, primary_key=True),
        )
        self._pointer = [self._passages.c[name] for name in Pointer._fields]

    def create(self, connection: Connection) -> None:
        if is_postgres(connection):  # Naming the option imports the dialect, which slows a start.
            self._shared.dialect_kwargs["postgresql_where"] = _IS_SHARED
        super().create(connection)

    def erase(self, connection: Connection, erased: Mapping[StreamId, Runs]) -> bool:
        p, positions = self._passages.c, list[int]()
        for stream, runs in erased.items():
            for first, last in runs:
                self._sessions.erase(connection, stream.name, first, last)
                within = p.stream == stream.name, p.version.between(first, last)
                positions += connection.scalars(select(p.position).where(*within))
        if positions:
            self._remove(connection, positions)
        return True

    def mark_damaged(self, connection: Connection, problem: Problem) -> None:
        if problem.stream:
            self._sessions.mark_damaged(connection, problem.stream)

    def around(
        self, connection: Connection, query: SearchQuery, version: int
    ) -> tuple[list[Pointer], list[Pointer]]:
        """The messages that pass the query's filters, up to its limit on each side of a version."""
        p = self._passages.c
        nearest = self._select(query, *self._pointer).where(p.place.is_not(None))
        nearest = nearest.limit(row_limit(query.limit))
        before = nearest.where(p.version < version).order_by(p.version.desc())
        after = nearest.where(p.version > version).order_by(p.version)
        return self._pointers(connection, before)[::-1], self._pointers(connection, after)

    def _add(self, connection: Connection, events: Sequence[Recorded]) -> dict[int, Passage]:
        """Return the passages among the events, by position."""
        events = of_sessions(events)
        places = self._sessions.apply(connection, events, self.coverage.has_place)
        passages, rows, replaced = {}, [], []
        for event in events:
            if (passage := self.coverage.passage_of(event)) is None:
                continue
            passages[event.position] = passage
            fact, at = passage.fact or _NO_FACT, {"position": event.position}
            rows.append(
                {
                    **at,
                    "stream": event.stream.name,
                    "version": event.version,
                    "hash": event.hash,
                    "place": places.get(event.position),
                    "time": microseconds(passage.time),
                    "words": word_count(passage.text),
                    "speaker": name_terms(passage.speaker or ""),
                    "fact": None if fact.id is None else _fact_key(event.tenant, fact.id),
                    "role": passage.role,
                    "outlasts_clearing": passage.role == FACT and not _restates_chat(event),
                    "shared_in": event.tenant if fact.shared else None,
                }
            )
            replaced += [
                {**at, "stream": event.stream.name, "fact": _fact_key(event.tenant, id)}
                for id in set(fact.replaces)
            ]
        retired = [
            (e, id) for e in events if isinstance(e.data, ContentErased) for id in e.data.retired
        ]
        replaced += [
            {"position": e.position, "stream": _FOR_GOOD, "fact": _fact_key(e.tenant, id)}
            for e, id in retired
            if not id.startswith(BY_HASH)
        ]
        for id in {id for _, id in retired if id.startswith(BY_HASH)}:
            row = {"hash": bytes.fromhex(id.removeprefix(BY_HASH))}
            connection.execute(self._retired.delete().filter_by(**row))
            connection.execute(self._retired.insert(), row)
        insert(connection, self._passages, rows)
        insert(connection, self._replaced, replaced)
        clears = (event for event in events if isinstance(event.data, Cleared))
        insert(
            connection,
            self._cleared,
            [{"stream": e.stream.name, "version": e.version} for e in clears],
        )
        self._unread.apply(connection, events, self.coverage.known)
        return passages

    def _remove(self, connection: Connection, positions: Sequence[int]) -> None:
        """From each declared table that has a row for a passage."""
        for table in self.metadata.tables.values():
            if "position" in table.c:
                one = table.delete().filter_by(position=bindparam("at"))
                connection.execute(one, [{"at": position} for position in positions])

    def _reach(self, query: SearchQuery) -> CompoundSelect[Any]:
        """The positions in the query's sessions, and of shared facts, found through indexes.

        It is a short way to the passages of `_select`, which alone decides what is seen.
        """
        p, s = self._passages.c, self._sessions.table.c
        # A history is a shorter way in than the tenant, which a bare column would tempt SQLite to.
        tenant = s.tenant if query.lineage is None else s.tenant + ""
        where = [tenant == query.tenant, *self._sessions.labels.match(s.stream, query.labels)]
        if query.lineage is not None:
            where.append(self._in_lineage(query))
        elif query.user is not None:
            where.append(s.user == query.user)
        ways = [select(p.position).join(self._sessions.table, s.stream == p.stream).where(*where)]
        if query.lineage is None and query.user is not None and query.shared:
            ways.append(select(p.position).where(p.shared_in == query.tenant))
        return union_all(*(way.correlate(None) for way in ways))

    def _select(self, query: SearchQuery, *columns: ColumnElement[Any]) -> Select[*tuple[Any, ...]]:
        """From the passages that the query may see."""
        p, s = self._passages.c, self._sessions.table.c
        where = [
            # As a bare column, it would tempt SQLite to start from all of the tenant's sessions.
            s.tenant + "" == query.tenant,
            self._is_current,
            self._is_kept_in(query.lineage) if query.lineage else self._is_kept,
            *self._sessions.labels.match(p.stream, query.labels),
            self._in_lineage(query),
        ]
        if query.user is not None:
            shared = p.shared_in.is_not(None) if query.shared else false()
            where.append(or_(s.user == query.user, shared))
        if query.roles:
            where.append(p.role.in_(query.roles))
        if query.since:
            where.append(p.time >= microseconds(query.since))
        if query.until:
            where.append(p.time <= microseconds(query.until))
        joined = self._passages.join(self._sessions.table, s.stream == p.stream)
        return select(*columns).select_from(joined).where(*where)

    def _in_lineage(self, query: SearchQuery) -> ColumnElement[bool]:
        if query.lineage is None:
            return true()
        return in_history(self._passages, "version", query.lineage)

    @cached_property
    def _is_current(self) -> ColumnElement[bool]:
        """Made once, as making a clause takes a good part of a small search's time."""
        is_sound = self._sessions.table.c.damaged == false()
        return is_sound & or_(self._passages.c.fact.is_(None), ~self._is_replaced())

    @cached_property
    def _is_kept(self) -> ColumnElement[bool]:
        p, c = self._passages.c, self._cleared.c
        is_cleared = exists().where(c.stream == p.stream, c.version > p.version)
        return or_(p.outlasts_clearing == true(), ~is_cleared)

    def _is_kept_in(self, lineage: Sequence[tuple[str, int]]) -> ColumnElement[bool]:
        """Within one session's history, only a clearing that is part of that history counts."""
        p, c = self._passages.c, self._cleared.c
        last = select(func.max(c.version)).where(in_history(self._cleared, "version", lineage))
        cleared = func.coalesce(last.correlate(None).scalar_subquery(), 0)
        return or_(p.outlasts_clearing == true(), p.version >= cleared)

    def _is_replaced(self) -> ColumnElement[bool]:
        # Asked at each search: after an erasure, a session's user may come later than its facts.
        p, r, sessions = self._passages.c, self._replaced.c, self._sessions.table
        replacer = sessions.alias("replacer").c
        for_good = exists().where(r.fact == p.fact, r.stream == _FOR_GOOD)
        for_good_by_hash = exists().where(self._retired.c.hash == p.hash)
        return (
            for_good
            | for_good_by_hash
            | exists().where(
                r.fact == p.fact,
                r.position > p.position,
                replacer.stream == r.stream,
                or_(p.shared_in.is_not(None), replacer.user.is_not_distinct_from(sessions.c.user)),
            )
        )

    @staticmethod
    def _pointers(connection: Connection, chosen: Select[*tuple[Any, ...]]) -> list[Pointer]:
        return list(map(Pointer._make, connection.execute(chosen).all()))


class VectorTables(PassageIndex):
    """A vector index apart from its model and numpy, which is enough to erase from it."""

    version = 6

    def __init__(self, coverage: Coverage, name: str) -> None:
        self.name = name  # type: ignore[misc]
        super().__init__(coverage)
        self._vectors = self.table(
            "vectors",
            position_key(),
            Column("excerpts", BigInteger, nullable=False),
            Column("vector", SecretBytes, nullable=False),  # That of each excerpt, end to end.
        )

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        raise NotImplementedError("Only a ledger that has the embedder can add to its vectors.")


def _restates_chat(event: Recorded) -> bool:
    return event.data is not None and event.data._restates_chat()


def _fact_key(tenant: str, id: str) -> bytes:
    return sha256(ascii((tenant, id)).encode()).digest()
