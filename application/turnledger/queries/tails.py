"""What comes next in the log, or in one session, for a reader that has got to some place."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Generic, NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from turnledger.core.remains import last_of_kin
from turnledger.core.scope import Log, Scope
from turnledger.core.watcher import EVERYTHING, Shared
from turnledger.queries import catalog
from turnledger_domain.errors import InvalidArgument, LogRewound
from turnledger_domain.events import Recorded
from turnledger_domain.folds import Owned
from turnledger_domain.ports import Batch, Cursor, Problem
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import ERASURES, StreamId, require_version
from turnledger_domain.values import checked_count
from turnledger_infrastructure.record.erasures import has_ended, rows_backward
from turnledger_infrastructure.record.inference import with_charges
from turnledger_infrastructure.record.ownership import owner_of
from turnledger_infrastructure.stores.base import Head, prefix_of, rows_of

P = TypeVar("P")
T = TypeVar("T")

NOW = "now"

_FIRST_BATCH, _LARGEST_BATCH = 64, 512
_MOST_REMEMBERED = 10_000
_SHORT_HASH = 3  # So many bytes fit beside a position in one 64-bit integer.


class Stretch(NamedTuple, Generic[P]):
    """What a reader may see of one read, and the place after it. Nothing follows the `last`."""

    events: Sequence[Recorded]
    place: P
    damage: Sequence[Problem] = ()
    is_last: bool = False


class Tail(Protocol[P]):
    """It keeps no place of its own, so any thread can read for it."""

    scope: Scope
    topic: str
    ancestors: frozenset[str]
    start: P

    def read(self, place: P, shared: Shared) -> Stretch[P] | None:
        """None if nothing is new. Readers that get the same place back may see the same."""


def once(shared: Shared, key: object, read: Callable[..., T], *arguments: object) -> T:
    if key not in shared:
        shared[key] = read(*arguments)
    found: T = shared[key]
    return found


def ends_stream(event: Recorded) -> bool:
    return isinstance(event.data, ContentErased) and event.data.whole


class SessionPlace(NamedTuple):
    """`heard` has, for each ancestor of a fork, the last version that was looked at."""

    head: Head
    heard: tuple[int, ...]


class SessionTail:
    """A fork's starts with its own first event, and has erasures of what it inherits.

    Damage raises.
    """

    def __init__(self, scope: Scope, stream: StreamId, after: int | str) -> None:
        self.scope, self.topic, self._stream = scope, stream.name, stream
        reader, head = scope.log.reader, scope.head(stream)
        version = head.version if after == NOW else checked_count(after, "after")
        if version:
            require_version(stream, version, head.version)
        own, *self._inherited = reader.lineage(stream, head.version)
        self.ancestors = frozenset(segment.stream.name for segment in self._inherited)
        version = max(version, own.first - 1)
        heard = tuple(
            scope.last_version(each.stream)
            if after == NOW
            else self._version_beside(each.stream, max(version, own.first))
            for each in self._inherited
        )
        self.start = SessionPlace(reader.tip(stream, version) if version else Head(0, b""), heard)
        self._was_over = version == head.version and has_ended(scope.log.store, stream)

    def read(self, place: SessionPlace, shared: Shared) -> Stretch[SessionPlace] | None:
        if self._was_over:
            return Stretch((), place, is_last=True)
        return once(shared, place, self._read, place)

    def _read(self, place: SessionPlace) -> Stretch[SessionPlace] | None:
        reader, stream, head = self.scope.log.reader, self._stream, place.head
        end = reader.head(stream)
        # These are read second and given first, so whoever resumes from a version misses none.
        heard = tuple(self.scope.last_version(each.stream) for each in self._inherited)
        events = list(self._inherited_erasures(place, heard))
        if end == head:
            return None if heard == place.heard else Stretch(events, SessionPlace(head, heard))
        if end is None or end.version <= head.version:
            raise reader.damage(stream)
        if end.version > head.version + _FIRST_BATCH:
            end = reader.tip(stream, head.version + _FIRST_BATCH)
        read = reader.forward(stream, head.version + 1, end, head.hash or None)
        events += with_charges(reader, read)
        return Stretch(events, SessionPlace(end, heard), is_last=ends_stream(events[-1]))

    def _version_beside(self, ancestor: StreamId, version: int) -> int:
        """The ancestor's last that was written before this version of the fork."""
        position = self.scope.log.reader.at(self._stream, version).position
        rows = rows_backward(self.scope.log.store._headers(), ancestor)
        return next((row[1] for row in rows if 0 < row[0] < position), 0)

    def _inherited_erasures(self, place: SessionPlace, heard: Sequence[int]) -> Iterator[Recorded]:
        """Each has the follower's own version, which is then still the one to resume from."""
        log = self.scope.log
        for (ancestor, _, last), old, new in zip(self._inherited, place.heard, heard, strict=True):
            rows = rows_of(log.store._headers(), ancestor.name, old + 1) if new > old else ()
            for _, version, topic, _, _ in rows:
                if version > new or topic != ContentErased.event_type:
                    continue
                event = log.reader.at(ancestor, version)
                erased = event.data.versions if isinstance(event.data, ContentErased) else ()
                if runs := tuple((a, min(z, last)) for a, z in erased if a <= last):
                    yield replace(event, version=place.head.version, data=ContentErased(runs))


class Place(NamedTuple):
    """`stops` has the first bad version of each damaged stream. `seen` is one of the user's."""

    cursor: Cursor
    seen: StreamId | None = None
    stops: Mapping[StreamId, int] = {}


class _Page:
    """A batch, and what its readers ask the store about it. `owners` outlasts it."""

    def __init__(self, log: Log, batch: Batch, owners: dict[StreamId, str | None]) -> None:
        self.batch, self._store, self._owners = batch, log.store, owners
        self.events = [event for event in batch.events if event.stream != ERASURES]
        for event in self.events:
            if event.type == Owned.event_type:  # A claim gives the stream a user.
                owners.pop(event.stream, None)

    def owner(self, stream: StreamId) -> str | None:
        try:
            return self._owners[stream]
        except KeyError:
            if len(self._owners) >= _MOST_REMEMBERED:
                self._owners.clear()
            self._owners[stream] = owner = owner_of(self._store, stream)[0]
            return owner

    def events_of(self, user: str, seen: StreamId | None) -> list[Recorded]:
        """An ended stream has no user. It has the same last of kin as one that the user saw."""
        found = {event.position: event for event in self._by_owner.get(user, ())}
        for event, last, is_gone in self._endings:
            if self.owner(last) == user or (is_gone and seen and self._last_of_kin(seen) == last):
                found[event.position] = event
        return [found[position] for position in sorted(found)]

    @cached_property
    def _by_owner(self) -> dict[str | None, list[Recorded]]:
        found: dict[str | None, list[Recorded]] = {}
        for event in self.events:
            found.setdefault(self.owner(event.stream), []).append(event)
        return found

    @cached_property
    def _last_of_kin(self) -> Callable[[StreamId], StreamId]:
        return cache(partial(last_of_kin, self._store))

    @cached_property
    def _endings(self) -> list[tuple[Recorded, StreamId, bool]]:
        lasts = ((e, self._last_of_kin(e.stream)) for e in self.events if ends_stream(e))
        return [(event, last, has_ended(self._store, last)) for event, last in lasts]


class LogTail:
    """A tenant's events, a user's or everyone's. A damaged stream is named once, and left out."""

    ancestors = frozenset[str]()

    def __init__(self, scope: Scope, after: Cursor | None, all_tenants: bool = False) -> None:
        """With no cursor, it starts from now."""
        scope.visible(all_tenants)
        self.scope, self._tenant = scope, None if all_tenants else scope.tenant
        self.topic = EVERYTHING if all_tenants else prefix_of(scope.tenant)
        self._limit = _FIRST_BATCH
        self._owners: tuple[Cursor | None, dict[StreamId, str | None]] = None, {}
        feed, seen = scope.log.feed, None
        if after and len(after.hash) == _SHORT_HASH:
            whole = feed.cursor_at(after.position)
            after = whole if whole and whole.hash.startswith(after.hash) else after
        if after is None:
            after = feed.cursor_at(feed.last_position(self._tenant)) or Cursor()
            if scope.user is not None:
                seen = next((scope.stream(s.id) for s in catalog.sessions(scope, limit=1)), None)
        elif after.hash and scope.user is not None:
            at = scope.log.store.select_notifications(after.position, 1, stop=after.position)
            seen = StreamId.parse(str(at[0].originator_id)) if at else None
        self.start = Place(after, seen)

    def read(self, place: Place, shared: Shared) -> Stretch[Place] | None:
        alike = self.scope.user, place.cursor, place.seen, *place.stops.items()
        return once(shared, alike, self._visible, place, shared)

    def _visible(self, place: Place, shared: Shared) -> Stretch[Place] | None:
        page = once(shared, place.cursor, self._read, place.cursor)
        if page is None:
            return None
        user, stops, damage = self.scope.user, place.stops, []
        for problem in page.batch.damage:
            stream = problem.stream
            if stream and stream not in stops and (user is None or page.owner(stream) == user):
                stops = {**stops, stream: problem.version or 0}
                damage.append(problem)
        events = page.events if user is None else page.events_of(user, place.seen)
        if stops:
            events = [e for e in events if e.version < stops.get(e.stream, e.version + 1)]
        seen = events[-1].stream if events else place.seen
        return Stretch(events, Place(page.batch.cursor, seen, stops), damage)

    def _read(self, cursor: Cursor) -> _Page | None:
        feed = self.scope.log.feed
        batch = feed.read(cursor.position, self._limit, self._tenant)
        if cursor.hash and feed.cursor_at(cursor.position) != cursor:
            raise LogRewound(
                f"The log no longer has the event read at position {cursor.position}. "
                "It was restored, replaced or edited. Follow it again from the start."
            )
        if batch is None:
            return None
        # What is known of owners holds only while no claim can have been missed.
        owners = self._owners[1] if self._owners[0] == cursor else {}
        self._owners, self._limit = (batch.cursor, owners), min(self._limit * 2, _LARGEST_BATCH)
        return _Page(self.scope.log, batch, owners)


def cursor_from(after: str | None) -> Cursor | None:
    if after is None or after == NOW:
        return None if after else Cursor()
    found = isinstance(after, str) and re.fullmatch(
        r"([0-9]{1,18})\.([0-9a-f]{64}|[0-9a-f]{6})", after
    )
    if not found:
        raise InvalidArgument(
            'That is not a cursor. Pass the `cursor` of the last event you took, or "now".'
        )
    return Cursor(int(found[1]), bytes.fromhex(found[2]))
