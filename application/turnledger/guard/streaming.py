"""Reads a provider's stream through a relay: once for sync clients, and once for async ones."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

from turnledger.asynchronous import steps as async_steps
from turnledger.guard.call import Call
from turnledger.guard.relay import Relay, require_stream
from turnledger.steps import drive, not_awaitable

_END = object()


def stream(begin: Callable[[], Call], send: Callable[..., Any]) -> Generator[Any, None, None]:
    call = begin()
    with ExitStack() as opened:

        def open(**arguments: Any) -> tuple[Relay, Iterator[Any]]:
            opened.close()
            source = not_awaitable("`send`", send(**arguments))
            if hasattr(source, "__enter__"):
                source = opened.enter_context(source)
            elif hasattr(source, "close"):
                opened.callback(source.close)
            require_stream(source, "__iter__")
            relay, events = Relay(call), iter(source)
            while relay.is_opening and (event := next(events, _END)) is not _END:
                relay.take(event)
            return relay.opened(), events

        relay, events = drive(call.accepted(open, lambda result: result))
        try:
            while True:
                if not relay.has_finished:
                    yield from relay.release()
                if relay.has_failed or (event := next(events, _END)) is _END:
                    break
                relay.take(event)
        except BaseException as error:
            # Only usage can follow the provider's last event, and the reply is whole without it.
            if not (relay.has_finished and isinstance(error, Exception)):
                relay.broke(error)
                raise
        relay.commit()
    yield from relay.release()


async def astream(
    begin: Callable[[], Call], send: Callable[..., Any], run: async_steps.Run
) -> AsyncGenerator[Any, None]:
    call = await run(begin)
    async with AsyncExitStack() as opened:

        async def open(**arguments: Any) -> tuple[Relay, AsyncIterator[Any]]:
            await opened.aclose()
            source = await async_steps.perform(partial(send, **arguments))
            if hasattr(source, "__aenter__"):
                source = await opened.enter_async_context(source)
            elif hasattr(source, "aclose"):
                opened.push_async_callback(source.aclose)
            require_stream(source, "__aiter__")
            relay, events = Relay(call), aiter(source)
            while relay.is_opening and (event := await anext(events, _END)) is not _END:
                relay.take(event)
            return relay.opened(), events

        relay, events = await async_steps.drive(call.accepted(open, lambda result: result), run)
        try:
            while True:
                for event in [] if relay.has_finished else relay.release():
                    yield event
                if relay.has_failed or (event := await anext(events, _END)) is _END:
                    break
                relay.take(event)
        except BaseException as error:
            if not (relay.has_finished and isinstance(error, Exception)):
                await run(partial(relay.broke, error))
                raise
        await run(relay.commit)
    for event in relay.release():
        yield event
