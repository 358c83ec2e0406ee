"""A compaction's steps: plan, bridge, summarise, commit."""

from collections.abc import Callable
from functools import partial

from turnledger.idempotency import Receipt
from turnledger.memory import bridging, carrying
from turnledger.memory.extraction import require_extractor
from turnledger.steps import Steps
from turnledger.stream import Stream
from turnledger.summarising import require_summarizer, summarise
from turnledger_domain.events import Event
from turnledger_domain.extractions import Extractor
from turnledger_domain.session import compaction
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.compaction import Carried, Plan
from turnledger_domain.summaries import Summarizer, plain_summary
from turnledger_domain.values import checked_count


def compact(
    stream: Stream[Session],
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
    yield from bridging.extract_before(stream, "compaction", extractor)
    carry = partial(carrying.carried, stream, max(budget, carrying.LEAST_BUDGET))
    if summarizer is None or summarizer is plain_summary:
        return commit(stream, plan, plain_summary(plan.request), "plain", carry)
    summary = yield from summarise(stream, summarizer, plan.request)
    return commit(stream, plan, summary, "summarizer", carry)


def commit(
    stream: Stream[Session], plan: Plan, summary: str, origin: str, carry: Callable[[], Carried]
) -> Receipt:
    """What is carried is read as the commit is decided, so that it is neither stale nor erased."""

    def decide(session: Session) -> list[Event]:
        session.require_unarchived()
        return compaction.commit(session, plan, summary, origin, carry())

    return stream.commit(decide)
