"""Compaction in two steps, with the summarizer's call between them: plan, then commit."""

from collections.abc import Collection
from itertools import takewhile

import msgspec

from turnledger_domain.blocks import Text
from turnledger_domain.errors import Conflict, EmptySummary
from turnledger_domain.events import Event
from turnledger_domain.exchange import pair
from turnledger_domain.messages import Message
from turnledger_domain.runs import to_runs
from turnledger_domain.session.events import Compacted
from turnledger_domain.session.live_context import made_stale
from turnledger_domain.session.state import SessionState
from turnledger_domain.summaries import SummaryRequest


class Plan(msgspec.Struct, frozen=True):
    """`older` is everything before the cut, and `covered` the part that is to be replaced."""

    older: frozenset[int]
    covered: frozenset[int]
    erased: frozenset[int]
    request: SummaryRequest


def plan(session: SessionState, keep_turns: int, budget: int) -> Plan | None:
    """None if there is nothing new to summarise. A turn that lacks its reply is always kept."""
    messages = list(session.live.values())
    starts = _turn_starts(messages)
    if session.exchange.unreplied or session.exchange.open:
        keep_turns = max(keep_turns, 1)
    if keep_turns > len(starts):
        return None
    older = messages[: starts[-keep_turns]] if keep_turns else messages
    protected = _protected(session)
    covered = [message for message in older if message.version not in protected]
    news = tuple(message for message in covered if message.role not in ("system", "summary"))
    if all(message.role == "context" for message in news):
        return None
    previous = "\n\n".join(message.text for message in covered if message.role == "summary")
    return Plan(
        frozenset(message.version for message in older),
        frozenset(message.version for message in covered),
        frozenset(message.version for message in covered if message.erased),
        SummaryRequest(session.id, news, previous or None, budget),
    )


def commit(session: SessionState, plan: Plan, summary: str, origin: str) -> list[Event]:
    """Whatever was appended or pinned since the plan was made stays live."""
    if not summary.strip():
        raise EmptySummary(
            f"The summarizer returned no text, so session {session.id} was not compacted. "
            "Try again, or leave the summarizer out to use the plain one."
        )
    unchanged = {v for v, m in session.live.items() if not m.erased or v in plan.erased}
    if not plan.covered <= unchanged or not _is_prefix(session, plan.older):
        raise Conflict(
            f"The context of session {session.id} was edited while its summary was being written. "
            "Call refresh() and compact again."
        )
    replaced = plan.covered - _protected(session)
    return [_compacted(session, plan.older, replaced, Message("summary", (Text(summary),)), origin)]


def adopt_summary(session: SessionState, summary: Message) -> list[Event]:
    """A foreign summary stands for everything before it."""
    older = set(session.live)
    origin = summary.origin or summary.name or "foreign"
    return [_compacted(session, older, older - _protected(session), summary, origin)]


def _compacted(
    session: SessionState,
    older: Collection[int],
    replaced: Collection[int],
    summary: Message,
    origin: str,
) -> Compacted:
    kept = [m for m in session.live.values() if m.version in older and m.version not in replaced]
    recent = [m for m in session.live.values() if m.version not in older]
    # System messages stay in front of the summary, where providers take them as instructions.
    leading = list(takewhile(lambda message: message.role == "system", recent))
    before = [m for m in kept if m.role == "system"] + leading
    after = [m for m in kept if m.role != "system"] + recent[len(leading) :]
    minted = session.version + 1
    live = [*(m.version for m in before), minted, *(m.version for m in after)]
    point = session.resume_point(live, session.exchange, made_stale(session, live), minted=minted)
    return Compacted(to_runs(sorted(replaced)), point, summary, origin)


def _is_prefix(session: SessionState, older: Collection[int]) -> bool:
    flags = [version in older for version in session.live]
    return flags == sorted(flags, reverse=True)


def _turn_starts(messages: list[Message]) -> list[int]:
    """A turn starts at its user message, or at the system and context messages just before it."""
    starts = []
    for index, message in enumerate(messages):
        if message.role == "user":
            while index and messages[index - 1].role in ("system", "context"):
                index -= 1
            starts.append(index)
    return starts


def _protected(session: SessionState) -> set[int]:
    """Pins, with their exchange or context; open calls; the last copy of each system message."""
    messages = list(session.live.values())
    versions = session.pinned | {slot.ref[0] for slot in session.exchange.open}
    for members in pair(messages).exchanges:
        exchange = {messages[index].version for index in members}
        if not exchange.isdisjoint(versions):
            versions |= exchange
    for index, message in enumerate(messages):
        if message.role == "context" and message.version in session.pinned:
            while messages[index].role == "context" and index + 1 < len(messages):
                index += 1
            if messages[index].role == "user":
                versions.add(messages[index].version)
    for index in range(len(messages) - 1, 0, -1):
        before, message = messages[index - 1 : index + 1]
        in_turn = before.role == "context" and message.role in ("user", "context")
        if in_turn and message.version in versions:
            versions.add(before.version)
    systems = {m.text: m.version for m in messages if m.role == "system"}
    return versions | set(systems.values())
