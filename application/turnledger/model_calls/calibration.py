"""Corrects estimates of a request's size by what the provider counted in earlier ones."""

import msgspec

_LEAST, _MOST = 0.5, 4.0
_PRIOR = 100
_MEMORY = 0.7
# Providers add tokens of their own, such as a preamble for tools.
_HIDDEN = 2000


class Calibration(msgspec.Struct, frozen=True, array_like=True):
    """The last request was estimated at `estimated` tokens and counted at `counted`.

    Only the difference from it is guessed, at the rate at which recent differences were counted.
    That way a fixed overhead is never mistaken for dense text.
    """

    estimated: int = 0
    counted: int = 0
    estimated_change: int = 0
    counted_change: int = 0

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
        # A server that truncates in silence counts too few, and one that ran tools too many.
        if not estimate / _MOST <= counted <= estimate * _MOST + _HIDDEN:
            return Calibration()
        changes = estimate - self.estimated, counted - self.counted
        if changes[0] * changes[1] <= 0 or (not self.counted and estimate < _HIDDEN):
            return msgspec.structs.replace(self, estimated=estimate, counted=counted)
        return Calibration(
            estimate,
            counted,
            round(self.estimated_change * _MEMORY) + abs(changes[0]),
            round(self.counted_change * _MEMORY) + abs(changes[1]),
        )
