"""Chooses where to cut, has the summary written, and runs the hooks."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from turnledger import compacting
from turnledger.guard.budget import Budget
from turnledger.guard.meter import PER_MESSAGE
from turnledger.guard.settings import Compaction
from turnledger.steps import Outside, Steps
from turnledger.summarising import summarise
from turnledger_domain.errors import Conflict, InvalidArgument
from turnledger_domain.session import compaction, cuts
from turnledger_domain.session.compaction import Plan
from turnledger_domain.summaries import FALLBACK_HEADING, plain_summary
from turnledger_domain.tokens import shorten
from turnledger_infrastructure.formats import notices
from turnledger_infrastructure.logs import log

# A compaction that ends just under the threshold would be followed at once by another.
_GOAL = 0.85
_LEAST_GAIN = 0.1
_LARGEST_SUMMARY = 4000
_SMALLEST_SUMMARY = 5


class _Option(NamedTuple):
    """`tokens` is the request's size afterwards, and `longest` the most that a summary may take."""

    plan: Plan
    tokens: int
    longest: int


class Compactor:
    def __init__(self, budget: Budget, caller: object) -> None:
        self._budget, self._settings, self._caller = budget, budget.settings, caller
        self.tried = False

    def compact(self, under: int, *, needed: bool, to_the_request: bool = False) -> Steps[bool]:
        """Try to bring the request `under` so many tokens. True if it shrank at all."""
        session, settings = self._budget.session, self._settings
        if settings.compaction == "off" or session._compacting:
            return False
        choose = partial(self._choose, under, needed, to_the_request)
        if (option := choose()) is None:
            return False
        compacting.require_current(session._stream)
        self.tried, news = True, Compaction(self._caller, option.plan.request, 0, needed)
        # A hook or a summarizer may itself call the guard on this session.
        session._compacting = True
        try:
            if settings.before_compaction:
                news = replace(news, tokens=self._budget.tokens())
                yield Outside("before_compaction", partial(settings.before_compaction, news))
                option = choose()
            if option is None or not (written := (yield from self._summary(option, needed))):
                return False
            self._commit(option.plan, *written)
            if settings.after_compaction:
                tokens = self._budget.tokens()
                news = Compaction(self._caller, option.plan.request, tokens, needed, *written)
                yield Outside("after_compaction", partial(settings.after_compaction, news))
        finally:
            session._compacting = False
        return True

    def _choose(self, under: int, needed: bool, to_the_request: bool) -> _Option | None:
        """Keep as much as the settings ask for if that is enough, and else as much as will do."""
        options = list(self._options(under, to_the_request))
        if not options:
            return None
        if options[0].tokens <= under:
            return options[0]
        for most in (under * _GOAL, under, self._budget.room if needed else 0):
            if enough := [o for o in options if o.tokens <= most < self._budget.tokens()]:
                return enough[0]
        if needed:
            return options[-1]
        return (
            options[0] if options[0].tokens <= self._budget.tokens() * (1 - _LEAST_GAIN) else None
        )

    def _options(self, under: int, to_the_request: bool) -> Iterator[_Option]:
        budget, state = self._budget, self._budget.state
        sizes, estimate = budget.sizes(), budget.estimate()
        usual = min(budget.window // 10, under // 4, _LARGEST_SUMMARY)
        wanted = self._settings.summary_tokens or budget.as_estimate(usual)
        framing = PER_MESSAGE + budget.meter.count(notices.SUMMARY)
        *shallower, deepest = cuts.ever_deeper(state, self._settings.keep_turns)
        for cut in [deepest] if to_the_request else shallower:
            if plan := compaction.plan(state, cut, 0):
                freed = sum(sizes[version].tokens for version in plan.covered) - framing
                allowed = max(min(wanted, freed // 2), 20)
                longest = min(2 * allowed, freed - 1)
                if longest >= _SMALLEST_SUMMARY:
                    plan = replace(plan, request=replace(plan.request, budget=allowed))
                    after = estimate - freed + min(allowed, longest)
                    yield _Option(plan, budget.calibration.corrected(after), longest)

    def _summary(self, option: _Option, needed: bool) -> Steps[tuple[str, str] | None]:
        """The text and its origin. None if the summarizer failed and the request fits anyway."""
        budget, settings, request = self._budget, self._settings, option.plan.request
        count, summarizer = budget.meter.count, settings.summarizer
        if summarizer is None or summarizer is plain_summary:
            return shorten(plain_summary(request), option.longest, count), "plain"
        window = budget.as_estimate(budget.window * 0.9)
        try:
            summary = yield from summarise(
                budget.session._stream,
                summarizer,
                request,
                window,
                count,
                settings.overflow_patterns,
            )
        except InvalidArgument:
            raise
        except Exception as error:
            detail = f"The summarizer failed with {type(error).__name__}."
            log.warning("summarizer_failed", session=request.session_id, detail=detail)
            if not needed:
                return None
            left = max(request.budget - count(FALLBACK_HEADING), 20)
            excerpts = plain_summary(replace(request, budget=left))
            return shorten(f"{FALLBACK_HEADING}\n{excerpts}", option.longest, count), "fallback"
        return shorten(summary, option.longest, count), "summarizer"

    def _commit(self, plan: Plan, summary: str, origin: str) -> None:
        stream = self._budget.session._stream
        awaited_reply = stream.state.exchange.unreplied
        compacting.commit(stream, plan, summary, origin)
        if not stream.behind_since:
            return
        # Others appended meanwhile. The model can answer that too, unless they have answered.
        exchange = stream.state.exchange
        if exchange.open or (awaited_reply and not exchange.unreplied):
            raise Conflict(
                f"Another writer replied in session {stream.id.id} while it was being compacted, "
                "so no request was sent. Call refresh(), read what changed, and decide again."
            )
        stream.refresh()
