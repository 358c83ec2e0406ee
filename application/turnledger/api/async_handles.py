"""Awaitable handles. Methods are awaited; properties give what the last call left in memory."""

from collections.abc import AsyncIterator, Callable, Iterable
from datetime import datetime
from functools import partial
from typing import Any, Generic, Literal, TypeVar, cast

from turnledger.api.replay import Replay, SessionFacts
from turnledger.api.session import SessionHandle
from turnledger.api.turn import AsyncTurn, Turn
from turnledger.api.work import WorkHandle
from turnledger.core import compaction
from turnledger.core.aggregates import AggregateHandle, Command
from turnledger.core.commit import Stream
from turnledger.core.features import Features
from turnledger.core.steps import Steps, awaited, awaited_as, drive_async, in_lane, in_thread
from turnledger.features.memory import bridge
from turnledger.queries.following import AsyncEvents, Follower
from turnledger.queries.tails import SessionTail
from turnledger_domain.errors import SessionHeld
from turnledger_domain.events import Recorded
from turnledger_domain.extractions import Extractor
from turnledger_domain.folds import Aggregate, Fold, Receipt
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.summaries import Summarizer
from turnledger_domain.work.aggregate import Work
from turnledger_infrastructure.forks import ForkSafeLock

R = TypeVar("R")
F = TypeVar("F", bound=Fold)
A = TypeVar("A", bound=Aggregate)


class _OneAtATime:
    def __init__(self, inner: Any) -> None:
        self._inner, self._lock = inner, ForkSafeLock()

    async def _run(self, work: Callable[[Any], R]) -> R:
        def locked() -> R:
            with self._lock:
                return work(self._inner)

        try:
            return await in_thread(locked)
        except SessionHeld as held:
            held.session = self
            raise

    async def _do(self, work: Callable[[], R]) -> R:
        return await self._run(lambda _: work())

    async def _drive(self, steps: Steps[R]) -> R:
        return await drive_async(steps, self._do)


class AsyncReplay(_OneAtATime, SessionFacts):
    """A `Replay`, with `await`."""

    @property
    def _stream(self) -> Stream[Session]:  # type: ignore[override]
        """The guard may move a handle on to the session that it hands off to."""
        return cast(Replay, self._inner)._stream

    @property
    def _state(self) -> Session:
        return self._stream.state

    context = awaited(Replay.context)
    history = awaited(Replay.history)
    message = awaited(Replay.message)
    note = awaited(Replay.note)
    snapshots = awaited(Replay.snapshots)
    render = awaited(Replay.render)

    async def state(self, fold: type[F]) -> F:
        return await self._run(lambda inner: cast(Replay, inner).state(fold))


class AsyncSessionHandle(AsyncReplay):
    """A `SessionHandle`, with `await`."""

    @property
    def _features(self) -> Features:
        return cast(SessionHandle, self._inner)._features

    refresh = awaited(SessionHandle.refresh)
    append = awaited(SessionHandle.append)
    adopt = awaited(SessionHandle.adopt)
    inject = awaited(SessionHandle.inject)
    start_call = awaited(SessionHandle.start_call)
    renew_lease = awaited(SessionHandle.renew_lease)
    request_approval = awaited(SessionHandle.request_approval)
    decide = awaited(SessionHandle.decide)
    resolve = awaited(SessionHandle.resolve)
    rewrite = awaited(SessionHandle.rewrite)
    retract = awaited(SessionHandle.retract)
    commit = awaited(SessionHandle.commit)
    pin = awaited(SessionHandle.pin)
    unpin = awaited(SessionHandle.unpin)
    retitle = awaited(SessionHandle.retitle)
    label = awaited(SessionHandle.label)
    archive = awaited(SessionHandle.archive)
    checkpoint = awaited(SessionHandle.checkpoint)
    remember = awaited(SessionHandle.remember)
    handoff = awaited_as(lambda new: AsyncSessionHandle(new), SessionHandle.handoff)
    fork = awaited_as(lambda fork: AsyncSessionHandle(fork), SessionHandle.fork)

    def follow(
        self, *, after: int | Literal["now"] = 0, timeout: float | None = None
    ) -> AsyncIterator[Recorded]:
        """It holds no thread while it waits, and leaves this handle free for other tasks."""
        scope, stream = self._stream.scope, self._stream.id

        def start() -> Follower:
            return Follower(SessionTail(scope, stream, after), timeout)

        return AsyncEvents(partial(in_lane, (scope.log.audience, scope.tenant), start))

    def turn(
        self,
        *messages: Message,
        key: str | None = None,
        wait: float = 0,
        lease: float = 60,
        unanswered: Literal["hold", "unknown"] = "hold",
        opening: bool = False,
        answering: Iterable[str] = (),
    ) -> AsyncTurn:
        """Enter it with `async with`."""
        return AsyncTurn(
            Turn(self._inner, messages, key, wait, lease, unanswered, opening, answering), self._do
        )

    async def compact(
        self,
        summarizer: Summarizer | None = None,
        *,
        keep_turns: int = 4,
        budget: int = 1000,
        extractor: Extractor | None = None,
    ) -> Receipt | None:
        """The summarizer may be async. A plain function runs in a thread."""
        given = summarizer, keep_turns, budget, extractor
        return await self._drive(compaction.compact(self._stream, self._features, *given))

    async def bridge(
        self,
        *,
        trigger: Literal["request", "task", "topic"] = "request",
        extractor: Extractor | None = None,
    ) -> Receipt:
        """The extractor may be async."""
        return await self._drive(bridge.bridge(self._stream, self._features, trigger, extractor))

    async def end(
        self, *, no_writeback: str | None = None, extractor: Extractor | None = None
    ) -> Receipt:
        return await self._drive(bridge.end(self._stream, self._features, no_writeback, extractor))

    async def execute(
        self, fold: type[F], command: Command[F], *, key: str | None = None
    ) -> Receipt:
        return await self._run(
            lambda inner: cast(SessionHandle, inner).execute(fold, command, key=key)
        )


class AsyncAggregateHandle(_OneAtATime, Generic[A]):
    """An `AggregateHandle`, with `await`."""

    _inner: AggregateHandle[A]

    @property
    def id(self) -> str:
        return self._inner.id

    @property
    def version(self) -> int:
        return self._inner.version

    @property
    def state(self) -> A:
        return self._inner._stream.state

    async def execute(
        self, command: Command[A], *, key: str | None = None, content: object = None
    ) -> Receipt:
        return await self._run(lambda _: self._inner.execute(command, key=key, content=content))

    async def replay(self, *, version: int | None = None, at: datetime | str | None = None) -> A:
        return await self._run(lambda _: self._inner.replay(version=version, at=at))

    refresh = awaited(AggregateHandle[Any].refresh)


class AsyncWorkHandle(_OneAtATime):
    """A `WorkHandle`, with `await`."""

    _inner: WorkHandle

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def version(self) -> int:
        return self._inner.version

    @property
    def state(self) -> Work:
        return AsyncAggregateHandle[Work](self._inner._handle).state

    refresh = awaited(WorkHandle.refresh)
    replay = awaited(WorkHandle.replay)
    next = awaited(WorkHandle.next)
    briefing = awaited(WorkHandle.briefing)
    pages = awaited(WorkHandle.pages)
    draft = awaited(WorkHandle.draft)
    answer = awaited(WorkHandle.answer)
    plan = awaited(WorkHandle.plan)
    revise = awaited(WorkHandle.revise)
    assign = awaited(WorkHandle.assign)
    start = awaited(WorkHandle.start)
    complete = awaited(WorkHandle.complete)
    block = awaited(WorkHandle.block)
    unblock = awaited(WorkHandle.unblock)
    release = awaited(WorkHandle.release)
    cancel = awaited(WorkHandle.cancel)
    note = awaited(WorkHandle.note)
    delegate = awaited_as(AsyncSessionHandle, WorkHandle.delegate)
    review = awaited(WorkHandle.review)
    finish = awaited(WorkHandle.finish)
