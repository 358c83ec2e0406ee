"""Reads what erasure events say. They alone can account for a missing body."""

from collections.abc import Iterator
from itertools import chain
from typing import TypeVar

import msgspec

from turnledger_domain.erasure import ErasureBegun
from turnledger_domain.events import Event
from turnledger_domain.ports import Problem
from turnledger_domain.runs import Runs, includes, merged
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.record.layout import UNREADABLE, hash_of, header_or_none
from turnledger_infrastructure.stores.base import FIRST, LAST, Head, Row, Store, every_row

_MOST_REMEMBERED = 256


E = TypeVar("E", bound=Event)


def erasure_in(stored_header: bytes) -> ContentErased | None:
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
    last, page = LAST, 8
    while rows := store.read(stream.name, first, last, page, desc=True):
        yield from rows
        last, page = rows[-1][1] - 1, min(page * 4, 512)


def ending_of(store: Store, stream: StreamId) -> ContentErased | None:
    """The event that erased the stream whole, if one has."""
    head = store.head(stream.name)
    for _, _, topic, stored, _ in (
        store.read(stream.name, head.version, head.version) if head else ()
    ):
        if head and topic == ContentErased.event_type and hash_of(stored) == head.hash:
            erasure = erasure_in(stored)
            return erasure if erasure and erasure.whole else None
    return None


def has_ended(store: Store, stream: StreamId) -> bool:
    return ending_of(store, stream) is not None


def is_written_off(store: Store, problem: Problem) -> bool:
    """Whether the stream was already damaged when it was erased whole."""
    ending = problem.stream and ending_of(store, problem.stream)
    return bool(ending and ending.damaged_at is not None)


class ErasedVersions:
    """An erasure is never undone, so what has been found once is remembered."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._found: dict[StreamId, Runs] = {}
        self._quiet: tuple[Head | None, dict[str, Runs]] = (None, {})

    def include(self, stream: StreamId, version: int) -> bool:
        found = self._found.get(stream, ())
        if includes(found, version):
            return True
        for runs in chain(self._in_stream(stream, version), self._in_journal(stream)):
            found = merged(found + runs)
            if includes(found, version):
                if len(self._found) >= _MOST_REMEMBERED:
                    self._found = {}
                self._found[stream] = found
                return True
        return False

    def _in_stream(self, stream: StreamId, version: int) -> Iterator[Runs]:
        for _, _, topic, stored, _ in rows_backward(self._store, stream, version + 1):
            if topic == ContentErased.event_type and (erasure := erasure_in(stored)):
                yield erasure.versions

    def _in_journal(self, stream: StreamId) -> Iterator[Runs]:
        head = self._store.head(ERASURES.name)
        if head != self._quiet[0]:
            quiet: dict[str, Runs] = {}
            for row in every_row(self._store, ERASURES.name):
                begun = _permanent_part(row[3], ErasureBegun)
                for target in begun.targets if begun and begun.quiet else ():
                    quiet[target.stream] = quiet.get(target.stream, ()) + target.versions
            self._quiet = (head, quiet)
        yield self._quiet[1].get(stream.name, ())
