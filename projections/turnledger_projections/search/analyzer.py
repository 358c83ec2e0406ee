"""Turns text into terms and stems, so that no string is read as query syntax."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain, filterfalse, islice, pairwise
from typing import NamedTuple

from turnledger_projections.search.stemming import IRREGULAR, stem

# Scripts written without spaces: Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
_UNSPACED = (
    "\u0e01-\u0eff\u1000-\u1049\u104c-\u109f\u1780-\u17d3\u17db-\u17ff\u3005\u3041-\u30fa"
    "\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003134f"
)
# A vowel sign or a tone mark goes with its letter, or its bigrams would be in most sentences.
_SIGNS = "".join(c for c in map(chr, range(0xE00, 0x1800)) if unicodedata.category(c)[0] == "M")
_CHARACTER = re.compile(f".[{_SIGNS}]*")
# No bigram finds a word of one character between other neighbours. Particles show where one may be.
_HAN, _CHINESE_PARTICLES = "[\u3400-\u9fff]", frozenset("的了是在我你他她吗嗎呢什么麼哪谁誰这這那")
_BESIDE_PARTICLE = f"(?<!{_HAN}){_HAN}(?!{_HAN})|^.(?=[은는이가을를의에]$)"
# They change only how a word is drawn. In Persian, though, a non-joiner parts a word from an affix.
_UNSEEN = re.compile(
    "[\u00ad\u034f\u200d\u2060\ufe00-\ufe0f\U000e0100-\U000e01ef]|(?<![\u0600-\u06ff])\u200c"
)
_NAME_WITH_SIGNS = r"[A-Za-z](?:#|\+\+)(?![A-Za-z])"  # C#, C++ and g++.
_ASCII_TOKEN = re.compile(rf"()({_NAME_WITH_SIGNS}|\w+)")
_HUMP = re.compile(
    r"_+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
    # A Latin name takes the prefixes and endings of the script around it.
    r"|(?<=[A-Za-z]{2})(?=[\u0400-\u0dff])|(?<=[\u0400-\u0dff])(?=[A-Za-z]{2})"
)
# To `re`, the vowel sign that ends a word is no letter. Seven digits may be the start of a hash.
_CODE = re.compile(
    r"\w[\w\u0900-\u0dff]\.\w|[\w\u0900-\u0dff][_/\\]\w|[a-z][A-Z]|[A-Z]{2}-\d\d|^#?\d{7,}\.?$"
)
_AROUND_CODE = rf"[\s()\[\]{{}}<>\"'`,;:=?!*|\u2010-\u2027\u3001-\u3011{_UNSPACED}]+"
_HASH = re.compile(r"(?=.*\d)(?=.*[a-fA-F])(?:[0-9a-f]{6,}|[0-9A-F]{6,})")
# Terms are only ever compared whole, so each start of a hash that people quote is a term too.
_SHORTEST_START, _GIT_START, _LONGEST_START = 6, 7, 12
_SPACES = bytes(n if n > 127 or re.match(r"[\w#+]", chr(n)) else ord(" ") for n in range(256))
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

_MOST_CHARACTERS_REMEMBERED = 4_000_000
_WORDS_REMEMBERED = 10_000

# Past the part of a text that is indexed in full, each new word counts once, until there are many.
_CHARACTERS_IN_FULL = 1_000_000
_CHARACTERS_OF_NEW_WORDS = 4_000_000
_SLICE = 50_000
_LAST_BREAK = re.compile(r".*[^\w#+\x80-\U0010ffff]", re.DOTALL)
_LAST_SPACE = re.compile(r".*\s", re.DOTALL)

_EXCERPT = 1_000  # Characters. About as much English as a small embedder reads.
_ENDS = [
    re.compile(r".*\n\s*\n", re.DOTALL),
    re.compile(r".*(?:\n|[.!?]\s|[\u3002\uff01\uff1f])", re.DOTALL),
    _LAST_SPACE,
    _LAST_BREAK,
]
_BREAK = re.compile(r"[^\w#+\x80-\U0010ffff]|[\u3001\u3002\uff01\uff0c\uff1f]")


def excerpts(text: str) -> Iterator[str]:
    """A long text in parts that add up to it. Each ends with a paragraph if it can, or a sentence.

    A word is cut only if it is longer than any that is indexed.
    """
    start = 0
    while len(text) - start > _EXCERPT:
        half, full = start + _EXCERPT // 2, start + _EXCERPT
        found = next(filter(None, (end.match(text, half, full) for end in _ENDS)), None)
        found = found or _BREAK.search(text, full, start + _SLICE)
        if (end := found.end() if found else start + _SLICE) >= len(text):
            break
        yield text[start:end]
        start = end
    yield text[start:]


def pieces(text: str) -> list[str]:
    """Cut at spaces and ASCII punctuation, which is quick, and leaves most words on their own."""
    return _spaced(text).split()


def terms_of(piece: str) -> tuple[str, str]:
    """Its words in order, so phrases match; and the extra terms by which it is found.

    Those are whole identifiers, the starts of hashes, and single characters of unspaced scripts.
    """
    if piece.isascii() and piece.isalpha() and piece[1:].islower():
        return piece[:_LONGEST_TERM].lower(), ""
    words: list[str] = []
    extras: list[str] = []
    for unspaced, word in _tokens(piece):
        parts = _bigrams(unspaced) if unspaced else _parts(word)
        words += parts
        if len(characters := _CHARACTER.findall(unspaced)) > 1:
            extras += characters
        elif len(parts) > 1:
            extras.append("".join(parts)[:_LONGEST_TERM])
        for part in filter(_HASH.fullmatch, parts):
            extras += (part[:n] for n in range(_SHORTEST_START, min(len(part), _LONGEST_START + 1)))
    return " ".join(words).casefold(), " ".join(extras).casefold()


def name_terms(name: str) -> str:
    return " ".join(terms for piece in pieces(name) for terms in terms_of(piece) if terms)


def word_count(text: str) -> int:
    """Rough, as it goes by the start of the text. Two unspaced characters make a word."""
    if (start := text[:_COUNTED_CHARACTERS]).isascii():
        count = len(pieces(start))
    else:
        count = sum(len(run) // 2 or 1 for run, _ in _tokens(start))
    return count * len(text) // (len(start) or 1)


def query_phrases(query: str) -> list[str]:
    """Any of these may match. A path or identifier also counts whole, so exact hits lead."""
    terms: list[str] = []
    wholes = identifier_phrases(query)
    short: list[str] = []
    for chunk in query.split():
        run: list[str] = []
        for unspaced, word in _tokens(chunk):
            parts = _bigrams(unspaced) if unspaced else _parts(word)
            run += parts
            if word and len(parts) > 1:
                wholes.append("".join(parts)[:_LONGEST_TERM])
            elif _HASH.fullmatch(word):
                wholes += _hash_phrases(word)
            elif unspaced:
                short += _short_words(unspaced)
        terms += run
        if 1 < len(run) <= _MOST_QUERY_TERMS:
            wholes.append(" ".join(run))
    telling = [term for term in terms if term.casefold() not in _STOP_WORDS]
    phrases = dict.fromkeys(phrase.casefold() for phrase in (telling or terms) + wholes + short)
    return list(phrases)[:_MOST_QUERY_TERMS]


def query_words(query: str) -> list[tuple[str, bool]]:
    """Its first words in order, each with whether it is too common to be searched for."""
    words = (word for piece in pieces(query) for word in terms_of(piece)[0].split())
    return [(word, word in _STOP_WORDS) for word in islice(words, _MOST_QUERY_TERMS)]


def identifier_phrases(query: str) -> list[str]:
    """The phrases that stand for a whole identifier, path or hash of the query."""
    found: list[str] = []
    for chunk in filter(None, re.split(_AROUND_CODE, _plain(query))):
        words = [_parts(word) for _, word in _tokens(chunk)]
        parts = [part for word in words for part in word]
        if not _CODE.search(chunk):
            found += chain.from_iterable(map(_hash_phrases, filter(_HASH.fullmatch, parts)))
        elif len(words) == 1:
            found.append("".join(parts)[:_LONGEST_TERM])
        elif len(parts) <= _MOST_QUERY_TERMS and not _STOP_WORDS.issuperset(parts):  # As "and/or".
            found.append(" ".join(parts))
    return list(dict.fromkeys(phrase.casefold() for phrase in found))


def stems(phrases: Sequence[str]) -> list[str]:
    """The stems of each phrase, in order, with a space between them."""
    return [_stemmed(phrase.casefold()) for phrase in phrases]


class Stemmer:
    """Remembers what it made of each piece of text, as nearly all of them come again."""

    def __init__(self) -> None:
        self._forget()

    def passages(self, texts: Iterable[tuple[str, str]]) -> list[str]:
        """For each speaker and text, the stems of their words and then those of the extra terms.

        A text of several excerpts has a line for the words of each, and then one for the extra
        terms of each. So a phrase may run from one excerpt into the next.
        """
        found = []
        for speaker, text in texts:
            cuts = _indexed_pieces(text)
            pairs = [self._cut(pieces(speaker) + next(cuts)), *filter(any, map(self._cut, cuts))]
            lines = chain(*zip(*pairs, strict=True))
            found.append("\n".join(lines) if len(pairs) > 1 else _joined(lines))
        return found

    def _cut(self, cut: Sequence[str]) -> tuple[str, str]:
        words, extras = self._known
        for piece in filterfalse(words.__contains__, cut):
            own, extra = map(_stemmed, terms_of(piece))
            if extra:  # First, as another thread takes a piece that is in `words` to be done.
                extras[piece] = extra
            words[piece] = own
            self._characters += len(piece)
        if self._characters > _MOST_CHARACTERS_REMEMBERED:
            self._forget()
        return _joined(map(words.get, cut)), _joined(map(extras.get, cut))

    def _forget(self) -> None:
        # Replaced as a pair and never cleared, as they may be in use.
        self._known = dict[str, str](), dict[str, str]()
        self._characters = 0


class Match(NamedTuple):
    """A stretch of a text, and which of a query's stems it has."""

    start: int
    end: int
    stems: frozenset[str]


class Matcher:
    """Finds a query's phrases in texts, in any form that the index takes for the same word."""

    def __init__(self, phrases: Sequence[str]) -> None:
        self._wanted = wanted = frozenset(stems([p for p in phrases if " " not in p])) - {""}
        self._held = lru_cache(_WORDS_REMEMBERED)(
            lambda word: wanted & {*" ".join(stems(terms_of(word))).split()}
        )
        # Stemming every word would take much of a search's time. Snowball changes only a stem's
        # end, so any English word that matches has one of these in it.
        self._clues = {"_", *(each[: max(len(each) - 2, 1)] for each in wanted)}
        self._clues.update(form for each in wanted for form in _irregular_forms().get(each, ()))

    def matches(self, text: str) -> Iterator[Match]:
        """In order. Those of an unspaced script may overlap."""
        at = 0
        for part in slices(text):
            found = self._in_ascii(part) if part.isascii() else self._in_any_script(part)
            yield from (Match(at + start, at + end, some) for start, end, some in sorted(found))
            at += len(part)

    def _in_ascii(self, text: str) -> set[Match]:
        cut, found = f"{_spaced(text)} ", set()
        lower = cut.lower()
        for clue in self._clues:
            end = 0
            while (at := lower.find(clue, end)) >= 0:
                start, end = cut.rfind(" ", 0, at) + 1, cut.index(" ", at)
                if some := self._held(cut[start:end]):
                    found.add(Match(start, end, some))
        return found

    def _in_any_script(self, text: str) -> Iterator[Match]:
        for token in _any_token().finditer(text):
            some = self._held(token[0])
            if some and token[2]:
                yield Match(*token.span(), some)
            for each in some if token[1] else ():
                at = token.start() - 1
                while (at := text.find(each, at + 1, token.end())) >= 0:
                    yield Match(at, at + len(each), frozenset([each]))


def matches(text: str, phrases: Sequence[str]) -> Iterator[Match]:
    """Each word of the text by which it is found for one of a query's phrases, in order."""
    return Matcher(phrases).matches(text)


def _spaced(text: str) -> str:
    """With a space for each character at which it is cut into pieces."""
    return text.encode(errors="replace").translate(_SPACES).decode()


def slices(text: str) -> Iterator[str]:
    """Words take ten times the room of their text, so a long one is cut up a part at a time."""
    start = 0
    while len(text) - start > _SLICE:
        found = (end.match(text, start, start + _SLICE) for end in (_LAST_SPACE, _LAST_BREAK))
        end = next((each.end() for each in found if each), start + _SLICE)
        yield text[start:end]
        start = end
    yield text[start:]


def _tokens(text: str) -> list[tuple[str, str]]:
    """Each is a run of an unspaced script, or else a word."""
    if text.isascii():
        return _ASCII_TOKEN.findall(text)
    return _any_token().findall(_plain(text))


def _plain(text: str) -> str:
    """NFKC takes a vowel of Thai and Lao apart, and leaves an apostrophe that is a letter."""
    text = unicodedata.normalize("NFKC", _UNSEEN.sub("", text)).replace("\u02bc", "'")
    return text.replace("\u0e4d\u0e32", "\u0e33").replace("\u0ecd\u0eb2", "\u0eb3")


@cache
def _any_token() -> re.Pattern[str]:
    """Its first group is a run of an unspaced script, and its second a word."""
    # To `re`, a vowel sign or an accent is no part of a word. Listing them takes a moment.
    every = map(chr, range(0x300, 0x1F000))
    marks = "".join(each for each in every if unicodedata.category(each)[0] == "M")
    letters = f"[^\\W{_UNSPACED}]"
    word = f"{letters}+(?:(?![\\w {_UNSPACED}])(?:[{marks}]|{_UNSEEN.pattern}){letters}*)*"
    return re.compile(f"([{_UNSPACED}]+)|({_NAME_WITH_SIGNS}|{word})")


def _indexed_pieces(text: str) -> Iterator[list[str]]:
    read, room, seen = 0, _CHARACTERS_OF_NEW_WORDS, set[str]()
    for part in excerpts(text):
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
    parts = [word] if _HASH.fullmatch(word) else _HUMP.split(word)
    return [part[:_LONGEST_TERM] for part in parts if part]


def _hash_phrases(word: str) -> list[str]:
    """A long hash also goes by the starts that an index has, and that people quote."""
    starts = [word[:_GIT_START], word[:_LONGEST_START]] if len(word) > _LONGEST_START else []
    return [word[:_LONGEST_TERM], *starts]


def _bigrams(run: str) -> list[str]:
    return [a + b for a, b in pairwise(_CHARACTER.findall(run))] or [run]


def _short_words(run: str) -> list[str]:
    """The characters that may be words on their own. A bare name or term has none."""
    if len(run) > 2 and not _CHINESE_PARTICLES.isdisjoint(run):
        return [each for each in re.findall(_HAN, run) if each not in _CHINESE_PARTICLES]
    return re.findall(_BESIDE_PARTICLE, run)


def _stemmed(terms: str) -> str:
    return _joined(map(stem, terms.split()))


def _joined(stems: Iterable[str | None]) -> str:
    return " ".join(filter(None, stems))


@cache
def _irregular_forms() -> dict[str, list[str]]:
    forms = dict[str, list[str]]()
    for form, stemmed in zip(IRREGULAR, stems(list(IRREGULAR)), strict=True):
        forms.setdefault(stemmed, []).append(form)
    return forms
