"""Events as they are stored: a page for an audit, or a feed for a team's own consumers."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import islice

from turnledger.core.remains import last_of_kin
from turnledger.core.scope import Scope
from turnledger.queries.page import Page, number_in, one_more_than
from turnledger_domain.errors import InvalidArgument, LogRewound
from turnledger_domain.events import Recorded
from turnledger_domain.folds import Owned
from turnledger_domain.ports import Cursor
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import StreamId, require_version
from turnledger_domain.values import checked_count, checked_list, checked_time
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.record.erasures import has_ended

_POLL_SECONDS = 0.1
_FIRST_BATCH, _LARGEST_BATCH = 64, 512
_MOST_REMEMBERED = 10_000


class Tail:
    """One step at a time, so that the sync and the async driver can each wait in their own way."""

    def __init__(
        self, scope: Scope, after: Cursor, all_tenants: bool, timeout: float | None
    ) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InvalidArgument(f"timeout is a number of seconds or None, not {timeout!r}.")
        self._scope, self._cursor, self._timeout = scope, after, timeout
        self._tenant = None if all_tenants else scope.tenant
        self._is_visible, self._seen = scope.visible(all_tenants), dict[StreamId, bool]()
        self._last_seen: StreamId | None = None
        if after.hash and scope.user is not None:
            at = scope.log.store.select_notifications(after.position, 1, stop=after.position)
            self._last_seen = StreamId.parse(str(at[0].originator_id)) if at else None
        self._stops: dict[StreamId, int] = {}
        self._idle_since: float | None = None
        self._batch = _FIRST_BATCH
        self.pause = 0.0

    def step(self) -> Sequence[Recorded] | None:
        """The next events, to be followed by a `pause`. None once the timeout has passed."""
        events, now = self._read(), time.monotonic()
        self.pause = _POLL_SECONDS if events is None else 0
        self._idle_since = None if events else self._idle_since or now
        if (
            events is None
            and self._timeout is not None
            and now - (self._idle_since or now) >= self._timeout
        ):
            return None
        return events or ()

    def _read(self) -> Sequence[Recorded] | None:
        feed = self._scope.log.feed
        batch = feed.read(self._cursor.position, self._batch, self._tenant)
        if self._cursor.hash and feed.cursor_at(self._cursor.position) != self._cursor:
            raise LogRewound(
                f"The log no longer has the event read at position {self._cursor.position}. "
                "It was restored, replaced or edited. Follow it again from the start."
            )
        if batch is None:
            return None
        self._cursor, self._batch = batch.cursor, min(self._batch * 2, _LARGEST_BATCH)
        for event in batch.events:
            if event.type == Owned.event_type:  # A claim gives the stream a user.
                self._seen.pop(event.stream, None)
        for problem in batch.damage:
            if problem.stream and problem.stream not in self._stops and self._sees(problem.stream):
                self._stops[problem.stream] = problem.version or 0
                log.warning("damage_skipped", tenant=problem.stream.tenant, detail=str(problem))
        stops = self._stops
        events = [
            e
            for e in batch.events
            if (self._sees(e.stream) or self._ends_ours(e))
            and e.version < stops.get(e.stream, e.version + 1)
        ]
        self._last_seen = events[-1].stream if events else self._last_seen
        return events

    def _ends_ours(self, event: Recorded) -> bool:
        """An ended stream has no user. It has the same last of kin as one that the user saw."""
        store, seen = self._scope.log.store, self._last_seen
        if seen is None or not (isinstance(event.data, ContentErased) and event.data.whole):
            return False
        last, ours = last_of_kin(store, event.stream), last_of_kin(store, seen)
        return self._sees(last) or (last == ours and has_ended(store, last))

    def _sees(self, stream: StreamId) -> bool:
        if stream not in self._seen:
            if len(self._seen) >= _MOST_REMEMBERED:
                self._seen.clear()
            self._seen[stream] = self._is_visible(stream)
        return self._seen[stream]


def cursor_from(after: str | None) -> Cursor:
    found = (
        re.fullmatch(r"([0-9]{1,18})\.([0-9a-f]{64})", after) if isinstance(after, str) else None
    )
    if after is not None and found is None:
        raise InvalidArgument("That is not a cursor. Pass the `cursor` of the last event you took.")
    return Cursor(int(found[1]), bytes.fromhex(found[2])) if found else Cursor()


def follow(tail: Tail) -> Iterator[Recorded]:
    while (events := tail.step()) is not None:
        yield from events
        time.sleep(tail.pause)


def events(
    scope: Scope,
    *,
    session_id: str | None,
    type: str | Iterable[str] | None,
    actor: str | None,
    since: datetime | str | None,
    until: datetime | str | None,
    limit: int | None,
    cursor: str | None,
) -> Page[Recorded]:
    types = None if type is None else [type] if isinstance(type, str) else checked_list(type)
    start = None if since is None else checked_time(since, "since")
    end = None if until is None else checked_time(until, "until")
    after = 0 if cursor is None else number_in(cursor)
    source = (
        _of_tenant(scope, after) if session_id is None else _of_session(scope, session_id, after)
    )
    matching = (
        event
        for event in source
        if (types is None or event.type in types)
        and (actor is None or event.actor == actor)
        and (start is None or event.time >= start)
        and (end is None or event.time <= end)
    )
    found = list(islice(matching, one_more_than(limit)))
    page = found[:limit]
    if len(page) == len(found):
        return Page(page)
    return Page(page, str(page[-1].position if session_id is None else page[-1].version))


def event(scope: Scope, session_id: str, version: int) -> Recorded:
    stream, head = scope.find(session_id, even_erased=True)
    require_version(stream, checked_count(version, "version", least=1), head.version)
    return scope.log.reader.at(stream, version)


def _of_session(scope: Scope, session_id: str, after: int) -> Iterator[Recorded]:
    stream, head = scope.find(session_id, even_erased=True)
    first = scope.log.reader.holder(stream, head.version).first
    return scope.log.reader.forward(stream, max(first, after + 1), head)


def _of_tenant(scope: Scope, after: int) -> Iterator[Recorded]:
    return follow(Tail(scope, Cursor(after), all_tenants=False, timeout=0))
