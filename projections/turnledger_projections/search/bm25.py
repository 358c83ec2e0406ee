"""How much a phrase counts in a passage: more for being rare, frequent there, and in few words."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from heapq import nlargest
from itertools import chain
from math import fsum, log, sqrt
from typing import Any, NamedTuple, TypeAlias

from turnledger_projections.search.query import QUOTE, Pointer, Wording

Candidates: TypeAlias = dict[Pointer, dict[int, float]]

# How much repeats count for a passage, and length against it. FTS5 fixes its own, so candidates are
# picked with those. They are scored with less of both, as one mention is what most facts get.
K1, B_TO_PICK = 1.2, 0.75
_K1_TO_SCORE, _B_TO_SCORE = 0.9, 0.4
LONG = 100  # Words. Past this a passage is a document, and no longer a remark.
_PAIR = 0.25  # Its two words have counted already.
_ELSEWHERE = 0.5  # For a word that a passage has, but not in its best excerpt.
_READ_BY_EXCERPT = 100  # Those with the rarest words. Other long passages are scored whole.


class Totals(NamedTuple):
    """Of the passages among which a phrase is rare or common."""

    passages: int
    stems: int

    @property
    def average(self) -> float:
        return self.stems / self.passages

    def odds(self, holders: int) -> float:
        """Against a passage holding a phrase."""
        return (self.passages - holders + 0.5) / (holders + 0.5)

    def weight(self, holders: int) -> float:
        """Above 0 even for a phrase that most hold, as any may in one short session."""
        return log(1 + self.odds(holders))


class Sought(NamedTuple):
    """A phrase as an inverted index has it. Only holders of one that `leads` are candidates."""

    phrase: str
    holders: int
    weight: float
    leads: bool


def leading_down_to(score: float, sought: Sequence[Sought]) -> list[Sought]:
    """Have enough phrases lead that a passage which holds none of them must score less.

    A phrase adds less than its weight, however often it is held.
    """
    rest = [each.weight for each in sought if not each.leads]
    return [
        each._replace(leads=each.leads or fsum(w for w in rest if w <= each.weight) > score)
        for each in sought
    ]


def picked(most: int, times: Sequence[Mapping[int, int]], lengths: Mapping[int, int]) -> list[int]:
    """The best positions, given how often each holds each phrase, and how long they all are."""
    among, scores = Totals(len(lengths), sum(lengths.values())), dict[int, float]()
    for held in filter(None, times):
        weight, slope = among.weight(len(held)), K1 * B_TO_PICK / among.average
        for at, n in held.items():
            half = K1 * (1 - B_TO_PICK) + slope * lengths[at]
            scores[at] = scores.get(at, 0) + weight * n / (n + half)
    return nlargest(most, scores, key=lambda at: (scores[at], at))


class _Held(NamedTuple):
    pointer: Pointer
    stems: str
    length: int
    times: dict[int, int]


class Tally:
    """How often some passages hold each of a query's phrases and pairs, by their numbers."""

    def __init__(self, wording: Wording, passages: Iterable[Sequence[Any]]) -> None:
        """Each passage is a row of its stems, its length and the fields of its pointer."""
        # A phrase said twice running shares a space with itself, and so counts once.
        self._phrases = [f" {phrase} " for phrase in wording.phrases]
        self._words = [(n, each) for n, each in enumerate(self._phrases) if each.count(" ") == 2]
        # Text is scanned faster for a bare word than for one that ends with a space.
        phrases = [(n, each, max(each.split(), key=len)) for n, each in enumerate(self._phrases)]
        pairs = [
            (number, f" {pair} ", first, last)
            for number, (pair, first, last) in enumerate(wording.pairs, len(phrases))
        ]
        quote, needed = f" {wording.quote} ", {n for _, *both in wording.pairs for n in both}
        self._held, self._quoting, lengths = list[_Held](), set[Pointer](), []
        for row in passages:
            stems, length = row[0], row[1]
            lengths.append(length)
            count, times = f" {stems} ".replace("\n", " ").count, {}
            for number, phrase, word in phrases:
                if word in stems and (n := count(phrase)):
                    times[number] = n
            if not times:
                continue
            pointer = Pointer._make(row[2:])
            for number, pair, first, last in pairs if len(times) > 1 else ():
                if first in times and last in times and (n := count(pair)):
                    times[number] = n
            if wording.quote and (needed <= times.keys() or wording.identifiers) and count(quote):
                self._quoting.add(pointer)
            self._held.append(_Held(pointer, stems, length, times))
        self.totals = Totals(len(lengths), sum(lengths))
        self._scored: Candidates | None = None

    def best(self, most: int, among: Totals, holders: Mapping[int, int]) -> Candidates:
        """Each with its score for each phrase that it holds. Of equals, the newest is kept.

        Phrases that `holders` lacks, and all pairs, are as rare as they are in these passages.
        """
        if self._scored is None:
            self._scored = self._scores(among, holders) if self._held else {}
        if len(scored := self._scored) <= most:
            return scored
        ranked = sorted((QUOTE in s, fsum(s.values()), at, s) for at, s in scored.items())
        return {pointer: scores for _, _, pointer, scores in ranked[-most:]}

    def score_at(self, place: int, among: Totals, holders: Mapping[int, int]) -> float:
        """The score that takes that place, counting from 1. It is 0 if too few passages match."""
        every = self.best(self.totals.passages, among, holders).values()
        best = nlargest(place, [fsum(scores.values()) for scores in every])
        return best[-1] if len(best) == place else 0

    def _scores(self, among: Totals, holders: Mapping[int, int]) -> Candidates:
        counted = Counter(chain.from_iterable(held.times for held in self._held))
        odds = {number: among.odds(holders.get(number, n)) for number, n in counted.items()}
        usual = {number: log(1 + each) for number, each in odds.items()}
        for pair in usual.keys() - range(len(self._phrases)):
            usual[pair] *= _PAIR
            del odds[pair]
        half = partial(_half, min(among.average, LONG))
        long = (held for held in self._held if "\n" in held.stems)
        promise = [(fsum(map(usual.__getitem__, held.times)), held.pointer) for held in long]
        closely = {pointer.position for _, pointer in nlargest(_READ_BY_EXCERPT, promise)}
        scored: Candidates = {}
        for pointer, stems, length, times in self._held:
            weights = usual
            if length > LONG:
                # A long passage holds a common word by chance, and a rare one still for a reason.
                chance = sqrt(LONG / length)
                weights = {n: log(1 + odds[n] * chance) if n in odds else usual[n] for n in times}
            if pointer.position in closely:
                scored[pointer] = self._by_excerpt(stems, times, weights, half)
            else:
                scored[pointer] = _saturated(times, weights, half(length))
        for pointer in self._quoting:
            scored[pointer][QUOTE] = 0
        return scored

    def _by_excerpt(
        self,
        stems: str,
        times: Mapping[int, int],
        weights: Mapping[int, float],
        half: Callable[[int], float],
    ) -> dict[int, float]:
        """Words count in full in the best excerpt. Phrases count anywhere, as one may span two."""
        words = [(number, word) for number, word in self._words if number in times]
        lines, elsewhere = stems.split("\n"), dict.fromkeys(times, 0.0)
        most, best, at_best = -1.0, dict[int, float](), 0.0
        for own, extra in zip(lines, lines[len(lines) // 2 :], strict=False):
            count = (f" {own} {extra} " if extra else f" {own} ").count
            at, there = half(count(" ") - 1), {}
            for number, word in words:
                if n := count(word):
                    there[number] = score = weights[number] * n / (n + at)
                    if _ELSEWHERE * score > elsewhere[number]:
                        elsewhere[number] = _ELSEWHERE * score
            if (total := fsum(there.values())) > most:
                most, best, at_best = total, there, at
        scores = _saturated(times, weights, at_best)
        for number, _ in words:
            scores[number] = max(best.get(number, 0), elsewhere[number])
        return scores


def _half(average: float, length: int) -> float:
    """How often a text of that length must hold a phrase to get half of its weight."""
    return _K1_TO_SCORE * (1 - _B_TO_SCORE + _B_TO_SCORE * length / average)


def _saturated(
    times: Mapping[int, int], weights: Mapping[int, float], half: float
) -> dict[int, float]:
    return {number: weights[number] * n / (n + half) for number, n in times.items()}
