"""Ranked full-text search over every session's history, compacted or not.

It holds terms and pointers. The text of a hit is read from the log and checked against its hash.
"""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from hashlib import sha256
from typing import NamedTuple

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Integer,
    LargeBinary,
    and_,
    exists,
    false,
    or_,
    select,
)
from sqlalchemy.exc import OperationalError

from turnledger_domain.events import Recorded, Searchable
from turnledger_domain.ports import Problem
from turnledger_domain.session.events import ContentErased, Created, Forked
from turnledger_projections.analyzer import index_terms, query_phrases
from turnledger_projections.columns import (
    AnyText,
    LabelTable,
    insert,
    is_postgres,
    microseconds,
    of_sessions,
)
from turnledger_projections.full_text import FullText
from turnledger_projections.passages import passage_of
from turnledger_projections.postings import Postings
from turnledger_projections.projection import BadRows, Projection
from turnledger_projections.unread import EventTypes, UnreadTypes

_NO_FACT = Searchable("")


class SearchQuery(msgspec.Struct, frozen=True, kw_only=True):
    """`lineage` limits it to one history: each of its streams, with the last version there."""

    text: str
    tenant: str
    limit: int
    user: str | None = None
    shared: bool = True
    lineage: Sequence[tuple[str, int]] | None = None
    labels: Mapping[str, str] = {}
    roles: Collection[str] = ()
    since: datetime | None = None
    until: datetime | None = None


class Match(NamedTuple):
    stream: str
    version: int
    hash: bytes
    score: float
    fact: bytes | None


class MemoryIndex(Projection):
    name = "memory"
    version = 2

    def __init__(self, known: EventTypes) -> None:
        self._sessions = self.table(
            "sessions",
            Column("stream", AnyText, primary_key=True),
            Column("tenant", AnyText, nullable=False),
            Column("user", AnyText),
            Column("damaged", Boolean, nullable=False, default=False),
            sqlite_with_rowid=False,
        )
        self._messages = self.table(
            "messages",
            Column(
                "position",
                BigInteger().with_variant(Integer, "sqlite"),
                primary_key=True,
                autoincrement=False,
            ),
            Column("stream", AnyText, nullable=False),
            Column("version", BigInteger, nullable=False),
            Column("hash", LargeBinary, nullable=False),
            Column("role", AnyText, nullable=False),
            Column("time", BigInteger, nullable=False),
            Column("fact", LargeBinary),
            Column("shared", Boolean, nullable=False),
        )
        self._replaced = self.table(
            "replaced",
            Column("fact", LargeBinary, primary_key=True),
            Column("position", BigInteger, primary_key=True),
            Column("stream", AnyText, nullable=False),
        )
        self._unread = UnreadTypes(self, known)
        self._labels = LabelTable(self)
        self._full_text = FullText(self.table_name("terms"))
        self._postings = Postings(self.table_name("terms"))

    def _terms(self, connection: Connection) -> FullText | Postings:
        return self._postings if is_postgres(connection) else self._full_text

    def create(self, connection: Connection) -> None:
        super().create(connection)
        self._terms(connection).create(connection)

    def drop(self, connection: Connection) -> None:
        self._terms(connection).drop(connection)
        super().drop(connection)

    def probe(self, connection: Connection) -> None:
        super().probe(connection)
        self._terms(connection).probe(connection)

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        events = of_sessions(events)
        sessions, messages, replaced, terms = [], [], [], {}
        for event in events:
            stream, data = event.stream.name, event.data
            if isinstance(data, Created | Forked):
                sessions.append({"stream": stream, "tenant": event.tenant, "user": data.user})
            elif passage := passage_of(event):
                fact = passage.fact or _NO_FACT
                terms[event.position] = index_terms(f"{passage.speaker or ''}\n{passage.text}")
                replaced += [
                    {"fact": key, "position": event.position, "stream": stream}
                    for key in {_fact_key(event.tenant, id) for id in fact.replaces}
                ]
                messages.append(
                    {
                        "position": event.position,
                        "stream": stream,
                        "version": event.version,
                        "hash": event.hash,
                        "role": passage.role,
                        "time": microseconds(passage.time),
                        "fact": None if fact.id is None else _fact_key(event.tenant, fact.id),
                        "shared": fact.shared,
                    }
                )
        insert(connection, self._sessions, sessions)
        insert(connection, self._messages, messages)
        insert(connection, self._replaced, replaced)
        self._unread.apply(connection, events)
        for event in events:
            if isinstance(event.data, ContentErased) and event.data.user:
                owned = self._sessions.update().filter_by(stream=event.stream.name)
                connection.execute(owned, {"user": event.data.user})
        if terms:
            self._terms(connection).add(connection, terms)
        self._labels.apply(connection, events)

    def mark_damaged(self, connection: Connection, problem: Problem) -> None:
        if problem.stream:
            marked = self._sessions.update().filter_by(stream=problem.stream.name)
            connection.execute(marked, {"damaged": True})

    def search(self, connection: Connection, query: SearchQuery) -> list[Match]:
        phrases = query_phrases(query.text)
        if not phrases:
            return []
        self._unread.require_none_searchable(connection)
        m, s = self._messages.c, self._sessions.c
        r, replacer = self._replaced.c, self._sessions.alias("replacer").c
        is_replaced = exists().where(
            r.fact == m.fact,
            r.position > m.position,
            replacer.stream == r.stream,
            or_(m.shared, replacer.user.is_not_distinct_from(s.user)),
        )
        where = [
            or_(m.fact.is_(None), ~is_replaced),
            s.tenant == query.tenant,
            s.damaged == false(),
            *self._labels.match(m.stream, query.labels),
        ]
        if query.user is not None:
            where.append(or_(s.user == query.user, m.shared if query.shared else false()))
        if query.lineage is not None:
            within = (and_(m.stream == name, m.version <= last) for name, last in query.lineage)
            where.append(or_(false(), *within))
        if query.roles:
            where.append(m.role.in_(query.roles))
        if query.since:
            where.append(m.time >= microseconds(query.since))
        if query.until:
            where.append(m.time <= microseconds(query.until))
        scores = self._terms(connection).scores(phrases).subquery("scores")
        best = (
            select(m.stream, m.version, m.hash, scores.c.score, m.fact)
            .join_from(scores, self._messages, m.position == scores.c.position)
            .join(self._sessions, s.stream == m.stream)
            .where(*where)
            .order_by(scores.c.score.desc(), m.position.desc())
        )
        try:
            found: dict[object, Match] = {}
            with connection.execute(best) as rows:
                for match in map(Match._make, rows):
                    found.setdefault(match.fact or match, match)
                    if len(found) == query.limit:
                        break
            return list(found.values())
        except OperationalError as error:
            # FTS5 reports some damage to its own tables as if the statement were wrong.
            if getattr(error.orig, "sqlite_errorname", None) != "SQLITE_ERROR":
                raise
            raise BadRows("The memory index cannot be read. Rebuild it.") from None


def _fact_key(tenant: str, id: str) -> bytes:
    return sha256(ascii((tenant, id)).encode()).digest()
