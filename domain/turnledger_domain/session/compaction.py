"""Compaction in two steps, with the summarizer's call between them: plan, then commit."""

from collections.abc import Collection, Sequence
from itertools import takewhile

import msgspec

from turnledger_domain.blocks import Opaque, Text
from turnledger_domain.errors import Conflict, EmptySummary
from turnledger_domain.events import Event, Source
from turnledger_domain.messages import Message
from turnledger_domain.runs import to_runs
from turnledger_domain.session.events import ERASED_TEXT, STAND_INS, Compacted
from turnledger_domain.session.live_context import Cut, is_standing, made_stale, protected
from turnledger_domain.session.state import SessionState
from turnledger_domain.summaries import SummaryRequest

_CARRIED = {"carried": True}


class Plan(msgspec.Struct, frozen=True):
    """`older` is everything before the cut, and `covered` the part that is to be replaced.

    `made_from` is what the request quotes besides, having read it back from the log.
    """

    older: frozenset[int]
    covered: frozenset[int]
    erased: frozenset[int]
    request: SummaryRequest
    made_from: tuple[Source, ...] = ()


class Carried(msgspec.Struct, frozen=True):
    """Text that code wrote from `sources`. It follows a summary, and no summarizer rewords it."""

    text: str = ""
    sources: tuple[Source, ...] = ()


def plan(session: SessionState, cut: Cut, budget: int) -> Plan | None:
    """None if there is nothing new to summarise."""
    older = list(session.live.values())[: cut.at]
    staying = protected(session) | cut.spared
    covered = [message for message in older if message.version not in staying]
    request = request_for(session.id, covered, budget)
    if all(message.role == "context" for message in request.messages):
        return None
    return Plan(
        frozenset(message.version for message in older),
        frozenset(message.version for message in covered),
        frozenset(message.version for message in covered if message.erased),
        request,
    )


def plan_again(session: SessionState, version: int, budget: int) -> Plan:
    """A plan to replace one summary or briefing where it stands."""
    message, only = session.live[version], frozenset([version])
    erased = only if message.erased else frozenset()
    return Plan(only, only, erased, request_for(session.id, [message], budget))


def request_for(session_id: str, covered: Sequence[Message], budget: int) -> SummaryRequest:
    news = tuple(message for message in covered if message.role not in ("system", "summary"))
    previous = "\n\n".join(written(message) for message in covered if message.role == "summary")
    return SummaryRequest(session_id, news, previous or None, budget)


def is_blank(message: Message) -> bool:
    """A summary or a context that was erased, perhaps while it was still being held."""
    if message.role == "context":
        return message.text == ERASED_TEXT
    return message.erased and message.role == "summary"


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
    made_from = plan.made_from + carried.sources
    if replaced != plan.covered:
        made_from += (Source.of(*plan.covered - replaced),)
    message = _message(summary, carried)
    return [_compacted(session, plan.older, replaced, message, origin, made_from)]


def commit_again(
    session: SessionState, plan: Plan, summary: str, origin: str, carried: Carried
) -> list[Event]:
    """Nothing, if what was to be replaced has been erased or has left since the plan was made."""
    (version,), minted = plan.covered, session.version + 1
    if version not in session.live or session.live[version].erased != bool(plan.erased):
        return []
    live = [minted if each == version else each for each in session.live]
    point = session.resume_point(live, session.exchange, made_stale(session, live), minted=minted)
    if version in session.pinned:
        point = msgspec.structs.replace(point, pinned=(*point.pinned, (minted, minted)))
    made_from = plan.made_from + carried.sources
    return [Compacted(to_runs([version]), point, _message(summary, carried), origin, made_from)]


def _message(summary: str, carried: Carried) -> Message:
    content = [Text(summary), Text(carried.text, shape=_CARRIED)]
    return Message("summary", tuple(block for block in content if block.text))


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
    origin = "foreign" if origin in STAND_INS else origin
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
