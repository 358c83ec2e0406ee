"""Finds passages by meaning. A view of its own, so a failing embedder holds up nothing else."""

import heapq
from collections.abc import Mapping, Sequence
from functools import partial
from hashlib import sha256
from itertools import islice

import numpy as np
from sqlalchemy import Connection

from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Recorded
from turnledger_domain.ports import Embedder
from turnledger_domain.values import checked_id
from turnledger_projections.columns import insert, of_sessions
from turnledger_projections.projection import Apply
from turnledger_projections.search.analyzer import excerpts
from turnledger_projections.search.passage_index import VectorTables
from turnledger_projections.search.passages import Coverage
from turnledger_projections.search.query import Near, Pointer, SearchQuery

# Models read only the start of a text, and a service may refuse a long one.
_MOST_CHARACTERS = 2000
_MOST_EXCERPTS = 50  # Of one passage, so that a pasted log does not cost minutes.
_TEXTS_AT_ONCE = 500
_STORED = "<f4"

_CANDIDATES = 100
_ROWS_AT_ONCE = 500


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


def cosines_between(query: bytes, vectors: Sequence[tuple[int, bytes]]) -> list[tuple[float, int]]:
    """For each count of excerpts with their vectors, the best cosine and which excerpt has it."""
    if any(not isinstance(some, bytes) or len(some) != n * len(query) for n, some in vectors):
        raise InvalidArgument(
            "The stored vectors are not of the size that the embedder now returns. "
            "Give a changed model a new name, or rebuild the views."
        )
    asked = np.frombuffer(query, _STORED)
    matrix = np.frombuffer(b"".join(some for _, some in vectors), _STORED).reshape(-1, len(asked))
    # A matrix product may round equal rows differently, and so break ties by chance.
    found = iter((matrix * asked).sum(axis=1).tolist())
    return [max(zip(islice(found, n), range(n), strict=True)) for n, _ in vectors]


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
        cut = {
            position: list(islice(excerpts(passage.text), _MOST_EXCERPTS))
            for position, passage in passages
            if passage and passage.text and not passage.text.isspace()
        }
        texts = list(dict.fromkeys(text for some in cut.values() for text in some if text.strip()))
        vectors = dict[str, bytes]()
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            vectors.update(zip(some, embed(self._embedder, some), strict=True))
        blank = bytes(len(next(iter(vectors.values()), b"")))
        embedded = {
            position: [vectors.get(text, blank) for text in some]
            for position, some in cut.items()
            if any(map(vectors.get, some))
        }
        return partial(self._store, embedded)

    def _store(
        self,
        embedded: Mapping[int, Sequence[bytes]],
        connection: Connection,
        events: Sequence[Recorded],
    ) -> None:
        added = [(at, embedded[at]) for at in self._add(connection, events) if at in embedded]
        rows = [{"position": at, "excerpts": len(v), "vector": b"".join(v)} for at, v in added]
        insert(connection, self._vectors, rows)

    def search(
        self, connection: Connection, query: SearchQuery, vector: bytes
    ) -> dict[Pointer, Near]:
        """The nearest passages, each with how much nearer it is than the first that was left out.

        Models differ in what cosine they give to unrelated texts, and this needs no threshold.
        """
        self._unread.require_none_searchable(connection, query.tenant, self.coverage.known)
        p, v, most = self._passages.c, self._vectors.c, max(_CANDIDATES, query.limit)
        every = self._select(query, v.excerpts, v.vector, *self._pointer)
        every = every.join(self._vectors, v.position == p.position)
        every = every.where(p.position.in_(self._reach(query)))
        nearest: list[tuple[float, Pointer, int]] = []
        with connection.execute(every.execution_options(yield_per=_ROWS_AT_ONCE)) as result:
            for rows in result.partitions():
                cosines = cosines_between(vector, [(row[0], row[1]) for row in rows])
                nearest += (
                    (cosine, Pointer._make(row[2:]), excerpt)
                    for row, (cosine, excerpt) in zip(rows, cosines, strict=True)
                )
                nearest = heapq.nlargest(most + 1, nearest)
        # Strictly below the best, or a hundred repeats of one passage would cancel each other out.
        crowded = len(nearest) > most and nearest[-1][0] < nearest[0][0]
        floor = max(nearest[-1][0], 0) if crowded else 0
        return {at: Near(cosine - floor, n) for cosine, at, n in nearest if cosine > floor}
