"""The guard's settings, and how large one call's request is and may be."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from inspect import iscoroutinefunction
from typing import Any, Literal, TypeAlias, get_args

import msgspec

from turnledger.api.session import SessionHandle
from turnledger.core.aggregates import following
from turnledger.features.model_calls.parameters import Parameters, is_unchanged
from turnledger.features.model_calls.sizes import Meter, Size, still_read
from turnledger.guard.precedent import precedent_of
from turnledger_domain.blocks import ToolCall
from turnledger_domain.errors import ContextOverflow, InvalidArgument
from turnledger_domain.extractions import Extractor
from turnledger_domain.model_calls.events import LastCall, ModelCalled
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.live_context import stale_now
from turnledger_domain.summaries import Summarizer, SummaryRequest
from turnledger_domain.tokens import TokenCounter, estimate_tokens
from turnledger_domain.values import checked_choices, checked_count, checked_id, checked_list

Mode: TypeAlias = Literal["summarize", "handoff", "off"]

_OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_ALWAYS_USEFUL_OUTPUT = 4096
_LEAST_OUTPUT = 16  # Responses refuses a lower limit.

_NAMED_PARTS = 4


class Compaction(msgspec.Struct, frozen=True):
    """What a hook is told. `session` is the handle that the guard was given.

    `tokens` is the size of the request, which is `needed` to shrink if it does not fit as it is.
    Afterwards there is also the `summary`, and its `origin`: summarizer, plain or fallback.
    """

    session: Any
    request: SummaryRequest
    tokens: int
    needed: bool
    summary: str | None = None
    origin: str | None = None


Hook: TypeAlias = Callable[[Compaction], object]


@dataclass(frozen=True, eq=False, repr=False)
class GuardSettings:
    """The arguments of `ContextGuard`, whose docstring explains each."""

    window: int
    _: KW_ONLY
    summarizer: Summarizer | None = None
    extractor: Extractor | None = None
    compaction: Mode = "summarize"
    threshold: float = 0.8
    keep_turns: int = 4
    min_gap: int = 2
    summary_tokens: int | None = None
    max_result_tokens: int | None = None
    max_bytes: int = 30_000_000
    max_image_bytes: int = 5 * 2**20
    max_images: int = 100
    max_attempts: int = 6
    count_tokens: TokenCounter = estimate_tokens
    overflow_patterns: Iterable[str] = ()
    fetch_tool: str | None = None
    needs_approval: Callable[[ToolCall], object] | None = None
    before_compaction: Hook | None = None
    after_compaction: Hook | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "overflow_patterns", tuple(checked_list(self.overflow_patterns)))
        least = {"window": 100, "keep_turns": 0, "min_gap": 0, "max_bytes": 1000}
        least |= {"max_image_bytes": 0, "max_images": 0, "max_attempts": 1}
        for name, optional in (("summary_tokens", 20), ("max_result_tokens", 100)):
            if getattr(self, name) is not None:
                least[name] = optional
        for name, smallest in least.items():
            checked_count(getattr(self, name), name, least=smallest)
        checked_choices([self.compaction], "compaction mode", get_args(Mode))
        if type(self.threshold) not in (int, float) or not 0 < self.threshold <= 1:
            raise InvalidArgument(
                f"threshold is a share of the window, such as 0.8, not {self.threshold!r}."
            )
        hooks = ("needs_approval", "before_compaction", "after_compaction")
        for name in ("summarizer", "extractor", "count_tokens", *hooks):
            value = getattr(self, name)
            if not callable(value) and (value is not None or name == "count_tokens"):
                raise InvalidArgument(f"{name} must be a function, not {type(value).__name__}.")
        if iscoroutinefunction(self.needs_approval):
            raise InvalidArgument("needs_approval is a plain function of the call, never async.")
        if self.fetch_tool is not None:
            checked_id(self.fetch_tool, "fetch_tool")
        for pattern in self.overflow_patterns:
            try:
                re.compile(pattern)
            except (re.error, TypeError) as error:
                raise InvalidArgument(
                    f"{pattern!r} is not a regular expression: {error}."
                ) from None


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
        settings: GuardSettings,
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
        reported = self.last_call.calibration(self.format, self._model)
        if not reported.counted and (recorded := self.recorded):
            reported = recorded.calibration
        self.calibration = reported.within(self.window // 3)

    @property
    def recorded(self) -> ModelCalled | None:
        """In a replay, the attempt that the next one stands for."""
        precedent = precedent_of(self.session)
        due = precedent.due() if precedent else None
        is_alike = due and (due.format, due.params.get("model")) == (self.format, self._model)
        return due if is_alike else None

    @property
    def last_call(self) -> LastCall:
        """For its figures. An attempt looks for erasures again before it sends any text."""
        return following(self.session._stream, LastCall).as_read()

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
        read = still_read(self.format, state)
        return {
            version: self.meter.message(
                message,
                state.salts[version],
                self.format,
                reasoning=version >= self.reasoning_from and version not in stale,
            )
            if version in read
            else Size()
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
        given, then = self.settings.window, self.recorded
        if then and then.window and (then.window_given or then.window) == given:
            return then.window
        return self._stated().get((self.format, str(self._model)), given)

    def learn_window(self, stated: int | None) -> None:
        if stated and stated < self.window:
            self._stated()[self.format, str(self._model)] = stated

    def _stated(self) -> dict[tuple[str, str], int]:
        precedent = precedent_of(self.session)
        return precedent.windows if precedent else self._windows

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


def overflow(budget: Budget, why: str, among: Collection[int] | None = None) -> ContextOverflow:
    """An error that names the largest parts of the request, or of those messages in it."""
    parts = Counter({f"the {name} parameter": size for name, size in budget.fixed.items()})
    for version, size in budget.sizes().items():
        if among is None or version in among:
            parts[_part(budget, version, size)] += size.tokens
    rate = budget.calibration.rate
    named = [f"{name} ({round(n * rate):,})" for name, n in parts.most_common(_NAMED_PARTS)]
    return ContextOverflow(
        f"The request of session {budget.session.id} {why}. It takes about {budget.tokens():,} "
        f"tokens and {budget.bytes():,} bytes, with {budget.output:,} more tokens asked for "
        f"output, in a window of {budget.window:,}. The largest parts, in tokens: "
        f"{', '.join(named)}. {' '.join(_advice(budget, parts))}"
    )


def _advice(budget: Budget, parts: Counter[str]) -> Iterator[str]:
    if budget.settings.compaction == "off":
        yield "Compaction is off: call compact()."
    yield "Shorten, unpin or retract what is largest, or use a model with a larger window."
    if parts["smaller system messages"] > budget.window // 4:
        yield "Every distinct system message stays, unless it is made with turn_only=True."
    if not budget.calibration.counted and budget.window < budget.tokens() < 2 * budget.window:
        yield "If this model counts fewer tokens, give the guard its tokenizer as count_tokens."


def _part(budget: Budget, version: int, size: Size) -> str:
    role = budget.state.live[version].role
    pinned = "pinned " if version in budget.state.pinned else ""
    if size.tokens > budget.window // 10:
        return f"the {pinned}{role} message at version {version}"
    return f"smaller {pinned}{role} messages"
