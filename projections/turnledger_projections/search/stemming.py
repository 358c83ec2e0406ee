"""Stems and folds terms with SQLite's own tokenizer, so that every database finds the same hits."""

import sqlite3
from collections.abc import Collection, Iterable
from contextlib import closing

_TOKENIZER = "porter unicode61 remove_diacritics 2"
_MOST_REMEMBERED = 200_000


class Stemmer:
    def __init__(self) -> None:
        self._known: dict[str, str] = {}

    def stem(self, texts: Iterable[str]) -> list[str]:
        """The stems of each text, in order, with a space between them."""
        if len(self._known) > _MOST_REMEMBERED:
            self._known = {}  # Not cleared, as another thread may be reading it.
        known, split = self._known, [text.split() for text in texts]
        if new := set[str]().union(*split).difference(known):
            known.update(_stems(new))
        return [" ".join(filter(None, map(known.__getitem__, terms))) for terms in split]


def _stems(terms: Collection[str]) -> dict[str, str]:
    """The tokenizer may make several stems of a term, or none."""
    found = [""] * len(terms)
    with closing(sqlite3.connect(":memory:")) as scratch:
        scratch.execute(
            f"CREATE VIRTUAL TABLE terms USING "
            f"fts5(term, content = '', columnsize = 0, tokenize = '{_TOKENIZER}')"
        )
        scratch.execute("CREATE VIRTUAL TABLE stems USING fts5vocab(terms, instance)")
        scratch.executemany("INSERT INTO terms (rowid, term) VALUES (?, ?)", enumerate(terms))
        in_order = "SELECT doc, CAST(term AS BLOB) FROM stems ORDER BY offset"
        for number, stem in scratch.execute(in_order):
            # The stemmer works on bytes, and can cut a character short.
            found[number] += f" {stem.decode(errors='replace')}"
    return dict(zip(terms, map(str.lstrip, found), strict=True))
