"""Ends a session and starts the one that carries on from it.

The old session is archived first, with the new one's id in a label. So of two that hand it off one
wins, and after a crash between the two writes, handing off again starts that same session.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256

from msgspec.structs import replace

from turnledger import opening
from turnledger.extension_handles import following
from turnledger.memory.events import HANDOFF_FROM, HANDOFF_TO, Continued
from turnledger.memory.handoff_briefing import Terms, brief
from turnledger.memory.notebook import Notebook
from turnledger.memory.quotes import Quote, as_sources
from turnledger.memory.recollection import as_pin, recollect
from turnledger.model_calls.requests import unproven
from turnledger.scope import Scope
from turnledger.stream import Stream
from turnledger_domain.errors import SessionArchived, SessionExists, SessionNotFound
from turnledger_domain.events import Event, Source
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_domain.session import appending, cuts
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.draft import Draft
from turnledger_domain.session.events import Appended, Created, Injected, Labelled, Pinned, Retitled
from turnledger_domain.values import checked_id

# Their values are ids that no erasure removes, so erasing a predecessor need not untie a session.
_TIES = ("turnledger.work", "turnledger.task")


def hand_off(old: Stream[Session], id: str | None, terms: Terms) -> Stream[Session]:
    scope = old.scope
    if id is not None and _is_taken(scope, checked_id(id, "session id"), old):
        raise SessionExists(f"Session {id} already exists. Use another id for the handoff.")
    wanted = id or secrets.token_hex(10)

    def close(session: Session) -> list[Event]:
        if session.is_archived:
            return []
        return session.label({HANDOFF_TO: wanted}, ()) + session.archive(f"handed off to {wanted}")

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
    if not scope.last_version(new.id) and new.start(_opening(old, new.state, terms)):
        return new
    if _is_taken(scope, id, old):
        raise SessionExists(f"Session {id} already exists. Hand off again, with another id.")
    return opening.load_for(scope, id, old.state.user)


def _is_taken(scope: Scope, id: str, old: Stream[Session]) -> bool:
    """By a session that does not carry on from this one, or that is another user's."""
    if not scope.last_version(scope.stream(id)):
        return False
    try:
        found = opening.load(scope, id).state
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
    last = stream.scope.parts.reader.at(stream.id, state.set_at(HANDOFF_TO))
    return id if last.stream == stream.id and last.type != "forked" else None


def _opening(old: Stream[Session], empty: Session, terms: Terms) -> list[Event]:
    state, known, draft = old.state, recollect(old), Draft(empty)
    live = list(state.live.values())
    staying = [m for m in live if m.version not in terms.moved and not m.erased]
    held = [m for m in staying if m.version in state.pinned and m.role != "system"]
    pins = [Quote(as_pin(m), ((old.id, m.version),)) for m in held]
    pins = [*known.pins, *pins] if terms.pins else []
    notebook = following(old, Notebook).state()
    draft.events += _metadata(old)
    instructions = {m.text: m for m in live if cuts.is_standing(m) and not m.erased}
    _copy(old, draft, [m for m in instructions.values() if m.version not in terms.moved])
    briefing, taken_over = brief(old, known, pins, terms)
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


def _metadata(old: Stream[Session]) -> Iterator[Event]:
    """The title and the labels name the events that set them, so that erasure follows."""
    state = old.state
    ties = {name: state.labels[name] for name in _TIES if name in state.labels}
    yield Created(state.user, None, ties | {HANDOFF_FROM: old.id.id})
    if state.title is not None:
        yield Retitled(state.title, Source.of(state.titled_at, stream=old.id))
    by_version = defaultdict[int, dict[str, str]](dict)
    for name, value in state.labels.items():
        if name not in (*_TIES, HANDOFF_FROM, HANDOFF_TO):
            by_version[state.set_at(name)][name] = value
    for version, labels in by_version.items():
        yield Labelled(labels, made_from=Source.of(version, stream=old.id))


def _copy(old: Stream[Session], draft: Draft, messages: Sequence[Message]) -> None:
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
