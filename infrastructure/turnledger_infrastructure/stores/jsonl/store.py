"""The store itself. It keeps no file open and no offsets, so it sees what other processes do."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from eventsourcing.persistence import Notification, StoredEvent

from turnledger_domain.errors import StoreError, Unsupported, closed
from turnledger_domain.runs import Runs
from turnledger_infrastructure.stores.base import (
    LAST,
    Advance,
    Head,
    Row,
    Store,
    TenantPage,
    as_notification,
    is_only_looking,
    prefix_of,
    tenant_in,
)
from turnledger_infrastructure.stores.jsonl import commits, marks, order
from turnledger_infrastructure.stores.jsonl.folder import SCHEMA_VERSION, Folder, file_name
from turnledger_infrastructure.stores.jsonl.order import Place, Tip
from turnledger_infrastructure.stores.jsonl.streams import UNKNOWN_POSITION, Span, StreamFiles
from turnledger_infrastructure.stores.jsonl.tenants import STRETCH, TenantIndex
from turnledger_infrastructure.stores.sqlite.views import SqliteViews

_TURN_FOR_WRITERS = 0.01


class JsonlStore(Store):
    """Versions must rise within a stream: one below the last counts as taken."""

    schema_version = SCHEMA_VERSION

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self.path = path
        self._closed = False
        self._folder = Folder(path)
        self._streams = StreamFiles(self._folder)
        self._tenants = TenantIndex(self._folder)
        with self._using("opened"):
            self._log_id = self._folder.open(create=create)
            order.size(self._folder)
        if not is_only_looking():
            self._index()
        elif self._lacks_index():
            raise Unsupported(f"The store at {path} has no index. Run `turnledger migrate`.")

    def _lacks_index(self) -> bool:
        with self._using("read"):
            tip = order.read_tip(self._folder)
            return tip is not None and self._tenants.is_behind(tip.position)

    def _index(self) -> None:
        """Opening never waits for a commit, unless the index is far behind."""
        with suppress(StoreError), self._using("indexed"):
            while (tip := order.read_tip(self._folder)) and self._tenants.is_behind(tip.position):
                with self._alone() as tip:
                    if not self._tenants.extend(tip.position):
                        return
                time.sleep(_TURN_FOR_WRITERS)

    def reindex(self) -> None:
        with self._using("indexed"), self._alone():
            self._tenants.discard()
        self._index()

    @property
    def log_id(self) -> str:
        return self._log_id

    def insert_events(
        self, stored_events: Sequence[StoredEvent], *, advance: Advance | None = None, **kwargs: Any
    ) -> Sequence[int]:
        touched = [advance.stream] if advance else []
        touched += [str(event.originator_id) for event in stored_events]
        with self._using("written"), self._alone() as tip:
            extents = {stream: self._streams.extent(stream) for stream in dict.fromkeys(touched)}
            positions = list(commits.commit(self._folder, tip, extents, stored_events, advance))
            if positions and positions[-1] // STRETCH > tip.position // STRETCH:
                self._tenants.extend(positions[-1])
            return positions

    def head(self, stream: str) -> Head | None:
        with self._using("read"):
            if extent := self._streams.quick_extent(stream):
                return extent.head
            with self._alone():
                return self._streams.extent(stream).head

    def streams(self) -> Sequence[str]:
        return self._streams_with("")

    def streams_of(self, tenant: str, kind: str | None = None) -> Sequence[str]:
        return self._streams_with(prefix_of(tenant, kind))

    def _streams_with(self, prefix: str) -> Sequence[str]:
        with self._using("read"):
            found, doubtful = marks.glance(self._folder, prefix)
            if doubtful:
                with self._alone():
                    found += filter(None, map(marks.read_file, doubtful))
        return [stream for stream, mark in found if mark.head and stream.startswith(prefix)]

    def tenants(self) -> Sequence[str]:
        try:
            end = self.max_notification_id() or 0
            with self._using("read"):
                return list(filter(None, map(tenant_in, self._tenants.prefixes(end))))
        except StoreError:  # The heads can still say, when the order is damaged.
            return super().tenants()

    def last_position_of(self, tenant: str) -> int:
        end = self.max_notification_id() or 0
        with self._using("read"):
            return self._tenants.last_position(prefix_of(tenant), end)

    def events_of(
        self, tenant: str, after: int, limit: int, *, topics: Sequence[str] = ()
    ) -> TenantPage:
        end, found, lost = self.max_notification_id() or 0, list[Notification](), False
        while len(found) < limit:
            wanted = limit if topics else limit - len(found)
            with self._using("read"):
                places, gap = self._tenants.places(prefix_of(tenant), after, wanted, end)
            page = self._notifications(places)
            found += [each for each in page if not topics or each.topic in topics]
            lost = lost or gap or len(page) < len(places)
            if len(places) < wanted:
                break
            after = places[-1][0]
        return TenantPage(found[:limit], lost)

    def read(
        self, stream: str, first: int, last: int, limit: int | None = None, *, desc: bool = False
    ) -> Sequence[Row]:
        span = Span(first, last, limit, desc)
        with self._using("read"):
            rows = self._streams.quick_rows(stream, span)
            if rows is None:
                with self._alone():
                    rows = self._streams.rows(stream, span)
        return rows[::-1] if desc else rows

    def select_notifications(
        self,
        start: int | None,
        limit: int,
        stop: int | None = None,
        topics: Sequence[str] = (),
        *,
        inclusive_of_start: bool = True,
    ) -> Sequence[Notification]:
        first = max((start or 0) + (not inclusive_of_start), 1)
        last = min(self.max_notification_id() or 0, LAST if stop is None else stop)
        found: list[Notification] = []
        while first <= last and len(found) < limit:
            page = self._notifications(
                order.places(self._folder, first, min(last, first + limit - 1))
            )
            found += [each for each in page if not topics or each.topic in topics]
            first += limit
        return found[:limit]

    def _notifications(self, places: Iterable[Place]) -> list[Notification]:
        positions: dict[str, dict[int, int]] = defaultdict(dict)
        with self._using("read"):
            for position, stream, version in places:
                positions[stream][version] = position
        found = [
            as_notification(wanted[version], stream, version, topic, header, body)
            for stream, wanted in positions.items()
            for position, version, topic, header, body in self.read(
                stream, min(wanted), max(wanted)
            )
            if version in wanted and position in (wanted[version], UNKNOWN_POSITION)
        ]
        return sorted(found, key=lambda notification: notification.id)

    def placed_at(self, first: int, last: int) -> Sequence[tuple[str, int]]:
        with self._using("read"):
            return [place[1:] for place in order.places(self._folder, first, last)]

    def max_notification_id(self) -> int | None:
        with self._using("read"):
            if tip := commits.settled_tip(self._folder):
                return tip.position or None
            with self._alone() as tip:
                return tip.position or None

    def blank(self, stream: str, versions: Runs) -> None:
        with self._using("written"), self._alone():
            commits.blank(self._folder, stream, self._streams.extent(stream), versions)

    def scrub(self, streams: Sequence[str]) -> None:
        with self._using("scrubbed"), self._alone():
            for stream in streams:
                self._streams.extent(stream)  # A torn tail may not have been set aside yet.
            self._folder.remove_copies(set(map(file_name, streams)))

    def _shut_out_first_release(self) -> None:
        with self._using("written"):
            self._folder.mark_as_encrypted(self._log_id)

    def _file(self) -> Path:
        return self._folder.identity

    def _default_views(self) -> SqliteViews:
        may_write = any(os.access(each, os.W_OK) for each in (self.path, self._folder.order))
        return SqliteViews(self.path / "views.db" if may_write else None)

    def close(self) -> None:
        self._closed = True

    def _using(self, doing: str) -> AbstractContextManager[None]:
        if self._closed:
            raise closed()
        return self._folder.failing_as(doing)

    @contextmanager
    def _alone(self) -> Iterator[Tip]:
        with self._folder.lock.held():
            yield commits.settle(self._folder)
