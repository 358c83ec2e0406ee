"""Work that has to call out midway, written once for sync and async callers.

Such work is a generator. It yields each outside call, and a driver sends back the result or throws
in the error. The core thus never calls a model, and holds no lock while one is being called.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Generator, Hashable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import copy_context
from functools import cache, partial, wraps
from inspect import isawaitable, iscoroutine, iscoroutinefunction, unwrap
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from turnledger_domain.errors import InvalidArgument, StoreError

R = TypeVar("R")
P = ParamSpec("P")
W = TypeVar("W")

_QUERY_THREADS, _IN_ONE_LANE = 64, 8


class Outside(NamedTuple):
    """A call to the host's code. `what` names it in errors: "The summarizer"."""

    what: str
    call: Callable[[], Any]


Steps: TypeAlias = Generator[Outside, Any, R]


class Done(NamedTuple, Generic[R]):
    result: R


def advance(resume: Callable[[], Outside]) -> Outside | Done[Any]:
    try:
        return resume()
    except StopIteration as stopped:
        return Done(stopped.value)


def drive(steps: Steps[R]) -> R:
    """An interrupt closes the steps, which lets them record that they were abandoned."""
    with closing(steps):
        step = advance(partial(next, steps))
        while isinstance(step, Outside):
            try:
                resume = partial(steps.send, not_awaitable(step.what, step.call()))
            except Exception as error:
                resume = partial(steps.throw, error)
            step = advance(resume)
    result: R = step.result
    return result


def not_awaitable(what: str, result: R) -> R:
    if not isawaitable(result):
        return result
    if iscoroutine(result):
        result.close()
    raise InvalidArgument(
        f"{what} is async: it returned {type(result).__name__}, which nothing here awaits. "
        "Pass a sync one, or use the async API (AsyncLedger, acall, astream)."
    )


Run: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Does blocking work on a session, off the event loop."""


async def drive_async(steps: Steps[R], run: Run) -> R:
    """Cancellation closes the steps, which lets them record that they were abandoned."""
    try:
        step = await run(partial(advance, partial(next, steps)))
        while isinstance(step, Outside):
            try:
                resume = partial(steps.send, await perform(step.call))
            except Exception as error:
                resume = partial(steps.throw, error)
            step = await run(partial(advance, resume))
    except asyncio.CancelledError:
        await run(steps.close)
        raise
    result: R = step.result
    return result


async def perform(call: Callable[[], Any]) -> Any:
    """What may block runs in a thread. It writes nothing, so cancelling need not wait for it."""
    function = call.func if isinstance(call, partial) else call
    result = call() if iscoroutinefunction(unwrap(function)) else await asyncio.to_thread(call)
    return await result if isawaitable(result) else result


async def in_thread(work: Callable[[], R]) -> R:
    """A thread cannot be stopped, so a cancelled call is seen to its end before it gives way.

    Whoever cancels therefore finds the commit whole or absent, and never still in flight.
    """
    return await _to_its_end(work, None)


class _Lane:
    def __init__(self) -> None:
        self.places, self.timeouts = asyncio.Semaphore(_IN_ONE_LANE), 0


_lanes = WeakValueDictionary[Hashable, _Lane]()


async def in_lane(lane: Hashable, work: Callable[[], R]) -> R:
    """For work that may wait for a view. It takes none of the threads that commands run in.

    Only a few of one lane run at once, and the rest wait without a thread. If one gives up on a
    busy store, so do those in line behind it, or their waits would add up.
    """
    line = _lanes.setdefault((asyncio.get_running_loop(), lane), _Lane())
    timeouts = line.timeouts
    async with line.places:
        if line.timeouts != timeouts:
            raise StoreError(
                "The store or its views were too busy for an earlier call, so this one was not "
                "begun. Try again.",
                retryable=True,
            )
        try:
            return await _to_its_end(work, _query_threads(os.getpid()))
        except StoreError as error:
            line.timeouts += error.retryable
            raise


@cache
def _query_threads(process: int) -> Executor:
    """A forked child has none of its parent's threads, so each process makes its own."""
    return ThreadPoolExecutor(_QUERY_THREADS, "turnledger-query")


async def _to_its_end(work: Callable[[], R], threads: Executor | None) -> R:
    running = asyncio.get_running_loop().run_in_executor(threads, copy_context().run, work)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        while not running.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([running])
        if not running.cancelled():
            running.exception()  # Marks it as seen: the cancellation is what the caller gets.
        raise


def awaited(
    method: Callable[Concatenate[Any, P], R],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]:
    """For a class whose `_run` hands the synchronous object to a function, in a thread."""
    return awaited_as(lambda result: result, method)


def queried(
    method: Callable[Concatenate[Any, P], R],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]:
    """As `awaited`, for a class whose `_query` runs a function in the lane of that name."""

    @wraps(method)
    async def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> R:
        result: R = await self._query(
            method.__name__, lambda inner: method(inner, *arguments, **options)
        )
        return result

    return call


def awaited_as(
    wrap: Callable[[R], W], method: Callable[Concatenate[Any, P], R]
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, W]]:
    @wraps(method)
    async def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> W:
        return wrap(await self._run(lambda inner: method(inner, *arguments, **options)))

    return call
