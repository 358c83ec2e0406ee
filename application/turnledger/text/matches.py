"""Where a query's words are in a text, in any form that search takes for the same word."""

import re
from collections import Counter, deque
from itertools import chain
from typing import NamedTuple

from turnledger_projections.search.analyzer import query_phrases, stems

# Scripts written without spaces, in which a match is a part of a run of letters.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\ud7ff"
_WORD = re.compile(f"(?:[^\\W{_UNSPACED}]|[\u0300-\u036f\u064b-\u065f\u0900-\u0dff])+")
_NEAR = 200


class Match(NamedTuple):
    start: int
    end: int
    term: str


def matches(text: str, query: str) -> list[Match]:
    """In order, and with no two that overlap."""
    phrases = query_phrases(query)
    wanted = set(stems(phrases))
    words = {word: query_phrases(word) for word in set(_WORD.findall(text))}
    terms = list(set(chain(*words.values())))
    hits = {term: stem for term, stem in zip(terms, stems(terms), strict=True) if stem in wanted}
    matched = {word: hits[term] for word, its in words.items() for term in its if term in hits}
    found = [Match(*m.span(), matched[m[0]]) for m in _WORD.finditer(text) if m[0] in matched]
    if unspaced := [phrase for phrase in phrases if re.fullmatch(f"[{_UNSPACED}]+", phrase)]:
        end = 0
        for m in re.finditer(f"(?=({'|'.join(unspaced)}))", text):
            if m.end(1) > end:
                found.append(Match(max(m.start(), end), end := m.end(1), m[1]))
    return sorted(found)


def densest(found: list[Match]) -> tuple[int, int]:
    """The most different terms that lie close together, and where the first of them starts."""
    best, near, terms = (0, 0), deque[Match](), Counter[str]()
    for match in found:
        near.append(match)
        terms[match.term] += 1
        while match.start - near[0].start > _NEAR or terms[near[0].term] > 1:
            terms -= Counter([near.popleft().term])
        if len(terms) > best[0]:
            best = len(terms), near[0].start
    return best
