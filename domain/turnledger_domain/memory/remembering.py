"""The rules for recording knowledge: what a record may hold, and which entry it belongs to."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import get_args

from msgspec.structs import replace

from turnledger_domain import values
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.memory.knowledge import Entry, Kind, Remembered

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


def identified(
    new: Iterable[Remembered], user: str | None, known: list[Entry], new_id: Callable[[], str]
) -> list[Remembered]:
    """A repeat takes the id of the live entry that it reinforces."""
    ids = {entry.data.identity: entry.id for entry in known if entry.is_live}
    owned = (replace(record, user=user) for record in new)
    return [replace(r, id=ids.setdefault(r.identity, new_id())) for r in owned]


def to_supersede(known: Sequence[Entry], id: object, new: Remembered) -> Entry:
    old = next((entry for entry in known if isinstance(id, str) and id in entry.ids), None)
    if old is None:
        raise InvalidArgument(
            f"This session's user has no knowledge {id!r} to supersede. "
            "Take the id from remember() or ledger.knowledge()."
        )
    if old.data.shared and not new.shared:
        raise InvalidArgument(f"Entry {id} is shared, so what supersedes it must be shared too.")
    if old.is_live and old.data.identity == replace(new, user=old.data.user).identity:
        raise InvalidArgument(f"Entry {id} already says that, and cannot supersede itself.")
    return old
