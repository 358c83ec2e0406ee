"""Rewrites, retractions and clips: the live context changes, and the history stays."""

from collections.abc import Collection, Mapping, Sequence
from itertools import dropwhile, pairwise

import msgspec

from turnledger_domain.blocks import Block
from turnledger_domain.errors import InvalidArgument, InvalidMessage
from turnledger_domain.events import Event, Source
from turnledger_domain.exchange import pair
from turnledger_domain.messages import Message
from turnledger_domain.runs import to_runs
from turnledger_domain.session import appending
from turnledger_domain.session.events import Appended, Clipped, Placed, Retracted, Rewritten
from turnledger_domain.session.live_context import exchange_after, made_stale, with_reasoning
from turnledger_domain.session.state import Draft, SessionState


class Edited(msgspec.Struct, frozen=True):
    """A message for a rewrite to add, and the recorded one that it was made from, if any."""

    message: Message
    made_from: Source | None = None


def rewrite(session: SessionState, wanted: Sequence[int | Edited], reason: str) -> list[Event]:
    """A number in `wanted` keeps the live message with that version."""
    if session.exchange.open:
        raise appending.held(session)
    draft, live = Draft(session), []
    for item in wanted:
        if isinstance(item, int):
            require_live(session, item)
            live.append(item)
            continue
        if item.message.role == "summary":
            raise InvalidMessage(appending.NO_SUMMARIES)
        if error := appending.check_call_ids(item.message, taken=set()):
            raise error
        live.append(draft.next_version)
        draft.events.append(Appended(item.message, staged=True, made_from=item.made_from))
    if len(set(live)) < len(live):
        raise InvalidMessage("A rewrite cannot keep the same message twice.")
    if live == list(session.live):
        return []
    staged = draft.state()
    before = _breaks(list(session.live.values()))
    for broken, cause in _breaks([staged.known[version] for version in live]).items():
        if broken not in before:
            raise InvalidMessage(cause)
    point = staged.resume_point(live, exchange_after(staged, live), made_stale(staged, live))
    return [*draft.events, Rewritten(to_runs(sorted(set(session.live) - set(live))), point, reason)]


def _breaks(messages: list[Message]) -> dict[tuple[int, str], str]:
    """Where the list breaks the rules. A rewrite may keep what was adopted, but add nothing."""
    pairing, breaks = pair(messages), {}
    cut = "A rewrite cannot cut a tool exchange: {}. Keep or drop the exchange whole."
    for caller, index in pairing.unanswered:
        call = messages[caller].tool_calls[index]
        cause = f"call {call.id!r} would have no result"
        breaks[messages[caller].version, f"call {index}"] = cut.format(cause)
    for stray in (messages[index] for index in pairing.strays):
        if stray.result and stray.result.outcome != "late":
            cause = f"the result for {stray.result.call_id!r} would have no call"
            breaks[stray.version, "stray"] = cut.format(cause)
    for members in pairing.exchanges:
        for inside in (messages[i] for a, b in pairwise(members) for i in range(a + 1, b)):
            if inside.role != "tool":
                cause = f"a {inside.role} message would stand between a call and its result"
                breaks[inside.version, "inside"] = cut.format(cause)
    for message, following in pairwise([*messages, Message("system")]):
        if message.role == "context" and following.role not in ("context", "user"):
            breaks[message.version, "lone"] = appending.LONE_CONTEXT
    return breaks


def retract(session: SessionState, versions: Collection[int], reason: str) -> list[Event]:
    for version in versions:
        if not 0 < version <= session.version:
            raise InvalidArgument(f"Session {session.id} has no version {version}.")
    removed = session.live.keys() & versions
    if not removed:
        return []
    live = [version for version in session.live if version not in removed]
    exchange, stale = exchange_after(session, live), made_stale(session, live)
    # A resume point is as large as what stays, so it pays only when as much goes.
    point = session.resume_point(live, exchange, stale) if len(removed) >= len(live) else None
    return [Retracted(to_runs(sorted(removed)), exchange, to_runs(stale), point, reason)]


def place(session: SessionState, live: Sequence[int], reason: str) -> list[Event]:
    """Unlike a rewrite, this is only as large as what follows the first change of order."""
    if len(set(live)) < len(live):
        raise InvalidMessage("The live context cannot hold the same message twice.")
    removed, in_order = session.live.keys() - set(live), 0
    for version in session.live:
        in_order += in_order < len(live) and version == live[in_order]
    if in_order == len(live):
        return retract(session, removed, reason)
    exchange, stale = exchange_after(session, live), to_runs(made_stale(session, live))
    return [Placed(to_runs(live[in_order:]), exchange, to_runs(sorted(removed)), stale, reason)]


def clip(session: SessionState, shortened: Mapping[int, tuple[Block, ...]]) -> list[Event]:
    """Show other content for live messages. Results stay results, so exchanges stay whole."""
    for version in shortened:
        require_live(session, version)
    after = dropwhile(lambda version: version not in shortened, session.live)
    stale = to_runs(v for v in with_reasoning(session, after) if v not in session.stale)
    return [
        Clipped(version, () if index else stale, content)
        for index, (version, content) in enumerate(shortened.items())
    ]


def require_live(session: SessionState, version: int) -> None:
    if version not in session.live:
        raise InvalidArgument(
            f"Version {version} is not a live message of session {session.id}. "
            "Take the version from a message in context()."
        )
