"""Lays out the chart of context size. Positions are percentages, so it fits any width."""

from collections.abc import Callable, Sequence
from itertools import groupby
from math import ceil, floor, log10
from typing import TypeVar

from turnledger import ContextPoint, ModelCall
from turnledger.web.html import input_tokens

T = TypeVar("T")

_MOST_STEPS, _MOST_MARKS = 500, 100


class Chart:
    width = 96
    """The last version stops short of the edge, so that the size which it leaves is drawn too."""

    def __init__(self, span: range, sizes: list[ContextPoint], calls: list[ModelCall]) -> None:
        self.first, self.last, self.sizes, self.calls = span[0], span[-1], sizes, calls
        attempts = [call for call in calls if call.number and call.outcome != "erased"]
        self.attempts = len(attempts)
        self.dots = self._thinned(
            attempts, _MOST_MARKS, lambda call: (call.outcome != "replied", self.tokens(call))
        )
        edits = [size for size in sizes if size.change not in (None, "message")]
        self.edits = self._thinned(edits, _MOST_MARKS, lambda size: size.change != "clip")
        if edits and edits[-1] not in self.edits:
            self.edits.append(edits[-1])
        self.peak = max(size.tokens for size in sizes)
        highest = max([self.peak, *map(self.tokens, attempts)])
        limits = [(c.version, c.threshold_tokens) for c in attempts if c.threshold_tokens]
        self.threshold = limits[-1][1] if limits else None
        # A threshold far above the session would flatten it, so that one is only named.
        self._limits = limits if limits and min(n for _, n in limits) <= 10 * highest else []
        self.ticks = _ticks(max([highest, *(tokens for _, tokens in self._limits)]))

    @staticmethod
    def tokens(call: ModelCall) -> int:
        """The provider's count of the input, or else the guard's."""
        return (call.usage and input_tokens(call.usage)) or call.tokens or 0

    def x(self, version: int) -> float:
        return round(self.width * (version - self.first) / max(self.last - self.first, 1), 2)

    def y(self, tokens: int) -> float:
        return round(100 - 100 * tokens / self.ticks[-1], 2)

    @property
    def line(self) -> str:
        # Both the peaks and the troughs are kept, or thinning would hide the compactions.
        peaks = self._thinned(self.sizes, _MOST_STEPS, lambda size: size.tokens)
        troughs = self._thinned(self.sizes, _MOST_STEPS, lambda size: -size.tokens)
        kept = {(s.version, s.tokens) for s in (self.sizes[0], *peaks, *troughs, self.sizes[-1])}
        return self._steps(sorted(kept))

    @property
    def threshold_line(self) -> str:
        changes = [next(same) for _, same in groupby(self._limits, key=lambda limit: limit[1])]
        return self._steps(changes) if changes else ""

    def _steps(self, levels: Sequence[tuple[int, int]]) -> str:
        moves = "".join(f"H{self.x(version)}V{self.y(tokens)}" for version, tokens in levels[1:])
        return f"M0,{self.y(levels[0][1])}{moves}H100"

    def _thinned(
        self, items: list[T], most: int, weight: Callable[[T], int | tuple[int, int]]
    ) -> list[T]:
        """If there are too many to draw, the weightiest of each stretch."""
        if len(items) <= most:
            return items
        size = ceil(len(items) / most)
        return [max(items[at : at + size], key=weight) for at in range(0, len(items), size)]


def _ticks(highest: int) -> list[int]:
    """Round numbers from 0 to a little above the highest."""
    least = max(highest * 1.05 / 5, 1)
    unit = 10 ** floor(log10(least))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
    return [step * n for n in range(max(ceil(highest * 1.05 / step), 1) + 1)]
