"""Knowledge that outlives its session, and how its records consolidate. None is ever deleted."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Literal, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from turnledger_domain.events import Event, Searchable, Source
from turnledger_domain.session.events import ERASED_TEXT
from turnledger_domain.streams import StreamId

Kind: TypeAlias = Literal["decision", "fact", "lesson", "artifact", "feedback"]

GENERAL = "general"
_DETAILS = ("area", "why", "key", "path")


class Remembered(Event, frozen=True):
    """One record of a piece of knowledge. A repeat has the `id` of the entry that it reinforces.

    Ids are random, so that an id left in a later record says nothing about erased text.
    """

    event_type = "turnledger.remembered"

    id: str
    text: str
    kind: Kind
    user: str | None = None
    area: str | None = None
    why: str | None = None
    key: str | None = None
    path: str | None = None
    shared: bool = False
    supersedes: tuple[str, ...] = ()
    cites: tuple[int, ...] = ()
    extracted: bool = False

    def sources(self) -> tuple[Source, ...]:
        return (Source.of(*self.cites),) if self.cites else ()

    def _retires(self) -> tuple[str, ...]:
        return self.supersedes

    def _restates_chat(self) -> bool:
        return self.extracted

    def searchable(self) -> Searchable:
        path = None if self.path and self.path in self.text else self.path
        text = "\n".join(filter(None, [self.text, path, self.why]))
        return Searchable(text, self.shared, self.supersedes, self.id)

    @property
    def identity(self) -> tuple[object, ...]:
        """Two records with the same identity say the same thing to the same readers."""
        return self.shared or self.user, self.kind, _normal(self.text), self.path


class Record(NamedTuple):
    stream: StreamId
    version: int
    time: datetime
    data: Remembered
    retired: bool = False
    """It was superseded, by a record that has since been erased."""


class Evidence(msgspec.Struct, frozen=True):
    """One time that an entry was recorded, and the messages of that session that it rested on."""

    session_id: str
    version: int
    time: datetime
    cites: tuple[int, ...]
    extracted: bool


class Knowledge(msgspec.Struct, frozen=True):
    """An entry, first recorded at `version` of `session_id` and `count` times in all.

    `cites` are the messages there that it rests on. `extracted` says that only a model vouches for
    it. `conflicts` has the ids of live entries that give the same `key` other text.
    `superseded_by` is `[erased]` if the entry that replaced this one has been. `evidence` has the
    first record and each repeat, oldest first.

    Under `for_user`, another user's entry or evidence has no `user`, `session_id`, `version` or
    `cites`.
    """

    id: str
    text: str
    kind: Kind
    area: str
    why: str | None
    key: str | None
    path: str | None
    shared: bool
    user: str | None
    session_id: str
    version: int
    time: datetime
    cites: tuple[int, ...]
    extracted: bool
    count: int
    last_time: datetime
    superseded_by: str | None = None
    conflicts: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()


class Entry:
    """The records of one piece of knowledge, oldest first."""

    def __init__(self, first: Record) -> None:
        self.records = [first]
        self.superseded_by: Entry | None = None
        self.conflicts: list[Entry] = []

    @property
    def is_live(self) -> bool:
        return not (self.superseded_by or self.records[0].retired)

    @property
    def id(self) -> str:
        return self.records[0].data.id

    @property
    def ids(self) -> set[str]:
        """There are several only if two writers recorded it at the same moment."""
        return {record.data.id for record in self.records}

    @property
    def extracted(self) -> bool:
        return all(record.data.extracted for record in self.records)

    def _latest(self, detail: str) -> Record:
        given = (record for record in reversed(self.records) if getattr(record.data, detail))
        return next(given, self.records[0])

    @property
    def quoted(self) -> list[Record]:
        """The records whose words `knowledge` shows."""
        return [self.records[0], *map(self._latest, _DETAILS)]

    @property
    def data(self) -> Remembered:
        """The first wording, with the latest of each detail."""
        details = {name: getattr(self._latest(name).data, name) for name in _DETAILS}
        return replace(self.records[0].data, **details)

    def knowledge(self) -> Knowledge:
        first, data = self.records[0], self.data
        gone = ERASED_TEXT if first.retired else None
        return Knowledge(
            **{name: getattr(data, name) for name in ("id", "text", "kind", "why", "key", "path")},
            area=data.area or GENERAL,
            shared=data.shared,
            user=data.user,
            session_id=first.stream.id,
            version=first.version,
            time=first.time,
            cites=data.cites,
            extracted=self.extracted,
            count=len(self.records),
            last_time=self.records[-1].time,
            superseded_by=self.superseded_by.id if self.superseded_by else gone,
            conflicts=tuple(other.id for other in self.conflicts),
            evidence=tuple(
                Evidence(r.stream.id, r.version, r.time, r.data.cites, r.data.extracted)
                for r in self.records
            ),
        )


def consolidate(records: Iterable[Record]) -> list[Entry]:
    """Take records in the order of the log. What is said again after being superseded is new."""
    entries: list[Entry] = []
    live: dict[tuple[object, ...], Entry] = {}
    retired: dict[tuple[object, ...], Entry] = {}
    by_id: dict[str, Entry] = {}
    for record in records:
        data = record.data
        among = retired if record.retired else live
        if entry := among.get(data.identity):
            entry.records.append(record)
        else:
            entry = among[data.identity] = Entry(record)
            entries.append(entry)
        by_id[data.id] = entry
        for old in filter(None, map(by_id.get, data.supersedes)):
            if old is not entry and old.is_live:
                old.superseded_by = entry
                del live[old.records[0].data.identity]
    _flag_conflicts(live.values())
    return entries


def _flag_conflicts(live: Iterable[Entry]) -> None:
    keyed = defaultdict[str, list[tuple[Entry, Remembered, str]]](list)
    for entry in live:
        if (data := entry._latest("key").data).key:
            keyed[data.key].append((entry, data, _normal(data.text)))
    for rivals in keyed.values():
        # Each user's own meet only each other and the shared ones, however many users there are.
        shared, private = list[int](), defaultdict[str | None, list[int]](list)
        for index, (_, data, _) in enumerate(rivals):
            (shared if data.shared else private[data.user]).append(index)
        for entry, ours, our_text in rivals:
            met = (
                rivals if ours.shared else [rivals[i] for i in sorted(shared + private[ours.user])]
            )
            entry.conflicts = [other for other, _, their_text in met if our_text != their_text]


def _normal(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")
