"""A store that lasts as long as its ledger, for tests."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any
from uuid import uuid4

from eventsourcing.persistence import IntegrityError, Notification, StoredEvent

from turnledger_domain.errors import InvalidArgument, closed
from turnledger_domain.runs import Runs
from turnledger_infrastructure.forks import ForkSafeLock
from turnledger_infrastructure.record.layout import split
from turnledger_infrastructure.stores.base import (
    Advance,
    Head,
    Row,
    Store,
    TenantPage,
    as_notification,
    prefix_in,
    prefix_of,
    tenant_in,
)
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
        self._tenant_positions: dict[str, list[int]] = {}
        self._tenant_streams: dict[str, list[str]] = {}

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
                self._tenant_positions.setdefault(prefix_in(stream), []).append(row[0])
            if advance:
                if advance.expected is None:
                    started = self._tenant_streams.setdefault(prefix_in(advance.stream), [])
                    started.append(advance.stream)
                self._heads[advance.stream] = advance.head
            return list(range(start, len(self._order) + 1))

    def head(self, stream: str) -> Head | None:
        with self._turn():
            return self._heads.get(stream)

    def streams(self) -> Sequence[str]:
        with self._turn():
            return list(self._heads)

    def tenants(self) -> Sequence[str]:
        with self._turn():
            return list(filter(None, map(tenant_in, self._tenant_streams)))

    def streams_of(self, tenant: str, kind: str | None = None) -> Sequence[str]:
        prefix = prefix_of(tenant, kind)
        with self._turn():
            names = self._tenant_streams.get(prefix_of(tenant), ())
            return [name for name in names if name.startswith(prefix)]

    def last_position_of(self, tenant: str) -> int:
        with self._turn():
            return self._tenant_positions.get(prefix_of(tenant), [0])[-1]

    def events_of(
        self, tenant: str, after: int, limit: int, *, topics: Sequence[str] = ()
    ) -> TenantPage:
        with self._turn():
            positions = self._tenant_positions.get(prefix_of(tenant), [])
            later = range(bisect_right(positions, after), len(positions))
            entries = (self._order[positions[index] - 1] for index in later)
            return TenantPage(_notifications(entries, limit, topics))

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
            return _notifications(entries, limit, topics)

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


def _notifications(
    entries: Iterable[tuple[str, Row]], limit: int, topics: Sequence[str]
) -> list[Notification]:
    notifications = (
        as_notification(position, stream, version, topic, header, body)
        for stream, (position, version, topic, header, body) in entries
        if not topics or topic in topics
    )
    return list(islice(notifications, limit))
