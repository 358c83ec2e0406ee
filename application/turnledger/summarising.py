"""Has a summarizer summarise any amount of history, in pieces that fit its window."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from msgspec.structs import replace

from turnledger.model_calls.events import UsageReported
from turnledger.steps import Outside, Steps
from turnledger.stream import Stream
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.compaction import require_text
from turnledger_domain.summaries import Summarizer, Summary, SummaryRequest, pieces
from turnledger_domain.tokens import TokenCounter, estimate_tokens, shorten
from turnledger_domain.values import clean_text
from turnledger_infrastructure.models.summarizers import PROMPT_TOKENS

_SMALLEST_PIECE = 100


def require_summarizer(summarizer: object) -> None:
    if summarizer is not None and not callable(summarizer):
        raise InvalidArgument("A summarizer is a function from a SummaryRequest to text.")


def summarise(
    stream: Stream[Session],
    summarizer: Summarizer,
    request: SummaryRequest,
    window: int | None = None,
    count: TokenCounter = estimate_tokens,
    patterns: Sequence[str] = (),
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
            from turnledger_infrastructure.models.faults import classify

            room = count(replace(piece, previous_summary=None).text) // 2
            if (
                classify(error, patterns).kind not in ("overflow", "bytes")
                or room < _SMALLEST_PIECE
            ):
                raise
            rest = tuple(message for messages in left for message in messages)
            left = pieces(replace(request, messages=rest), room, count)
            continue
        report_usage(stream, "summary", answer)
        summary = _text(answer)
        require_text(request.session_id, summary)
        del left[0]
        if left:
            summary = shorten(summary, 2 * request.budget, count)
    return summary or ""


def report_usage(
    stream: Stream[Session], purpose: Literal["summary", "extraction"], answer: object
) -> None:
    """It is committed at once, since it was paid for whatever becomes of the answer."""
    if isinstance(answer, Summary) and answer.usage:
        reported = UsageReported(purpose, answer.usage, answer.model)
        stream.commit(lambda session: [] if session.is_archived else [reported])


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
