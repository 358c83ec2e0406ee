"""A compaction's steps: plan, let the features prepare, summarise, commit."""

from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from turnledger.core import eraser, telemetry
from turnledger.core.commit import Stream
from turnledger.core.features import Features
from turnledger.core.originals import from_the_log
from turnledger.core.steps import Outside, Steps
from turnledger_domain.briefing import compose
from turnledger_domain.errors import EmptySummary, InvalidArgument
from turnledger_domain.events import Event
from turnledger_domain.extractions import Extractor
from turnledger_domain.folds import Receipt
from turnledger_domain.messages import Message
from turnledger_domain.session import compaction
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.compaction import Carried, Plan, is_blank, require_text
from turnledger_domain.session.events import Appended, ContentErased
from turnledger_domain.summaries import (
    FALLBACK_HEADING,
    Summarizer,
    Summary,
    SummaryRequest,
    pieces,
    plain_summary,
)
from turnledger_domain.tokens import TokenCounter, estimate_tokens, shorten
from turnledger_domain.values import checked_count, clean_text
from turnledger_infrastructure.llm.summarizers import PROMPT_TOKENS

LEAST_CARRIED = 400
"""The least budget for what features carry, however short the summary is to be."""

_SMALLEST_PIECE = 100
_MOST_CUT_OFFS = 3
_RESTORED_TOKENS = 1000
_OPENING = "[The following comes from the session's record, word for word.]"


def require_summarizer(summarizer: object) -> None:
    if summarizer is not None and not callable(summarizer):
        raise InvalidArgument("A summarizer is a function from a SummaryRequest to text.")


def require_extractor(extractor: object) -> None:
    if extractor is not None and not callable(extractor):
        raise InvalidArgument("An extractor is a function from an ExtractionRequest to items.")


def summarise(
    stream: Stream[Session],
    features: Features,
    summarizer: Summarizer,
    request: SummaryRequest,
    window: int | None = None,
    count: TokenCounter = estimate_tokens,
    patterns: Iterable[str] = (),
) -> Steps[str]:
    """Each piece's summary feeds the next. A piece that overflows is halved and tried again.

    So that no half summary is kept, one that was cut off is asked for again.
    A summarizer's own `window` attribute overrides the one given here.
    """
    window = _declared(summarizer, "window") or window
    request, left = _split(replace(request, window=window), summarizer, count)
    summary, cut_offs = request.previous_summary, 0
    while left:
        piece = replace(request, messages=left[0], previous_summary=summary, cut_offs=cut_offs)
        try:
            answer = yield Outside("The summarizer", partial(summarizer, piece))
        except Exception as error:
            # Its many patterns are slow to compile, and every ledger imports this module.
            from turnledger_infrastructure.llm.faults import classify

            room = count(replace(piece, previous_summary=None).text) // 2
            if (
                classify(error, patterns).kind not in ("overflow", "bytes")
                or room < _SMALLEST_PIECE
            ):
                raise
            rest = tuple(message for messages in left for message in messages)
            left = pieces(replace(request, messages=rest), room, count)
            continue
        features.report_usage(stream, "summary", answer)
        if isinstance(answer, Summary) and answer.cut_off:
            if (cut_offs := cut_offs + 1) == _MOST_CUT_OFFS:
                raise _cut_off(request.session_id)
            # The summarizer may just have learned that its model thinks, which takes room.
            again, parts = _split(piece, summarizer, count)
            request, summary = replace(request, budget=again.budget), again.previous_summary
            left[:1] = parts
            continue
        summary, cut_offs = _text(answer), 0
        require_text(request.session_id, summary)
        del left[0]
        if left:
            summary = shorten(summary, 2 * request.budget, count)
    return summary or ""


def _split(
    request: SummaryRequest, summarizer: Summarizer, count: TokenCounter
) -> tuple[SummaryRequest, list[tuple[Message, ...]]]:
    window = request.window or 0
    window -= min(_declared(summarizer, "thinking_tokens"), window // 4)
    if not window or count(request.text) + request.budget + PROMPT_TOKENS <= window:
        return request, [request.messages]
    # Beside a piece there must be room for the prompt, the summary so far and the new one.
    budget = max(min(request.budget, window // 6), 20)
    previous = request.previous_summary and shorten(request.previous_summary, 2 * budget, count)
    request = replace(request, budget=budget, previous_summary=previous)
    room = window - PROMPT_TOKENS - 3 * budget
    return request, pieces(request, max(room, window // 4, _SMALLEST_PIECE), count)


def _cut_off(session_id: str) -> EmptySummary:
    return EmptySummary(
        f"The summary was cut off at its output limit {_MOST_CUT_OFFS} times, so session "
        f"{session_id} was not compacted. Raise the budget or the summarizer's max_tokens."
    )


def _declared(summarizer: object, name: str) -> int:
    """A mock or a proxy has every attribute, so only a number counts."""
    value = getattr(summarizer, name, 0)
    return value if isinstance(value, int) else 0


def _text(answer: object) -> str:
    if answer is not None and not isinstance(answer, str):
        raise InvalidArgument(
            f"The summarizer returned {type(answer).__name__}, not text. Nothing was compacted."
        )
    return clean_text(answer or "")


def compact(
    stream: Stream[Session],
    features: Features,
    summarizer: Summarizer | None,
    keep_turns: int,
    budget: int,
    extractor: Extractor | None,
) -> Steps[Receipt | None]:
    keep_turns = checked_count(keep_turns, "keep_turns")
    budget = checked_count(budget, "budget", least=20)
    require_summarizer(summarizer)
    require_extractor(extractor)
    stream.require_current()
    restore(stream, features, budget)
    plan = stream.state.plan_compaction(keep_turns, budget)
    if plan is None:
        return None
    with telemetry.compaction(stream):
        yield from features.before_compaction(stream, extractor)
        carry = partial(carried, stream, features, max(budget, LEAST_CARRIED))
        if summarizer is None or summarizer is plain_summary:
            return commit(stream, plan, plain_summary(plan.request), "plain", carry)
        plan = from_the_log(stream, features, plan)
        summary = yield from summarise(stream, features, summarizer, plan.request)
        return commit(stream, plan, summary, "summarizer", carry)


def restore(
    stream: Stream[Session],
    features: Features,
    budget: int = _RESTORED_TOKENS,
    beside: int = _RESTORED_TOKENS,
    count: TokenCounter = estimate_tokens,
    *,
    reading: bool = False,
) -> None:
    """Put a plain summary of what survives in place of each erased summary or handoff briefing.

    It is left to whoever next needs the context, so an eraser that is killed leaves none undone.
    """

    def decide(session: Session, version: int) -> list[Event]:
        if session.is_archived or version not in session.live:
            return []
        seen = stream.erasures
        plan = from_the_log(stream, features, compaction.plan_again(session, version, budget))
        kept = carried(stream, features, beside, count)
        if stream.erasures != seen:  # Reading a fold takes in any erasure.
            return decide(stream.state, version)
        if not plan.made_from and not kept.text:
            return []
        summary = stand_in(plan.request, count)
        return compaction.commit_again(session, plan, summary, "restored", kept)

    blank = [version for version, message in stream.state.live.items() if is_blank(message)]
    if not blank or stream.is_past or stream.state.is_archived:
        return
    if stream.folds.get(_Hopeless) == (stream.erasures, blank):
        return
    if reading and all(_reads_as_released(stream, version) for version in blank):
        return
    for version in blank:
        if _can_be_retold(stream, features, version):
            eraser.finish(stream.scope)  # Or text that is about to go would be quoted.
            stream.heed_erasures()
            stream.commit(partial(decide, version=version))
    stream.folds[_Hopeless] = stream.erasures, [v for v in blank if v in stream.state.live]


def _reads_as_released(stream: Stream[Session], version: int) -> bool:
    """Upgrading changes no answer, so a read leaves alone a stream that only 0.1.0 erased from."""
    reader = stream.scope.log.reader
    holder = reader.at(stream.id, version).stream
    head = reader.head(holder)
    events = (event.data for _, event in reader.backward(holder, head)) if head else ()
    last = next((data for data in events if isinstance(data, ContentErased)), None)
    return last is not None and not last.restores


class _Hopeless:
    """The key under which a stream notes what cannot be restored, so that it looks only once."""


def _can_be_retold(stream: Stream[Session], features: Features, version: int) -> bool:
    data = stream.scope.log.reader.at(stream.id, version).data
    if not isinstance(data, Appended):
        return True
    return data.delivers is not None and features.wrote(stream, data.delivers)


def stand_in(request: SummaryRequest, count: TokenCounter) -> str:
    """The plain summary, under a heading that says what it is."""
    left = max(request.budget - count(FALLBACK_HEADING), 20)
    return f"{FALLBACK_HEADING}\n{plain_summary(replace(request, budget=left))}"


def carried(
    stream: Stream[Session], features: Features, budget: int, count: TokenCounter = estimate_tokens
) -> Carried:
    """What the features put beside the summary."""
    lines = features.carried(stream, "compaction", budget * 2 // 3, count)
    text = compose(_OPENING, lines, budget, count)
    return Carried(str(text), text.sources)


def commit(
    stream: Stream[Session], plan: Plan, summary: str, origin: str, carry: Callable[[], Carried]
) -> Receipt:
    """What is carried is read as the commit is decided, so that it is neither stale nor erased."""

    def decide(session: Session) -> list[Event]:
        session.require_unarchived()
        return compaction.commit(session, plan, summary, origin, carry())

    return stream.commit(decide)
