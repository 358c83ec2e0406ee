"""How much a phrase counts in a passage: more for being rare, frequent there, and in few words."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import fsum, log
from typing import NamedTuple, TypeAlias

from turnledger_projections.search.query import Pointer

Candidates: TypeAlias = dict[Pointer, dict[int, float]]

K1 = 1.2
# How much length counts against a passage. FTS5 fixes its own, so candidates are picked with that.
# They are scored with less, as a long message more often says more than repeats itself.
B_TO_PICK, _B_TO_SCORE = 0.75, 0.4


class Totals(NamedTuple):
    """Of the passages among which a phrase is rare or common."""

    passages: int
    stems: int

    @property
    def average(self) -> float:
        return self.stems / self.passages

    def weight(self, holders: int) -> float:
        """Above 0 even for a phrase that most hold, as any may in one short session."""
        return log(1 + (self.passages - holders + 0.5) / (holders + 0.5))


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


class Tally:
    """How often some passages hold each of a query's phrases, which go by their numbers."""

    def __init__(
        self, phrases: Mapping[int, str], passages: Iterable[tuple[Pointer, str, int]]
    ) -> None:
        # A phrase said twice running shares a space with itself, and so counts once.
        spaced = [(number, f" {phrase} ") for number, phrase in phrases.items()]
        self._matches, lengths = list[tuple[Pointer, int, dict[int, int]]](), []
        for pointer, stems, length in passages:
            lengths.append(length)
            count = f" {stems} ".count
            if times := {number: n for number, phrase in spaced if (n := count(phrase))}:
                self._matches.append((pointer, length, times))
        self.totals = Totals(len(lengths), sum(lengths))

    @property
    def holders(self) -> Mapping[int, int]:
        return Counter(number for _, _, times in self._matches for number in times)

    def best(self, most: int, among: Totals, holders: Mapping[int, int]) -> Candidates:
        """Each with its score for each phrase that it holds. Of equals, the newest is kept."""
        weights = {number: among.weight(count) for number, count in holders.items()}
        scored: Candidates = {}
        for pointer, length, times in self._matches:
            half = K1 * (1 - _B_TO_SCORE + _B_TO_SCORE * length / among.average)
            scored[pointer] = {
                number: weights[number] * n / (n + half) for number, n in times.items()
            }
        ranked = sorted(scored, key=lambda at: (fsum(scored[at].values()), at), reverse=True)
        return {pointer: scored[pointer] for pointer in ranked[:most]}

    def score_at(self, place: int, among: Totals, holders: Mapping[int, int]) -> float:
        """The score that takes that place, counting from 1. It is 0 if too few passages match."""
        best = list(self.best(place, among, holders).values())
        return fsum(best[-1].values()) if len(best) == place else 0
