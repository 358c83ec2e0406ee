"""Questions put to the memory index and, if there is an embedder, to the vector index."""

from turnledger.search.asking import search
from turnledger.search.hits import Hit

__all__ = ["Hit", "search"]
