"""The ways to come by a session: create it, load it, claim it, resume it or fork it."""

import secrets
from collections.abc import Iterable
from contextlib import suppress

from turnledger.moments import load_at
from turnledger.scope import Scope
from turnledger.stream import Stream
from turnledger_domain.errors import (
    InvalidArgument,
    SessionExists,
    SessionNotFound,
    SessionQuarantined,
)
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session, not_theirs
from turnledger_domain.streams import StreamId
from turnledger_domain.values import Labels, checked_labels, checked_list, checked_text
from turnledger_infrastructure.record.ownership import named_since, owner_of
from turnledger_infrastructure.stores.base import LAST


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
    return stream


def load(scope: Scope, id: str) -> Stream[Session]:
    try:
        return load_at(scope, id, None)
    except SessionQuarantined as error:
        scope.report(scope.stream(id), error)
        raise


def load_for(scope: Scope, id: str, user: str | None) -> Stream[Session]:
    """Naming a user refuses another's session, and claims one that has none."""
    if user is None:
        return load(scope, id)
    # Another's is refused even if it is damaged, so this comes before the load.
    if not (scope.user_filter(user)[1] and _is_open_to(scope, scope.locate(id), user)):
        raise not_theirs(id)
    stream = load(scope, id)
    if stream.state.user != user:
        stream.commit(lambda session: session.claim(user))
        stream.refresh()
    return stream


def load_or_create(scope: Scope, id: str, user: str | None) -> Stream[Session]:
    with suppress(SessionNotFound):
        return load_for(scope, id, user)
    with suppress(SessionExists):
        return create(scope, id, user, None, None)
    return load_for(scope, id, user)


def _is_open_to(scope: Scope, stream: StreamId, user: str) -> bool:
    store = scope.parts.store
    owner, sound = owner_of(store, stream)
    if owner is not None or not sound:
        return owner == user
    # A fork that was made before its parent was claimed still holds that user's history.
    ancestors = scope.parts.reader.lineage(stream, LAST)[1:]
    return all(owner_of(store, each.stream)[0] in (None, user) for each in ancestors)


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
    user = parent.state.user or named_since(parent.scope.parts.store, parent.id, parent.version)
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
    child = _new(base.scope, id)
    if salvage:  # The event that names the user may lie past the damage.
        base.state.user = base.state.user or owner_of(base.scope.parts.store, base.id)[0]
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
