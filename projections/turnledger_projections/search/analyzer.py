"""Turns text into terms, stems and snippets, so that no string is read as query syntax."""

import re
import sqlite3
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, filterfalse, pairwise

# Scripts written without spaces: Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
_UNSPACED = (
    "\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff"
    "\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003134f"
)
_TOKEN = re.compile(f"([{_UNSPACED}]+)|([^\\W{_UNSPACED}]+)")
_HUMP = re.compile(r"_+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_CODE = re.compile(r"\w\w[_/\\.]\w|\w[_/\\]\w|[a-z][A-Z]")
_SPACES = bytes(n if n > 127 or _TOKEN.match(chr(n)) else ord(" ") for n in range(256))
_LONGEST_TERM = 64
_MOST_QUERY_TERMS = 128
_COUNTED_CHARACTERS = 500
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about an and are as at be been but by can could did do does for from had has have he
        her him his how i if in into is it its me my of on or our s she should so t that the their
        them then there these they this those to us was we were what when where which who why will
        with would you your""",
    )
)

_TOKENIZER = "porter unicode61 remove_diacritics 2"
_MOST_CHARACTERS_REMEMBERED = 4_000_000
_PIECES_AT_ONCE = 2_000

# Past the part of a text that is indexed in full, each new word counts once, until there are many.
_CHARACTERS_IN_FULL = 1_000_000
_CHARACTERS_OF_NEW_WORDS = 4_000_000
_SLICE = 50_000
_LAST_BREAK = re.compile(r".*[^\w\x80-\U0010ffff]", re.DOTALL)
_LAST_SPACE = re.compile(r".*\s", re.DOTALL)


def pieces(text: str) -> list[str]:
    """Cut at spaces and ASCII punctuation, which is quick, and leaves most words on their own."""
    spaced = unicodedata.normalize("NFKC", text).encode(errors="replace").translate(_SPACES)
    return spaced.decode().split()


def terms_of(piece: str) -> tuple[str, str]:
    """Its words in order, so phrases match; and its whole identifiers and single characters."""
    if piece.isascii() and piece.isalpha() and piece[1:].islower():
        return piece[:_LONGEST_TERM].lower(), ""
    words: list[str] = []
    extras: list[str] = []
    for unspaced, word in _TOKEN.findall(piece):
        parts = _bigrams(unspaced) if unspaced else _parts(word)
        words += parts
        if len(unspaced) > 1:
            extras += unspaced
        elif len(parts) > 1:
            extras.append("".join(parts)[:_LONGEST_TERM])
    return " ".join(words).casefold(), " ".join(extras).casefold()


def name_terms(name: str) -> str:
    return " ".join(terms for piece in pieces(name) for terms in terms_of(piece) if terms)


def word_count(text: str) -> int:
    """Rough, and only of the start of the text. Two unspaced characters make a word."""
    if (start := text[:_COUNTED_CHARACTERS]).isascii():
        return len(pieces(start))
    return sum(len(run) // 2 or 1 for run, _ in _TOKEN.findall(start))


def query_phrases(query: str) -> list[str]:
    """Any of these may match. A path or identifier also counts whole, so exact hits lead."""
    terms: list[str] = []
    wholes: list[str] = []
    for chunk in unicodedata.normalize("NFKC", query).split():
        run: list[str] = []
        for unspaced, word in _TOKEN.findall(chunk):
            parts = _bigrams(unspaced) if unspaced else _parts(word)
            run += parts
            if word and len(parts) > 1:
                wholes.append("".join(parts)[:_LONGEST_TERM])
        terms += run
        if 1 < len(run) <= _MOST_QUERY_TERMS:
            wholes.append(" ".join(run))
    telling = [term for term in terms if term.casefold() not in _STOP_WORDS]
    phrases = dict.fromkeys(phrase.casefold() for phrase in (telling or terms) + wholes)
    return list(phrases)[:_MOST_QUERY_TERMS]


def identifier_phrases(query: str) -> set[str]:
    """The phrases that stand for a whole identifier or path of the query."""
    found = set()
    for chunk in filter(_CODE.search, unicodedata.normalize("NFKC", query).split()):
        words = [_parts(word) for _, word in _TOKEN.findall(chunk)]
        parts = [part for word in words for part in word]
        found.add("".join(parts)[:_LONGEST_TERM] if len(words) == 1 else " ".join(parts))
    return {phrase.casefold() for phrase in found}


def snippet(text: str, phrases: Sequence[str], width: int = 160) -> str:
    """One line of the text, around the longest of a query's phrases that appears in it as typed."""
    line = " ".join(filter(None, (" ".join(part.split()) for part in _slices(text, _LAST_SPACE))))
    terms = sorted(phrases, key=len, reverse=True)
    found = next(filter(None, (re.search(re.escape(t), line, re.I) for t in terms)), None)
    start = max(0, min(found.start() - width // 3, len(line) - width)) if found else 0
    end = start + width
    return ("…" if start else "") + line[start:end] + ("…" if end < len(line) else "")


def _slices(text: str, last_break: re.Pattern[str]) -> Iterator[str]:
    """Words take ten times the room of their text, so a long one is cut up a part at a time."""
    start = 0
    while len(text) - start > _SLICE:
        found = last_break.match(text, start, start + _SLICE)
        end = found.end() if found else start + _SLICE
        yield text[start:end]
        start = end
    yield text[start:]


def _indexed_pieces(text: str) -> Iterator[list[str]]:
    read, room, seen = 0, _CHARACTERS_OF_NEW_WORDS, set[str]()
    for part in _slices(text, _LAST_BREAK):
        cut = pieces(part)
        if read >= _CHARACTERS_IN_FULL:
            cut = list(filterfalse(seen.__contains__, dict.fromkeys(cut)))
            seen.update(cut)
            room -= sum(map(len, cut))
        yield cut
        read += len(part)
        if room <= 0:
            return


def _parts(word: str) -> list[str]:
    return [part[:_LONGEST_TERM] for part in _HUMP.split(word) if part]


def _bigrams(run: str) -> list[str]:
    return [a + b for a, b in pairwise(run)] or [run]


class Stemmer:
    """Remembers what it made of each piece of text, as nearly all of them come again."""

    def __init__(self) -> None:
        self._forget()

    def passages(self, texts: Iterable[tuple[str, str]]) -> list[str]:
        """For each speaker and text, the stems of their words and then those of the extra terms."""
        found = defaultdict[int, list[tuple[str, str]]](list)
        with _scratch() as scratch:
            for run in _runs(texts):
                stemmed = self._run(scratch, [cut for _, cut in run])
                for (number, _), pair in zip(run, stemmed, strict=True):
                    found[number].append(pair)
        return [_joined(chain(*zip(*pairs, strict=True))) for pairs in found.values()]

    def _run(
        self, scratch: sqlite3.Connection, cuts: Sequence[Sequence[str]]
    ) -> list[tuple[str, str]]:
        words, extras = self._known
        if new := set(filterfalse(words.__contains__, chain(*cuts))):
            found = _stems(scratch, [terms for piece in new for terms in terms_of(piece)])
            extras.update(pair for pair in zip(new, found[1::2], strict=True) if pair[1])
            words.update(zip(new, found[::2], strict=True))
            self._characters += sum(map(len, new))
            if self._characters > _MOST_CHARACTERS_REMEMBERED:
                self._forget()
        return [(_joined(map(words.get, cut)), _joined(map(extras.get, cut))) for cut in cuts]

    def _forget(self) -> None:
        # Replaced as a pair and never cleared, as they may be in use.
        self._known = dict[str, str](), dict[str, str]()
        self._characters = 0


def stems(phrases: Sequence[str]) -> list[str]:
    """The stems of each phrase, in order, with a space between them."""
    with _scratch() as scratch:
        return _stems(scratch, phrases)


def _joined(stems: Iterable[str | None]) -> str:
    return " ".join(filter(None, stems))


def _runs(texts: Iterable[tuple[str, str]]) -> Iterator[list[tuple[int, list[str]]]]:
    """A few thousand pieces at a time, each list of them with the number of its text."""
    run, size = list[tuple[int, list[str]]](), 0
    for number, (speaker, text) in enumerate(texts):
        for cut in chain([pieces(speaker)] if speaker else (), _indexed_pieces(text)):
            run.append((number, cut))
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
