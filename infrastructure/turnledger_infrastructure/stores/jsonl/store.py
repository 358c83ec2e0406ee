"""The store itself. It keeps no file open and no offsets, so it sees what other processes do."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from eventsourcing.persistence import Notification, StoredEvent

from turnledger_domain.errors import closed
from turnledger_domain.runs import Runs
from turnledger_infrastructure.stores.base import LAST, Advance, Head, Row, Store, as_notification
from turnledger_infrastructure.stores.jsonl import commits, marks, order
from turnledger_infrastructure.stores.jsonl.folder import SCHEMA_VERSION, Folder, file_name
from turnledger_infrastructure.stores.jsonl.order import Tip
from turnledger_infrastructure.stores.jsonl.streams import UNKNOWN_POSITION, Span, StreamFiles
from turnledger_infrastructure.stores.sqlite.views import SqliteViews


class JsonlStore(Store):
    """Versions must rise within a stream: one below the last counts as taken."""

    schema_version = SCHEMA_VERSION

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self.path = path
        self._closed = False
        self._folder = Folder(path)
        self._streams = StreamFiles(self._folder)
        with self._using("opened"):
            self._log_id = self._folder.open(create=create)
            order.size(self._folder)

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
            return list(commits.commit(self._folder, tip, extents, stored_events, advance))

    def head(self, stream: str) -> Head | None:
        with self._using("read"):
            if extent := self._streams.quick_extent(stream):
                return extent.head
            with self._alone():
                return self._streams.extent(stream).head

    def streams(self) -> Sequence[str]:
        with self._using("read"):
            found, doubtful = marks.glance(self._folder)
            if doubtful:
                with self._alone():
                    found += filter(None, map(marks.read_file, doubtful))
        return [stream for stream, mark in found if mark.head]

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
            page = self._notifications(first, min(last, first + limit - 1))
            found += [each for each in page if not topics or each.topic in topics]
            first += limit
        return found[:limit]

    def _notifications(self, first: int, last: int) -> list[Notification]:
        positions: dict[str, dict[int, int]] = defaultdict(dict)
        with self._using("read"):
            for position, stream, version in order.places(self._folder, first, last):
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

    def _file(self) -> Path:
        return self._folder.identity

    def _default_views(self) -> SqliteViews:
        return SqliteViews(self.path / "views.db")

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
