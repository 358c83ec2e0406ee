"""What is asked of a search index, and what it answers."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import msgspec

from turnledger_projections.search.analyzer import (
    Matcher,
    identifier_phrases,
    query_phrases,
    query_words,
    stems,
)

QUOTE = -2  # Stands beside the numbers of the phrases that a passage holds, if it holds the quote.
_WORDS_OF_A_SAYING = 4  # So many common words in a row, as in "to be or not", are telling.


class Wording(NamedTuple):
    """A query in stems. Its phrases go by their numbers, and its pairs by the numbers that follow.

    A pair is two telling words in a row, with any common ones between them, and it has the numbers
    of those two. The `quote` is the whole query word for word, or empty if that is just one word.
    """

    phrases: list[str]
    pairs: list[tuple[str, int, int]]
    quote: str
    identifiers: frozenset[int]


def wording_of(text: str, phrases: Sequence[str]) -> Wording:
    numbers = {stem: n for n, stem in enumerate(dict.fromkeys(filter(None, stems(phrases))))}
    asked = query_words(text)
    words = stems([word for word, _ in asked])
    telling = [n for n, (_, common) in enumerate(asked) if not common and words[n] in numbers]
    pairs = dict.fromkeys(
        (" ".join(words[first : last + 1]), numbers[words[first]], numbers[words[last]])
        for first, last in pairwise(telling)
    )
    named = identifier_phrases(text)
    identifiers = numbers.keys() & stems(named)
    if identifiers and named[0].replace(" ", "") == "".join(word for word, _ in asked):
        quote = stems(named[:1])
    elif len(telling) > 1:
        quote = words[telling[0] : telling[-1] + 1]
    else:
        quote = words if len(words) >= _WORDS_OF_A_SAYING else []
    exact = frozenset(numbers[each] for each in identifiers)
    return Wording(list(numbers), list(pairs), " ".join(filter(None, quote)), exact)


class SearchQuery(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """`lineage` limits it to one history: each of its streams, with the last version there.

    `shared` lets other users' shared facts past the `user` filter.
    """

    text: str
    tenant: str
    limit: int
    user: str | None = None
    shared: bool = True
    lineage: Sequence[tuple[str, int]] | None = None
    labels: Mapping[str, str] = {}
    roles: Collection[str] = ()
    since: datetime | None = None
    until: datetime | None = None

    @cached_property
    def phrases(self) -> list[str]:
        return query_phrases(self.text)

    @cached_property
    def wording(self) -> Wording:
        return wording_of(self.text, self.phrases)

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher(self.phrases)

    @property
    def is_filtered(self) -> bool:
        return any((self.user, self.lineage, self.labels, self.roles, self.since, self.until))


class Pointer(NamedTuple):
    """A passage in the log, and what ranking needs to know of it.

    `place` counts the messages of its stream. A fact has none, as it is nobody's neighbour.
    `speaker` has the terms of a name.
    """

    position: int
    stream: str
    version: int
    hash: bytes
    place: int | None
    time: int
    words: int
    speaker: str
    fact: bytes | None
    role: str


class Near(NamedTuple):
    """How near a passage is to a query in meaning, and the number of its nearest excerpt."""

    nearness: float
    excerpt: int
