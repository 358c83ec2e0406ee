"""A store that lasts as long as its ledger, for tests."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from itertools import islice
from operator import itemgetter
from typing import Any
from uuid import uuid4

from eventsourcing.persistence import IntegrityError, Notification, StoredEvent

from turnledger_domain.errors import InvalidArgument, closed
from turnledger_domain.runs import Runs
from turnledger_infrastructure.forks import ForkSafeLock
from turnledger_infrastructure.record.layout import split
from turnledger_infrastructure.stores.base import Advance, Head, Row, Store, as_notification
from turnledger_infrastructure.stores.urls import EXAMPLES

_version = itemgetter(1)


def open_url(url: str, *, create: bool) -> "MemoryStore":
    if url != "memory://":
        raise InvalidArgument(f"This store takes no path or options. Use {EXAMPLES}.")
    return MemoryStore()


class MemoryStore(Store):
    def __init__(self) -> None:
        self._log_id = uuid4().hex
        self._lock = ForkSafeLock()
        self._closed = False
        self._order: list[tuple[str, Row]] = []
        self._rows: dict[str, list[Row]] = {}
        self._heads: dict[str, Head] = {}

    @property
    def log_id(self) -> str:
        return self._log_id

    def insert_events(
        self, stored_events: Sequence[StoredEvent], *, advance: Advance | None = None, **kwargs: Any
    ) -> Sequence[int]:
        places = [(str(event.originator_id), event.originator_version) for event in stored_events]
        with self._turn():
            if advance and self._heads.get(advance.stream) != advance.expected:
                raise IntegrityError("The head has moved.")
            if len(set(places)) < len(places) or any(self._slice(s, v, v) for s, v in places):
                raise IntegrityError("The version is taken.")
            start = len(self._order) + 1
            for (stream, version), event in zip(places, stored_events, strict=True):
                row = (len(self._order) + 1, version, event.topic, *split(event.state))
                self._order.append((stream, row))
                insort(self._rows.setdefault(stream, []), row, key=_version)
            if advance:
                self._heads[advance.stream] = advance.head
            return list(range(start, len(self._order) + 1))

    def head(self, stream: str) -> Head | None:
        with self._turn():
            return self._heads.get(stream)

    def streams(self) -> Sequence[str]:
        with self._turn():
            return list(self._heads)

    def read(
        self, stream: str, first: int, last: int, limit: int | None = None, *, desc: bool = False
    ) -> Sequence[Row]:
        with self._turn():
            found = self._slice(stream, first, last)
            return [self._rows[stream][i] for i in (found[::-1] if desc else found)[:limit]]

    def _slice(self, stream: str, first: int, last: int) -> range:
        rows = self._rows.get(stream, [])
        return range(bisect_left(rows, first, key=_version), bisect_right(rows, last, key=_version))

    def select_notifications(
        self,
        start: int | None,
        limit: int,
        stop: int | None = None,
        topics: Sequence[str] = (),
        *,
        inclusive_of_start: bool = True,
    ) -> Sequence[Notification]:
        skip = max((start or 0) - inclusive_of_start, 0)
        with self._turn():
            entries = map(self._order.__getitem__, range(len(self._order))[skip:stop])
            notifications = (
                as_notification(position, stream, version, topic, header, body)
                for stream, (position, version, topic, header, body) in entries
                if not topics or topic in topics
            )
            return list(islice(notifications, limit))

    def max_notification_id(self) -> int | None:
        with self._turn():
            return len(self._order) or None

    def blank(self, stream: str, versions: Runs) -> None:
        with self._turn():
            for first, last in versions:
                for index in self._slice(stream, first, last):
                    row = self._rows[stream][index] = (*self._rows[stream][index][:4], None)
                    self._order[row[0] - 1] = (stream, row)

    def close(self) -> None:
        self._closed = True

    def _turn(self) -> ForkSafeLock:
        if self._closed:
            raise closed()
        return self._lock
