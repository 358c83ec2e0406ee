"""Finds passages by their words, in every session's history, compacted or not."""

from collections.abc import Sequence

from sqlalchemy import Connection
from sqlalchemy.exc import OperationalError

from turnledger_domain.events import Recorded
from turnledger_projections.columns import is_postgres, row_limit
from turnledger_projections.projection import BadRows
from turnledger_projections.search.analyzer import index_terms, query_phrases
from turnledger_projections.search.full_text import FullText
from turnledger_projections.search.passage_index import PassageIndex
from turnledger_projections.search.passages import Coverage
from turnledger_projections.search.postings import Postings
from turnledger_projections.search.query import Pointer, SearchQuery

_SPARE_CANDIDATES = 1000


class MemoryIndex(PassageIndex):
    version = 2

    def __init__(self, coverage: Coverage) -> None:
        # Two views, so that ledgers which cover different text can share a store.
        self.name = "memory_tools" if coverage.tool_output else "memory"  # type: ignore[misc]
        super().__init__(coverage)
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
        terms = {
            position: index_terms(f"{passage.speaker or ''}\n{passage.text}")
            for position, passage in self._add(connection, events).items()
        }
        if terms:
            self._terms(connection).add(connection, terms)

    def _remove(self, connection: Connection, positions: Sequence[int]) -> None:
        super()._remove(connection, positions)
        self._terms(connection).remove(connection, positions)

    def search(self, connection: Connection, query: SearchQuery) -> dict[Pointer, dict[int, float]]:
        """The best candidates, each with its BM25 score for each phrase that it holds."""
        phrases, terms, p = query_phrases(query.text), self._terms(connection), self._passages.c
        if not phrases:
            return {}
        self._unread.require_none_searchable(connection)
        scores = terms.scores(phrases).subquery("scores")
        best = (
            self._select(query, *self._pointer)
            .join(scores, p.position == scores.c.position)
            .order_by(scores.c.score.desc(), p.position.desc())
            .limit(row_limit(query.limit + _SPARE_CANDIDATES))
        )
        try:
            found = {pointer.position: pointer for pointer in self._pointers(connection, best)}
            shares = terms.shares(connection, phrases, list(found)) if found else []
        except OperationalError as error:
            # FTS5 reports some damage to its own tables as if the statement were wrong.
            if getattr(error.orig, "sqlite_errorname", None) != "SQLITE_ERROR":
                raise
            raise BadRows("The memory index cannot be read. Rebuild it.") from None
        candidates: dict[Pointer, dict[int, float]] = {}
        for position, phrase, score in shares:
            candidates.setdefault(found[position], {})[phrase] = score
        return candidates
