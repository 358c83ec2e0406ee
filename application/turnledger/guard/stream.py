"""Reads a provider's stream through a relay: once for sync clients, and once for async ones."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

from msgspec.structs import replace

from turnledger.core import steps as async_steps
from turnledger.core.steps import drive, not_awaitable
from turnledger.guard.call import Call, Failed, failure_of, remedies_for
from turnledger.guard.precedent import calling
from turnledger_domain.errors import InvalidArgument, InvalidMessage, ReplyIncomplete
from turnledger_infrastructure.formats.fields import is_model
from turnledger_infrastructure.llm.replies import Reply
from turnledger_infrastructure.llm.streams import assembler

_RETRIED = ("overflow", "bytes", "field_length", "reasoning")

_END = object()


class Relay:
    """Events wait here at two times: while an overflow can still be retried unseen, and from the
    provider's last event until the reply is committed.
    """

    def __init__(self, call: Call) -> None:
        self._call, self._assembler = call, assembler(call.format)
        self._waiting: list[object] = []

    def take(self, event: object) -> None:
        self._assembler.take(event)
        self._waiting.append(event)

    @property
    def is_opening(self) -> bool:
        return not self._waiting or (self._assembler.opening and not self.has_failed)

    @property
    def has_failed(self) -> bool:
        return self._assembler.error is not None

    @property
    def has_finished(self) -> bool:
        return self._assembler.finished and not self.has_failed

    def opened(self) -> "Relay":
        """Raise a refusal that came before any content, for the call to retry."""
        if self.has_failed:
            error = self._failure()
            if error.fault.kind in _RETRIED or remedies_for(error, error.fault):
                raise error
        return self

    def release(self) -> list[object]:
        released, self._waiting = self._waiting, []
        return released

    def commit(self) -> None:
        try:
            reply = self._assembler.reply()
        except InvalidMessage as unreadable:
            self._call.failed(unreadable)
            raise
        if not self.has_finished:
            error = self._failure() if self.has_failed else _ended_early(list(reply.messages))
            self._call.failed(error, reply)
            raise error
        fault = self._call.fault_in(reply)
        failure = failure_of(fault) if fault else None
        self._call.replied(reply, list(reply.messages), failure)

    def broke(self, error: BaseException) -> None:
        """Record that reading stopped: on an error, or because the reader left."""
        reply = self._so_far()
        if self.has_failed or isinstance(error, Exception):
            self._call.failed(self._failure() if self.has_failed else error, reply)
        else:
            self._call.attempt.ended("abandoned", reply)

    def _so_far(self) -> Reply:
        """A fragment that cannot be read must not hide the reason why the stream stopped."""
        try:
            return self._assembler.reply()
        except InvalidMessage:
            return Reply((), usage=self._assembler.usage)

    def _failure(self) -> Failed:
        reply = replace(self._so_far(), error=self._assembler.error)
        fault = self._call.fault_in(reply)
        assert fault is not None
        return Failed(fault, reply, list(reply.messages))


def _ended_early(partial: object) -> ReplyIncomplete:
    error = ReplyIncomplete(
        "The stream ended before the provider's last event, so nothing was appended. Call again."
    )
    error.reply = partial
    return error


def require_stream(source: object, method: str) -> None:
    is_reply = isinstance(source, Mapping | str | bytes) or is_model(source)
    if is_reply or not hasattr(source, method):
        raise InvalidArgument(
            f"`send` returned {type(source).__name__}, which is not a stream of that kind. Use "
            "stream() with a sync client, astream() with an async one, and call() for one reply."
        )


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

        with calling(call.session):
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

        with calling(call.session):
            relay, events = await async_steps.drive_async(
                call.accepted(open, lambda result: result), run
            )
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
