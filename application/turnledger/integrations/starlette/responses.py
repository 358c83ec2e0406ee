"""Server-sent events and errors, with nothing in them that an end user may not see."""

import asyncio
import json
import logging
from collections.abc import AsyncIterable, Mapping
from contextlib import suppress
from typing import Any

import anyio
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from turnledger import InvalidArgument, LedgerError, Recorded, StoreError, to_public

_PING, _PING_SECONDS = b": ping\n\n", 15.0
_MOST_UNSENT = 16
_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


def error_response(request: Request, error: Exception) -> Response:
    """For `app.add_exception_handler(LedgerError, …)`. A fault of the server's own is logged."""
    known = _reported(error)
    headers = {"Retry-After": "1"} if known.retryable else {}
    return JSONResponse(to_public(known), known.http_status, headers)


def _reported(error: Exception) -> LedgerError:
    if not isinstance(error, LedgerError):
        return LedgerError()
    if error.http_status >= 500:
        # Other errors' texts may quote a provider, or a team's own code, and so hold content.
        detail = str(error) if isinstance(error, StoreError) else ""
        logging.getLogger("turnledger").error("request_failed: %s. %s", error.code, detail)
    return error


def _frame(item: Mapping[str, Any], id: int | None = None) -> bytes:
    """The JSON is ASCII and on one line, so no text can pass for a field or another event."""
    return (("" if id is None else f"id: {id}\n") + f"data: {json.dumps(item)}\n\n").encode()


class _Stream(Response):
    media_type = "text/event-stream"

    def __init__(self) -> None:
        self.status_code, self.background = 200, None
        self.init_headers(_HEADERS)

    async def _write(self, frames: asyncio.Queue[bytes], send: Send) -> None:
        """An empty frame is the last. Pings keep a proxy from closing a quiet connection."""
        start: Message = {"status": self.status_code, "headers": self.raw_headers}
        with suppress(OSError):  # This is how some servers say that the client has left.
            await send({"type": "http.response.start", **start})
            frame = _PING
            while frame:
                frame = _PING
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PING_SECONDS):
                        frame = await frames.get()
                await send({"type": "http.response.body", "body": frame, "more_body": bool(frame)})

    async def _conclude(self, error: Exception | None) -> None:
        """The client has been told. The server logs a fault that is not the ledger's."""
        if error and not isinstance(error, LedgerError):
            raise error
        if self.background:
            await self.background()


class TurnStream(_Stream):
    """Sends each dict that an async generator yields as an event, and runs it to its end.

    A client that leaves or reads slowly neither stops nor delays it, so a paid reply is stored and
    no tool is cut short. An error before the first item is raised, and so gets its HTTP status.
    A later one is sent as the last event.
    """

    def __init__(self, source: AsyncIterable[Mapping[str, Any]]) -> None:
        super().__init__()
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        frames, begun = asyncio.Queue[bytes](), asyncio.Event()
        # A task of its own is safe from middleware that cancels a request when its client leaves.
        turn = asyncio.create_task(self._run(frames, begun))
        try:
            await begun.wait()
            if turn.done():
                turn.result()
            await self._write(frames, send)
        finally:
            with anyio.CancelScope(shield=True):  # A graceful shutdown waits for requests.
                error = await turn
        await self._conclude(error)

    async def _run(self, frames: asyncio.Queue[bytes], begun: asyncio.Event) -> Exception | None:
        try:
            async for item in self._source:
                frames.put_nowait(_frame(item))
                begun.set()
        except Exception as error:
            if not begun.is_set():
                raise
            frames.put_nowait(_frame(to_public(_reported(error))))
            return error
        finally:
            begun.set()
            frames.put_nowait(b"")
        return None


class EventStream(_Stream):
    """Sends the public form of the events from `session.follow`, with their versions as ids.

    It ends after `seconds`, and the client reconnects with `Last-Event-ID`. So its credentials are
    checked again, and a worker can stop gracefully. A start that is refused is raised, and so
    gets its HTTP status. A later error is sent as the last event.
    """

    def __init__(self, events: AsyncIterable[Recorded], *, seconds: float = 25) -> None:
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
            raise InvalidArgument(f"seconds is a number above 0, not {seconds!r}.")
        super().__init__()
        self._events, self._seconds = events, seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if begin := getattr(self._events, "_begin", None):
            await begin()
        frames = asyncio.Queue[bytes](_MOST_UNSENT)
        reader = asyncio.create_task(self._read(frames))
        ends = [asyncio.create_task(end) for end in (self._write(frames, send), _left(receive))]
        try:
            done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (reader, *ends):
                task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([reader, *ends])
        done.pop().result()
        await self._conclude(None if reader.cancelled() else reader.result())

    async def _read(self, frames: asyncio.Queue[bytes]) -> Exception | None:
        failure, limit = None, asyncio.timeout(self._seconds)
        try:
            async with limit:
                async for event in self._events:
                    if shown := to_public(event):
                        await frames.put(_frame(shown, event.version))
        except Exception as error:
            if not limit.expired():
                failure = error
                await frames.put(_frame(to_public(_reported(error))))
        finally:
            if close := getattr(self._events, "aclose", None):
                await close()
        await frames.put(b"")
        return failure


async def _left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
