import asyncio
import inspect
import threading

import pytest

from support.conversation import (
    calls,
    texts,
    turns,
    user,
)
from turnledger import (
    AsyncLedger,
    AsyncReplay,
    AsyncSessionHandle,
    AsyncWorkHandle,
    Ledger,
    Replay,
    SessionHandle,
    SessionHeld,
    StoreError,
    WorkHandle,
)
from turnledger.extend import AggregateHandle, AsyncAggregateHandle
from turnledger_infrastructure.stores.memory import MemoryStore


@pytest.mark.parametrize(
    ("sync", "awaitable"),
    [
        (Ledger, AsyncLedger),
        (SessionHandle, AsyncSessionHandle),
        (Replay, AsyncReplay),
        (WorkHandle, AsyncWorkHandle),
        (AggregateHandle, AsyncAggregateHandle),
    ],
)
def test_the_two_apis_have_the_same_names_and_parameters(sync, awaitable):
    def shape(cls):
        members = {n: m for n, m in inspect.getmembers(cls) if not n.startswith("_")}
        if cls in (Ledger, AsyncLedger):
            members["__init__"] = cls.__init__
        return {
            name: callable(member)
            and [(p.name, p.kind, p.default) for p in inspect.signature(member).parameters.values()]
            for name, member in members.items()
        }

    assert shape(awaitable) == shape(sync)


def test_a_session_lives_its_whole_life_with_await(durable_url):
    async def summarize(request):
        await asyncio.sleep(0)
        return f"{len(request.messages)} messages"

    async def scenario():
        async with (
            AsyncLedger(durable_url, tenant="acme") as root,
            AsyncLedger("memory://") as copy,
        ):
            ledger = root.for_user("alice").acting_as("api")
            session = await ledger.create("s")
            await session.append(*turns(1), user("refund"), calls("a"))
            with pytest.raises(SessionHeld) as held:
                await ledger.resume("s")
            session = held.value.session
            with pytest.raises(SessionHeld) as again:
                await session.render("anthropic")
            await again.value.session.resolve("a", result="paid")
            await session.compact(summarize, keep_turns=1)
            fork = await session.fork("f")
            assert texts(await fork.context()) == ["2 messages", "refund", "", "paid"]
            assert (fork.user, fork.parent, fork.interrupted) == ("alice", "s", True)
            assert len((await ledger.diff(await ledger.replay("s", version=6), fork)).removed) == 2
            assert {(e.tenant, e.actor) async for e in ledger.follow(timeout=0)} == {
                ("acme", "api")
            }
            assert len([line async for line in ledger.export(session_id="s")]) == 8
            assert (await ledger.copy_to(copy)).events == 8
            assert await root.for_user("bob").sessions() == []
            await ledger.erase(session_id="s", versions=[4])
            assert await ledger.search("refund", role="user") == []
        with pytest.raises(StoreError, match="closed"):
            await root.sessions()

    asyncio.run(scenario())


class Gated(MemoryStore):
    """Notes which threads reach it, and holds commits while its gate is shut."""

    def __init__(self):
        super().__init__()
        self.threads, self.entered, self.gate = set(), threading.Event(), threading.Event()
        self.gate.set()

    def _turn(self):
        self.threads.add(threading.current_thread())
        return super()._turn()

    def insert_events(self, *arguments, **options):
        self.entered.set()
        assert self.gate.wait(60)
        return super().insert_events(*arguments, **options)


def test_the_loops_thread_never_touches_the_store():
    async def scenario():
        ledger = AsyncLedger(store).for_tenant("acme")
        session = await ledger.create("s")
        await session.append(*turns(3))
        await session.compact(keep_turns=1)
        await session.render("anthropic")
        for name, member in inspect.getmembers(AsyncSessionHandle):
            if isinstance(member, property):
                getattr(session, name)
        await ledger.search("q0")
        await ledger.close()

    store = Gated()
    asyncio.run(scenario())
    assert store.threads
    assert threading.current_thread() not in store.threads


def test_a_cancelled_append_is_whole_by_the_time_that_the_cancellation_is_seen():
    async def scenario():
        async with AsyncLedger(store) as ledger:
            session = await ledger.create("s")
            store.entered.clear()
            store.gate.clear()
            appending = asyncio.create_task(session.append(*turns(2)))
            await asyncio.to_thread(store.entered.wait)
            for _ in range(3):
                appending.cancel()
                await asyncio.sleep(0)
            assert not appending.done()
            store.gate.set()
            with pytest.raises(asyncio.CancelledError):
                await appending
            assert session.version == (await ledger.resume("s")).version == 5

            unstarted = asyncio.create_task(session.append(user("never")))
            unstarted.cancel()
            await asyncio.wait([unstarted])
            assert (await session.append(user("next"))).version == 6

    store = Gated()
    asyncio.run(scenario())
