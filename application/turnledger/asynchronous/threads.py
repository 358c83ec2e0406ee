"""Turns a synchronous method into one that is awaited, keeping its signature and docstring."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
W = TypeVar("W")


async def in_thread(work: Callable[[], R]) -> R:
    """A thread cannot be stopped, so a cancelled call is seen to its end before it gives way.

    Whoever cancels therefore finds the commit whole or absent, and never still in flight.
    """
    running = asyncio.get_running_loop().run_in_executor(None, copy_context().run, work)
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


def awaited_as(
    wrap: Callable[[R], W], method: Callable[Concatenate[Any, P], R]
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, W]]:
    @wraps(method)
    async def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> W:
        return wrap(await self._run(lambda inner: method(inner, *arguments, **options)))

    return call
