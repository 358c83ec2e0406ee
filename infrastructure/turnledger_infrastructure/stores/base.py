"""A store is an eventsourcing recorder, plus heads, fast range reads and a log id."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cached_property
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

from eventsourcing.persistence import ApplicationRecorder, Notification, StoredEvent, Subscription

from turnledger_domain.erasure import Target
from turnledger_domain.runs import Runs
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.layout import hash_of, header_or_none, join, split
from turnledger_infrastructure.stores.views import Views

FIRST, LAST = -(2**62), 2**62
LAST_POSITION = 2**63 - 2
_PAGE = 256

OWNER_TOPICS = ("created", "forked", "turnledger.owned", "erased")
"""The events whose bodies can name a stream's user. An index may note which they are, not whom."""

Row: TypeAlias = tuple[int, int, str, bytes, bytes | None]
"""Position, version, topic, header and body. A plain tuple, as a load reads many thousands."""

_FIRST_ROWS, _MOST_ROWS, _MOST_BYTES = 16, 128, 8 * 2**20


_only_looking = ContextVar("only_looking", default=False)
is_only_looking = _only_looking.get


@contextmanager
def only_looking() -> Iterator[None]:
    """Within this, opening changes nothing. A store that it would migrate is `Unsupported`."""
    token = _only_looking.set(True)
    try:
        yield
    finally:
        _only_looking.reset(token)


class Head(NamedTuple):
    """A stream's last version and that event's hash. It is also the commit token."""

    version: int
    hash: bytes


class Advance(NamedTuple):
    """Move a stream's head, provided that it is still `expected`. None expects no head at all."""

    stream: str
    expected: Head | None
    head: Head


class TenantPage(NamedTuple):
    """Some of one tenant's events, in the log's order.

    `lost` says that a position which was passed over may have held an event of the tenant's that is
    gone. It only makes readers look closer, so a store that cannot tell leaves it false.
    """

    events: Sequence[Notification]
    lost: bool = False


class _Searched(NamedTuple):
    """A tenant's last position, as found when the log ended at this position and header."""

    found: int
    end: int
    hash: bytes


class Store(ApplicationRecorder):
    """A failure other than a conflict is a `StoreError`, and never quotes a record.

    A store that cannot `blank` sets `erases` to false, and erasure is refused before it begins.

    `tenants`, `streams_of`, `last_position_of` and `events_of` have defaults that read every
    tenant's data. Override them from an index, and a tenant pays only for its own. A stream is a
    tenant's if its name starts with `prefix_of(tenant)`.

    Implement the abstract methods, with the recorder's `select_notifications` and
    `max_notification_id`. `split_record` and `join_record` convert between a record's `state` and
    its header and body. Guard shared state with a `ForkSafeLock`, and test the store with
    `turnledger.testing.StoreConformance`.
    """

    schema_version = 1
    erases = True
    _compresses_from = LAST
    """The size from which the store would compress a body."""

    @property
    @abstractmethod
    def log_id(self) -> str:
        """Random, and fixed when the log is made, so that views can tell one log from another."""

    @abstractmethod
    def insert_events(
        self, stored_events: Sequence[StoredEvent], *, advance: Advance | None = None, **kwargs: Any
    ) -> Sequence[int]:
        """Durably store all the records, at the next positions, and move the head; or do neither.

        Raise eventsourcing's `IntegrityError` if a version is taken or the head has moved. Return
        no positions if they are given after the commit. Any later read must then have them.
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

    def tenants(self) -> Sequence[str]:
        """Every tenant that has a stream with a head, in any order."""
        return list({tenant for name in self.streams() if (tenant := tenant_in(name))})

    def streams_of(self, tenant: str, kind: str | None = None) -> Sequence[str]:
        """The tenant's streams that have a head, perhaps of one kind, in any order."""
        prefix = prefix_of(tenant, kind)
        return [name for name in self.streams() if name.startswith(prefix)]

    def last_position_of(self, tenant: str) -> int:
        """The position of the tenant's last event, or 0. It covers every acknowledged commit."""
        end = self.max_notification_id() or 0
        hash, known = self._hash_at(end), self._searched.get(tenant)
        if known is None or self._hash_at(known.end) != known.hash:
            known = _Searched(0, 0, b"")
        found, prefix, last, size = 0, prefix_of(tenant), end, _FIRST_ROWS
        while last > known.end and not found:
            first = max(last - size, known.end) + 1
            page = self.select_notifications(first, size, stop=last)
            found = max((n.id for n in page if str(n.originator_id).startswith(prefix)), default=0)
            # An empty page is a gap, which may be of any size.
            last, size = first - 1, _next_limit(size, map(_state_size, page)) if page else size * 2
        self._searched[tenant] = _Searched(found or known.found, end, hash)
        return found or known.found

    def events_of(
        self, tenant: str, after: int, limit: int, *, topics: Sequence[str] = ()
    ) -> TenantPage:
        """The tenant's first `limit` events past a position. Fewer means that there are no more.

        As with `select_notifications`, no event may later appear before one that was given.
        """
        prefix, events, lost = prefix_of(tenant), list[Notification](), False
        last = self.last_position_of(tenant)
        for found in in_log_order(self, after, topics=topics) if after < last else ():
            lost, after = lost or (not topics and found.id != after + 1), found.id
            if str(found.originator_id).startswith(prefix):
                events.append(found)
            if len(events) == limit or after >= last:
                break
        return TenantPage(events, lost)

    def _has_tenant_index(self) -> bool:
        return type(self).events_of is not Store.events_of

    def _has_lost(self, tenant: str) -> bool:
        """Whether an event that may be the tenant's is gone, in a way that no page can show."""
        return False

    @cached_property
    def _searched(self) -> dict[str, _Searched]:
        return {}

    def _hash_at(self, position: int) -> bytes:
        found = self.select_notifications(position, 1, stop=position)
        return hash_of(split(found[0].state)[0]) if found else b""

    def reindex(self) -> None:
        """Make the index of tenants afresh from the log, if it is kept apart and could be wrong."""

    def scrub(self, streams: Sequence[str]) -> None:
        """Remove the traces that `blank` left of these streams: journals, set-aside bytes."""

    def placed_at(self, first: int, last: int) -> Sequence[tuple[str, int]]:
        """The stream and version that were given each of these positions, if that is kept apart.

        It lets `verify` name what is missing from a gap.
        """
        return ()

    def removed_heads(self, tenant: str | None) -> Mapping[str, Head]:
        """Where each stream of this tenant, or of all, ended when rows were deleted from it.

        A store that notes this lets `verify` name a stream that was removed along with its head.
        """
        return {}

    def confirm(self, seen: tuple[str, Head] | None = None) -> None:
        """Wait until what has been read is as durable as a commit, or raise `StoreError`.

        It comes before any answer that a write is there already, and `seen` is the stream and
        event that showed it. Only a store that shows commits before they are durable needs it.
        """

    def _reading_ahead(self, stream: str, first: int = FIRST) -> AbstractContextManager[None]:
        """Within this, a store may answer the first few reads from one look at the log.

        They will be of the stream's head, of its last rows from `first`, and the journal's head.
        """
        return nullcontext()

    def _headers(self) -> "Store":
        """This store, for reads that use no body. Those of an encrypted one then need no key."""
        return self

    def _destroy_keys(self, targets: Iterable[Target], *, quiet: bool = False) -> None:
        """An encrypted store records these erasures, and destroys the keys of ended streams."""

    def _lost_ending(self, stream: StreamId) -> ContentErased | None:
        """The end of a stream whose key has been destroyed. A restored backup has yet to get it."""
        return None

    def _shut_out_first_release(self) -> None:
        """It knows no encryption, and would write plain text into a store that has it."""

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


def prefix_of(tenant: str, kind: str | None = None) -> str:
    """What the names of a tenant's streams start with. It ends in a slash."""
    name = StreamId(tenant, kind or "", "").name
    return name if kind else name[:-1]


def range_of(tenant: str | None) -> tuple[str, str]:
    """The names of a tenant's streams, or of all, sort from the first to before the second."""
    if tenant is None:
        return "", chr(0x10FFFF)
    return prefix_of(tenant), f"{prefix_of(tenant)[:-1]}0"


def heads_noted(notes: Iterable[tuple[str, int, bytes | None, bytes | None]]) -> dict[str, Head]:
    """Each stream's last note. One has a head's hash or, if no head covered the row, its header."""
    heads = {}
    for stream, version, hash, stored in notes:
        header = header_or_none(stored or b"")
        # A stray row that was cleared away is no loss.
        if hash or (header and (header.stream, header.version) == (stream, version)):
            heads[stream] = Head(version, hash or hash_of(stored or b""))
    return heads


def prefix_in(name: str) -> str:
    return name[: name.find("/") + 1]


def tenant_in(name: str) -> str | None:
    """The tenant that a stream's name, or a prefix of one, belongs to. The journal has none."""
    first, slash, _ = name.partition("/")
    stream = StreamId.parse(f"{first}//") if first and slash else None
    return stream.tenant if stream else None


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
        limit = min(_next_limit(limit, map(_state_size, page)), count)
        del page  # Or it would still be held while the next is read.


def pages_of(
    store: Store, tenant: str, after: int = 0, *, count: int = LAST, topics: Sequence[str] = ()
) -> Iterator[TenantPage]:
    limit = min(_FIRST_ROWS, count)
    while limit:
        page = store.events_of(tenant, after, limit, topics=topics)
        yield page
        if len(page.events) < limit:
            return
        after, count = page.events[-1].id, count - limit
        limit = min(_next_limit(limit, map(_state_size, page.events)), count)
        del page


def in_tenant_order(
    store: Store, tenant: str, after: int = 0, *, topics: Sequence[str] = ()
) -> Iterator[Notification]:
    return chain.from_iterable(map(itemgetter(0), pages_of(store, tenant, after, topics=topics)))


def _state_size(found: Notification) -> int:
    return len(found.state)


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
