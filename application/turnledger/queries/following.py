"""A follower reads the store until it has caught up. The process's watcher then reads for it."""

import asyncio
import threading
import warnings
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from inspect import isawaitable
from time import monotonic
from typing import Any, NamedTuple, TypeAlias

import msgspec

from turnledger.core.cache import FEW_ERASURES
from turnledger.core.steps import in_lane, not_awaitable
from turnledger.core.watcher import (
    NOTICE_SECONDS,
    RETRY_SECONDS,
    Audience,
    Look,
    Shared,
    Waiter,
    release,
    will_pass,
)
from turnledger.queries.tails import Stretch, Tail, once
from turnledger_domain.errors import InvalidArgument, SessionQuarantined, StoreError
from turnledger_domain.events import Recorded
from turnledger_domain.ports import Problem
from turnledger_infrastructure.logs import log

OnDamage: TypeAlias = Callable[[Problem], object] | None

_MOST_BYTES, _BYTES_AN_EVENT = 2**20, 600


class _Wait(NamedTuple):
    """Until there is news, or if `regardless` for the whole time."""

    seconds: float
    regardless: bool = False


_LONGEST_WAIT = _Wait(3600.0)

_Step: TypeAlias = Recorded | Problem | _Wait | Audience | Callable[[], object]
"""What a driver hands over, waits for or runs. An `Audience` is to look at the erasure journal."""


class _Delivery(NamedTuple):
    """One read, as every follower at the place `before` takes it."""

    before: object
    stretch: Stretch[Any]
    items: list[tuple[Look, Recorded | Problem]]
    size: int


class Follower:
    """`_ahead` has what is read and not yet handed over, with the look that came before each read.

    Only the watcher adds to it while this is served, and only this does otherwise.
    """

    def __init__(self, tail: Tail[Any], timeout: float | None, on_damage: OnDamage = None) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InvalidArgument(f"timeout is a number of seconds or None, not {timeout!r}.")
        if on_damage is not None and not callable(on_damage):
            raise InvalidArgument("on_damage is a function that takes a Problem, or None.")
        self.topic, self.audience = tail.topic, tail.scope.log.audience
        self.ancestors = tail.ancestors
        self.waiter: Waiter | None = None
        self.woken_at = 0.0
        self._tail, self._place, self._watcher = tail, tail.start, self.audience.watcher
        self._timeout = float("inf") if timeout is None else timeout
        self.on_damage = on_damage or _warn
        self.lane, self.is_timed = (self.audience, tail.scope.tenant), timeout is not None
        self._ahead = deque[tuple[Look, Recorded | Problem]]()
        self._bytes_ahead, self._is_over = 0, False
        self.audience.look()  # A closed ledger is refused now.

    def has_news(self) -> bool:
        if self._ahead or self._is_over or self.audience.is_closed:
            return True
        return not self._watcher.members.get(self)

    def fetch(self, shared: Shared) -> _Delivery | None:
        watcher, place = self._watcher, self._place
        if not watcher.members.get(self) or (self._ahead and self._bytes_ahead > _MOST_BYTES):
            with watcher.lock:
                watcher.leave(self)
            return None
        # Those who were last served together have the very same place, so need no comparing.
        if (key := id(place)) not in shared:
            shared[key] = place, self._delivery(place, shared)
        delivery: _Delivery | None = shared[key][1]
        return delivery

    def receive(self, delivery: _Delivery) -> None:
        before, stretch, items, size = delivery
        if self._watcher.members.get(self) and self._place is before:
            self._bytes_ahead = size + (self._bytes_ahead if self._ahead else 0)
            self._take(stretch, items)

    def _delivery(self, place: object, shared: Shared) -> _Delivery | None:
        look = once(shared, "look", self.audience.look)
        if (stretch := self._tail.read(place, shared)) is None:
            return None
        size = sum([once(shared, e.hash, _size, e) for e in stretch.events])
        return _Delivery(place, stretch, _items(look, stretch), size)

    def steps(self) -> Generator[_Step, None, None]:
        audience, ahead = self.audience, self._ahead
        asked = idle_since = monotonic()
        try:
            while not audience.is_closed:
                is_over, left = self._is_over, idle_since + self._timeout - monotonic()
                try:
                    if ahead:
                        if doubt := self._doubt(asked):
                            yield doubt
                        else:
                            yield ahead.popleft()[1]
                            asked = idle_since = monotonic()
                    elif is_over:
                        return
                    elif left > 0 and self._watcher.members.get(self):
                        yield _Wait(left) if left < _LONGEST_WAIT.seconds else _LONGEST_WAIT
                        asked = max(asked, self.woken_at)
                    else:
                        yield partial(self._read, is_last_chance=left <= 0)
                except StoreError as error:
                    if not audience.is_closed:
                        if left <= 0 or not will_pass(error):
                            raise
                        yield _Wait(min(left, RETRY_SECONDS), regardless=True)
        finally:
            self._watcher.leave(self)
            ahead.clear()

    def _doubt(self, asked: float) -> _Step | None:
        """What must be done before it is sure that the next event has not been erased."""
        read, last = self._ahead[0][0], self.audience.last_look
        since = min(asked, monotonic() - NOTICE_SECONDS)
        if read.at >= since:
            return None
        if last.at < since:
            return self.audience
        return None if last.erasures == read.erasures else self._read_again

    def _read(self, *, is_last_chance: bool) -> None:
        with self._watcher.lock:
            self._watcher.leave(self)
        if self._ahead or self._is_over or self._read_on():
            return
        if is_last_chance:
            self._is_over = True
            return
        self._watcher.join(self)
        if not self._read_on():  # What was committed before it joined is not the watcher's to give.
            self._watcher.settle(self)

    def _read_on(self) -> bool:
        look = self.audience.look()
        if stretch := self._tail.read(self._place, {}):
            self._bytes_ahead = 0
            self._take(stretch, _items(look, stretch))
        return stretch is not None

    def _take(self, stretch: Stretch[Any], items: list[tuple[Look, Recorded | Problem]]) -> None:
        for problem in stretch.damage:
            note_skipped(problem)
            self._tail.scope.runner.mark_damaged([problem], wait=1)
        self._ahead.extend(items)
        self._place, self._is_over = stretch.place, stretch.is_last

    def _read_again(self) -> None:
        """Replace what an erasure may have reached with what the store has now."""
        source, look, held = self._tail.scope.log, self.audience.look(), list(self._ahead.copy())
        since = min(read.erasures for read, _ in held)
        few = 0 <= look.erasures - since <= FEW_ERASURES
        targets = source.feed.targets_since(since) if few else None
        reached = {target.stream for target in targets or ()}
        for index, (_, item) in enumerate(held):
            if (
                isinstance(item, Recorded)
                and item.stream.name not in self.ancestors  # That is news of an erasure.
                and (targets is None or item.stream.name in reached)
            ):
                try:
                    [item] = source.feed.events_of(item.stream, item.version, item.version)
                except SessionQuarantined as damage:
                    if self.topic == item.stream.name:
                        raise
                    note_skipped(item := Problem(item.stream, item.version, damage.reason))
            self._ahead[index] = look, item


def follow(follower: Follower) -> Iterator[Recorded]:
    with closing(follower.steps()) as steps:
        failure: StoreError | None = None
        while (step := _next(steps, failure)) is not None:
            failure = None
            if isinstance(step, Recorded):
                yield step
            elif isinstance(step, Problem):
                not_awaitable("on_damage", follower.on_damage(step))
            elif isinstance(step, _Wait):
                follower.waiter = woken = threading.Event()
                if step.regardless or not follower.has_news():
                    woken.wait(step.seconds)
                follower.waiter, follower.woken_at = None, monotonic()
            else:
                try:
                    step.look() if isinstance(step, Audience) else step()
                except StoreError as error:
                    failure = error


class AsyncEvents(AsyncIterator[Recorded]):
    """It begins with its first event, or before if `_begin` is awaited to meet a bad start."""

    def __init__(self, start: Callable[[], Awaitable[Follower]]) -> None:
        self._start, self._is_closed = start, False
        self._events: AsyncGenerator[Recorded, None] | None = None

    def __anext__(self) -> Awaitable[Recorded]:
        return self._events.__anext__() if self._events else self._first()

    async def aclose(self) -> None:
        self._is_closed = True
        if self._events:
            await self._events.aclose()

    async def _begin(self) -> None:
        if not (self._events or self._is_closed):
            self._events = _follow_async(await self._start())

    async def _first(self) -> Recorded:
        await self._begin()
        if self._events is None:
            raise StopAsyncIteration
        return await anext(self._events)


async def _follow_async(follower: Follower) -> AsyncGenerator[Recorded, None]:
    with closing(follower.steps()) as steps:
        failure: StoreError | None = None
        while (step := _next(steps, failure)) is not None:
            failure = None
            if isinstance(step, Recorded):
                yield step
            elif isinstance(step, Problem):
                if isawaitable(told := follower.on_damage(step)):
                    await told
            elif isinstance(step, _Wait):
                await _wait(follower, step)
            else:
                try:
                    await (
                        asyncio.shield(step.look_soon())
                        if isinstance(step, Audience)
                        else in_lane(follower.lane, step)
                    )
                except StoreError as error:
                    failure = error


async def _wait(follower: Follower, wait: _Wait) -> None:
    loop = asyncio.get_running_loop()
    follower.waiter = woken = loop.create_future()
    is_timed = wait.regardless or follower.is_timed
    timer = (
        loop.call_later(wait.seconds, release, [woken], monotonic() + wait.seconds)
        if is_timed
        else None
    )
    try:
        if wait.regardless or not follower.has_news():
            follower.woken_at = min(await woken, monotonic())
    finally:
        follower.waiter = None
        if timer:
            timer.cancel()


def _warn(problem: Problem) -> None:
    """Logs are silent by default, and to raise would let one session stop the feed of all."""
    text = f"{problem} follow() skips the rest of that stream. Pass on_damage to handle this."
    warnings.warn(text, RuntimeWarning, stacklevel=3)


def note_skipped(problem: Problem) -> None:
    tenant = problem.stream and problem.stream.tenant
    log.warning("damage_skipped", tenant=tenant, detail=str(problem))


def _next(steps: Generator[_Step, None, None], failure: StoreError | None) -> _Step | None:
    try:
        return steps.throw(failure) if failure else next(steps)
    except StopIteration:
        return None


def _items(look: Look, stretch: Stretch[Any]) -> list[tuple[Look, Recorded | Problem]]:
    return [(look, item) for found in (stretch.damage, stretch.events) for item in found]


def _size(event: Recorded) -> int:
    return _BYTES_AN_EVENT + len(msgspec.json.encode(event.data, enc_hook=repr))
