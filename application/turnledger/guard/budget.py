"""How large one call's request is, and how large it may be."""

import msgspec

from turnledger.guard.meter import Meter, Size
from turnledger.guard.settings import Settings
from turnledger.model_calls.events import LastCall, ModelCalled
from turnledger.model_calls.parameters import Parameters
from turnledger.model_calls.storing import is_unchanged
from turnledger.session import SessionHandle
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.live_context import stale_now

_OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_ALWAYS_USEFUL_OUTPUT = 4096
_LEAST_OUTPUT = 16  # Responses refuses a lower limit.


class ContextSize(msgspec.Struct, frozen=True):
    """`tokens` of input and `reserved` for output, in a `window`. `bytes` is the request's size."""

    tokens: int
    reserved: int
    window: int
    bytes: int

    @property
    def share(self) -> float:
        """How much of the window is taken. The guard compacts when this passes its threshold."""
        return (self.tokens + self.reserved) / self.window


class Budget:
    """An `estimate` is the meter's own figure, and `tokens` is one that has been corrected.

    `windows` has the smaller windows that providers' errors have stated, by format and model.
    `fixed` has the estimate of each parameter that the model reads.
    """

    def __init__(
        self,
        settings: Settings,
        meter: Meter,
        windows: dict[tuple[str, str], int],
        session: SessionHandle,
        format: str,
        params: Parameters,
    ) -> None:
        self.settings, self.meter, self.session = settings, meter, session
        self.format, self.params = format, params
        self._windows, self._model = windows, params.recorded.get("model")
        self.fixed = meter.parameters(params.recorded)
        self._fixed_bytes = len(msgspec.json.encode(params.recorded))
        self.reasoning_from = self._reasoning_from(session.state(LastCall).attempt)
        self._sized: tuple[object, dict[int, Size]] = None, {}
        self.recalibrate()

    def _reasoning_from(self, last: ModelCalled) -> int:
        """Anthropic binds thinking to the tools and the system text that it was made under.

        Older models instead need a tool loop's thinking, so inside one the provider decides.
        """
        newest = next(reversed(self.state.live.values()), None)
        if self.format == last.format == "anthropic" and not (newest and newest.result):
            given = self.params.recorded
            for name in {"tools", "system"} & {*given, *last.stored}:
                if not is_unchanged(last, name, given.get(name)):
                    return self.state.version
        return last.reasoning_from

    def recalibrate(self) -> None:
        reported = self.session.state(LastCall).calibration(self.format, self._model)
        self.calibration = reported.within(self.window // 3)

    @property
    def state(self) -> Session:
        return self.session._stream.state

    def sizes(self) -> dict[int, Size]:
        """Each live message's size. Fitting asks many times between one edit and the next."""
        moment = self.state, self.state.version, self.reasoning_from
        if self._sized[0] != moment:
            self._sized = moment, self._measured(self.state)
        return self._sized[1]

    def _measured(self, state: Session) -> dict[int, Size]:
        stale = stale_now(state) if self.format == "anthropic" else ()
        return {
            version: self.meter.message(
                message,
                state.salts[version],
                self.format,
                reasoning=version >= self.reasoning_from and version not in stale,
            )
            for version, message in state.live.items()
        }

    def estimate(self) -> int:
        return sum(self.fixed.values()) + sum(size.tokens for size in self.sizes().values())

    def tokens(self) -> int:
        return self.calibration.corrected(self.estimate())

    def as_estimate(self, tokens: float) -> int:
        return int(tokens / self.calibration.rate)

    def bytes(self) -> int:
        return self._fixed_bytes + sum(size.bytes for size in self.sizes().values())

    def size(self) -> ContextSize:
        return ContextSize(self.tokens(), self.reserved, self.window, self.bytes())

    @property
    def window(self) -> int:
        return self._windows.get((self.format, str(self._model)), self.settings.window)

    def learn_window(self, stated: int | None) -> None:
        if stated and stated < self.window:
            self._windows[self.format, str(self._model)] = stated

    @property
    def output(self) -> int:
        """The output limit that the request asks for, or 0."""
        return self._output()[1]

    @property
    def reserved(self) -> int:
        """Output gets half the window at most. Beyond that, it is its limit that gives way."""
        return min(self.output, self.window // 2)

    @property
    def room(self) -> int:
        """The most tokens of input that fit."""
        return self.window - (self.reserved or self.window // 20)

    @property
    def trigger(self) -> int:
        """The most tokens of input that call for no compaction."""
        threshold = self.settings.threshold
        trigger = max(threshold * self.window - self.reserved, threshold * self.room / 2)
        return min(int(trigger), self.room)

    @property
    def ceiling(self) -> int:
        """The most tokens of input that leave room for any reply worth paying for."""
        return self.window - self._least_output()

    def spare(self) -> int:
        """The room for output, less a margin for the error in the input's figure."""
        free = self.window - self.tokens()
        return max(free - self.tokens() // 10, free // 2)

    def lower_output(self, left: int) -> bool:
        """Ask for only the output that is `left` room for, if that is still of use."""
        name, asked = self._output()
        if not max(min(asked // 2, _ALWAYS_USEFUL_OUTPUT), self._least_output()) <= left < asked:
            return False
        self.params.set(name, left)
        return True

    def fit_output(self) -> None:
        """Once the input is as small as it will get, the output has to make do with the rest."""
        name, asked = self._output()
        if asked > self.window - self.tokens():
            self.params.set(name, max(self.spare(), self._least_output()))

    def halve_greedy_output(self) -> bool:
        """An output limit that takes most of the window is the likeliest cause of an overflow."""
        return self.output > self.window * 2 // 3 and self.lower_output(self.window // 2)

    def _least_output(self) -> int:
        thinking = self.params.recorded.get("thinking")
        thought = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
        least = _LEAST_OUTPUT + (thought if isinstance(thought, int) else 0)
        return min(least, self.output or 1)

    def _output(self) -> tuple[str, int]:
        asked = ((name, self.params.recorded.get(name)) for name in _OUTPUT_LIMITS)
        return next(((name, n) for name, n in asked if type(n) is int and n > 0), ("", 0))
