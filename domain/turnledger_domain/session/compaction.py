"""Compaction in two steps, with the summarizer's call between them: plan, then commit."""

from collections.abc import Collection
from itertools import takewhile

import msgspec

from turnledger_domain.blocks import Opaque, Text
from turnledger_domain.errors import Conflict, EmptySummary
from turnledger_domain.events import Event, Source
from turnledger_domain.messages import Message
from turnledger_domain.runs import to_runs
from turnledger_domain.session.events import Compacted
from turnledger_domain.session.live_context import Cut, is_standing, made_stale, protected
from turnledger_domain.session.state import SessionState
from turnledger_domain.summaries import SummaryRequest

_CARRIED = {"carried": True}


class Plan(msgspec.Struct, frozen=True):
    """`older` is everything before the cut, and `covered` the part that is to be replaced."""

    older: frozenset[int]
    covered: frozenset[int]
    erased: frozenset[int]
    request: SummaryRequest


class Carried(msgspec.Struct, frozen=True):
    """Text that code wrote from `sources`. It follows a summary, and no summarizer rewords it."""

    text: str = ""
    sources: tuple[Source, ...] = ()


def plan(session: SessionState, cut: Cut, budget: int) -> Plan | None:
    """None if there is nothing new to summarise."""
    older = list(session.live.values())[: cut.at]
    staying = protected(session) | cut.spared
    covered = [message for message in older if message.version not in staying]
    news = tuple(message for message in covered if message.role not in ("system", "summary"))
    if all(message.role == "context" for message in news):
        return None
    previous = "\n\n".join(written(message) for message in covered if message.role == "summary")
    return Plan(
        frozenset(message.version for message in older),
        frozenset(message.version for message in covered),
        frozenset(message.version for message in covered if message.erased),
        SummaryRequest(session.id, news, previous or None, budget),
    )


def written(summary: Message) -> str:
    """A summary without the text that was carried after it, which is made afresh each time."""
    blocks = (block for block in summary.content if block.shape != _CARRIED)
    return "\n".join(block.text for block in blocks if isinstance(block, Text | Opaque))


def commit(
    session: SessionState, plan: Plan, summary: str, origin: str, carried: Carried
) -> list[Event]:
    """Whatever was appended or pinned since the plan was made stays live."""
    require_text(session.id, summary)
    require_unedited(session, plan)
    replaced = plan.covered - protected(session)
    made_from = carried.sources
    if replaced != plan.covered:
        made_from += (Source.of(*plan.covered - replaced),)
    content = [Text(summary), Text(carried.text, shape=_CARRIED)]
    message = Message("summary", tuple(block for block in content if block.text))
    return [_compacted(session, plan.older, replaced, message, origin, made_from)]


def require_text(session_id: str, summary: str) -> None:
    if not summary.strip():
        raise EmptySummary(
            f"The summarizer returned no text, so session {session_id} was not compacted. "
            "Try again, or leave the summarizer out to use the plain one."
        )


def require_unedited(session: SessionState, plan: Plan) -> None:
    unchanged = {v for v, m in session.live.items() if not m.erased or v in plan.erased}
    is_older = [version in plan.older for version in session.live]
    if not plan.covered <= unchanged or is_older != sorted(is_older, reverse=True):
        raise Conflict(
            f"The context of session {session.id} was edited while its summary was being written. "
            "Call refresh() and compact again."
        )


def adopt_summary(session: SessionState, summary: Message) -> list[Event]:
    """A foreign summary stands for everything before it."""
    older = set(session.live)
    origin = summary.origin or summary.name or "foreign"
    return [_compacted(session, older, older - protected(session), summary, origin)]


def _compacted(
    session: SessionState,
    older: Collection[int],
    replaced: Collection[int],
    summary: Message,
    origin: str,
    made_from: tuple[Source, ...] = (),
) -> Compacted:
    kept = [m for m in session.live.values() if m.version in older and m.version not in replaced]
    recent = [m for m in session.live.values() if m.version not in older]
    # Standing instructions go in front of the summary, where providers take them as such.
    leading = takewhile(lambda message: message.role == "system", recent)
    before = dict.fromkeys(m.version for m in (*kept, *leading) if is_standing(m))
    after = [m.version for m in (*kept, *recent) if m.version not in before]
    minted = session.version + 1
    live = [*before, minted, *after]
    point = session.resume_point(live, session.exchange, made_stale(session, live), minted=minted)
    return Compacted(to_runs(sorted(replaced)), point, summary, origin, made_from)
