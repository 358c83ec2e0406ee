"""Ends a session and starts the one that carries on from it.

The old session is archived first, with the new one's id in a label. So of two that hand it off one
wins, and after a crash between the two writes, handing off again starts that same session.
"""

import secrets
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from msgspec.structs import replace

from turnledger import opening
from turnledger.memory import carrying
from turnledger.memory.composing import Line, compose, lines, pinned
from turnledger.memory.events import Continued
from turnledger.memory.quotes import Briefing, Quote, as_sources
from turnledger.memory.recollection import Recollection, as_pin, recollect
from turnledger.stream import Stream
from turnledger_domain.blocks import Block, Reasoning
from turnledger_domain.errors import SessionExists
from turnledger_domain.events import Event, Source
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_domain.session import appending, compaction, cuts
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.draft import Draft
from turnledger_domain.session.events import Appended, Created, Injected, Pinned
from turnledger_domain.tokens import TokenCounter, estimate_tokens
from turnledger_domain.values import checked_id

HANDOFF_FROM = "turnledger.handoff_from"
HANDOFF_TO = "turnledger.handoff_to"

_LATEST_REQUESTS = 3


class Terms(NamedTuple):
    """`summary` stands for the `covered` versions. The `moved` ones go on in the new session."""

    budget: int
    pins: bool = True
    summary: str = ""
    covered: frozenset[int] = frozenset()
    moved: frozenset[int] = frozenset()
    count: TokenCounter = estimate_tokens


def hand_off(old: Stream[Session], id: str | None, terms: Terms) -> Stream[Session]:
    scope = old.scope
    if id is not None and checked_id(id, "session id") != successor(old) and scope.exists(id):
        raise SessionExists(f"Session {id} already exists. Use another id for the handoff.")
    wanted = id or secrets.token_hex(10)

    def close(session: Session) -> list[Event]:
        if session.is_archived:
            return []
        return session.label({HANDOFF_TO: wanted}, ()) + session.archive(f"handed off to {wanted}")

    old.commit(close, exclusive=True)
    assert old.head is not None
    # A session that was archived earlier takes no label, so the id follows from its last event.
    id = id or successor(old) or sha256(old.head.hash).hexdigest()[:20]
    # Made before anything is read, so that it notices an erasure of what it is about to quote.
    new = Stream(scope, scope.stream(id), Session, None)
    old.heed_erasures()
    if not scope.last_version(new.id) and new.start(_opening(old, new.state, terms)):
        return new
    found = opening.load(scope, id)
    if found.state.labels.get(HANDOFF_FROM) != old.id.id:
        raise SessionExists(f"Session {id} already exists. Hand off again, with another id.")
    return found


def successor(stream: Stream[Session]) -> str | None:
    """The id that was chosen when the session was handed off. A fork only inherits the label."""
    state = stream.state
    id = state.labels.get(HANDOFF_TO)
    if not (id and state.is_archived):
        return None
    last = stream.scope.parts.reader.at(stream.id, state.set_at(HANDOFF_TO))
    return id if last.stream == stream.id and last.type != "forked" else None


def _opening(old: Stream[Session], empty: Session, terms: Terms) -> list[Event]:
    state, known, draft = old.state, recollect(old), Draft(empty)
    live = list(state.live.values())
    staying = [m for m in live if m.version not in terms.moved and not m.erased]
    held = [m for m in staying if m.version in state.pinned and m.role != "system"]
    pins = [Quote(as_pin(m), ((old.id, m.version),)) for m in held]
    pins = [*known.pins, *pins] if terms.pins else []
    labels = {name: value for name, value in state.labels.items() if name != HANDOFF_TO}
    draft.events += [
        Created(state.user, state.title, labels | {HANDOFF_FROM: old.id.id}),
        Continued(as_sources(known.places()), as_sources(p for pin in pins for p in pin.places)),
    ]
    instructions = {m.text: m for m in live if cuts.is_standing(m) and not m.erased}
    _copy(old, draft, [m for m in instructions.values() if m.version not in terms.moved])
    briefing = _briefing(old, known, pins, terms)
    draft.events.append(Injected(str(briefing), briefing.sources))
    _copy(old, draft, [m for m in live if m.version in terms.moved])
    for version in state.injected:
        source = Source.of(version, stream=old.id)
        draft.events.append(Injected(state.known[version].text, (source,)))
    return draft.events


def _copy(old: Stream[Session], draft: Draft, messages: Sequence[Message]) -> None:
    """Reasoning is bound to the old context, and usage has been counted there."""
    copies = [
        replace(m, usage=None, content=tuple(_unbound(block) for block in m.content))
        for m in map(admit, messages)
    ]
    originals, pins = iter(messages), list[Event]()
    for event in appending.append(draft.state(), copies, lenient=True):
        if isinstance(event, Appended) and not event.delivers:
            version = next(originals).version
            event = replace(event, made_from=Source.of(version, stream=old.id))
            pins += [Pinned(draft.next_version)] if version in old.state.pinned else []
        draft.events.append(event)
    draft.events += pins


def _unbound(block: Block) -> Block:
    return Reasoning(block.text) if isinstance(block, Reasoning) else block


def _briefing(
    old: Stream[Session], known: Recollection, pins: list[Quote], terms: Terms
) -> Briefing:
    quoted = {place for pin in pins for place in pin.places}
    moved = {old.state.live[version].text for version in terms.moved}
    asked = [q for q in known.requests if q.places[0] not in quoted and q.text not in moved]
    requests = lines("The user's requests", asked)
    decisions, others = carrying.standing_lines(old, known)
    work_budget = max(terms.budget // 3, min(terms.budget // 2, carrying.LEAST_BUDGET))
    ranked = [
        *pinned(pins),
        *carrying.tied_work(old, work_budget, terms.count),
        *decisions[:1],
        *_unknown_calls(old),
        *requests[-1:],
        *carrying.state_lines(known),
        *_summary(old, terms),
        *requests[:-1][:_LATEST_REQUESTS],
        *decisions[1:],
        *lines("Notes for this time", known.section("notes")),
        *lines("Load first", known.section("load"), latest_first=False),
        *_last_reply(old, known, terms),
        *requests[:-1][_LATEST_REQUESTS:],
        *others,
        *lines("Work done", known.section("completed")),
        *lines("Key files", known.key_files()),
    ]
    lead = f"[This session carries on from session {old.id.id}, where the whole history is kept.]"
    return compose(lead, ranked, terms.budget, terms.count) or Briefing(lead)


def _summary(old: Stream[Session], terms: Terms) -> list[Line]:
    live = old.state.live
    if terms.summary and not any(live[version].erased for version in terms.covered):
        places = tuple((old.id, version) for version in terms.covered)
        return [Line("Summary", Quote(terms.summary, places), claim="first")]
    summaries = (m for m in live.values() if m.role == "summary" and not m.erased)
    return lines(
        "Summary", [Quote(compaction.written(m), ((old.id, m.version),)) for m in summaries]
    )


def _unknown_calls(old: Stream[Session]) -> list[Line]:
    calls = (old.state.describe(slot.ref) for slot in old.state.unknown)
    quotes = [Quote(f"{call.name}({call.arguments})", ((old.id, call.version),)) for call in calls]
    return lines("Calls that may have run", quotes)


def _last_reply(old: Stream[Session], known: Recollection, terms: Terms) -> list[Line]:
    """With no checkpoint to say how things stand, the last reply is the best sign of it."""
    replies = [m for m in old.state.live.values() if m.role == "assistant" and m.text.strip()]
    if known.section("state") or terms.moved or not replies or replies[-1].erased:
        return []
    last = Quote(replies[-1].text, ((old.id, replies[-1].version),))
    return [Line("Last reply", last)]
