"""The one thread in a process that watches a store, and reads what is new for its followers.

It polls, so it costs a commit nothing, and sees every process's commits on any store.
"""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeAlias
from weakref import WeakValueDictionary

from turnledger.core.steps import in_lane
from turnledger_domain.errors import StoreError
from turnledger_infrastructure import forks
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.record.feed import LogFeed
from turnledger_infrastructure.record.layout import hash_of, split
from turnledger_infrastructure.stores.base import Store, in_log_order, prefix_in

NOTICE_SECONDS = 0.002
"""A look at the erasure journal is a lease of this length, which `eraser.conclude` outwaits.

That spares a follower a query for each event that it has read ahead.
"""
RETRY_SECONDS = 0.25
EVERYTHING = ""

_POLL_SECONDS, _CLOSING_SECONDS = 0.025, 2
_MOST_SCANNED = 10_000

Waiter: TypeAlias = "threading.Event | asyncio.Future[float]"
"""A future is given the time at which its event loop heard the news."""
Shared: TypeAlias = dict[Hashable, Any]
"""What has been read for one follower, which serves the others that are at the same place."""


class Look(NamedTuple):
    """The erasure journal's version, as a query found it that began `at` this monotonic time."""

    at: float
    erasures: int


class Member(Protocol):
    """`topic` is a stream's name, the prefix of a tenant's streams, or `EVERYTHING`.

    A fork's follower also has news when any of the streams in `ancestors` has.
    """

    topic: str
    ancestors: frozenset[str]
    audience: "Audience"
    waiter: "Waiter | None"

    def fetch(self, shared: Shared) -> object:
        """Read what is new. None if nothing is, or if it has left."""

    def receive(self, delivery: Any) -> None:
        """Take what was fetched, under the watcher's lock."""

    def has_news(self) -> bool:
        """Whether it has anything to do but wait."""


class Audience:
    """What one ledger's followers share. Ledgers opened at the same `place` share a watcher."""

    def __init__(self, store: Store, feed: LogFeed, place: Hashable) -> None:
        self.store, self._feed = store, feed
        self.watcher = _watchers.setdefault((place, store.log_id, store._file()), Watcher())
        self.last_look = Look(float("-inf"), 0)
        self._looking: dict[asyncio.AbstractEventLoop, asyncio.Task[Look]] = {}
        self.is_closed = False

    def look(self) -> Look:
        self.last_look = look = Look(time.monotonic(), self._feed.erasures())
        return look

    def look_soon(self) -> asyncio.Task[Look]:
        """One query serves all of an event loop's tasks that ask together."""
        loop = asyncio.get_running_loop()

        def forget(task: asyncio.Task[Look]) -> None:
            del self._looking[loop]
            _ = task.cancelled() or task.exception()  # Whoever needs the answer asks again.

        if (task := self._looking.get(loop)) is None:
            self._looking[loop] = task = loop.create_task(in_lane(self, self.look))
            task.add_done_callback(forget)
        return task

    def wake(self, futures: list[asyncio.Future[float]]) -> None:
        """Each task would wake only to wait for a look at the journal, so that comes first."""
        heard = time.monotonic()
        if self.is_closed:
            release(futures, heard)
        else:
            self.look_soon().add_done_callback(lambda _: release(futures, heard))

    def close(self) -> None:
        self.is_closed = True
        self.watcher.dismiss(self)


class Watcher(forks.Resource):
    """A member joins, reads to the end by itself, and is from then on served.

    `members` says whether each has got that far. Whoever is dropped reads by itself again, and so
    meets for itself any error that will not pass.
    """

    def __init__(self) -> None:
        self.members: dict[Member, bool] = {}
        self.lock, self._reading = forks.ForkSafeLock(), forks.ForkSafeLock()
        self._is_running = False
        forks.watch(self)

    def after_fork(self) -> None:
        self.members, self._is_running = {}, False

    def join(self, member: Member) -> None:
        with self.lock:
            if not self._is_running:
                threading.Thread(target=self._run, name="turnledger-follow", daemon=True).start()
                self._is_running = True
            self.members[member] = False

    def settle(self, member: Member) -> None:
        with self.lock:
            if member in self.members:
                self.members[member] = True

    def leave(self, member: Member) -> None:
        """It takes no lock, because the garbage collector may call it from anywhere."""
        self.members.pop(member, None)

    def dismiss(self, audience: Audience) -> None:
        """Afterwards the thread is not using that ledger's store."""
        self._drop([member for member in self.members.copy() if member.audience is audience])
        if self._reading.acquire(_CLOSING_SECONDS):
            self._reading.release()

    def _run(self) -> None:
        end: tuple[int, bytes] | None = None
        unfinished, is_failing = set[str](), False
        while self._is_wanted():
            try:
                with self._reading:
                    end, touched = self._scan(end)
                    unfinished = self._serve(None if touched is None else touched | unfinished)
                is_failing = False
            except Exception as error:
                if not is_failing:
                    log.warning("follow_interrupted", error=type(error).__name__)
                end, is_failing = None, True
                if not will_pass(error):
                    self._drop(list(self.members.copy()))
            time.sleep(RETRY_SECONDS if is_failing else _POLL_SECONDS)

    def _is_wanted(self) -> bool:
        with self.lock:
            self._is_running = bool(self.members)
            return self._is_running

    def _scan(
        self, known: tuple[int, bytes] | None
    ) -> tuple[tuple[int, bytes] | None, set[str] | None]:
        """The log's last position and hash, and the topics with news. None means that any may."""
        audiences = (member.audience for member in self.members.copy())
        store = next((each.store for each in audiences if not each.is_closed), None)
        if store is None:
            return None, None
        last = store.max_notification_id() or 0
        if known and last == known[0]:
            return known, set()
        if known and 0 < last - known[0] <= _MOST_SCANNED:
            names, (position, hash) = list[str](), known
            for found in in_log_order(store, max(position - 1, 0), count=last - position + 1):
                if found.id == known[0] and hash_of(split(found.state)[0]) != known[1]:
                    break  # The log was restored, and has grown again.
                if found.id == position + 1:
                    names.append(str(found.originator_id))
                    position, hash = found.id, hash_of(split(found.state)[0])
            if position >= last:
                return (position, hash), {EVERYTHING, *names, *map(prefix_in, names)}
        return (last, store._hash_at(last) if last else b""), None

    def _serve(self, topics: set[str] | None) -> set[str]:
        """Return the topics that may have more."""
        news, unfinished = defaultdict[tuple[Audience, str], list[Member]](list), set[str]()
        for member in self.members.copy() if topics is None or topics else ():
            if topics is None or member.topic in topics or not topics.isdisjoint(member.ancestors):
                news[member.audience, member.topic].append(member)
        for (_, topic), members in news.items():
            shared: Shared = {}
            try:
                if due := [(each, new) for each in members if (new := each.fetch(shared))]:
                    unfinished.add(topic)
                    with self.lock:
                        for member, delivery in due:
                            member.receive(delivery)
            except Exception as error:
                if will_pass(error):
                    raise
                self._drop(members)
            finally:
                _wake([member for member in members if member.waiter and member.has_news()])
        return unfinished

    def _drop(self, members: list[Member]) -> None:
        with self.lock:
            for member in members:
                self.leave(member)
        _wake(members)


_watchers = WeakValueDictionary[Hashable, Watcher]()


def will_pass(error: Exception) -> bool:
    return isinstance(error, StoreError) and error.retryable


def _wake(members: Iterable[Member]) -> None:
    """An event loop is called once, however many of its tasks are waiting."""
    futures: dict[tuple[asyncio.AbstractEventLoop, Audience], list[asyncio.Future[float]]] = {}
    for member in members:
        if isinstance(waiter := member.waiter, threading.Event):
            waiter.set()
        elif waiter is not None:
            futures.setdefault((waiter.get_loop(), member.audience), []).append(waiter)
    for (loop, audience), waiting in futures.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(audience.wake, waiting)


def release(futures: Iterable[asyncio.Future[float]], at: float) -> None:
    for future in futures:
        if not future.done():
            future.set_result(at)
