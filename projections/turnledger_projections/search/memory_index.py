"""Finds passages by their words, in every session's history, compacted or not.

Candidates are scored from their own stems. Where a query can reach few passages, each of them is a
candidate, so the rest of the store costs nothing. Otherwise the inverted index picks them.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from sqlalchemy import BigInteger, Column, Connection, SelectBase, func, select
from sqlalchemy.exc import OperationalError

from turnledger_domain.events import Recorded
from turnledger_projections.columns import (
    AnyText,
    SecretDocument,
    insert,
    of_sessions,
    position_key,
    row_limit,
)
from turnledger_projections.projection import Apply, BadRows, Projection
from turnledger_projections.search.analyzer import Stemmer
from turnledger_projections.search.bm25 import (
    Candidates,
    Sought,
    Tally,
    Totals,
    leading_down_to,
    picked,
)
from turnledger_projections.search.inverted_index import InvertedIndex, length
from turnledger_projections.search.passage_index import PassageIndex, VectorTables
from turnledger_projections.search.passages import Coverage
from turnledger_projections.search.query import SearchQuery, Wording
from turnledger_projections.search.stemming import RELEASE

FEW_PASSAGES = 5_000
_SPARE_CANDIDATES = 500
_ROWS_AT_ONCE = 2_000
_NO_TYPES = dict[str, Any]().get


class MemoryIndex(PassageIndex):
    # Two releases of Snowball may stem a word differently, so each has tables of its own.
    version = 7_000 + RELEASE

    def __init__(self, coverage: Coverage) -> None:
        # Two views, so that ledgers which cover different text can share a store.
        self.name = "memory_tools" if coverage.tool_output else "memory"  # type: ignore[misc]
        super().__init__(coverage)
        self._stemmer, self._inverted = Stemmer(), InvertedIndex(self)
        self._stems = self.table(
            "stems",
            position_key(),
            Column("tenant", AnyText, nullable=False),
            Column("length", BigInteger, nullable=False),
            Column("stems", SecretDocument, nullable=False),
        )

    @classmethod
    def covering(cls, coverage: Coverage) -> Self:
        """As the constructor, but with tables that the process has already declared."""
        index = cls._declared(Coverage(_NO_TYPES, coverage.tool_output))
        index.coverage, index._stemmer = coverage, Stemmer()
        return index

    def create(self, connection: Connection) -> None:
        super().create(connection)
        self._inverted.stored(connection).create(connection)

    def drop(self, connection: Connection) -> None:
        self._inverted.stored(connection).drop(connection)
        super().drop(connection)

    def probe(self, connection: Connection) -> None:
        super().probe(connection)
        self._inverted.stored(connection).probe(connection)

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        self._prepare(events)(connection, events)

    def _prepare(self, events: Sequence[Recorded]) -> Apply:
        found = ((e, self.coverage.passage_of(e)) for e in of_sessions(events))
        passages = [(event, passage) for event, passage in found if passage]
        stemmed = self._stemmer.passages((p.speaker or "", p.text) for _, p in passages)
        stored = {e.position: stems for (e, _), stems in zip(passages, stemmed, strict=True)}
        return partial(self._store, stored)

    def _stand_in(self, name: str) -> Projection | None:
        if name in ("memory", "memory_tools"):
            return self.covering(replace(self.coverage, tool_output=name == "memory_tools"))
        is_vectors = re.fullmatch("vectors_[0-9a-f]{12}", name)
        return VectorTables(self.coverage, name) if is_vectors else None

    def _store(
        self, stemmed: Mapping[int, str], connection: Connection, events: Sequence[Recorded]
    ) -> None:
        if not (passages := self._add(connection, events)):
            return
        tenants = {event.position: event.tenant for event in events}
        rows = [
            {
                "position": at,
                "tenant": tenants[at],
                "length": length(stemmed[at]),
                "stems": stemmed[at],
            }
            for at in passages
        ]
        insert(connection, self._stems, rows)
        self._inverted.add(connection, _by_tenant(rows))

    def _remove(self, connection: Connection, positions: Sequence[int]) -> None:
        for some in _groups(sorted(positions)):
            chosen = select(self._stems).where(self._stems.c.position.in_(some))
            rows = connection.execute(chosen).mappings().all()
            self._inverted.remove(connection, _by_tenant(rows))
        self._inverted.stored(connection).purge(connection)
        super()._remove(connection, positions)
        self._stemmer = Stemmer()  # The old one remembers the erased words.

    def search(self, connection: Connection, query: SearchQuery) -> Candidates:
        """The best candidates, each with its BM25 score for each phrase that it holds."""
        self._unread.require_none_searchable(connection, query.tenant, self.coverage.known)
        if not (wording := query.wording).phrases:
            return {}
        reach = self._reach(query)
        counted = select(func.count()).select_from(reach.limit(FEW_PASSAGES + 1).subquery())
        if connection.execute(counted).scalar_one() <= FEW_PASSAGES:
            found = Tally(wording, self._read(connection, query, [reach]))
            return found.best(query.limit + _SPARE_CANDIDATES, found.totals, {})
        try:
            among = self._among_many if query.user is None else self._among_a_users
            return among(connection, query, wording)
        except OperationalError as error:
            # FTS5 reports some damage to its own tables as if the statement were wrong.
            if getattr(error.orig, "sqlite_errorname", None) != "SQLITE_ERROR":
                raise
            raise BadRows("The memory index cannot be read. Rebuild it.") from None

    def _among_many(
        self, connection: Connection, query: SearchQuery, wording: Wording
    ) -> Candidates:
        totals, sought = self._inverted.look_up(connection, query.tenant, wording.phrases)
        quoting = self._quoting(connection, query, wording, sought)
        p, most = self._passages.c, query.limit + _SPARE_CANDIDATES

        def pick(sought: Sequence[Sought], *, filtering: bool) -> tuple[int, Tally]:
            scores = self._inverted.scores(connection, sought).subquery("scores")
            passing = self._select(query, p.position).join(scores, p.position == scores.c.position)
            best = passing if filtering else select(scores.c.position)
            best = best.order_by(scores.c.score.desc(), scores.c.position.desc())
            taken = connection.scalars(best.limit(row_limit(most))).all()
            read = self._read(connection, query, _groups(sorted({*taken, *quoting})))
            return len(taken), Tally(wording, read)

        holders = {number: each.holders for number, each in enumerate(sought)}
        enough = most - _SPARE_CANDIDATES // 2
        # Looking up a passage costs more than scoring it, and with no filter nearly all would pass.
        taken, found = pick(sought, filtering=query.is_filtered)
        if found.totals.passages >= enough:
            wider = leading_down_to(found.score_at(query.limit, totals, holders), sought)
            if wider != sought:
                taken, found = pick(sought := wider, filtering=query.is_filtered)
        others_remain = taken == most or not all(each.leads for each in sought)
        if others_remain and found.totals.passages < enough:
            _, found = pick([each._replace(leads=True) for each in sought], filtering=True)
        return found.best(most, totals, holders)

    def _among_a_users(
        self, connection: Connection, query: SearchQuery, wording: Wording
    ) -> Candidates:
        """Everything is counted among what the user may see, or a score would tell of the rest."""
        p, s, most = self._passages.c, self._stems.c, query.limit + _SPARE_CANDIDATES
        seen = self._select(query, p.position, s.length).join(self._stems, s.position == p.position)
        rows = connection.execute(seen.where(p.position.in_(self._reach(query)))).all()
        if not (lengths := dict[int, int](rows)):
            return {}
        _, sought = self._inverted.look_up(connection, query.tenant, wording.phrases)
        times = self._inverted.times(connection, sought, lengths)
        taken = {*picked(most, times, lengths), *self._quoting(connection, query, wording, sought)}
        found = Tally(wording, self._read(connection, query, _groups(sorted(taken))))
        totals = Totals(len(lengths), sum(lengths.values()))
        return found.best(most, totals, dict(enumerate(map(len, times))))

    def _quoting(
        self, connection: Connection, query: SearchQuery, wording: Wording, sought: Sequence[Sought]
    ) -> Sequence[int]:
        """The newest that hold the quote. Its words may be too common to get a long one picked."""
        if not wording.quote:
            return []
        p = self._passages.c
        holding = self._inverted.holding(connection, query.tenant, wording.quote, sought).subquery()
        if connection.scalar(select(holding.c.position).limit(1)) is None:  # As for most questions.
            return []
        seen = self._select(query, p.position).where(p.position.in_(select(holding.c.position)))
        newest = seen.order_by(p.position.desc()).limit(row_limit(query.limit))
        return connection.scalars(newest).all()

    def _read(
        self,
        connection: Connection,
        query: SearchQuery,
        groups: Iterable[SelectBase | Sequence[int]],
    ) -> Iterator[Sequence[Any]]:
        """The stems, length and pointer of each passage there that the query may see."""
        p, s = self._passages.c, self._stems.c
        seen = self._select(query, s.stems, s.length, *self._pointer)
        seen = seen.join(self._stems, s.position == p.position)
        for positions in groups:
            for rows in connection.execute(seen.where(p.position.in_(positions))).partitions(100):
                yield from rows


def _groups(positions: Sequence[int]) -> list[Sequence[int]]:
    """A statement takes only so many parameters."""
    return [positions[at : at + _ROWS_AT_ONCE] for at in range(0, len(positions), _ROWS_AT_ONCE)]


def _by_tenant(rows: Sequence[Mapping[Any, Any]]) -> dict[str, dict[int, str]]:
    tenants = defaultdict[str, dict[int, str]](dict)
    for row in rows:
        tenants[row["tenant"]][row["position"]] = row["stems"]
    return tenants
