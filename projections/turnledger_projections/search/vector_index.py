"""Finds passages by meaning. A view of its own, so a failing embedder holds up nothing else."""

import heapq
from collections.abc import Mapping, Sequence
from functools import partial
from hashlib import sha256

import numpy as np
from sqlalchemy import Connection

from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Recorded
from turnledger_domain.ports import Embedder
from turnledger_domain.values import checked_id
from turnledger_projections.columns import insert, of_sessions
from turnledger_projections.projection import Apply
from turnledger_projections.search.passage_index import VectorTables
from turnledger_projections.search.passages import Coverage
from turnledger_projections.search.query import Pointer, SearchQuery

# Models read only the start of a text, and a service may refuse a long one.
_MOST_CHARACTERS = 2000
_STORED = "<f4"

_CANDIDATES = 100
_ROWS_AT_ONCE = 2000


def embed(embedder: Embedder, texts: Sequence[str]) -> list[bytes]:
    if not texts:
        return []
    returned = embedder.embed([text[:_MOST_CHARACTERS] for text in texts])
    try:
        matrix = np.asarray(returned, dtype=np.float64)
    except (TypeError, ValueError):
        matrix = np.empty(0)
    if matrix.ndim != 2 or len(matrix) != len(texts) or not matrix.size:
        raise InvalidArgument("embed() must return one vector for each text, all of one size.")
    if not np.isfinite(matrix).all():
        raise InvalidArgument("embed() returned a number that is not finite.")
    lengths = np.linalg.norm(matrix, axis=1, keepdims=True)
    return [row.tobytes() for row in (matrix / np.where(lengths, lengths, 1)).astype(_STORED)]


def cosines_between(query: bytes, vectors: Sequence[bytes]) -> list[float]:
    if any(not isinstance(vector, bytes) or len(vector) != len(query) for vector in vectors):
        raise InvalidArgument(
            "The stored vectors are not of the size that the embedder now returns. "
            "Give a changed model a new name, or rebuild the views."
        )
    matrix = np.frombuffer(b"".join(vectors), _STORED).reshape(len(vectors), -1)
    # A matrix product may round equal rows differently, and so break ties by chance.
    found: list[float] = (matrix * np.frombuffer(query, _STORED)).sum(axis=1).tolist()
    return found


class VectorIndex(VectorTables):
    def __init__(self, coverage: Coverage, embedder: Embedder) -> None:
        if isinstance(embedder, type) or not callable(getattr(embedder, "embed", None)):
            raise InvalidArgument(
                "An embedder is an object with a `name` and an `embed(texts)`, such as MiniLM()."
            )
        model = checked_id(getattr(embedder, "name", None), "embedder's name")
        # Vectors of two models cannot be compared, so each has a view of its own.
        digest = sha256(ascii((model, coverage.tool_output)).encode()).hexdigest()
        super().__init__(coverage, f"vectors_{digest[:12]}")
        self._embedder = embedder

    def embed(self, query: str) -> bytes:
        return embed(self._embedder, [query])[0]

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        self._prepare(events)(connection, events)

    def _prepare(self, events: Sequence[Recorded]) -> Apply:
        passages = ((e.position, self.coverage.passage_of(e)) for e in of_sessions(events))
        texts = {
            position: passage.text[:_MOST_CHARACTERS]
            for position, passage in passages
            if passage and passage.text and not passage.text.isspace()
        }
        embedded = embed(self._embedder, list(texts.values()))
        return partial(self._store, dict(zip(texts, embedded, strict=True)))

    def _store(
        self, embedded: Mapping[int, bytes], connection: Connection, events: Sequence[Recorded]
    ) -> None:
        added = [at for at in self._add(connection, events) if at in embedded]
        rows = [{"position": at, "vector": embedded[at]} for at in added]
        insert(connection, self._vectors, rows)

    def search(
        self, connection: Connection, query: SearchQuery, vector: bytes
    ) -> dict[Pointer, float]:
        """The nearest passages, each with how much nearer it is than the first that was left out.

        Models differ in what cosine they give to unrelated texts, and this needs no threshold.
        """
        self._unread.require_none_searchable(connection, query.tenant)
        p, v, most = self._passages.c, self._vectors.c, max(_CANDIDATES, query.limit)
        every = self._select(query, v.vector, *self._pointer)
        every = every.join(self._vectors, v.position == p.position)
        every = every.where(p.position.in_(self._reach(query)))
        nearest: list[tuple[float, Pointer]] = []
        with connection.execute(every.execution_options(yield_per=_ROWS_AT_ONCE)) as result:
            for rows in result.partitions():
                cosines = cosines_between(vector, [row[0] for row in rows])
                pointers = (Pointer._make(row[1:]) for row in rows)
                nearest = heapq.nlargest(most + 1, [*nearest, *zip(cosines, pointers, strict=True)])
        # Strictly below the best, or a hundred repeats of one passage would cancel each other out.
        crowded = len(nearest) > most and nearest[-1][0] < nearest[0][0]
        floor = max(nearest[-1][0], 0) if crowded else 0
        return {pointer: cosine - floor for cosine, pointer in nearest if cosine > floor}
