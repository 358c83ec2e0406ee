import asyncio
import gc
import sqlite3
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice

import pytest

from support.postgres import PostgresServer, with_options
from turnledger import (
    AsyncLedger,
    InvalidArgument,
    Ledger,
    LedgerError,
    LogRewound,
    Message,
    SessionQuarantined,
    StoreError,
)
from turnledger.testing.workers import Worker
from turnledger_infrastructure.record.feed import LogFeed
from turnledger_infrastructure.record.reader import Reader
from turnledger_infrastructure.stores.memory import MemoryStore

user = Message.user
PATIENCE = 60


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def members(ledger):
    return ledger._scope.log.audience.watcher.members


def served(ledger, count=1):
    until(lambda: sum(members(ledger).copy().values()) == count)


def watchers():
    return [thread for thread in threading.enumerate() if thread.name == "turnledger-follow"]


def text(event):
    return None if event.erased else event.data.message.text


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def live(pool):
    """Brings a follower to where the watcher reads for it, and gives its next events to come."""

    def start(ledger, follower, count=1):
        before = sum(members(ledger).copy().values())
        taken = pool.submit(lambda: list(islice(follower, count)))
        served(ledger, before + 1)
        return lambda: taken.result(PATIENCE)

    return start


def test_a_session_is_followed_from_a_version_or_from_now(ledger):
    session = ledger.create("s", history=[user("a"), user("b")])
    now, everything = session.follow(after="now", timeout=0), ledger.follow(after="now", timeout=0)
    ledger.create("other")
    ledger.session("s").append(*[user("c")] * 100)
    assert [e.version for e in session.follow(timeout=0)] == list(range(1, 104))
    assert [text(e) for e in session.follow(after=2, timeout=0)] == ["b"] + ["c"] * 100
    assert [e.version for e in now] == list(range(4, 104))
    assert [e.session_id for e in everything] == ["other"] + ["s"] * 100
    assert session.version == 3
    assert [e.type for e in session.fork().follow(timeout=0)] == ["forked"]


@pytest.mark.parametrize("bad", [{"after": -1}, {"after": "1"}, {"after": 9}, {"timeout": "1"}])
def test_a_bad_start_is_refused_at_once(ledger, bad):
    with pytest.raises(LedgerError, match=r"after|timeout|version"):
        ledger.create().follow(**bad)
    with pytest.raises(InvalidArgument, match="on_damage"):
        ledger.follow(on_damage=[])


def test_another_processs_commits_arrive_with_cursors_that_resume(durable_url, live):
    def write(report):
        for number in range(20):
            session.append(user(str(number)))

    with Ledger(durable_url) as ledger:
        session = ledger.create("s")
        taken = [live(ledger, each.follow(after="now"), 20) for each in (session, ledger)]
        with Worker(write) as worker:
            assert list(worker.reports()) == []
        of_session, of_ledger = (each() for each in taken)
        assert [text(e) for e in of_session] == list(map(str, range(20)))
        assert of_session == of_ledger
        assert list(ledger.follow(after=of_session[9].cursor, timeout=0)) == of_session[10:]


@pytest.mark.every_store
def test_followers_that_join_amid_writes_miss_nothing_and_repeat_nothing(ledger, pool):
    session, taken = ledger.create("s"), []
    for number in range(60):
        if number % 15 == 0:
            taken += [pool.submit(list, islice(x.follow(), 61)) for x in (session, ledger)]
        session.append(user("x"))
        time.sleep(0.003)
    for each in taken:
        assert [event.version for event in each.result(PATIENCE)] == list(range(1, 62))


def test_ledgers_on_one_store_share_a_thread_that_stops_with_the_last_follower(url, live):
    until(lambda: not watchers())
    with ExitStack() as stack:
        ledgers = [stack.enter_context(Ledger(url, tenant=name)) for name in "abc"]
        taken = [live(ledger, ledger.follow()) for ledger in ledgers]
        assert len(watchers()) == 1
        ledgers[0].close()
        assert taken[0]() == []
        for ledger, events in zip(ledgers[1:], taken[1:], strict=True):
            ledger.create("s")
            assert [event.tenant for event in events()] == [ledger.tenant]
        gc.collect()
        until(lambda: not watchers())
    with pytest.raises(StoreError, match="closed"):
        ledgers[0].follow()


def test_many_async_followers_cost_one_read_and_leave_nothing_when_cancelled(monkeypatch):
    reads = Counter()

    def counted(cls, name):
        def method(*arguments, real=getattr(cls, name)):  # noqa: B008
            reads[name] += 1
            return real(*arguments)

        monkeypatch.setattr(cls, name, method)

    async def scenario():
        async with AsyncLedger(MemoryStore()) as ledger:
            session, got = await ledger.create("s", user="alice"), []
            sources = [session, ledger, ledger.for_user("alice"), ledger.for_user("bob")]

            async def tab(source):
                async for event in source.follow(after="now"):
                    got.append((source, text(event)))

            threads = threading.active_count()
            tabs = [asyncio.create_task(tab(source)) for source in sources * 50]
            await asyncio.to_thread(served, ledger._sync(), 200)
            assert threading.active_count() - threads < 40
            counted(LogFeed, "read")
            counted(Reader, "forward")
            await session.append(user("hello"))
            await asyncio.to_thread(until, lambda: len(got) == 150)
            assert Counter(got) == {(source, "hello"): 50 for source in sources[:3]}
            assert reads["read"] <= 4 and reads["forward"] == 1
            for each in tabs[1:]:
                each.cancel()
            await asyncio.wait(tabs[1:])
            assert len(members(ledger._sync())) == 1
        assert await asyncio.wait_for(tabs[0], PATIENCE) is None
        await asyncio.to_thread(
            until, lambda: not ledger._opened._ledger._scope.log.audience._looking
        )
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(scenario())
    until(lambda: not watchers())


def test_a_stalled_follower_is_dropped_holds_little_and_later_misses_nothing(ledger, live):
    session = ledger.create("s")
    slow, quick = session.follow(after=1), session.follow(after=1)
    first = live(ledger, slow)
    [stalled] = members(ledger)
    session.append(user("first"))
    assert len(first()) == 1 and next(quick).version == 2
    for _ in range(8):
        session.append(user("x" * 400_000))
        assert next(quick).version == session.version
        head = session._stream.head
        until(lambda head=head: stalled not in members(ledger) or stalled._place.head == head)
    assert stalled not in members(ledger) and len(stalled._ahead) == 3
    assert [event.version for event in islice(slow, 8)] == list(range(3, 11))


@pytest.mark.parametrize("whose", ["session", "ledger"])
def test_text_that_was_read_ahead_is_not_delivered_after_its_erasure(durable_url, live, whose):
    with Ledger(durable_url) as ledger, Ledger(durable_url) as elsewhere:
        session = ledger.create("s")
        follower = (session if whose == "session" else ledger).follow(after="now")
        first = live(ledger, follower)
        session.append(user("first"), user("secret"), user("kept"), user("secret"))
        assert text(first()[0]) == "first"
        elsewhere.erase(session_id="s", versions=[3])
        assert [text(next(follower)) for _ in range(2)] == [None, "kept"]
        elsewhere.erase(session_id="s")
        assert [(e.type, e.erased) for e in islice(follower, 3)][::2] == [
            ("appended", True),
            ("erased", False),
        ]
        if whose == "session":
            assert list(follower) == list(session.follow(after=7)) == []


def test_an_erasure_that_finds_its_work_done_still_outwaits_a_followers_look(ledger, monkeypatch):
    session = ledger.create("s", history=[user("first"), user("secret")])
    monkeypatch.setattr("turnledger.queries.following.NOTICE_SECONDS", 0.3)
    follower = session.follow(after=1)
    assert text(next(follower)) == "first"
    ledger.erase(session_id="s", versions=[3])  # As if it had not yet returned.
    monkeypatch.setattr("turnledger.core.eraser.NOTICE_SECONDS", 0.3)
    assert ledger.erase(session_id="s", versions=[3]).events == 0
    assert next(follower).erased


@pytest.mark.every_store
def test_a_forks_follower_hears_of_erasures_in_what_it_inherits(ledger, live):
    def heard(events):
        return [(e.session_id, e.version, e.data.versions, e.data.whole) for e in events]

    root = ledger.create("root", history=[user("a"), user("b")])
    parent = root.fork("parent")
    parent.append(user("c"))
    fork = parent.fork("fork")
    root.append(user("not inherited"))
    ledger.erase(session_id="root", versions=[2])
    end = fork.append(user("d")).version
    taken = live(ledger, fork.follow(after=end), 2)
    ledger.erase(session_id="root", versions=[4])
    ledger.erase(session_id="root", versions=[3])
    ledger.erase(session_id="parent")
    due = {("root", end, ((3, 3),), False), ("parent", end, ((4, 5),), False)}
    assert set(heard(taken())) == set(heard(fork.follow(after=end, timeout=0))) == due
    assert list(fork.follow(after="now", timeout=0)) == []
    assert list(fork.follow(after=fork.append(user("e")).version, timeout=0)) == []


def test_text_is_not_delivered_to_a_task_that_was_woken_before_its_erasure(url):
    async def scenario():
        async with AsyncLedger(url) as ledger:
            session = await ledger.create("s")
            waiting = asyncio.ensure_future(anext(session.follow(after=1)))
            await asyncio.to_thread(served, ledger._sync())
            [follower] = members(ledger._sync())
            while not follower.waiter:
                await asyncio.sleep(0)
            with Ledger(url) as other:  # This blocks the loop.
                other.session("s").append(user("secret"))
                until(follower.has_news)
                other.erase(session_id="s", versions=[2])
            assert (await waiting).erased

    asyncio.run(scenario())


def test_a_users_live_follower_gets_their_events_and_erasures_and_nobody_elses(ledger, live):
    for id, owner in (("a", "alice"), ("b", "bob"), ("open", None)):
        ledger.create(id, user=owner)
    alice = ledger.for_user("alice")
    only_erasure = alice.follow(after="now", timeout=0)
    follower = alice.follow(after="now")
    bobs = live(ledger, ledger.for_user("bob").follow(after="now"))
    taken = live(ledger, follower, 2)
    ledger.for_tenant("other").create("a", user="alice")
    ledger.session("open").append(user("nobody's"))
    ledger.session("b").append(user("bob's"))
    assert [text(event) for event in bobs()] == ["bob's"]
    ledger.session("open", user="alice").append(user("hers"))
    assert [e.type for e in taken() if e.session_id == "open"][-1] == "appended"
    ledger.erase(user="bob")
    ledger.erase(user="alice")
    for heard in (islice(follower, 2), only_erasure):
        assert sorted(e.session_id for e in heard if e.type == "erased") == ["a", "open"]


def test_a_follower_is_told_once_of_a_damaged_stream_that_is_its_to_see(on_disk, path):
    session = on_disk.create("bad", user="alice", history=[user("a"), user("b")])
    on_disk.create("good", user="bob")
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE turnledger_events SET body = x'00' WHERE version = 2")
    told = []
    events = on_disk.follow(timeout=0, on_damage=told.append)
    assert [(e.session_id, e.version) for e in events] == [("bad", 1), ("good", 1)]
    assert len(list(on_disk.for_user("bob").follow(timeout=0, on_damage=told.append))) == 1
    assert [(problem.session_id, problem.version) for problem in told] == [("bad", 2)]
    with pytest.warns(RuntimeWarning, match="bad.*on_damage"):
        assert len(list(on_disk.follow(timeout=0))) == 2
    with pytest.raises(SessionQuarantined):
        list(session.follow(timeout=0))


def test_waiting_followers_raise_if_the_log_is_restored_under_them(on_disk, path, live):
    session = on_disk.create("s")
    with closing(sqlite3.connect(path)) as db, closing(sqlite3.connect(":memory:")) as backup:
        db.backup(backup)
        session.append(user("lost"))
        taken = [live(on_disk, each.follow(after="now")) for each in (session, on_disk)]
        backup.backup(db)
    for each in taken:
        with pytest.raises(LogRewound):
            each()


def test_a_follower_goes_on_in_both_processes_after_a_fork(on_disk, live):
    def in_child(report):
        threading.Timer(0.1, session.append, [user("after")]).start()
        report(text(next(follower)))

    session = on_disk.create("s")
    follower = session.follow(after=1)
    first = live(on_disk, follower)
    session.append(user("before"))
    first()
    with Worker(in_child) as worker:
        assert worker.next_report() == text(next(follower)) == "after"


def test_followers_outlast_a_restart_of_postgresql(postgres_url, live, caplog):
    with (
        PostgresServer() as server,
        Ledger(with_options(server.url, reconnect_timeout=0)) as ledger,
    ):
        session = ledger.create("s")
        taken = [live(ledger, each.follow(after="now")) for each in (session, ledger)]
        impatient = session.follow(after=1, timeout=0.01)
        server.stop()
        with pytest.raises(StoreError):
            next(impatient)
        until(lambda: "follow_interrupted" in caplog.text)
        server.start()
        session.append(user("back"))
        assert [text(each()[0]) for each in taken] == ["back", "back"]
