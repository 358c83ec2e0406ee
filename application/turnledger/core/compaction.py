"""A compaction's steps: plan, let the features prepare, summarise, commit."""

from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from turnledger.core.commit import Stream
from turnledger.core.features import Features
from turnledger.core.steps import Outside, Steps
from turnledger_domain.briefing import compose
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Event
from turnledger_domain.extractions import Extractor
from turnledger_domain.folds import Receipt
from turnledger_domain.session import compaction
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.compaction import Carried, Plan, require_text
from turnledger_domain.summaries import Summarizer, SummaryRequest, pieces, plain_summary
from turnledger_domain.tokens import TokenCounter, estimate_tokens, shorten
from turnledger_domain.values import checked_count, clean_text
from turnledger_infrastructure.llm.summarizers import PROMPT_TOKENS

LEAST_CARRIED = 400
"""The least budget for what features carry, however short the summary is to be."""

_SMALLEST_PIECE = 100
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

    A summarizer's own `window` attribute overrides the one given here.
    """
    window = _declared(summarizer, "window") or window
    request = replace(request, window=window)
    if window:
        window -= min(_declared(summarizer, "thinking_tokens"), window // 4)
    left, summary = [request.messages], request.previous_summary
    if window and count(request.text) + request.budget + PROMPT_TOKENS > window:
        # Beside a piece there must be room for the prompt, the summary so far and the new one.
        request = replace(request, budget=max(min(request.budget, window // 6), 20))
        room = window - PROMPT_TOKENS - 3 * request.budget
        left = pieces(request, max(room, window // 4, _SMALLEST_PIECE), count)
        summary = summary and shorten(summary, 2 * request.budget, count)
    while left:
        piece = replace(request, messages=left[0], previous_summary=summary)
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
        summary = _text(answer)
        require_text(request.session_id, summary)
        del left[0]
        if left:
            summary = shorten(summary, 2 * request.budget, count)
    return summary or ""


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
    plan = stream.state.plan_compaction(keep_turns, budget)
    if plan is None:
        return None
    yield from features.before_compaction(stream, extractor)
    carry = partial(carried, stream, features, max(budget, LEAST_CARRIED))
    if summarizer is None or summarizer is plain_summary:
        return commit(stream, plan, plain_summary(plan.request), "plain", carry)
    summary = yield from summarise(stream, features, summarizer, plan.request)
    return commit(stream, plan, summary, "summarizer", carry)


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
