"""Reads what erasure events say. They alone can account for a missing body."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, pairwise
from typing import TypeVar

import msgspec

from turnledger_domain.erasure import ErasureBegun, ErasureFinished
from turnledger_domain.events import Event
from turnledger_domain.ports import Problem
from turnledger_domain.runs import Runs, includes, merged
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.record.layout import UNREADABLE, hash_of, header_or_none
from turnledger_infrastructure.stores.base import FIRST, Head, Row, Store, in_log_order, rows_of

_MOST_REMEMBERED = 256

E = TypeVar("E", bound=Event)


def _erasure_in(stored_header: bytes) -> ContentErased | None:
    return _permanent_part(stored_header, ContentErased)


def _permanent_part(stored_header: bytes, cls: type[E]) -> E | None:
    header = header_or_none(stored_header)
    if header is None or header.type != cls.event_type:
        return None
    try:
        return msgspec.json.decode(header.facts, type=cls)
    except UNREADABLE:
        return None


def rows_backward(store: Store, stream: StreamId, first: int = FIRST) -> Iterator[Row]:
    return rows_of(store, stream.name, first, desc=True)


def ending_of(store: Store, stream: StreamId) -> ContentErased | None:
    """The event that erased the stream whole, if one has."""
    head = store.head(stream.name)
    rows = store._headers().read(stream.name, head.version, head.version) if head else ()
    for _, _, topic, stored, _ in rows:
        if head and topic == ContentErased.event_type and hash_of(stored) == head.hash:
            return ending_in(stored)
    return None


def ending_in(stored_header: bytes) -> ContentErased | None:
    erasure = _erasure_in(stored_header)
    return erasure if erasure and erasure.whole else None


def mark_of(stored_header: bytes) -> bytes:
    """How a list of erasures names an event. The hash is salted, so it tells nothing."""
    return hash_of(stored_header)[:12]


def has_ended(store: Store, stream: StreamId) -> bool:
    return ending_of(store, stream) is not None


def is_written_off(store: Store, problem: Problem) -> bool:
    """Whether the stream was already damaged when it was erased whole."""
    ending = problem.stream and ending_of(store, problem.stream)
    return bool(ending and ending.damaged_at is not None)


def streams_erased_in(store: Store) -> list[StreamId]:
    """Every stream that an erasure names. A copy has its streams' own events, but no journal."""
    announced = in_log_order(store, topics=[ContentErased.event_type])
    names = {str(found.originator_id) for found in announced}
    names.update(target.stream for begun in journal(store) for target in begun.targets)
    return list(filter(None, map(StreamId.parse, sorted(names))))


def erasures_of(store: Store, stream: StreamId) -> Iterator[ContentErased]:
    rows = (row for row in rows_of(store, stream.name) if row[2] == ContentErased.event_type)
    return filter(None, (_erasure_in(row[3]) for row in rows))


def withheld_in(store: Store) -> dict[str, Runs]:
    """By stream, the bodies that this store was never given, though nobody has erased them."""
    found = defaultdict[str, Runs](tuple)
    for begun in journal(store):
        for target in begun.targets if begun.withheld else ():
            found[target.stream] = merged(found[target.stream] + target.versions)
    return dict(found)


def journal(store: Store) -> Iterator[ErasureBegun]:
    rows = rows_of(store, ERASURES.name)
    return filter(None, (_permanent_part(row[3], ErasureBegun) for row in rows))


def finished_after(store: Store, version: int) -> Iterator[ErasureBegun]:
    """The last entry of each erasure that began after this version of the journal, and is over."""
    for row, following in pairwise(rows_of(store, ERASURES.name, version + 1)):
        begun = _permanent_part(row[3], ErasureBegun)
        if begun and following[2] == ErasureFinished.event_type:
            yield begun


class _Found(msgspec.Struct):
    runs: Runs = ()


class ErasedVersions:
    """An erasure is never undone, so what has been found once is remembered."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._found = lru_cache(_MOST_REMEMBERED)(lambda stream: _Found())
        self._quiet: tuple[Head | None, dict[str, list[Runs]]] = (None, {})

    @property
    def used_journal(self) -> bool:
        return self._quiet[0] is not None

    def include(self, stream: StreamId, version: int, *, quietly: bool = True) -> bool:
        """Only `quietly` reads the journal, which holds every tenant's erasures."""
        found = self._found(stream)
        if includes(found.runs, version):
            return True
        met = list(found.runs)
        quiet = self._in_journal(stream) if quietly else ()
        for runs in chain(self._in_stream(stream, version), quiet):
            met += runs
            if includes(merged(runs), version):
                found.runs = merged(met)
                return True
        return self._store._lost_ending(stream) is not None

    def _in_stream(self, stream: StreamId, version: int) -> Iterator[Runs]:
        for _, _, topic, stored, _ in rows_backward(self._store, stream, version + 1):
            if topic == ContentErased.event_type and (erasure := _erasure_in(stored)):
                yield erasure.versions

    def _in_journal(self, stream: StreamId) -> Iterator[Runs]:
        head = self._store.head(ERASURES.name)
        if head != self._quiet[0]:
            quiet = defaultdict[str, list[Runs]](list)
            for begun in journal(self._store):
                for target in begun.targets if begun.quiet else ():
                    quiet[target.stream].append(target.versions)
            self._quiet = (head, quiet)
        yield from self._quiet[1].get(stream.name, ())
