"""Stems and folds terms with SQLite's own tokenizer, so that every database finds the same hits."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, filterfalse

from turnledger_projections.search.analyzer import pieces, terms_of

_TOKENIZER = "porter unicode61 remove_diacritics 2"
_MOST_CHARACTERS_REMEMBERED = 4_000_000
_PIECES_AT_ONCE = 2_000


class Stemmer:
    """Remembers what it made of each piece of text, as nearly all of them come again."""

    def __init__(self) -> None:
        self._forget()

    def passages(self, texts: Iterable[str]) -> list[str]:
        """The stems of each text's words, and after them those of its extra terms."""
        with _scratch() as scratch:
            return [each for cuts in _runs(texts) for each in self._run(scratch, cuts)]

    def _run(self, scratch: sqlite3.Connection, cuts: Sequence[Sequence[str]]) -> list[str]:
        words, extras = self._known
        if new := set(filterfalse(words.__contains__, chain(*cuts))):
            found = _stems(scratch, [terms for piece in new for terms in terms_of(piece)])
            extras.update(pair for pair in zip(new, found[1::2], strict=True) if pair[1])
            words.update(zip(new, found[::2], strict=True))
            self._characters += sum(map(len, new))
            if self._characters > _MOST_CHARACTERS_REMEMBERED:
                self._forget()
        stemmed = (chain(map(words.get, cut), map(extras.get, cut)) for cut in cuts)
        return [" ".join(filter(None, each)) for each in stemmed]

    def _forget(self) -> None:
        # Replaced as a pair and never cleared, as they may be in use.
        self._known = dict[str, str](), dict[str, str]()
        self._characters = 0


def stems(phrases: Sequence[str]) -> list[str]:
    """The stems of each phrase, in order, with a space between them."""
    with _scratch() as scratch:
        return _stems(scratch, phrases)


def _runs(texts: Iterable[str]) -> Iterator[list[list[str]]]:
    """The pieces of a few texts at a time, as they take ten times the room of the text."""
    run, size = list[list[str]](), 0
    for cut in map(pieces, texts):
        run.append(cut)
        if (size := size + len(cut)) >= _PIECES_AT_ONCE:
            yield run
            run, size = [], 0
    yield run


@contextmanager
def _scratch() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(":memory:")) as scratch:
        # The stemmer works on bytes, and can cut a character short.
        scratch.text_factory = lambda raw: raw.decode(errors="replace")
        options = f"content = '', columnsize = 0, tokenize = '{_TOKENIZER}'"
        scratch.execute(f"CREATE VIRTUAL TABLE phrases USING fts5(phrase, {options})")
        scratch.execute("CREATE VIRTUAL TABLE stems USING fts5vocab(phrases, instance)")
        yield scratch


def _stems(scratch: sqlite3.Connection, phrases: Sequence[str]) -> list[str]:
    given = [pair for pair in enumerate(phrases) if pair[1]]
    scratch.executemany("INSERT INTO phrases (rowid, phrase) VALUES (?, ?)", given)
    found: list[list[str]] = [[] for _ in phrases]
    for number, stem in scratch.execute("SELECT doc, term FROM stems ORDER BY offset"):
        found[number].append(stem)
    scratch.rollback()
    return list(map(" ".join, found))
