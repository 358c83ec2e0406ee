"""Session notes: what a checkpoint changes, and where the checkpoints so far leave things."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeAlias

import msgspec

from turnledger_domain.briefing import Quote, quote
from turnledger_domain.events import Event, Recorded
from turnledger_domain.memory.events import Checkpointed
from turnledger_domain.values import checked_list, checked_text

_TEXTS = ("goal", "state", "notes")
_LISTS = ("in_progress", "blockers", "load")
_LOG_LINES_KEPT = 40


class Note(msgspec.Struct, frozen=True):
    """`notes` are for next time, and `load` is the context to load then. `log` is oldest first."""

    goal: str = ""
    state: str = ""
    completed: tuple[str, ...] = ()
    in_progress: tuple[str, ...] = ()
    blockers: tuple[str, ...] = ()
    notes: str = ""
    load: tuple[str, ...] = ()
    log: tuple[tuple[datetime, str], ...] = ()


Sections: TypeAlias = dict[str, list[Quote]]


def sections_of(checkpoints: Iterable[Recorded]) -> Sections:
    sections: Sections = {name: [] for name in (*_TEXTS, "completed", *_LISTS)}
    for event in checkpoints:
        update(sections, event)
    return sections


def update(sections: Sections, event: Recorded) -> None:
    if not isinstance(data := event.data, Checkpointed):
        return
    sections["completed"] += [quote(text, event) for text in data.completed]
    sections["in_progress"] = [q for q in sections["in_progress"] if q.text not in data.completed]
    for name in (*_TEXTS, *_LISTS):
        if (value := getattr(data, name)) is not None:
            texts = [value] if name in _TEXTS else value
            sections[name] = [quote(text, event) for text in texts if text]


def still_needed(checkpoints: Sequence[Recorded]) -> Iterator[Recorded]:
    """Those that give the same note, but for the older lines of its log.

    The last one to empty a field is among them, or an earlier one would bring its value back.
    """
    unset = {*_TEXTS, *_LISTS}
    for age, event in enumerate(reversed(checkpoints)):
        if isinstance(data := event.data, Checkpointed):
            sets = {name for name in unset if getattr(data, name) is not None}
            unset -= sets
            if sets or data.completed or age < _LOG_LINES_KEPT:
                yield event


def note_of(checkpoints: Sequence[Recorded]) -> Note:
    fields: dict[str, Any] = {}
    for name, quotes in sections_of(checkpoints).items():
        texts = tuple(said.text for said in quotes)
        fields[name] = "".join(texts) if name in _TEXTS else texts
    log = ((e.time, log_line(e.data)) for e in checkpoints if isinstance(e.data, Checkpointed))
    return Note(**fields, log=tuple(log))


def log_line(change: Checkpointed) -> str:
    """A checkpoint that gave no line of its own is logged by what it changed."""
    if change.log:
        return change.log
    if change.completed:
        return f"Completed: {'; '.join(change.completed)}"
    return change.state or "Updated the note."


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in given.items():
        if value is not None and name in (*_TEXTS, "log"):
            fields[name] = checked_text(value, f"{name} of a checkpoint").strip()
        elif value is not None:
            items = [value] if isinstance(value, str) else checked_list(value)
            texts = (checked_text(item, f"item in {name}").strip() for item in items)
            fields[name] = tuple(dict.fromkeys(filter(None, texts)))
    return fields


def checkpoint(note: Note, fields: Mapping[str, Any]) -> list[Event]:
    """Only what differs is recorded. A log line that repeats the last one is no change."""
    changes = {
        name: fields[name]
        for name in (*_TEXTS, *_LISTS)
        if name in fields and fields[name] != getattr(note, name)
    }
    # A task that was taken up again can be completed again, unless it is said to be under way.
    reopened = set(note.in_progress) - set(fields.get("in_progress", ()))
    done = set(note.completed) - reopened
    completed = tuple(text for text in fields.get("completed", ()) if text not in done)
    log = fields.get("log") or None
    repeats = log is None or (note.log and note.log[-1][1] == log)
    if not changes and not completed and repeats:
        return []
    return [Checkpointed(**changes, completed=completed, log=log)]
