"""The event feed for a team's own consumers."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from turnledger.scope import Scope
from turnledger_domain.errors import InvalidArgument, LogRewound
from turnledger_domain.events import Recorded
from turnledger_domain.ports import Cursor
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.logs import log

_POLL_SECONDS = 0.1
_BATCH = 500


class Tail:
    """One step at a time, so that the sync and the async driver can each wait in their own way."""

    def __init__(
        self, scope: Scope, after: Cursor, all_tenants: bool, timeout: float | None
    ) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InvalidArgument(f"timeout is a number of seconds or None, not {timeout!r}.")
        self._scope, self._cursor, self._timeout = scope, after, timeout
        self._sees = lru_cache(maxsize=10_000)(visible(scope, all_tenants))
        self._stops: dict[StreamId, int] = {}
        self._idle_since: float | None = None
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
        feed = self._scope.parts.feed
        batch = feed.read(self._cursor.position, _BATCH)
        if self._cursor.hash and feed.cursor_at(self._cursor.position) != self._cursor:
            raise LogRewound(
                f"The log no longer has the event read at position {self._cursor.position}. "
                "It was restored, replaced or edited. Follow it again from the start."
            )
        if batch is None:
            return None
        self._cursor = batch.cursor
        for problem in batch.damage:
            if problem.stream and problem.stream not in self._stops and self._sees(problem.stream):
                self._stops[problem.stream] = problem.version or 0
                log.warning("damage_skipped", tenant=problem.stream.tenant, detail=str(problem))
        stops = self._stops
        return [
            e
            for e in batch.events
            if self._sees(e.stream) and e.version < stops.get(e.stream, e.version + 1)
        ]


def visible(scope: Scope, all_tenants: bool) -> Callable[[StreamId], bool]:
    if all_tenants and scope.user is not None:
        raise InvalidArgument("This ledger is for one user, and cannot reach every tenant.")
    return (lambda stream: stream != ERASURES) if all_tenants else scope.sees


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
