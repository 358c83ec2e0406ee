"""How much a phrase counts in a passage: more for being rare, frequent there, and in few words."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from heapq import nlargest
from itertools import chain
from math import fsum, log, sqrt
from typing import NamedTuple, TypeAlias

from turnledger_projections.search.query import QUOTE, Pointer, Wording

Candidates: TypeAlias = dict[Pointer, dict[int, float]]
_Excerpt: TypeAlias = tuple[int, dict[int, int]]

# How much repeats count for a passage, and length against it. FTS5 fixes its own, so candidates are
# picked with those. They are scored with less of both, as one mention is what most facts get.
K1, B_TO_PICK = 1.2, 0.75
_K1_TO_SCORE, _B_TO_SCORE = 0.9, 0.4
LONG = 100  # Words. Past this a passage is a document, and no longer a remark.
_PAIR = 0.25  # Its two words have counted already.
_ELSEWHERE = 0.5  # For a word that a passage has, but not in its best excerpt.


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


class Tally:
    """How often some passages hold each of a query's phrases and pairs, by their numbers."""

    def __init__(self, wording: Wording, passages: Iterable[tuple[Pointer, str, int]]) -> None:
        # A phrase said twice running shares a space with itself, and so counts once.
        phrases = [(number, f" {phrase} ") for number, phrase in enumerate(wording.phrases)]
        pairs = [
            (number, f" {pair} ", first, last)
            for number, (pair, first, last) in enumerate(wording.pairs, len(phrases))
        ]
        words = {number: phrase for number, phrase in phrases if phrase.count(" ") == 2}
        quote, self._phrases = wording.quote and f" {wording.quote} ", len(phrases)
        self._matches = list[tuple[Pointer, int, dict[int, int], Sequence[_Excerpt]]]()
        self._quoting, lengths = set[int](), []
        for pointer, stems, length in passages:
            lengths.append(length)
            count = f" {stems} ".replace("\n", " ").count
            if not (times := {number: n for number, phrase in phrases if (n := count(phrase))}):
                continue
            for number, pair, first, last in pairs:
                if first in times and last in times and (n := count(pair)):
                    times[number] = n
            if quote and count(quote):
                self._quoting.add(pointer.position)
            excerpts = _excerpts(stems, words, times) if "\n" in stems else ()
            self._matches.append((pointer, length, times, excerpts))
        self.totals = Totals(len(lengths), sum(lengths))
        self._scored: Candidates | None = None

    def best(self, most: int, among: Totals, holders: Mapping[int, int]) -> Candidates:
        """Each with its score for each phrase that it holds. Of equals, the newest is kept.

        Phrases that `holders` lacks, and all pairs, are as rare as they are in these passages.
        """
        if self._scored is None:
            self._scored = self._scores(among, holders)
        if len(scored := self._scored) <= most:
            return scored
        ranked = sorted((QUOTE in s, fsum(s.values()), at) for at, s in scored.items())
        return {pointer: scored[pointer] for _, _, pointer in ranked[-most:]}

    def score_at(self, place: int, among: Totals, holders: Mapping[int, int]) -> float:
        """The score that takes that place, counting from 1. It is 0 if too few passages match."""
        every = self.best(self.totals.passages, among, holders).values()
        best = nlargest(place, [fsum(scores.values()) for scores in every])
        return best[-1] if len(best) == place else 0

    def _scores(self, among: Totals, holders: Mapping[int, int]) -> Candidates:
        if not self._matches:
            return {}
        counted = Counter(chain.from_iterable(match[2] for match in self._matches))
        odds = {number: among.odds(holders.get(number, n)) for number, n in counted.items()}
        usual = {
            number: log(1 + each) * (1 if number < self._phrases else _PAIR)
            for number, each in odds.items()
        }
        flat = _K1_TO_SCORE * (1 - _B_TO_SCORE)
        slope = _K1_TO_SCORE * _B_TO_SCORE / min(among.average, LONG)
        scored: Candidates = {}
        for pointer, length, times, excerpts in self._matches:
            weights = usual
            if length > LONG:
                # A long passage holds a common word by chance, and a rare one still for a reason.
                chance = sqrt(LONG / length)
                weights = {
                    number: log(1 + odds[number] * chance)
                    if number < self._phrases
                    else usual[number]
                    for number in times
                }
            if not excerpts:
                half = flat + slope * length
                scores = {number: weights[number] * n / (n + half) for number, n in times.items()}
            else:
                most, best, scores = -1.0, dict[int, float](), {}
                for size, some in excerpts:
                    own = flat + slope * size
                    found = {number: weights[number] * n / (n + own) for number, n in some.items()}
                    if (total := sum(found.values())) > most:
                        most, best, half = total, found, own
                    for number, score in found.items():
                        if score * _ELSEWHERE > scores.get(number, 0):
                            scores[number] = score * _ELSEWHERE
                for number, n in times.items():
                    if number not in scores:  # It has several words, so it may span two excerpts.
                        scores[number] = weights[number] * n / (n + half)
                    elif number in best and best[number] > scores[number]:
                        scores[number] = best[number]
            if pointer.position in self._quoting:
                scores[QUOTE] = 0
            scored[pointer] = scores
        return scored


def _excerpts(stems: str, words: Mapping[int, str], held: Iterable[int]) -> list[_Excerpt]:
    """The length of each excerpt that has any of the words, and how often it has each."""
    lines, found = stems.split("\n"), []
    sought = [(number, words[number]) for number in held if number in words]
    for own, extra in zip(lines, lines[len(lines) // 2 :], strict=False):
        count = (f" {own} {extra} " if extra else f" {own} ").count
        if times := {number: n for number, word in sought if (n := count(word))}:
            found.append((count(" ") - 1, times))
    return found
