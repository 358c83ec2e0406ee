"""Finds passages by their words, in every session's history, compacted or not.

Candidates are scored from their own stems. Where a query can reach few passages, each of them is a
candidate, so the rest of the store costs nothing. Otherwise the inverted index picks them.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from math import fsum
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Column, Connection, SelectBase, Text, func, select
from sqlalchemy.exc import OperationalError

from turnledger_domain.events import Recorded
from turnledger_projections.columns import AnyText, insert, position_key, row_limit
from turnledger_projections.projection import BadRows
from turnledger_projections.search.analyzer import index_terms, query_phrases
from turnledger_projections.search.bm25 import Sought, Totals
from turnledger_projections.search.inverted_index import InvertedIndex, length
from turnledger_projections.search.passage_index import PassageIndex
from turnledger_projections.search.passages import Coverage
from turnledger_projections.search.query import Pointer, SearchQuery
from turnledger_projections.search.stemming import Stemmer

FEW_PASSAGES = 5_000
_SPARE_CANDIDATES = 1_000
_ROWS_AT_ONCE = 500


class _Match(NamedTuple):
    """`times` says how often the passage holds each phrase, by its number."""

    pointer: Pointer
    length: int
    times: dict[int, int]


class MemoryIndex(PassageIndex):
    version = 3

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
            Column("stems", Text, nullable=False),
        )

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
        if not (passages := self._add(connection, events)):
            return
        terms = (index_terms(f"{p.speaker or ''}\n{p.text}") for p in passages.values())
        tenants = {event.position: event.tenant for event in events}
        rows = [
            {"position": at, "tenant": tenants[at], "length": length(stems), "stems": stems}
            for at, stems in zip(passages, self._stemmer.stem(terms), strict=True)
        ]
        insert(connection, self._stems, rows)
        self._inverted.add(connection, _by_tenant(rows))

    def _remove(self, connection: Connection, positions: Sequence[int]) -> None:
        for start in range(0, len(positions), _ROWS_AT_ONCE):
            some = self._stems.c.position.in_(positions[start : start + _ROWS_AT_ONCE])
            rows = connection.execute(select(self._stems).where(some)).mappings().all()
            self._inverted.remove(connection, _by_tenant(rows))
        self._inverted.stored(connection).purge(connection)
        super()._remove(connection, positions)

    def search(self, connection: Connection, query: SearchQuery) -> dict[Pointer, dict[int, float]]:
        """The best candidates, each with its BM25 score for each phrase that it holds."""
        self._unread.require_none_searchable(connection)
        stemmed = enumerate(self._stemmer.stem(query_phrases(query.text)))
        if not (phrases := {number: phrase for number, phrase in stemmed if phrase}):
            return {}
        reach = self._reach(query)
        counted = select(func.count()).select_from(reach.limit(FEW_PASSAGES + 1).subquery())
        if connection.execute(counted).scalar_one() <= FEW_PASSAGES:
            matches, totals = self._read(connection, query, phrases, reach)
            holders = Counter(number for match in matches for number in match.times)
            weights = {number: totals.weight(count) for number, count in holders.items()}
        else:
            totals, sought, best = self._nominate(connection, query, list(phrases.values()))
            matches, _ = self._read(connection, query, phrases, best)
            weights = {number: each.weight for number, each in zip(phrases, sought, strict=True)}
        scored = {match.pointer: _shares(match, weights, totals) for match in matches}
        most = query.limit + _SPARE_CANDIDATES
        return dict(heapq.nlargest(most, scored.items(), lambda c: (fsum(c[1].values()), c[0])))

    def _nominate(
        self, connection: Connection, query: SearchQuery, phrases: Sequence[str]
    ) -> tuple[Totals, list[Sought], list[int]]:
        p, most = self._passages.c, query.limit + _SPARE_CANDIDATES

        def best(sought: Sequence[Sought]) -> list[int]:
            scores = self._inverted.scores(connection, sought).subquery("scores")
            chosen = self._select(query, p.position).join(scores, p.position == scores.c.position)
            chosen = chosen.order_by(scores.c.score.desc(), p.position.desc())
            return list(connection.scalars(chosen.limit(row_limit(most))))

        try:
            totals, sought = self._inverted.look_up(connection, query.tenant, phrases)
            found = best(sought)
            # The filters may have turned away those that hold the rarest phrases.
            if len(found) < most and not all(each.leads for each in sought):
                found = best([each._replace(leads=True) for each in sought])
        except OperationalError as error:
            # FTS5 reports some damage to its own tables as if the statement were wrong.
            if getattr(error.orig, "sqlite_errorname", None) != "SQLITE_ERROR":
                raise
            raise BadRows("The memory index cannot be read. Rebuild it.") from None
        return totals, sought, found

    def _read(
        self,
        connection: Connection,
        query: SearchQuery,
        phrases: Mapping[int, str],
        positions: SelectBase | Sequence[int],
    ) -> tuple[list[_Match], Totals]:
        """The passages that hold any phrase, and the totals of all that passed the filters."""
        p, s = self._passages.c, self._stems.c
        chosen = self._select(query, s.stems, s.length, *self._pointer)
        chosen = chosen.join(self._stems, s.position == p.position).where(p.position.in_(positions))
        spaced = [(number, f" {phrase} ") for number, phrase in phrases.items()]
        matches, lengths = [], []
        for stems, size, *pointer in connection.execute(chosen):
            lengths.append(size)
            count = f" {stems} ".count
            if times := {number: n for number, phrase in spaced if (n := count(phrase))}:
                matches.append(_Match(Pointer._make(pointer), size, times))
        return matches, Totals(len(lengths), sum(lengths))


def _shares(match: _Match, weights: Mapping[int, float], totals: Totals) -> dict[int, float]:
    half = totals.half_way(match.length)
    return {number: weights[number] * n / (n + half) for number, n in match.times.items()}


def _by_tenant(rows: Sequence[Mapping[Any, Any]]) -> dict[str, dict[int, str]]:
    tenants = defaultdict[str, dict[int, str]](dict)
    for row in rows:
        tenants[row["tenant"]][row["position"]] = row["stems"]
    return tenants
