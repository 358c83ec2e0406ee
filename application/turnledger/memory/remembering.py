"""Checks a piece of knowledge, links it to what is known, and records it."""

import re
import secrets
from collections.abc import Iterable, Sequence
from typing import get_args

from msgspec.structs import replace

from turnledger.memory.knowledge import around, as_seen, entries
from turnledger.stream import Stream
from turnledger_domain import values
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Event
from turnledger_domain.knowledge import Entry, Kind, Knowledge, Record, Remembered, consolidate
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import message_of
from turnledger_domain.streams import require_version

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
        known[:] = entries(stream.scope, session.user) if old_ids else around(stream, new)
        replaced = (id for old in old_ids for id in _to_supersede(known, old, new).ids)
        linked = replace(new, supersedes=tuple(sorted(replaced)), cites=_cited(stream, versions))
        written[:] = identified([linked], session.user, known)
        return [*written]

    version = stream.commit(decide).version
    assert stream.time is not None
    mine = Record(stream.id, version, stream.time, written[0])
    earlier = sorted((r for entry in known for r in entry.records), key=lambda record: record.time)
    return as_seen(
        stream.scope, next(e for e in consolidate([*earlier, mine]) if mine in e.records)
    )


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
