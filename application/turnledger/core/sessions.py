"""The ways to come by a session: create, load, resume or fork it, now or at a past moment."""

import secrets
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from typing import TypeVar

from turnledger.core import owners
from turnledger.core.commit import Stream
from turnledger.core.scope import Scope
from turnledger_domain.errors import (
    Erased,
    InvalidArgument,
    LogRewound,
    SessionErased,
    SessionExists,
    SessionNotFound,
    SessionQuarantined,
)
from turnledger_domain.events import Source
from turnledger_domain.folds import Aggregate, Owned
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session, not_theirs
from turnledger_domain.session.editing import Edited
from turnledger_domain.session.events import message_of
from turnledger_domain.streams import SESSION, StreamId, require_version
from turnledger_domain.values import (
    MAX_FORK_DEPTH,
    Labels,
    checked_count,
    checked_id,
    checked_labels,
    checked_list,
    checked_text,
    checked_time,
)
from turnledger_infrastructure.record.ownership import named_since, owner_of

A = TypeVar("A", bound=Aggregate)


def load_at(
    scope: Scope, session_id: str, version: int | None, at: datetime | str | None = None
) -> Stream[Session]:
    if version is None and at is None:
        stream, head = scope.find(session_id)
        return Stream(scope, stream, Session, head)
    return load_moment(scope, scope.locate(session_id), Session, version, at)


def load_moment(
    scope: Scope,
    stream: StreamId,
    aggregate: type[A],
    version: int | None,
    at: datetime | str | None,
) -> Stream[A]:
    if version is not None and at is not None:
        raise InvalidArgument("Give a version or a time, not both.")
    moment = (
        checked_time(at, "at") if version is None else checked_count(version, "version", least=1)
    )
    try:
        version = _version(scope, stream, moment, scope.head(stream).version)
    except SessionQuarantined as damage:
        sound = damage.version - 1
        if sound < 1 or (isinstance(moment, int) and moment > sound):
            raise
        version = _version(scope, stream, moment, sound)
        if isinstance(moment, datetime) and version == sound:
            raise  # Only the damaged event could say whether that time falls before it.
    past = Stream(scope, stream, aggregate, scope.log.reader.tip(stream, version))
    past.is_past = True
    return past


def _version(scope: Scope, stream: StreamId, moment: int | datetime, last: int) -> int:
    reader = scope.log.reader
    if isinstance(moment, int):
        require_version(stream, moment, last)
        return moment
    if version := reader.version_at(stream, moment, last):
        return version
    raise InvalidArgument(
        f"{stream} did not exist at {moment.isoformat()}. "
        f"It began at {reader.at(stream, 1).time.isoformat()}."
    )


def create(
    scope: Scope,
    id: str | None,
    user: str | None,
    title: str | None,
    labels: Labels | None,
    history: Iterable[Message] = (),
) -> Stream[Session]:
    owner, allowed = scope.user_filter(user)
    if not allowed:
        raise InvalidArgument("This ledger is for one user, and cannot create another's session.")
    stream = Stream(scope, _new(scope, id), Session, None)
    details = owner, _title(title), checked_labels(labels)
    messages = [admit(message) for message in checked_list(history)]
    if not stream.start(stream.state.create(*details, messages)):
        raise _exists(stream.id)
    stream.uses_cache = True
    return stream


def load(scope: Scope, id: str) -> Stream[Session]:
    with _reading_ahead(scope, id):
        return _cached(scope, id, None) or _load_afresh(scope, id)


def _reading_ahead(scope: Scope, id: str) -> AbstractContextManager[None]:
    stream = StreamId(scope.tenant, SESSION, checked_id(id, "session id"))
    if kept := scope.log.cache.get(stream):
        return scope.log.store._reading_ahead(kept.stream.name, kept.head.version + 1)
    return scope.log.store._reading_ahead(stream.name)


def _load_afresh(scope: Scope, id: str) -> Stream[Session]:
    stream = load_at(scope, id, None)
    stream.keep()
    return stream


def _cached(scope: Scope, id: str, user: str | None) -> Stream[Session] | None:
    """None if anything is in doubt. A fresh load then gives the answer, or the error."""
    cache = scope.log.cache
    kept = cache.get(StreamId(scope.tenant, SESSION, checked_id(id, "session id")))
    if kept is None or {scope.user, user} - {None, kept.value.state.user}:
        return None
    stream: Stream[Session] = kept.value.twin(scope)
    stream.erasures = kept.erasures
    try:
        stream.refresh()
    except SessionErased:
        return None
    except (SessionQuarantined, LogRewound):
        cache.clear()
        return None
    if {scope.user, user} - {None, stream.state.user}:
        return None
    if (stream.head, stream.erasures) != (kept.head, kept.erasures):
        stream.keep()
    return stream


def load_for(scope: Scope, id: str, user: str | None, *, confirm: bool = False) -> Stream[Session]:
    """Naming a user refuses another's session, and claims one that has none.

    `confirm` is for a caller that would have made the session, and so may be a retry.
    """
    if user is None:
        stream = load(scope, id)
        return _confirmed(stream) if confirm else stream
    with _reading_ahead(scope, id):
        is_allowed, found = scope.user_filter(user)[1], _cached(scope, id, user)
        # Another's is refused even if it is damaged, so this comes before the load.
        if not (found or (is_allowed and _is_open_to(scope, scope.locate(id), user))):
            raise not_theirs(id)
        stream = found or load(scope, id)
    if stream.state.user != user:
        owners.claim(stream, user)
        stream.refresh()
        return stream
    if scope.user is None and stream.recent and isinstance(stream.recent[-1].data, Owned):
        owners.finish_claim(stream, user)  # It may have been cut short.
    return _confirmed(stream) if confirm or stream.state.was_claimed else stream


def load_or_create(scope: Scope, id: str, user: str | None) -> Stream[Session]:
    with suppress(SessionNotFound):
        return load_for(scope, id, user, confirm=True)
    with suppress(SessionExists):
        return create(scope, id, user, None, None)
    return load_for(scope, id, user, confirm=True)


def _is_open_to(scope: Scope, stream: StreamId, user: str) -> bool:
    owner, sound = owner_of(scope.log.store, stream)
    return owner == user or (owner is None and sound)


def _confirmed(stream: Stream[Session]) -> Stream[Session]:
    """Work that is found done may be on a primary alone."""
    assert stream.head is not None
    stream.scope.log.store.confirm((stream.id.name, stream.head))
    return stream


def resume(scope: Scope, id: str, unanswered: str) -> Stream[Session]:
    if unanswered not in ("hold", "unknown"):
        raise InvalidArgument(f'unanswered is "hold" or "unknown", not {unanswered!r}.')
    stream = load(scope, id)
    stream.state.require_unarchived()
    if unanswered == "unknown" and stream.state.exchange.open:
        stream.commit(lambda session: session.resolve_abandoned(scope.now()))
        stream.refresh()
    return stream


def fork(
    parent: Stream[Session],
    id: str | None,
    version: int | None,
    title: str | None,
    labels: Labels | None,
) -> Stream[Session]:
    parent.heed_erasures()
    # Loading afresh means that a fork is never hung on history that has since been damaged.
    base = load_at(parent.scope, parent.id.id, parent.version if version is None else version)
    # The user may have been named since that version, or since the handle last looked.
    user = parent.state.user or named_since(parent.scope.log.store, parent.id, parent.version)
    base.state.user = user or base.state.user
    return branch(base, id, title, labels)


def branch(
    base: Stream[Session],
    id: str | None,
    title: str | None,
    labels: Labels | None,
    *,
    salvage: bool = False,
) -> Stream[Session]:
    child, reader = _new(base.scope, id), base.scope.log.reader
    if not salvage and reader.depth(reader.holder(base.id, base.version).stream) >= MAX_FORK_DEPTH:
        raise InvalidArgument(
            f"{base.id} is {MAX_FORK_DEPTH:,} forks deep, which is the limit. Start a new session "
            "from its messages, with ledger.create(history=session.context())."
        )
    if salvage:  # The event that names the user may lie past the damage.
        base.state.user = base.state.user or owner_of(base.scope.log.store, base.id)[0]
    opening = base.state.fork(base.id, _title(title), checked_labels(labels), salvage=salvage)
    head = base.branch(child, opening)
    if head is None:
        raise _exists(child)
    return Stream(base.scope, child, Session, head)


def _new(scope: Scope, id: str | None) -> StreamId:
    return scope.stream(secrets.token_hex(10) if id is None else id)


def _title(title: str | None) -> str | None:
    return None if title is None else checked_text(title, "title")


def _exists(stream: StreamId) -> SessionExists:
    return SessionExists(f"{stream} already exists. Resume it, or use another id.")


def history(stream: Stream[Session]) -> list[Message]:
    stream.heed_erasures()
    assert stream.head is not None
    events = stream.scope.log.reader.forward(stream.id, 1, stream.head)
    return [message for event in events if (message := message_of(event))]


def wanted(stream: Stream[Session], messages: Iterable[Message]) -> list[int | Edited]:
    return [_sort(stream, message) for message in messages]


def _sort(stream: Stream[Session], message: Message) -> int | Edited:
    live = stream.state.live.get(message.version) if isinstance(message, Message) else None
    # A message that was erased after the caller read it stays erased.
    if live and (live == message or (live.erased and live.session_id == message.session_id)):
        return live.version
    admitted = admit(message)
    origin = _recorded_in(stream, message)
    if origin is None:
        return Edited(admitted)
    if stream.scope.log.reader.at(origin, message.version).erased:
        raise _erased(message)
    return Edited(
        admitted, Source.of(message.version, stream=None if origin == stream.id else origin)
    )


def _recorded_in(stream: Stream[Session], message: Message) -> StreamId | None:
    """None for a new message, and for one that was read from another ledger."""
    version, reader = message.version, stream.scope.log.reader
    if not (message.session_id and isinstance(version, int) and version > 0):
        return None
    for segment in reader.lineage(stream.id, stream.version):
        if segment.stream.id == message.session_id and segment.first <= version <= segment.last:
            return segment.stream
    try:
        origin, head = stream.scope.find(message.session_id)
    except SessionErased:
        raise _erased(message) from None
    except SessionNotFound:
        return None
    # Once an id has been reused, only an exact match shows which of its sessions is meant.
    exists = version <= head.version
    if origin.generation > 1 and not (exists and message_of(reader.at(origin, version)) == message):
        raise _erased(message)
    return origin if exists else None


def _erased(message: Message) -> Erased:
    return Erased(
        f"Version {message.version} of session {message.session_id} has been erased. "
        "Leave that message out."
    )
