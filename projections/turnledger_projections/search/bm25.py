"""How much a phrase counts in a passage: more for being rare, frequent there, and in few words."""

from math import log
from typing import NamedTuple

K1, B = 1.2, 0.75  # As in FTS5, where they are fixed.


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

    def half_way(self, length: int) -> float:
        """How often a passage of this length must hold a phrase to get half of what it can."""
        return K1 * (1 - B + B * length / self.average)


class Sought(NamedTuple):
    """A phrase as an inverted index has it. Only holders of one that `leads` are candidates."""

    phrase: str
    holders: int
    weight: float
    leads: bool
