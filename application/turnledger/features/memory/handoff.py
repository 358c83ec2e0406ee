"""Ends a session and starts the one that carries on from it.

The old session is archived first, with the new one's id in a label. So of two that hand it off one
wins, and after a crash between the two writes, handing off again starts that same session.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

from msgspec.structs import replace

from turnledger.core import sessions
from turnledger.core.aggregates import following
from turnledger.core.commit import Stream
from turnledger.core.compaction import LEAST_CARRIED
from turnledger.core.features import Features
from turnledger.core.scope import Scope
from turnledger.core.turns import start_successor
from turnledger.features.memory import carry
from turnledger.features.memory.carry import Recollection, as_pin, recollect
from turnledger_domain.briefing import Briefing, Line, Quote, as_sources, compose, lines, pinned
from turnledger_domain.errors import SessionArchived, SessionExists, SessionNotFound
from turnledger_domain.events import Event, Source
from turnledger_domain.intake import admit
from turnledger_domain.memory.events import HANDOFF_FROM, HANDOFF_TO, Continued, Passage, TakenOver
from turnledger_domain.memory.notebook import Notebook
from turnledger_domain.messages import Message, unproven
from turnledger_domain.session import appending, compaction, live_context
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import Appended, Created, Injected, Labelled, Pinned, Retitled
from turnledger_domain.session.state import Draft
from turnledger_domain.summaries.plain import without_requests
from turnledger_domain.tokens import TokenCounter, estimate_tokens, shorten
from turnledger_domain.values import checked_id

_LATEST_REQUESTS = 3
_MOST_CALLS, _LONGEST_CALL, _LONGEST_REPLY = 20, 200, 1000


class Terms(NamedTuple):
    """`summary` stands for the `covered` versions. The `moved` ones go on in the new session."""

    budget: int
    pins: bool = True
    summary: str = ""
    covered: frozenset[int] = frozenset()
    moved: frozenset[int] = frozenset()
    count: TokenCounter = estimate_tokens


def brief(
    old: Stream[Session], features: Features, known: Recollection, pins: list[Quote], terms: Terms
) -> tuple[Briefing, list[TakenOver]]:
    """The briefing, and the parts of it that the next handoff could find nowhere else."""
    passages: dict[Passage, list[Quote]] = {
        "call": [*known.taken_over("call"), *_unknown_calls(old)][-_MOST_CALLS:],
        "summary": _summaries(old, terms) or known.taken_over("summary"),
        "reply": _last_reply(old, known, terms),
    }
    # A summary made without a model is mostly the requests again.
    asked = [request.text for request in known.requests]
    told = (q._replace(text=without_requests(q.text, asked)) for q in passages["summary"])
    summary = lines("Summary", [quote for quote in told if quote.text])
    requests = _requests(old, known, pins, terms)
    decisions, others = carry.standing_lines(old, known)
    theirs = max(terms.budget // 3, min(terms.budget // 2, LEAST_CARRIED))
    ranked = [
        *pinned(pins),
        *features.carried(old, "handoff", theirs, terms.count),
        *decisions[:1],
        *lines("Calls that may have run", passages["call"]),
        *requests[-1:],
        *carry.state_lines(known),
        # The guard has set room aside for the summary that it has just had written.
        *(line._replace(claim="first") if terms.summary else line for line in summary),
        *requests[:-1][:_LATEST_REQUESTS],
        *decisions[1:],
        *lines("Notes for this time", known.section("notes")),
        *lines("Load first", known.section("load"), latest_first=False),
        *lines("Last reply", passages["reply"]),
        *requests[:-1][_LATEST_REQUESTS:],
        *others,
        *lines("Work done", known.section("completed")),
        *lines("Key files", known.key_files()),
    ]
    lead = f"[This session carries on from session {old.id.id}, where the whole history is kept.]"
    briefing = compose(lead, ranked, terms.budget, terms.count)
    kept = ((kind, quote) for kind, quotes in passages.items() for quote in quotes)
    return (
        briefing or Briefing(shorten(lead, terms.budget, terms.count)),
        [TakenOver(kind, quote.text, as_sources(quote.places)) for kind, quote in kept],
    )


def _requests(
    old: Stream[Session], known: Recollection, pins: list[Quote], terms: Terms
) -> list[Line]:
    """The latest first, without those that the new session will have anyway."""
    quoted = {place for pin in pins for place in pin.places}
    moved = {old.state.live[version].text for version in terms.moved}
    asked = [q for q in known.requests if q.places[0] not in quoted and q.text not in moved]
    return lines("The user's requests", asked)


def _summaries(old: Stream[Session], terms: Terms) -> list[Quote]:
    live = old.state.live
    if terms.summary and not any(live[version].erased for version in terms.covered):
        return [Quote(terms.summary, tuple((old.id, version) for version in terms.covered))]
    summaries = (m for m in live.values() if m.role == "summary" and not m.erased)
    return [Quote(compaction.written(m), ((old.id, m.version),)) for m in summaries]


def _unknown_calls(old: Stream[Session]) -> list[Quote]:
    calls = (old.state.describe(slot.ref) for slot in old.state.unknown)
    return [
        Quote(shorten(f"{call.name}({call.arguments})", _LONGEST_CALL), ((old.id, call.version),))
        for call in calls
    ]


def _last_reply(old: Stream[Session], known: Recollection, terms: Terms) -> list[Quote]:
    """With no checkpoint to say how things stand, the last reply is the best sign of it."""
    if known.section("state") or terms.moved:
        return []
    replies = [m for m in old.state.live.values() if m.role == "assistant" and m.text.strip()]
    if not replies:
        return known.taken_over("reply")
    last = replies[-1]
    quote = Quote(shorten(last.text, _LONGEST_REPLY), ((old.id, last.version),))
    return [] if last.erased else [quote]


def hand_off(
    old: Stream[Session], features: Features, id: str | None, terms: Terms
) -> Stream[Session]:
    scope = old.scope
    if id is not None and _is_taken(scope, checked_id(id, "session id"), old):
        raise SessionExists(f"Session {id} already exists. Use another id for the handoff.")
    wanted = id or secrets.token_hex(10)

    def close(session: Session) -> list[Event]:
        if session.is_archived:
            return []
        return session.label({HANDOFF_TO: wanted}, (), limited=False) + session.archive(
            f"handed off to {wanted}"
        )

    features.carried(
        old, "handoff", terms.budget, terms.count
    )  # If one fails, nothing is archived.
    old.commit(close, exclusive=True)
    assert old.head is not None
    chosen = successor(old)
    if id and chosen and id != chosen and not _is_taken(scope, chosen, old):
        raise SessionArchived(
            f"Session {old.id.id} was already handed off to {chosen}. Leave out the id to get that "
            "session, and fork it if you need a second."
        )
    # A session that was archived earlier takes no label, so the id follows from its last event.
    id = id or chosen or sha256(old.head.hash).hexdigest()[:20]
    # Made before anything is read, so that it notices an erasure of what it is about to quote.
    new = Stream(scope, scope.stream(id), Session, None)
    old.heed_erasures()
    if not scope.last_version(new.id):
        opening = _opening(old, features, new.state, terms)
        if start_successor(old, new, opening) if terms.moved else new.start(opening):
            return new
    if _is_taken(scope, id, old):
        raise SessionExists(f"Session {id} already exists. Hand off again, with another id.")
    return sessions.load_for(scope, id, old.state.user, confirm=True)


def _is_taken(scope: Scope, id: str, old: Stream[Session]) -> bool:
    """By a session that does not carry on from this one, or that is another user's."""
    if not scope.last_version(scope.stream(id)):
        return False
    try:
        found = sessions.load(scope, id).state
    except SessionNotFound:
        return True
    is_anothers = old.state.user is not None and found.user not in (None, old.state.user)
    return is_anothers or found.labels.get(HANDOFF_FROM) != old.id.id


def successor(stream: Stream[Session]) -> str | None:
    """The id that was chosen when the session was handed off. A fork only inherits the label."""
    state = stream.state
    id = state.labels.get(HANDOFF_TO)
    if not (id and state.is_archived):
        return None
    last = stream.scope.log.reader.at(stream.id, state.set_at(HANDOFF_TO))
    return id if last.stream == stream.id and last.type != "forked" else None


def _opening(old: Stream[Session], features: Features, empty: Session, terms: Terms) -> list[Event]:
    state, known, draft = old.state, recollect(old), Draft(empty)
    live = list(state.live.values())
    staying = [m for m in live if m.version not in terms.moved and not m.erased]
    held = [m for m in staying if m.version in state.pinned and m.role != "system"]
    pins = [Quote(as_pin(m), ((old.id, m.version),)) for m in held]
    pins = [*known.pins, *pins] if terms.pins else []
    notebook = following(old, Notebook).state()
    draft.events += _metadata(old, features.kept_labels)
    instructions = {m.text: m for m in live if live_context.is_standing(m) and not m.erased}
    _copy(old, draft, [m for m in instructions.values() if m.version not in terms.moved])
    briefing, taken_over = brief(old, features, known, pins, terms)
    continued = Continued(
        kept=as_sources(known.places()),
        pinned=as_sources(place for pin in pins for place in pin.places),
        briefing=draft.next_version,
        # When the guard moves the turns, its caller is still in what it takes for one session.
        wrote_back=bool(terms.moved) and old.id in notebook.wrote_back,
    )
    draft.events += [Injected(str(briefing), briefing.sources), continued, *taken_over]
    _copy(old, draft, [m for m in live if m.version in terms.moved])
    for version in state.injected:
        if version != notebook.continued.briefing:
            source = Source.of(version, stream=old.id)
            draft.events.append(Injected(state.known[version].text, (source,)))
    return draft.events


def _metadata(old: Stream[Session], kept: Sequence[str]) -> Iterator[Event]:
    """The title and the labels name the events that set them, so that erasure follows."""
    state = old.state
    ties = {name: state.labels[name] for name in kept if name in state.labels}
    yield Created(state.user, None, ties | {HANDOFF_FROM: old.id.id})
    if state.title is not None:
        yield Retitled(state.title, Source.of(state.titled_at, stream=old.id))
    by_version = defaultdict[int, dict[str, str]](dict)
    for name, value in state.labels.items():
        if name not in (*kept, HANDOFF_FROM, HANDOFF_TO):
            by_version[state.set_at(name)][name] = value
    for version, labels in by_version.items():
        yield Labelled(labels, made_from=Source.of(version, stream=old.id))


def _copy(old: Stream[Session], draft: Draft[Session], messages: Sequence[Message]) -> None:
    """Reasoning is bound to the old context, and usage has been counted there."""
    copies = [replace(unproven(admit(message)), usage=None) for message in messages]
    originals, pins = iter(messages), list[Event]()
    for event in appending.append(draft.state(), copies, lenient=True):
        if isinstance(event, Appended) and not event.delivers:
            version = next(originals).version
            event = replace(event, made_from=Source.of(version, stream=old.id))
            pins += [Pinned(draft.next_version)] if version in old.state.pinned else []
        draft.events.append(event)
    draft.events += pins
