"""A store is an eventsourcing recorder, plus heads, fast range reads and a log id."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

from eventsourcing.persistence import ApplicationRecorder, Notification, StoredEvent, Subscription

from turnledger_domain.runs import Runs
from turnledger_infrastructure.record.layout import join
from turnledger_infrastructure.stores.views import Views

FIRST, LAST = -(2**62), 2**62
LAST_POSITION = 2**63 - 2
_PAGE = 256

Row: TypeAlias = tuple[int, int, str, bytes, bytes | None]
"""Position, version, topic, header and body. A plain tuple, as a load reads many thousands."""

_FIRST_ROWS, _MOST_ROWS, _MOST_BYTES = 16, 128, 8 * 2**20


class Head(NamedTuple):
    """A stream's last version and that event's hash. It is also the commit token."""

    version: int
    hash: bytes


class Advance(NamedTuple):
    """Move a stream's head, provided that it is still `expected`. None expects no head at all."""

    stream: str
    expected: Head | None
    head: Head


class Store(ApplicationRecorder):
    """A failure other than a conflict is a `StoreError`, and never quotes a record.

    A store that cannot `blank` sets `erases` to false, and erasure is refused before it begins.
    """

    schema_version = 1
    erases = True

    @property
    @abstractmethod
    def log_id(self) -> str:
        """Random, and fixed when the log is made, so that views can tell one log from another."""

    @abstractmethod
    def insert_events(
        self, stored_events: Sequence[StoredEvent], *, advance: Advance | None = None, **kwargs: Any
    ) -> Sequence[int]:
        """Durably store all the records, at the next positions, and move the head; or do neither.

        Raise eventsourcing's `IntegrityError` if a version is taken or the head has moved.
        """

    @abstractmethod
    def head(self, stream: str) -> Head | None:
        """Where the stream's last commit left it, or None if it has had none."""

    @abstractmethod
    def streams(self) -> Sequence[str]:
        """Every stream that has a head."""

    @abstractmethod
    def read(
        self, stream: str, first: int, last: int, limit: int | None = None, *, desc: bool = False
    ) -> Sequence[Row]:
        """The stream's rows from version `first` to `last`, inclusive, in order."""

    @abstractmethod
    def blank(self, stream: str, versions: Runs) -> None:
        """Durably remove the bodies in these inclusive ranges, and leave all else as it is.

        A version that is missing, damaged or already blank is no error.
        """

    def scrub(self, streams: Sequence[str]) -> None:
        """Remove the traces that `blank` left of these streams: journals, set-aside bytes."""

    def placed_at(self, first: int, last: int) -> Sequence[tuple[str, int]]:
        """The stream and version that were given each of these positions, if that is kept apart.

        It lets `verify` name what is missing from a gap.
        """
        return ()

    def confirm(self, seen: tuple[str, Head] | None = None) -> None:
        """Wait until what has been read is as durable as a commit, or raise `StoreError`.

        It comes before any answer that a write is there already, and `seen` is the stream and
        event that showed it. Only a store that shows commits before they are durable needs it.
        """

    def _file(self) -> Path | None:
        """The file whose permissions say who may read the log."""
        return None

    def _default_views(self) -> Views | None:
        """Where views go when the ledger is given no `views`. None keeps them in memory."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Release connections and files. Closing again does nothing."""

    def select_events(
        self,
        originator_id: UUID | str,
        *,
        gt: int | None = None,
        lte: int | None = None,
        desc: bool = False,
        limit: int | None = None,
    ) -> Sequence[StoredEvent]:
        first, last = FIRST if gt is None else gt + 1, LAST if lte is None else lte
        rows = self.read(str(originator_id), first, last, limit, desc=desc)
        return [
            StoredEvent(
                originator_id=originator_id,
                originator_version=version,
                topic=topic,
                state=join(header, body),
            )
            for _, version, topic, header, body in rows
        ]

    def subscribe(
        self, gt: int | None = None, topics: Sequence[str] = ()
    ) -> Subscription[ApplicationRecorder]:
        raise NotImplementedError("Readers poll select_notifications.")


def as_notification(
    position: int, stream: str, version: int, topic: str, header: bytes, body: bytes | None
) -> Notification:
    return Notification(
        id=position,
        originator_id=stream,
        originator_version=version,
        topic=topic,
        state=join(header, body),
    )


def every_row(store: Store, stream: str) -> Iterator[Row]:
    first = FIRST
    while rows := store.read(stream, first, LAST, _PAGE):
        yield from rows
        if len(rows) < _PAGE:
            return
        first = rows[-1][1] + 1


def every_notification(store: Store, after: int = 0) -> Iterator[Notification]:
    while page := store.select_notifications(after + 1, _PAGE):
        yield from page
        after = page[-1].id


def in_log_order(
    store: Store, after: int = 0, *, count: int = LAST, topics: Sequence[str] = ()
) -> Iterator[Notification]:
    limit = min(_FIRST_ROWS, count)
    while limit and (page := store.select_notifications(after + 1, limit, topics=topics)):
        yield from page
        if len(page) < limit:
            return
        after, count = page[-1].id, count - len(page)
        limit = min(_next_limit(limit, (len(found.state) for found in page)), count)
        del page  # Or it would still be held while the next is read.


def rows_of(store: Store, stream: str, first: int = FIRST, *, desc: bool = False) -> Iterator[Row]:
    last, limit = LAST, _FIRST_ROWS
    while rows := store.read(stream, first, last, limit, desc=desc):
        yield from rows
        if len(rows) < limit:
            return
        first, last = (first, rows[-1][1] - 1) if desc else (rows[-1][1] + 1, last)
        limit = _next_limit(limit, map(_size, rows))
        del rows


def _size(row: Row) -> int:
    return len(row[3]) + len(row[4] or b"")


def _next_limit(limit: int, sizes: Iterable[int]) -> int:
    """A store counts rows and not bytes, so the last page has to speak for the next."""
    return max(1, min(limit * 2, _MOST_ROWS, _MOST_BYTES // (max(sizes) + 1)))
