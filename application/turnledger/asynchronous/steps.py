"""The async driver: steps run in a thread, and outside calls on the event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable, iscoroutinefunction, unwrap
from typing import Any, TypeAlias, TypeVar

from turnledger.steps import Outside, Steps, advance

R = TypeVar("R")

Run: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Does blocking work on a session, off the event loop."""


async def drive(steps: Steps[R], run: Run) -> R:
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


async def perform(call: "partial[Any]") -> Any:
    """What may block runs in a thread. It writes nothing, so cancelling need not wait for it."""
    result = call() if iscoroutinefunction(unwrap(call.func)) else await asyncio.to_thread(call)
    return await result if isawaitable(result) else result
