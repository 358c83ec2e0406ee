"""The synchronous driver of a compaction: plan, call the summarizer, commit."""

from inspect import iscoroutine

from turnledger.idempotency import Receipt
from turnledger.stream import Stream
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.summaries import Summarizer, plain_summary
from turnledger_domain.values import checked_count


def compact(
    stream: Stream[Session], summarizer: Summarizer | None, keep_turns: int, budget: int
) -> Receipt | None:
    keep_turns = checked_count(keep_turns, "keep_turns")
    budget = checked_count(budget, "budget", least=20)
    if summarizer is not None and not callable(summarizer):
        raise InvalidArgument("A summarizer is a function from a SummaryRequest to text.")
    stream.commit(lambda _: [], exclusive=True)  # Meet any conflict before paying for a summary.
    plan = stream.state.plan_compaction(keep_turns, budget)
    if plan is None:
        return None
    summary = _text((summarizer or plain_summary)(plan.request))
    origin = "summarizer" if summarizer not in (None, plain_summary) else "plain"
    return stream.commit(lambda session: session.compact(plan, summary, origin))


def _text(summary: object) -> str:
    if iscoroutine(summary):
        summary.close()
    if summary is not None and not isinstance(summary, str):
        raise InvalidArgument(
            f"The summarizer returned {type(summary).__name__}, not text. Nothing was compacted."
        )
    return admit(Message.user(summary or "")).text
