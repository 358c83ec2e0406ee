"""Stems and folds terms with SQLite's own tokenizer, so that every database finds the same hits."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import groupby
from operator import itemgetter

TOKENIZER = "porter unicode61 remove_diacritics 2"


def stems(texts: Mapping[int, str]) -> Iterator[tuple[str, int, list[int]]]:
    """Each stem, with the key of a text that holds it and its places in that text, from 0."""
    with closing(sqlite3.connect(":memory:")) as scratch:
        # The stemmer works on bytes, and can cut a character short.
        scratch.text_factory = lambda raw: raw.decode(errors="backslashreplace")
        scratch.execute(
            f"CREATE VIRTUAL TABLE texts USING fts5(text, content = '', tokenize = '{TOKENIZER}')"
        )
        scratch.execute("CREATE VIRTUAL TABLE stems USING fts5vocab(texts, instance)")
        scratch.executemany("INSERT INTO texts (rowid, text) VALUES (?, ?)", texts.items())
        # fts5vocab walks the index, which is in this order already.
        found = scratch.execute("SELECT term, doc, offset FROM stems")
        for (stem, key), instances in groupby(found, itemgetter(0, 1)):
            yield stem, key, [place for _, _, place in instances]
