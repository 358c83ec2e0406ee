"""A compaction's steps: plan, summarise, commit."""

from turnledger.idempotency import Receipt
from turnledger.steps import Steps
from turnledger.stream import Stream
from turnledger.summarising import AnySummarizer, require_summarizer, summarise
from turnledger_domain.events import Event
from turnledger_domain.session import compaction
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.compaction import Carried, Plan
from turnledger_domain.summaries import plain_summary
from turnledger_domain.values import checked_count


def compact(
    stream: Stream[Session], summarizer: AnySummarizer | None, keep_turns: int, budget: int
) -> Steps[Receipt | None]:
    keep_turns = checked_count(keep_turns, "keep_turns")
    budget = checked_count(budget, "budget", least=20)
    require_summarizer(summarizer)
    require_current(stream)
    plan = stream.state.plan_compaction(keep_turns, budget)
    if plan is None:
        return None
    if summarizer is None or summarizer is plain_summary:
        return commit(stream, plan, plain_summary(plan.request), "plain")
    summary = yield from summarise(stream, summarizer, plan.request)
    return commit(stream, plan, summary, "summarizer")


def require_current(stream: Stream[Session]) -> None:
    """Meet any conflict before paying for a model call."""
    stream.commit(lambda _: [], exclusive=True)


def commit(stream: Stream[Session], plan: Plan, summary: str, origin: str) -> Receipt:
    def decide(session: Session) -> list[Event]:
        session.require_unarchived()
        return compaction.commit(session, plan, summary, origin, Carried())

    return stream.commit(decide)
