"""A compaction's two steps. A sync or an async driver calls the summarizer between them."""

from inspect import iscoroutine

from turnledger.idempotency import Receipt
from turnledger.stream import Stream
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.compaction import Plan
from turnledger_domain.summaries import plain_summary
from turnledger_domain.values import checked_count


def plan(stream: Stream[Session], summarizer: object, keep_turns: int, budget: int) -> Plan | None:
    keep_turns = checked_count(keep_turns, "keep_turns")
    budget = checked_count(budget, "budget", least=20)
    if summarizer is not None and not callable(summarizer):
        raise InvalidArgument("A summarizer is a function from a SummaryRequest to text.")
    stream.commit(lambda _: [], exclusive=True)  # Meet any conflict before paying for a summary.
    return stream.state.plan_compaction(keep_turns, budget)


def commit(stream: Stream[Session], plan: Plan, summarizer: object, summary: object) -> Receipt:
    if iscoroutine(summary):
        summary.close()
    if summary is not None and not isinstance(summary, str):
        raise InvalidArgument(
            f"The summarizer returned {type(summary).__name__}, not text. Nothing was compacted."
        )
    text = admit(Message.user(summary or "")).text
    origin = "plain" if summarizer in (None, plain_summary) else "summarizer"
    return stream.commit(lambda session: session.compact(plan, text, origin))
