"""Reads knowledge back from its view, consolidated, as far as the reader may see it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import get_args

from msgspec.structs import replace

from turnledger.scope import Scope
from turnledger.stream import Stream
from turnledger_domain import values
from turnledger_domain.errors import ProjectionFailed, StoreError
from turnledger_domain.knowledge import Entry, Kind, Knowledge, Record, Remembered, consolidate
from turnledger_domain.session.aggregate import Session
from turnledger_infrastructure.logs import log


def knowledge(
    scope: Scope,
    *,
    user: str | None,
    kind: str | Iterable[str] | None,
    area: str | None,
    key: str | None,
    superseded: bool,
) -> list[Knowledge]:
    kinds = values.checked_choices(kind, "kind of knowledge", get_args(Kind))
    user, possible = scope.user_filter(user)
    found = entries(scope, user, everyone=user is None) if possible else []
    return [
        entry
        for entry in (as_seen(scope, each) for each in found)
        if (not kinds or entry.kind in kinds)
        and area in (None, entry.area)
        and key in (None, entry.key)
        and (superseded or not entry.superseded_by)
    ]


def as_seen(scope: Scope, entry: Entry) -> Knowledge:
    """Sharing a fact with another user does not share who said it, or where."""
    known = entry.knowledge()
    if known.shared and not scope.sees(entry.records[0].stream):
        return replace(known, user=None, session_id="", version=0, cites=())
    return known


def entries(scope: Scope, user: str | None, *, everyone: bool = False) -> list[Entry]:
    view = scope.parts.knowledge
    records = scope.parts.runner.query(
        view, lambda db: view.records(db, scope.tenant, user, everyone=everyone)
    )
    return consolidate(records)


def reachable(stream: Stream[Session], instead: Iterable[Record]) -> list[Entry]:
    """All that the session's user knows, or `instead`: a failing view must fail no commit."""
    user, own = stream.state.user, list(instead)
    # A session that was claimed still carries what it inherited from those that have no user.
    users = [None, user] if user and any(r.data.user is None for r in own) else [user]
    return _or_else(stream, lambda: [e for u in users for e in entries(stream.scope, u)], own)


def around(stream: Stream[Session], new: Remembered) -> list[Entry]:
    """Only what bears on a new record, so that recording does not slow as knowledge grows."""
    parts, owned = stream.scope.parts, replace(new, user=stream.state.user)
    read = partial(parts.knowledge.around, tenant=stream.scope.tenant, new=owned)
    return _or_else(stream, lambda: consolidate(parts.runner.query(parts.knowledge, read)), [])


def _or_else(
    stream: Stream[Session], read: Callable[[], list[Entry]], instead: Iterable[Record]
) -> list[Entry]:
    try:
        return read()
    except (ProjectionFailed, StoreError) as error:
        log.warning("knowledge_unavailable", session=stream.id.id, detail=str(error))
        return consolidate(instead)
