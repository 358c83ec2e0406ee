"""Vectors as they are stored: of length 1, in little-endian 32-bit floats."""

from collections.abc import Sequence

import numpy as np

from turnledger_domain.errors import InvalidArgument
from turnledger_domain.ports import Embedder

# Models read only the start of a text, and a service may refuse a long one.
_MOST_CHARACTERS = 2000
_STORED = "<f4"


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


def cosines(query: bytes, vectors: Sequence[bytes]) -> list[float]:
    if any(not isinstance(vector, bytes) or len(vector) != len(query) for vector in vectors):
        raise InvalidArgument(
            "The stored vectors are not of the size that the embedder now returns. "
            "Give a changed model a new name, or rebuild the views."
        )
    matrix = np.frombuffer(b"".join(vectors), _STORED).reshape(len(vectors), -1)
    # A matrix product may round equal rows differently, and so break ties by chance.
    found: list[float] = (matrix * np.frombuffer(query, _STORED)).sum(axis=1).tolist()
    return found
