"""Corrects estimates of a request's size by what the provider counted in earlier ones."""

import msgspec
from msgspec.structs import replace

_LEAST, _MOST = 0.5, 4.0
_PRIOR = 100
_MEMORY = 0.7
# Providers add tokens of their own, such as a preamble for tools.
_HIDDEN = 2000
_NOTICEABLE = 20


class Calibration(msgspec.Struct, frozen=True, array_like=True):
    """The last request was estimated at `estimated` tokens and counted at `counted`.

    Only the difference from it is guessed, at the rate at which recent differences were counted.
    That way a fixed overhead is never mistaken for dense text. `stuck` is a count that the
    provider gave for requests of different sizes, and so says nothing about any.
    """

    estimated: int = 0
    counted: int = 0
    estimated_change: int = 0
    counted_change: int = 0
    stuck: int = 0

    @property
    def rate(self) -> float:
        rate = (self.counted_change + _PRIOR) / (self.estimated_change + _PRIOR)
        return min(max(rate, _LEAST), _MOST)

    def corrected(self, estimate: int) -> int:
        tokens = self.counted + (estimate - self.estimated) * self.rate
        if estimate < self.estimated:
            tokens = max(tokens, estimate * min(self.rate, self.counted / self.estimated))
        return round(max(tokens, estimate * _LEAST))

    def observing(self, estimate: int, counted: int) -> "Calibration":
        # A server that truncates in silence counts too few, or the same for every request.
        guessed, actual = estimate - self.estimated, counted - self.counted
        if not actual:
            return Calibration(stuck=counted) if abs(guessed) > _NOTICEABLE else self
        if counted == self.stuck or not estimate / _MOST <= counted <= estimate * _MOST + _HIDDEN:
            # What its errors said still holds, but its earlier low counts were no better.
            return self if self.counted >= self.estimated else Calibration(stuck=self.stuck)
        moved = replace(self, estimated=estimate, counted=counted)
        may_be_overhead = not self.counted and estimate < _HIDDEN
        is_a_jump = abs(actual) > abs(guessed) * _MOST + _PRIOR
        if guessed * actual <= 0 or may_be_overhead or is_a_jump:
            return moved
        return replace(
            moved,
            estimated_change=round(self.estimated_change * _MEMORY) + abs(guessed),
            counted_change=round(self.counted_change * _MEMORY) + abs(actual),
        )

    def within(self, overhead: int) -> "Calibration":
        """If more than that is left unexplained, take the text to be dense, or the count wrong."""
        if self.corrected(0) <= overhead:
            return self
        if self.counted > self.estimated * _MOST:
            return Calibration(stuck=self.stuck)
        return replace(self, estimated_change=self.estimated, counted_change=self.counted)
