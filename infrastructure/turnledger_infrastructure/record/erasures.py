"""Reads what a stream's own erasure events say. They alone can account for a missing body."""

from collections.abc import Iterator

import msgspec

from turnledger_domain.runs import Runs, includes, merged
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.layout import UNREADABLE, hash_of, header_or_none
from turnledger_infrastructure.stores.base import FIRST, LAST, Head, Row, Store

_MOST_REMEMBERED = 256


def erasure_in(stored_header: bytes) -> ContentErased | None:
    header = header_or_none(stored_header)
    if header is None or header.type != ContentErased.event_type:
        return None
    try:
        return msgspec.json.decode(header.facts, type=ContentErased)
    except UNREADABLE:
        return None


def rows_backward(store: Store, stream: StreamId, first: int = FIRST) -> Iterator[Row]:
    last, page = LAST, 8
    while rows := store.read(stream.name, first, last, page, desc=True):
        yield from rows
        last, page = rows[-1][1] - 1, min(page * 4, 512)


def is_erased_whole(store: Store, stream: StreamId, head: Head) -> bool:
    for _, _, topic, stored, _ in store.read(stream.name, head.version, head.version):
        if topic == ContentErased.event_type and hash_of(stored) == head.hash:
            erasure = erasure_in(stored)
            return erasure is not None and erasure.whole
    return False


class ErasedVersions:
    """An erasure is never undone, so what has been found once is remembered."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._found: dict[StreamId, Runs] = {}

    def include(self, stream: StreamId, version: int) -> bool:
        found = self._found.get(stream, ())
        if includes(found, version):
            return True
        for _, _, topic, stored, _ in rows_backward(self._store, stream, version + 1):
            if topic == ContentErased.event_type and (erasure := erasure_in(stored)):
                found = merged(found + erasure.versions)
                if includes(found, version):
                    if len(self._found) >= _MOST_REMEMBERED:
                        self._found = {}
                    self._found[stream] = found
                    return True
        return False
