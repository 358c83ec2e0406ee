"""The bridge's second layer: each item in its home, as Markdown that stored text cannot reshape."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from turnledger.text.escape import one_line, page_name, slug, with_digest
from turnledger.text.markdown import markdown_line as line
from turnledger.text.markdown import markdown_quote as quote
from turnledger_domain.memory.events import HANDOFF_FROM, HANDOFF_TO
from turnledger_domain.memory.knowledge import Knowledge
from turnledger_domain.memory.note import Note
from turnledger_domain.memory.snapshots import Snapshot, SnapshotItem
from turnledger_projections.catalog import SessionInfo

Blocks: TypeAlias = Iterable[str]

_LOGGED_AS = {"request": "The user said", "in_progress": "In progress"}
_SECTIONS = {
    "sessions": "Sessions",
    "daily": "Daily logs",
    "memory": "Memory by area",
    "decisions": "Decisions",
    "artifacts.md": "Artifacts",
    "drafts": "Drafts",
    "plans": "Plans",
    "notepads": "Notepads",
}


class SessionNotes(NamedTuple):
    info: SessionInfo
    note: Note
    snapshots: list[Snapshot]


def pages(
    sessions: Sequence[SessionNotes], knowledge: Sequence[Knowledge], others: Mapping[str, str]
) -> dict[str, str]:
    """Text by relative path, with an index. The same events always give the same bytes."""
    by_id = {entry.id: entry for entry in knowledge}
    found: dict[str, Blocks] = {}
    for session in sessions:
        if session.note.log and (info := session.info).created_at:
            found[_dated("sessions", info.created_at, info.title, info.id, found)] = _note(session)
    for day, items in _by_day(sessions).items():
        found[f"daily/{day}.md"] = _day(day, items)
    areas = defaultdict[str, list[Knowledge]](list)
    for entry in knowledge:
        areas[entry.area.lower()].append(entry)
        if entry.kind == "decision":
            found[_dated("decisions", entry.time, entry.text, entry.id, found)] = [
                f"# {line(one_line(entry.text, 100))}",
                *_entry(entry, by_id),
            ]
    for area, entries in areas.items():
        found[f"memory/{page_name(area)}.md"] = _area(entries, by_id)
    if artifacts := list(_artifacts(sessions, knowledge)):
        found["artifacts.md"] = ["# Artifacts", "\n".join(artifacts)]
    texts = {path: "\n\n".join(blocks) + "\n" for path, blocks in found.items()} | dict(others)
    return texts | {"index.md": "\n\n".join(_index(texts, knowledge)) + "\n"}


def _dated(folder: str, time: datetime, title: str, id: str, taken: Container[str]) -> str:
    """The title `a` and the id `b-c` would share a name with `a-b` and `c`. The later gives way."""
    start = f"{folder}/{time:%Y-%m-%d}-{slug(title)}"
    path = f"{start}-{page_name(id)}.md"
    return f"{start}-{with_digest(id)}.md" if path in taken else path


def _note(session: SessionNotes) -> Iterator[str]:
    info, note = session.info, session.note
    yield f"# {line(info.title or info.id)}"
    yield f"The note of {_who(info.id, info.user)}, which is {info.status}."
    if earlier := info.labels.get(HANDOFF_FROM):
        yield f"It carries on from session {line(earlier)}."
    if info.status == "archived" and (later := info.labels.get(HANDOFF_TO)):
        yield f"It was handed off to session {line(later)}."
    sections = {
        "Goal": note.goal,
        "Current state": note.state,
        "Completed": note.completed,
        "In progress": note.in_progress,
        "Blockers": note.blockers,
        "Notes for next time": note.notes,
        "Context to load": note.load,
    }
    for heading, value in sections.items():
        if value:
            listed = "" if isinstance(value, str) else "\n".join(f"- {_item(v)}" for v in value)
            yield from (f"## {heading}", listed or quote(str(value)))
    yield "## Log"
    yield "\n".join(f"- {_when(time)}: {line(text)}" for time, text in note.log)


def _by_day(sessions: Iterable[SessionNotes]) -> dict[str, list[tuple[SessionInfo, SnapshotItem]]]:
    days = defaultdict[str, list[tuple[SessionInfo, SnapshotItem]]](list)
    for info, _, snapshots in sessions:
        items = {i for s in snapshots for i in (*s.happened, *s.decided, *s.made, *s.in_progress)}
        for item in sorted(items, key=lambda item: (item.version, item.kind, item.text)):
            # What a fork inherits is logged under the session in which it happened.
            if item.version > (info.forked_at or 0):
                days[f"{item.time:%Y-%m-%d}"].append((info, item))
    return days


def _day(day: str, items: Iterable[tuple[SessionInfo, SnapshotItem]]) -> Iterator[str]:
    yield f"# {day}"
    for info, found in groupby(items, key=itemgetter(0)):
        yield f"## {line(info.title or info.id)}"
        yield f"In {_who(info.id, info.user)}. Times are UTC, and versions are in brackets."
        for said, run in groupby((item for _, item in found), key=lambda i: i.kind == "request"):
            if said:
                yield from (f"{_lead(item)}\n\n{quote(item.text)}" for item in run)
            else:
                # Between two requests, an agent reads and changes the same files many times.
                latest = {(item.kind, item.text): item for item in run}.values()
                ordered = sorted(latest, key=lambda item: item.version)
                yield "\n".join(f"- {_lead(item)} {line(item.text)}" for item in ordered)


def _lead(item: SnapshotItem) -> str:
    label = _LOGGED_AS.get(item.kind, item.kind.capitalize())
    return f"{item.time:%H:%M} ({item.version}) {label}:"


def _area(entries: Sequence[Knowledge], by_id: Mapping[str, Knowledge]) -> Iterator[str]:
    yield f"# {line(entries[0].area)}"
    for entry in sorted(entries, key=lambda entry: bool(entry.superseded_by)):
        standing = "superseded" if entry.superseded_by else "in conflict" if entry.conflicts else ""
        yield f"## {entry.kind.capitalize()} {entry.id}" + (f" ({standing})" if standing else "")
        yield from _entry(entry, by_id)


def _entry(entry: Knowledge, by_id: Mapping[str, Knowledge]) -> Iterator[str]:
    yield quote(entry.text)
    facts = [
        ("Why", entry.why),
        ("Path", entry.path),
        ("Area", entry.area),
        ("Key", entry.key),
        ("Shared", entry.shared and "with the tenant"),
        ("Extracted", entry.extracted and "by a model"),
        ("Cites versions", ", ".join(map(str, entry.cites))),
        ("Reinforced", entry.count > 1 and f"{entry.count} records, last {_when(entry.last_time)}"),
    ]
    related = [
        ("Superseded by", entry.superseded_by),
        *(("Conflicts with", c) for c in entry.conflicts),
    ]
    facts += [(how, f"{id}: {by_id[id].text}") for how, id in related if id and id in by_id]
    source = f"{_source(entry)}, {_when(entry.time)}"
    yield "\n".join([*(f"- {k}: {line(v)}" for k, v in facts if v), f"- Source: {source}"])


def _artifacts(sessions: Iterable[SessionNotes], knowledge: Iterable[Knowledge]) -> Iterator[str]:
    for entry in knowledge:
        if entry.kind == "artifact" and not entry.superseded_by:
            yield f"- {_item(entry.path or '')}: {line(entry.text)} ({_source(entry)})"
    for info, _, snapshots in sessions:
        made = (item for snapshot in snapshots for item in snapshot.made if item.kind == "changed")
        for path, version in {item.text: item.version for item in made}.items():
            if version > (info.forked_at or 0):
                yield f"- {_item(path)}: changed by {_who(info.id, info.user)}, version {version}"


def _index(texts: Mapping[str, str], knowledge: Iterable[Knowledge]) -> Iterator[str]:
    yield "# Notes"
    if keys := sorted({entry.key for entry in knowledge if entry.conflicts and entry.key}):
        yield f"Live entries are in conflict on these keys: {', '.join(map(line, keys))}"
    for folder, heading in _SECTIONS.items():
        if paths := sorted(path for path in texts if path.partition("/")[0] == folder):
            titles = [texts[path].partition("\n")[0].removeprefix("# ") for path in paths]
            uses = Counter(titles)
            yield f"## {heading}"
            yield "\n".join(
                f"- [{title}]({path})" + (f": {line(path)}" if uses[title] > 1 else "")
                for title, path in zip(titles, paths, strict=True)
            )


def _item(text: str) -> str:
    """At the start of a list item, a few more marks would open a heading or another list."""
    escaped = line(text)
    return re.sub(r"^(\d*)([#+=.)-])", r"\1\\\2", escaped)


def _source(entry: Knowledge) -> str:
    if not entry.session_id:
        return "another user's session"
    return f"{_who(entry.session_id, entry.user)}, version {entry.version}"


def _who(session_id: str, user: str | None) -> str:
    return f"session {line(session_id)}" + (f" of {line(user)}" if user else "")


def _when(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"
