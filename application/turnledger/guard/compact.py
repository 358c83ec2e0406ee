"""Chooses a compaction and carries it out: the hooks, the bridge, the summary and the commit."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from turnledger.core import telemetry
from turnledger.core.compaction import LEAST_CARRIED, carried, commit, restore, stand_in, summarise
from turnledger.core.originals import from_the_log
from turnledger.core.steps import Outside, Steps
from turnledger.features.memory import handoff
from turnledger.features.memory.carry import pins_taken_over
from turnledger.features.memory.handoff import Terms
from turnledger.features.model_calls.sizes import PER_MESSAGE
from turnledger.guard.budget import Budget, Compaction
from turnledger_domain.errors import Conflict, EmptySummary, InvalidArgument
from turnledger_domain.events import Event
from turnledger_domain.session import compaction, live_context
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.compaction import Plan
from turnledger_domain.summaries import Summarizer, SummaryRequest, plain_summary
from turnledger_domain.tokens import shorten
from turnledger_infrastructure.formats import arrangement
from turnledger_infrastructure.llm.faults import classify
from turnledger_infrastructure.logs import log

# A compaction that ends just under the threshold would be followed at once by another.
_GOAL = 0.85
_LEAST_GAIN = 0.1
_LARGEST_SUMMARY = 4000
_SMALLEST_SUMMARY = 5


class Option(NamedTuple):
    """`tokens` is the request's size afterwards, and `longest` the most that a summary may take.

    `beside` is the budget for what code writes beside the summary.
    """

    plan: Plan
    spared: frozenset[int]
    tokens: int
    longest: int
    beside: int


def best_option(budget: Budget, under: int, needed: bool, to_the_request: bool) -> Option | None:
    """Keep as much as the settings ask for if that is enough, and else as much as will do."""
    options, now = list(_options(budget, under, to_the_request)), budget.tokens()
    if not options:
        return None
    if options[0].tokens <= under:
        return options[0]
    for most in (under * _GOAL, under, budget.room if needed else 0):
        if enough := [option for option in options if option.tokens <= most < now]:
            return enough[0]
    if needed:
        return options[-1]
    return options[0] if options[0].tokens <= now * (1 - _LEAST_GAIN) else None


def _allowances(budget: Budget, under: int) -> tuple[int, int]:
    """The budgets for a summary, and for what code writes beside it."""
    usual = min(budget.window // 10, under // 4, _LARGEST_SUMMARY)
    wanted = budget.settings.summary_tokens or budget.as_estimate(usual)
    return wanted, max(wanted, min(LEAST_CARRIED, budget.window // 5))


def _options(budget: Budget, under: int, to_the_request: bool) -> Iterator[Option]:
    settings, state, count = budget.settings, budget.state, budget.meter.count
    sizes, estimate = budget.sizes(), budget.estimate()
    wanted, beside = _allowances(budget, under)
    stream = budget.session._stream
    kept = count(carried(stream, budget.session._features, beside, count).text)
    pins = pins_taken_over(stream, count)
    *shallower, deepest = live_context.ever_deeper(state, settings.keep_turns)
    for cut in [deepest] if to_the_request else shallower:
        if not (plan := compaction.plan(state, cut, 0)):
            continue
        freed = sum(sizes[version].tokens for version in plan.covered)
        freed -= PER_MESSAGE + count(arrangement.SUMMARY) + kept
        if settings.compaction == "handoff":
            # A briefing also quotes the user's requests, and names the work done and the files.
            more = max(min(wanted, freed // 3), 0)
            freed, beside = freed - more, kept - pins + more
        allowed = max(min(wanted, freed // 2), 20)
        longest = min(2 * allowed, freed - 1)
        if longest >= _SMALLEST_SUMMARY:
            plan = replace(plan, request=replace(plan.request, budget=allowed))
            after = budget.calibration.corrected(estimate - freed + min(allowed, longest))
            yield Option(plan, cut.spared, after, longest, beside)


class Compactor:
    def __init__(self, budget: Budget, caller: object) -> None:
        self._budget, self._settings, self._caller = budget, budget.settings, caller
        self.tried = self._summarizer_failed = self._was_declined = False

    def restore(self) -> None:
        session, budget = self._budget.session, self._budget
        wanted, beside = _allowances(budget, budget.trigger)
        restore(session._stream, session._features, max(wanted, 20), beside, budget.meter.count)

    def replace_stand_in(self) -> Steps[None]:
        """Have the summarizer read the stretch that a plain summary stands in for."""
        budget, session, summarizer = self._budget, self._budget.session, self._settings.summarizer
        stream, features, count = session._stream, session._features, budget.meter.count
        version = min(stream.state.stand_ins & stream.state.live.keys(), default=None)
        if version is None or summarizer is None or summarizer is plain_summary:
            return
        if self._settings.compaction == "off" or session._compacting:
            return
        stream.require_current()
        if version not in stream.state.stand_ins & stream.state.live.keys():
            return
        wanted, beside = _allowances(budget, budget.trigger)
        plan = compaction.plan_again(stream.state, version, max(wanted, 20))
        plan, awaited_reply = from_the_log(stream, features, plan), stream.state.exchange.unreplied
        if not plan.made_from:
            return
        self.tried = session._compacting = True
        try:
            summary = yield from self._ask(summarizer, plan.request)
        finally:
            session._compacting = False

        def decide(state: Session) -> list[Event]:
            state.require_unarchived()
            text = shorten(summary or "", 2 * plan.request.budget, count)
            kept = carried(stream, features, beside, count)
            return compaction.commit_again(stream.state, plan, text, "summarizer", kept)

        if summary:
            stream.commit(decide)
        self._take_in_others(awaited_reply)
        self.restore()

    def compact(self, under: int, *, needed: bool, to_the_request: bool = False) -> Steps[bool]:
        """Try to bring the request `under` so many tokens. True if it shrank at all."""
        session, settings = self._budget.session, self._settings
        if settings.compaction == "off" or session._compacting:
            return False
        self.restore()
        choose = partial(best_option, self._budget, under, needed, to_the_request)
        if (option := choose()) is None:
            return False
        session._stream.require_current()
        self.tried = True
        # A hook or a summarizer may itself call the guard on this session.
        session._compacting = True
        try:
            with telemetry.compaction(session._stream):
                return (yield from self._replace(option, choose, needed))
        finally:
            session._compacting = False

    def _replace(
        self, first_choice: Option, choose: Callable[[], Option | None], needed: bool
    ) -> Steps[bool]:
        session, settings = self._budget.session, self._settings
        if settings.before_compaction:
            news = Compaction(
                self._caller, first_choice.plan.request, self._budget.tokens(), needed
            )
            yield Outside("before_compaction", partial(settings.before_compaction, news))
        yield from session._features.before_compaction(session._stream, settings.extractor)
        option = choose() if settings.before_compaction or settings.extractor else first_choice
        awaited_reply = self._budget.state.exchange.unreplied
        if option is None:
            return False
        request = option.plan.request
        if settings.summarizer not in (None, plain_summary):
            plan = from_the_log(session._stream, session._features, option.plan)
            option = option._replace(plan=plan)
        if not (written := (yield from self._summary(option, needed, request))):
            return False
        self._commit(option, *written, awaited_reply)
        if settings.after_compaction:
            tokens = self._budget.tokens()
            news = Compaction(self._caller, option.plan.request, tokens, needed, *written)
            yield Outside("after_compaction", partial(settings.after_compaction, news))
        return True

    def _summary(
        self, option: Option, needed: bool, as_shown: SummaryRequest
    ) -> Steps[tuple[str, str] | None]:
        """The text and its origin. None if the summarizer failed and the request fits anyway.

        `as_shown` is the request with its stand-ins, and not the messages that they stand for.
        """
        budget, settings, request = self._budget, self._settings, option.plan.request
        count, summarizer = budget.meter.count, settings.summarizer
        if summarizer is None or summarizer is plain_summary:
            return shorten(plain_summary(request), option.longest, count), "plain"
        summary = yield from self._ask(summarizer, request)
        if not summary and self._was_declined and request != as_shown:
            # One old stretch that the model will not take must not stop every later summary.
            self._summarizer_failed = False
            summary = yield from self._ask(summarizer, as_shown)
        if summary:
            return shorten(summary, option.longest, count), "summarizer"
        if not needed:
            return None
        return shorten(stand_in(request, count), option.longest, count), "fallback"

    def _ask(self, summarizer: Summarizer, request: SummaryRequest) -> Steps[str | None]:
        """One that has failed is not waited for again during the same call."""
        if self._summarizer_failed:
            return None
        budget, patterns = self._budget, self._settings.overflow_patterns
        stream, window = budget.session._stream, budget.as_estimate(budget.window * 0.9)
        try:
            given = summarizer, request, window, budget.meter.count, patterns
            return (yield from summarise(stream, budget.session._features, *given))
        except InvalidArgument:
            raise
        except Exception as error:
            self._summarizer_failed = True
            self._was_declined = isinstance(error, EmptySummary) or classify(error).status == 400
            detail = f"The summarizer failed with {type(error).__name__}."
            log.warning("summarizer_failed", session=request.session_id, detail=detail)
            return None

    def _commit(self, option: Option, summary: str, origin: str, awaited_reply: bool) -> None:
        budget, plan = self._budget, option.plan
        stream, count = budget.session._stream, budget.meter.count
        features = budget.session._features
        # A stand-in stays in the session that has its messages, until they can be summarised.
        if self._settings.compaction == "handoff" and origin != "fallback":
            self._take_in_others(awaited_reply)
            compaction.require_unedited(stream.state, plan)
            moved = frozenset(stream.state.live) - plan.older | option.spared
            # A briefing is delivered with a user message, so one has to move.
            if any(stream.state.live[version].role == "user" for version in moved):
                room = option.beside + count(summary)
                terms = Terms(room, True, summary, plan.covered, moved, count)
                budget.session._stream = handoff.hand_off(stream, features, None, terms)
                budget.reasoning_from = 0
                return
        carry = partial(carried, stream, features, option.beside, count)
        commit(stream, plan, summary, origin, carry)
        self._take_in_others(awaited_reply)

    def _take_in_others(self, awaited_reply: bool) -> None:
        """The model can answer what others appended meanwhile too, unless they have answered."""
        stream = self._budget.session._stream
        seen = stream.behind_since or stream.head
        stream.refresh()
        exchange = stream.state.exchange
        if exchange.open or (awaited_reply and not exchange.unreplied):
            stream.behind_since = seen
            raise Conflict(
                f"Another writer replied in session {stream.id.id} while it was being compacted, "
                "so no request was sent. Call refresh(), read what changed, and decide again."
            )
