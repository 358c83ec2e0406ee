"""Where a query's words are in a text, in any form that search takes for the same word."""

from collections import Counter, deque
from typing import NamedTuple

from turnledger_projections.search import analyzer

_NEAR = 200


class Match(NamedTuple):
    start: int
    end: int
    term: frozenset[str]


def matches(text: str, query: str) -> list[Match]:
    """In order. Pairs of unspaced characters overlap, so each starts where the last one ended."""
    found, at = [], 0
    for start, end, term in analyzer.matches(text, analyzer.query_phrases(query)):
        if end > at:
            found.append(Match(max(start, at), end, term))
            at = end
    return found


def densest(found: list[Match]) -> tuple[int, int]:
    """The most different terms that lie close together, and where the first of them starts."""
    best, near, terms = (0, 0), deque[Match](), Counter[frozenset[str]]()
    for match in found:
        near.append(match)
        terms[match.term] += 1
        while match.start - near[0].start > _NEAR or terms[near[0].term] > 1:
            terms -= Counter([near.popleft().term])
        if len(terms) > best[0]:
            best = len(terms), near[0].start
    return best
