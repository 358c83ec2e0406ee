"""The way in, for asyncio."""

import copy
from collections.abc import AsyncIterator, Callable, Iterable
from datetime import datetime
from functools import partial
from itertools import islice
from os import PathLike
from typing import Any, Self, TypeVar

from sqlalchemy import Connection

from turnledger.api.async_handles import (
    AsyncAggregateHandle,
    AsyncReplay,
    AsyncSessionHandle,
    AsyncWorkHandle,
)
from turnledger.api.diff import Diff
from turnledger.api.ledger import Ledger
from turnledger.core.features import Feature
from turnledger.core.steps import awaited, awaited_as, in_lane, in_thread, queried
from turnledger.operations.copy import Copied
from turnledger.queries.following import AsyncEvents, Follower
from turnledger.queries.tails import LogTail, cursor_from
from turnledger_domain.errors import InvalidArgument, SessionHeld, closed
from turnledger_domain.events import Event, Recorded
from turnledger_domain.folds import Aggregate
from turnledger_domain.ports import Embedder, Problem
from turnledger_domain.values import checked_id
from turnledger_infrastructure.encryption.keyring import Keyring
from turnledger_infrastructure.forks import ForkSafeLock
from turnledger_infrastructure.stores.base import Store
from turnledger_projections.projection import Projection

R = TypeVar("R")
A = TypeVar("A", bound=Aggregate)

_LINES_AT_A_TIME = 256


class _OpenedOnce:
    def __init__(self, open: Callable[[], Ledger]) -> None:
        self._open, self._lock = open, ForkSafeLock()
        self._ledger: Ledger | None = None
        self._closed = False

    def get(self) -> Ledger:
        with self._lock:
            if self._closed:
                raise closed()
            self._ledger = self._ledger or self._open()
            return self._ledger

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._ledger:
                self._ledger.close()


class AsyncLedger:
    """A `Ledger`, with `await`. The store is opened on first use, or by `async with`.

    `for_tenant`, `for_user` and `acting_as` are not awaited, and `follow` and `export` take `async
    for`. A cancelled call runs to its end before the cancellation reaches you, so its commit is by
    then whole or absent.
    """

    def __init__(
        self,
        url: str | Store,
        *,
        tenant: str = "default",
        views: str | None = None,
        keyring: Keyring | None = None,
        create: bool = True,
        features: Iterable[Feature] = (),
        events: Iterable[type[Event]] = (),
        projections: Iterable[Projection] = (),
        clock: Callable[[], datetime] | None = None,
        embedder: Embedder | None = None,
        search_tool_output: bool = False,
    ) -> None:
        self._names = {"tenant": checked_id(tenant, "tenant")}
        self._opened = _OpenedOnce(
            partial(
                Ledger,
                url,
                views=views,
                keyring=keyring,
                create=create,
                features=list(features),
                events=list(events),
                projections=list(projections),
                clock=clock,
                embedder=embedder,
                search_tool_output=search_tool_output,
            )
        )

    async def __aenter__(self) -> Self:
        await in_thread(self._opened.get)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await in_thread(self._opened.close)

    @property
    def tenant(self) -> str:
        return self._names["tenant"]

    def for_tenant(self, name: str) -> Self:
        return self._scoped("tenant", name)

    def for_user(self, name: str) -> Self:
        return self._scoped("user", name)

    def acting_as(self, actor: str) -> Self:
        return self._scoped("actor", actor)

    tenants = awaited(Ledger.tenants)
    create = awaited_as(AsyncSessionHandle, Ledger.create)
    resume = awaited_as(AsyncSessionHandle, Ledger.resume)
    session = awaited_as(AsyncSessionHandle, Ledger.session)
    replay = awaited_as(AsyncReplay, Ledger.replay)
    calls = awaited(Ledger.calls)
    call = awaited(Ledger.call)
    context_sizes = awaited(Ledger.context_sizes)
    request = awaited(Ledger.request)
    exists = awaited(Ledger.exists)
    events = awaited(Ledger.events)
    event = awaited(Ledger.event)
    caption = awaited(Ledger.caption)
    sessions = queried(Ledger.sessions)
    usage = queried(Ledger.usage)
    now = queried(Ledger.now)
    tool_calls = queried(Ledger.tool_calls)
    info = queried(Ledger.info)
    transcript = queried(Ledger.transcript)
    markdown = queried(Ledger.markdown)
    html = queried(Ledger.html)
    search = queried(Ledger.search)
    last_verification = queried(Ledger.last_verification)
    knowledge = queried(Ledger.knowledge)
    briefing = queried(Ledger.briefing)
    notes = queried(Ledger.notes)
    import_file = awaited(Ledger.import_file)
    verify = queried(Ledger.verify)
    recover = queried(Ledger.recover)
    erase = queried(Ledger.erase)
    export_erasures = queried(Ledger.export_erasures)
    apply_erasures = queried(Ledger.apply_erasures)
    preserve = awaited(Ledger.preserve)
    preservations = awaited(Ledger.preservations)
    release = awaited(Ledger.release)
    rebuild = queried(Ledger.rebuild)
    views = queried(Ledger.views)
    project = queried(Ledger.project)
    migrate = queried(Ledger.migrate)
    health = queried(Ledger.health)
    aggregates = awaited(Ledger.aggregates)
    work = awaited_as(AsyncWorkHandle, Ledger.work)
    works = awaited(Ledger.works)

    async def diff(self, before: AsyncReplay | str, after: AsyncReplay | str) -> Diff:
        old, new = (
            side._inner if isinstance(side, AsyncReplay) else side for side in (before, after)
        )
        return await self._run(lambda ledger: ledger.diff(old, new))

    async def query(
        self, projection: Projection, read: Callable[[Connection], R], *, catch_up: bool = True
    ) -> R:
        lane = f"query {getattr(projection, 'name', '')}"
        return await self._query(
            lane, lambda ledger: ledger.query(projection, read, catch_up=catch_up)
        )

    async def aggregate(
        self, aggregate: type[A], id: str, *, user: str | None = None
    ) -> AsyncAggregateHandle[A]:
        opened = await self._run(lambda ledger: ledger.aggregate(aggregate, id, user=user))
        return AsyncAggregateHandle(opened)

    async def copy_to(
        self,
        destination: "AsyncLedger",
        *,
        all_tenants: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> Copied:
        """`progress` is called from a worker thread."""
        if not isinstance(destination, AsyncLedger):
            raise InvalidArgument("The destination is an AsyncLedger. Open one with its URL.")
        return await self._run(
            lambda ledger: ledger.copy_to(
                destination._sync(), all_tenants=all_tenants, progress=progress
            )
        )

    async def export(
        self,
        *,
        session_id: str | None = None,
        user: str | None = None,
        work: str | None = None,
        aggregate: tuple[type[Aggregate], str] | None = None,
        readable: bool = False,
        sign: str | PathLike[str] | bytes | None = None,
    ) -> AsyncIterator[bytes]:
        lines = await self._run(
            partial(
                Ledger.export,
                session_id=session_id,
                user=user,
                work=work,
                aggregate=aggregate,
                readable=readable,
                sign=sign,
            )
        )
        while some := await in_thread(lambda: list(islice(lines, _LINES_AT_A_TIME))):
            for line in some:
                yield line

    def follow(
        self,
        *,
        after: str | None = None,
        all_tenants: bool = False,
        timeout: float | None = None,
        on_damage: Callable[[Problem], object] | None = None,
    ) -> AsyncIterator[Recorded]:
        """It holds no thread while it waits. `on_damage` may be async."""

        def start(ledger: Ledger) -> Follower:
            tail = LogTail(ledger._scope, cursor_from(after), all_tenants)
            return Follower(tail, timeout, on_damage)

        return AsyncEvents(partial(self._query, "follow", start))

    async def _run(self, work: Callable[[Ledger], R]) -> R:
        try:
            return await in_thread(lambda: work(self._sync()))
        except SessionHeld as held:
            held.session = held.session and AsyncSessionHandle(held.session)
            raise

    async def _query(self, kind: str, work: Callable[[Ledger], R]) -> R:
        """One tenant's waiting searches hold up neither its lists nor another tenant's searches."""
        return await in_lane((self._opened, self.tenant, kind), lambda: work(self._sync()))

    def _sync(self) -> Ledger:
        ledger, names = self._opened.get().for_tenant(self.tenant), self._names
        ledger = ledger.for_user(names["user"]) if "user" in names else ledger
        return ledger.acting_as(names["actor"]) if "actor" in names else ledger

    def _scoped(self, what: str, name: Any) -> Self:
        ledger = copy.copy(self)
        ledger._names = {**self._names, what: checked_id(name, what)}
        return ledger
