"""Records knowledge, and reads it back consolidated."""

import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import get_args

from msgspec.structs import replace

from turnledger.scope import Scope
from turnledger.stream import Stream
from turnledger_domain import values
from turnledger_domain.errors import InvalidArgument, ProjectionFailed, StoreError
from turnledger_domain.events import Event
from turnledger_domain.knowledge import Entry, Kind, Knowledge, Record, Remembered, consolidate
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import message_of
from turnledger_domain.streams import require_version
from turnledger_infrastructure.logs import log

_FULL_PATH = re.compile(r"(?:/|[A-Za-z]:[\\/]|\\\\|[A-Za-z][\w+.-]*://)[^\s\"'`<>]+")
_PATH_IN_TEXT = re.compile(rf"(?<![\w.~/:-]){_FULL_PATH.pattern}(?<![.,;:)])")


def proposed(
    text: str,
    kind: Kind,
    *,
    area: str | None = None,
    why: str | None = None,
    key: str | None = None,
    path: str | None = None,
    shared: bool = False,
) -> Remembered:
    """A checked record, as yet with no id or user."""
    values.checked_choices([kind], "kind of knowledge", get_args(Kind))
    if not (text := values.checked_text(text, "text to remember")).strip():
        raise InvalidArgument("There is no text to remember.")
    if not isinstance(shared, bool):
        raise InvalidArgument(f"shared is True or False, not {shared!r}.")
    if path is not None:
        path = values.checked_text(path, "path")
    elif kind == "artifact" and (found := _PATH_IN_TEXT.search(text)):
        path = found[0]
    if (kind == "artifact" or path is not None) and not _FULL_PATH.match(path or ""):
        raise InvalidArgument(
            "A later session may run elsewhere, so an artifact needs its full path or URL. "
            'Give one in the text, or as path="/srv/reports/q3.pdf".'
        )
    area = None if area is None else values.checked_id(area, "area")
    key = None if key is None else values.checked_id(key, "key")
    why = None if why is None else values.checked_text(why, "why") or None
    return Remembered("", text, kind, None, area, why, key, path, shared)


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
        known[:] = entries(stream.scope, session.user) if old_ids else _around(stream, new)
        replaced = (id for old in old_ids for id in _to_supersede(known, old, new).ids)
        linked = replace(new, supersedes=tuple(sorted(replaced)), cites=_cited(stream, versions))
        written[:] = identified([linked], session.user, known)
        return [*written]

    version = stream.commit(decide).version
    assert stream.time is not None
    mine = Record(stream.id, version, stream.time, written[0])
    earlier = sorted((r for entry in known for r in entry.records), key=lambda record: record.time)
    return next(e for e in consolidate([*earlier, mine]) if mine in e.records).knowledge()


def identified(new: Iterable[Remembered], user: str | None, known: list[Entry]) -> list[Remembered]:
    """A repeat takes the id of the live entry that it reinforces."""
    ids = {entry.data.identity: entry.id for entry in known if not entry.superseded_by}
    owned = (replace(record, user=user) for record in new)
    return [replace(r, id=ids.setdefault(r.identity, secrets.token_hex(6))) for r in owned]


def _to_supersede(known: Sequence[Entry], id: object, new: Remembered) -> Entry:
    old = next((entry for entry in known if isinstance(id, str) and id in entry.ids), None)
    if old is None:
        raise InvalidArgument(
            f"This session's user has no knowledge {id!r} to supersede. "
            "Take the id from remember() or ledger.knowledge()."
        )
    if old.data.shared and not new.shared:
        raise InvalidArgument(f"Entry {id} is shared, so what supersedes it must be shared too.")
    if not old.superseded_by and old.data.identity == replace(new, user=old.data.user).identity:
        raise InvalidArgument(f"Entry {id} already says that, and cannot supersede itself.")
    return old


def _cited(stream: Stream[Session], versions: Iterable[int]) -> tuple[int, ...]:
    for version in versions:
        require_version(
            stream.id, values.checked_count(version, "version", least=1), stream.version
        )
        message = message_of(stream.scope.parts.reader.at(stream.id, version))
        if message is None or message.erased:
            raise InvalidArgument(f"{stream.id} has no message to cite at version {version}.")
    return tuple(sorted(set(versions)))


def entries(scope: Scope, user: str | None, *, everyone: bool = False) -> list[Entry]:
    view = scope.parts.knowledge
    records = scope.parts.runner.query(
        view, lambda db: view.records(db, scope.tenant, user, everyone=everyone)
    )
    return consolidate(records)


def reachable(stream: Stream[Session], instead: Iterable[Record]) -> list[Entry]:
    """All that the session's user knows, or `instead`: a failing view must fail no commit."""
    return _or_else(stream, partial(entries, stream.scope, stream.state.user), instead)


def _around(stream: Stream[Session], new: Remembered) -> list[Entry]:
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
        for entry in map(Entry.knowledge, found)
        if (not kinds or entry.kind in kinds)
        and area in (None, entry.area)
        and key in (None, entry.key)
        and (superseded or not entry.superseded_by)
    ]
