"""One turn of a conversation, which has one owner across processes."""

import asyncio
import random
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from turnledger.core import telemetry, turns
from turnledger.core.steps import Run
from turnledger_domain.errors import InvalidArgument, SessionBusy, SessionHeld
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_domain.values import checked_choices, checked_id, checked_list, checked_text
from turnledger_infrastructure import logs

_SHORTEST_LEASE = 0.01
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2


class Turn:
    """What `session.turn` gives. Enter it with `with`.

    `answered` says that it had its reply on entering, so that no model need be called, and
    `repeated` that its key had come before.

    In the block, its span is the current one, and structlog's context names its session. A host
    that will leave it in another task or thread sets `is_current` to false before entering.

    An adapter whose framework adds the user's message takes `session.turn(key=…, opening=True)`. If
    that is `repeated` but not `answered`, its input is stored already. If the framework keeps the
    history in memory, the adapter must stop once `erased` is true.
    """

    answered = False
    repeated = False
    is_current = True

    def __init__(
        self,
        session: Any,
        messages: tuple[Message, ...],
        key: str | None,
        wait: float,
        lease: float,
        unanswered: str,
        opening: bool,
        answering: Iterable[str] | Callable[[], Iterable[str]],
    ) -> None:
        checked_choices([unanswered], "choice for unanswered calls", ("hold", "unknown"))
        ids = set() if callable(answering) else _call_ids(answering)
        self._request = turns.Request(
            [admit(message) for message in messages],
            None if key is None else checked_id(key, "idempotency key"),
            _seconds(lease, "lease", _SHORTEST_LEASE),
            unanswered == "unknown",
            bool(opening),
            lambda: _call_ids(answering()) if callable(answering) else ids,
        )
        self._session, self._wait = session, _seconds(wait, "wait", 0)
        self._heartbeat: turns.Heartbeat | None = None
        self._replies: list[Message] = []
        self._entered_on: object = None
        self._activity: telemetry.Activity | None = None
        self._unbind: Callable[[], None] = lambda: None

    @property
    def replies(self) -> list[Message]:
        """The turn's assistant messages so far, those of an earlier owner included."""
        return list(self._replies)

    @property
    def erased(self) -> bool:
        """Whether part of the session has been erased since the turn began.

        What the host read before then may be text that must not be stored again.
        """
        # Only an erasure makes a handle load its state anew.
        return self._entered_on is not None and self._session._state is not self._entered_on

    def check(self) -> None:
        """Raise what entering would, without waiting, but add no message and claim nothing.

        It is for a host that is not told when its turn ends, and so could not give a claim up.
        Inside the block, it raises `TurnLost` if another has taken the turn over.
        """
        if self._heartbeat:
            self._session.refresh()
            self._session._stream.require_free()
            return
        try:
            turns.check(self._session._stream, self._request)
        except SessionHeld as held:
            held.session = self._session
            raise
        self._watch_for_erasure()

    def __enter__(self) -> Self:
        pauses = self._pauses()
        with self._entering():
            while (pause := self._try(pauses)) is not None:
                time.sleep(pause)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._leave(kind)
        finally:
            self._step_out()

    @contextmanager
    def _entering(self) -> Iterator[None]:
        """It runs in the host's own task or thread. The span includes any wait."""
        stream = self._session._stream
        self._activity = activity = telemetry.turn(stream)
        try:
            yield
        except BaseException as error:
            if isinstance(error, SessionBusy):
                telemetry.refused(stream, error)
            self._end_span(type(error))
            raise
        if activity:
            activity.span.set_attribute("turnledger.first_version", stream.version)
        if self.is_current:
            self._unbind = logs.bind(tenant=stream.id.tenant, session=stream.id.id)
            if activity:
                activity.make_current()

    def _leave(self, kind: type[BaseException] | None) -> None:
        self._session._stream.is_exact = False
        try:
            if self._heartbeat:
                self._heartbeat.stop()
                self._heartbeat = None
                turns.leave(self._session._stream, failed=kind is not None)
        finally:
            self._end_span(kind)

    def _end_span(self, error: type[BaseException] | None) -> None:
        if self._activity:
            self._activity.end(self._session._stream, error, {"turnledger.repeated": self.repeated})

    def _step_out(self) -> None:
        self._unbind()
        self._unbind = lambda: None
        if self._activity:
            self._activity.step_out()

    def _try(self, pauses: Iterator[float]) -> float | None:
        """Enter, or say how long to wait before trying again."""
        session = self._session
        if not session._stream.owner:
            session._stream.activity = self._activity
        session._stream.is_entering = True
        try:
            self.answered, self._replies, self.repeated = turns.enter(
                session._stream, self._request
            )
        except SessionBusy:
            if (pause := next(pauses, None)) is None:
                raise
            return pause
        except SessionHeld as held:
            session._stream.behind_since = None
            held.session = session
            raise
        finally:
            session._stream.is_entering = False
        self._watch_for_erasure()
        if session._stream.owner:
            self._heartbeat = turns.Heartbeat(lambda: session._stream, self._request.lease)
        return None

    def _watch_for_erasure(self) -> None:
        stream = self._session._stream
        self._entered_on, stream.is_exact = stream.state, True

    def _pauses(self) -> Iterator[float]:
        deadline = time.monotonic() + self._wait

        def until_the_deadline(pause: float) -> Iterator[float]:
            while (left := deadline - time.monotonic()) > 0:
                yield min(left, random.uniform(pause / 2, pause))
                pause = min(2 * pause, _LONGEST_PAUSE)

        return until_the_deadline(_FIRST_PAUSE)


class AsyncTurn:
    """A `Turn`, for `async with`. It holds no thread while it waits."""

    def __init__(self, turn: Turn, run: Run) -> None:
        self._turn, self._run = turn, run

    @property
    def answered(self) -> bool:
        return self._turn.answered

    @property
    def repeated(self) -> bool:
        return self._turn.repeated

    @property
    def replies(self) -> list[Message]:
        return self._turn.replies

    async def __aenter__(self) -> Self:
        attempt = partial(self._turn._try, self._turn._pauses())
        with self._turn._entering():
            try:
                while (pause := await self._run(attempt)) is not None:
                    await asyncio.sleep(pause)
            except asyncio.CancelledError:  # The claim may have been committed all the same.
                await self.__aexit__(asyncio.CancelledError)
                raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            await self._run(partial(self._turn._leave, kind))
        finally:
            self._turn._step_out()


def _call_ids(given: Iterable[str]) -> set[str]:
    return {checked_text(id, "call id") for id in checked_list(given)}


def _seconds(value: object, name: str, least: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= least:
        raise InvalidArgument(f"{name} is a number of seconds, from {least}, not {value!r}.")
    return value
