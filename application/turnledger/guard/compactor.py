"""Carries a compaction out for the guard: the hooks, the bridge, the summary and the commit."""

from functools import partial

from msgspec.structs import replace

from turnledger import compacting
from turnledger.guard import choosing
from turnledger.guard.budget import Budget
from turnledger.guard.choosing import Option
from turnledger.guard.settings import Compaction
from turnledger.memory import bridging, carrying, handoff
from turnledger.memory.handoff_briefing import Terms
from turnledger.steps import Outside, Steps
from turnledger.summarising import summarise
from turnledger_domain.errors import Conflict, InvalidArgument
from turnledger_domain.session import compaction
from turnledger_domain.summaries import FALLBACK_HEADING, Summarizer, SummaryRequest, plain_summary
from turnledger_domain.tokens import shorten
from turnledger_infrastructure.logs import log


class Compactor:
    def __init__(self, budget: Budget, caller: object) -> None:
        self._budget, self._settings, self._caller = budget, budget.settings, caller
        self.tried = self._summarizer_failed = False

    def compact(self, under: int, *, needed: bool, to_the_request: bool = False) -> Steps[bool]:
        """Try to bring the request `under` so many tokens. True if it shrank at all."""
        session, settings = self._budget.session, self._settings
        if settings.compaction == "off" or session._compacting:
            return False
        choose = partial(choosing.choose, self._budget, under, needed, to_the_request)
        if (option := choose()) is None:
            return False
        session._stream.require_current()
        self.tried = True
        # A hook or a summarizer may itself call the guard on this session.
        session._compacting = True
        try:
            if settings.before_compaction:
                news = Compaction(self._caller, option.plan.request, self._budget.tokens(), needed)
                yield Outside("before_compaction", partial(settings.before_compaction, news))
            yield from bridging.extract_before(session._stream, "compaction", settings.extractor)
            if settings.before_compaction or settings.extractor:
                option = choose()
            awaited_reply = self._budget.state.exchange.unreplied
            if option is None or not (written := (yield from self._summary(option, needed))):
                return False
            self._commit(option, *written, awaited_reply)
            if settings.after_compaction:
                tokens = self._budget.tokens()
                news = Compaction(self._caller, option.plan.request, tokens, needed, *written)
                yield Outside("after_compaction", partial(settings.after_compaction, news))
        finally:
            session._compacting = False
        return True

    def _summary(self, option: Option, needed: bool) -> Steps[tuple[str, str] | None]:
        """The text and its origin. None if the summarizer failed and the request fits anyway."""
        budget, settings, request = self._budget, self._settings, option.plan.request
        count, summarizer = budget.meter.count, settings.summarizer
        if summarizer is None or summarizer is plain_summary:
            return shorten(plain_summary(request), option.longest, count), "plain"
        if summary := (yield from self._ask(summarizer, request)):
            return shorten(summary, option.longest, count), "summarizer"
        if not needed:
            return None
        left = max(request.budget - count(FALLBACK_HEADING), 20)
        excerpts = plain_summary(replace(request, budget=left))
        return shorten(f"{FALLBACK_HEADING}\n{excerpts}", option.longest, count), "fallback"

    def _ask(self, summarizer: Summarizer, request: SummaryRequest) -> Steps[str | None]:
        """One that has failed is not waited for again during the same call."""
        if self._summarizer_failed:
            return None
        budget, patterns = self._budget, self._settings.overflow_patterns
        stream, window = budget.session._stream, budget.as_estimate(budget.window * 0.9)
        try:
            count = budget.meter.count
            return (yield from summarise(stream, summarizer, request, window, count, patterns))
        except InvalidArgument:
            raise
        except Exception as error:
            self._summarizer_failed = True
            detail = f"The summarizer failed with {type(error).__name__}."
            log.warning("summarizer_failed", session=request.session_id, detail=detail)
            return None

    def _commit(self, option: Option, summary: str, origin: str, awaited_reply: bool) -> None:
        budget, plan = self._budget, option.plan
        stream, count = budget.session._stream, budget.meter.count
        if self._settings.compaction == "handoff":
            self._take_in_others(awaited_reply)
            compaction.require_unedited(stream.state, plan)
            moved = frozenset(stream.state.live) - plan.older | option.spared
            # A briefing is delivered with a user message, so one has to move.
            if any(stream.state.live[version].role == "user" for version in moved):
                room = option.beside + count(summary)
                terms = Terms(room, True, summary, plan.covered, moved, count)
                budget.session._stream = handoff.hand_off(stream, None, terms)
                budget.reasoning_from = 0
                return
        carry = partial(carrying.carried, stream, option.beside, count)
        compacting.commit(stream, plan, summary, origin, carry)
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
