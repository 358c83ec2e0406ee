"""Records knowledge, and reads it back from its view as far as the reader may see it."""

import secrets
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import get_args

from msgspec.structs import replace

from turnledger.core.commit import Stream
from turnledger.core.scope import Scope
from turnledger.queries.knowledge import without_waiting
from turnledger_domain import values
from turnledger_domain.errors import InvalidArgument, ProjectionFailed, StoreError
from turnledger_domain.events import Event
from turnledger_domain.memory.knowledge import (
    Entry,
    Kind,
    Knowledge,
    Record,
    Remembered,
    consolidate,
)
from turnledger_domain.memory.remembering import identified, to_supersede
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import message_of
from turnledger_domain.streams import require_version
from turnledger_infrastructure.logs import log
from turnledger_projections.knowledge import KnowledgeView


def knowledge(
    scope: Scope,
    *,
    user: str | None = None,
    kind: str | Iterable[str] | None = None,
    area: str | None = None,
    key: str | None = None,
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
    if not known.shared or scope.user is None:
        return known
    sees = cache(scope.sees)
    evidence = tuple(
        each if sees(record.stream) else replace(each, session_id="", version=0, cites=())
        for each, record in zip(known.evidence, entry.records, strict=True)
    )
    if not sees(entry.records[0].stream):
        known = replace(known, user=None, session_id="", version=0, cites=())
    return replace(known, evidence=evidence)


def entries(scope: Scope, user: str | None, *, everyone: bool = False) -> list[Entry]:
    view = scope.runner.view(KnowledgeView)
    read = partial(view.projection.records, tenant=scope.tenant, user=user, everyone=everyone)
    return consolidate(view.query(read))


def _at_once(scope: Scope, user: str | None) -> list[Entry]:
    return consolidate(without_waiting(scope, user))


def reachable(stream: Stream[Session], instead: Iterable[Record]) -> list[Entry]:
    """All that the session's user knows, or `instead`: a failing view must fail no commit."""
    user, own = stream.state.user, list(instead)
    # A session that was claimed still carries what it inherited from those that have no user.
    users = [None, user] if user and any(r.data.user is None for r in own) else [user]
    return _or_else(stream, lambda: [e for u in users for e in _at_once(stream.scope, u)], own)


def around(stream: Stream[Session], new: Remembered) -> list[Entry]:
    """Only what bears on a new record, so that recording does not slow as knowledge grows."""
    view, owned = stream.scope.runner.view(KnowledgeView), replace(new, user=stream.state.user)
    read = partial(view.projection.around, tenant=stream.scope.tenant, new=owned)
    return _or_else(
        stream, lambda: consolidate(without_waiting(stream.scope, owned.user, read)), []
    )


def _or_else(
    stream: Stream[Session], read: Callable[[], list[Entry]], instead: Iterable[Record]
) -> list[Entry]:
    try:
        return read()
    except (ProjectionFailed, StoreError) as error:
        log.warning("knowledge_unavailable", session=stream.id.id, detail=str(error))
        return consolidate(instead)


def new_id() -> str:
    return secrets.token_hex(6)


def remember(
    stream: Stream[Session],
    new: Remembered,
    supersedes: str | Knowledge | Iterable[str | Knowledge],
    cites: int | Message | Iterable[int | Message],
) -> Knowledge:
    olds = [supersedes] if isinstance(supersedes, str | Knowledge) else supersedes
    old_ids = [old.id if isinstance(old, Knowledge) else old for old in values.checked_list(olds)]
    cited = values.checked_list([cites] if isinstance(cites, int | Message) else cites)
    versions = [item.version if isinstance(item, Message) else item for item in cited]
    known: list[Entry] = []
    written: list[Remembered] = []

    def decide(session: Session) -> list[Event]:
        session.require_unarchived()
        known[:] = _at_once(stream.scope, session.user) if old_ids else around(stream, new)
        replaced = (id for old in old_ids for id in to_supersede(known, old, new).ids)
        linked = replace(new, supersedes=tuple(sorted(replaced)), cites=_cited(stream, versions))
        written[:] = identified([linked], session.user, known, new_id)
        return [*written]

    version = stream.commit(decide).version
    assert stream.time is not None
    mine = Record(stream.id, version, stream.time, written[0])
    earlier = sorted((r for entry in known for r in entry.records), key=lambda record: record.time)
    return as_seen(
        stream.scope, next(e for e in consolidate([*earlier, mine]) if mine in e.records)
    )


def _cited(stream: Stream[Session], versions: Iterable[int]) -> tuple[int, ...]:
    for version in versions:
        require_version(
            stream.id, values.checked_count(version, "version", least=1), stream.version
        )
        message = message_of(stream.scope.log.reader.at(stream.id, version))
        if message is None or message.erased:
            raise InvalidArgument(f"{stream.id} has no message to cite at version {version}.")
    return tuple(sorted(set(versions)))
