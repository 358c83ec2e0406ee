"""A ledger that was opened before a fork works in the parent and in every child."""

import asyncio
import os
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event

import httpx
import pytest
from eventsourcing.sqlite import SQLiteApplicationRecorder, SQLiteDatastore
from sqlalchemy import Column, Integer, create_engine, text

from support.conversation import texts, user
from support.embedder import Topics
from turnledger import AsyncLedger, Ledger, StoreError
from turnledger.extend import ForkSafeLock, PostgresStore, Projection, RecorderStore
from turnledger.testing.workers import Worker
from turnledger_infrastructure import forks


def in_a_child(work):
    with Worker(lambda report: report(work())) as child:
        return child.next_report()


def outlives_its_parents_ledger(open_ledger, *, opens_its_own, count):
    """The child writes only once the parent has closed, and is then killed."""
    closed, signal = os.pipe()

    def work(report):
        session = (open_ledger() if opens_its_own else ledger).session("s")
        report("ready")
        os.read(closed, 1)
        report([session.append(user(str(number))).version for number in range(count)])

    with ExitStack() as stack:
        with open_ledger() as ledger:
            ledger.create("s"), ledger.sessions()
            child = stack.enter_context(Worker(work))
            child.next_report()
        os.write(signal, b".")
        assert len(child.next_report()) == count
    os.close(closed), os.close(signal)
    with open_ledger() as ledger:
        assert texts(ledger.session("s").history()) == [*map(str, range(count))]
        assert ledger.verify().ok


@pytest.mark.parametrize("own", [False, True], ids=["inherited", "its own"])
def test_a_childs_commits_outlive_the_parents_ledger(kind, store_url, own, times, figures):
    count = times(short=5, full=200)
    outlives_its_parents_ledger(lambda: Ledger(store_url), opens_its_own=own, count=count)
    figures(f"{kind}: {count} of a forked child's {count} commits stored after its parent closed")


@pytest.mark.parametrize("own", [False, True], ids=["inherited", "its own"])
def test_so_do_they_in_a_wrapped_sqlite_recorder(path, own):
    def open_ledger():
        datastore = SQLiteDatastore(str(path), originator_id_type="text")
        recorder = SQLiteApplicationRecorder(datastore)
        recorder.create_table()
        return Ledger(RecorderStore(recorder, close=datastore.close))

    outlives_its_parents_ledger(open_ledger, opens_its_own=own, count=5)


@contextmanager
def meanwhile(*jobs):
    stop = Event()

    def repeat(job):
        while not stop.wait(0.002):
            job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        running = [pool.submit(repeat, job) for job in jobs]
        try:
            yield
        finally:
            stop.set()
    for job in running:
        job.result()


@pytest.mark.long
@pytest.mark.parametrize("kind", ["memory", "sqlite", "jsonl", "postgres"])
def test_children_forked_while_threads_are_busy_get_only_their_own(kind, request, times, figures):
    url = "memory://" if kind == "memory" else request.getfixturevalue(f"{kind}_url")
    rounds, acknowledged = times(short=4, full=60), []

    def work(name):
        mine = ledger.for_tenant(name)
        mine.create(name).append(user(f"zebra {name}"))
        return [i.id for i in mine.sessions()], [hit.session_id for hit in mine.search("zebra")]

    with Ledger(url, embedder=Topics()) as ledger:
        session = ledger.create("parent")
        with meanwhile(
            lambda: acknowledged.append(session.append(user("zebra")).version),
            lambda: ledger.search("zebra"),
            lambda: (ledger.create(user="gone"), ledger.erase(user="gone")),
        ):
            for name in map("t{}".format, range(rounds)):
                assert in_a_child(lambda name=name: work(name)) == ([name], [name])
        assert ledger.session("parent").version == len(acknowledged) + 1
        assert len(ledger.tenants()) == (1 if kind == "memory" else rounds + 1)
        assert all(ledger.for_tenant(name).verify().ok for name in ledger.tenants())
    figures(f"{kind}: {rounds} forks beside 3 busy threads, nothing lost or crossed")


def test_an_async_ledger_and_its_handles_work_in_a_child(store_url):
    ledger = AsyncLedger(store_url)
    session = asyncio.run(ledger.create("s"))
    with meanwhile(lambda: asyncio.run(session.context()), lambda: asyncio.run(ledger.sessions())):
        assert in_a_child(lambda: asyncio.run(session.append(user("child"))).version) == 2
    assert asyncio.run(ledger.info("s")).messages == 1
    asyncio.run(ledger.close())


def test_a_child_leaves_the_connections_of_a_borrowed_engine_alone(postgres_server):
    engine = create_engine(postgres_server.url.replace("postgresql:", "postgresql+psycopg:"))

    def last_statement():
        return postgres_server.ask(f"SELECT query FROM pg_stat_activity WHERE pid = {backend}")

    with Ledger(PostgresStore(engine, schema=f"borrowed_{os.getpid()}")) as ledger:
        session = ledger.create("s")
        with engine.connect() as connection:
            backend = connection.scalar(text("SELECT pg_backend_pid()"))
        before = last_statement()
        assert in_a_child(lambda: (session.append(user("a")).version, ledger.close())) == (2, None)
        assert last_statement() == before != []
        assert ledger.info("s").messages == 1
    engine.dispose()


@contextmanager
def parked(monkeypatch, hold):
    """`hold(wait)` runs in a thread, and stays in `wait` for longer than a fork waits for it."""
    for gate in (forks.busy, forks.in_sqlite):
        monkeypatch.setattr(gate, "_patience", 0.01)
    inside, leave = Event(), Event()
    with ThreadPoolExecutor() as pool:
        holding = pool.submit(hold, lambda *_: (inside.set(), leave.wait()))
        inside.wait()
        try:
            yield
        finally:
            leave.set()
        holding.result()


def test_a_lock_whose_holder_stayed_behind_is_free_in_the_child(monkeypatch):
    lock = ForkSafeLock()

    def hold(wait):
        with lock:
            wait()

    with parked(monkeypatch, hold):
        assert in_a_child(lambda: lock.acquire(timeout=5))
        assert not lock.acquire(timeout=0)


class Empty(Projection):
    name = "empty"

    def __init__(self):
        self.rows = self.table("rows", Column("position", Integer))

    def apply(self, connection, events):
        pass


def test_a_file_that_was_in_use_throughout_is_refused_and_the_log_goes_on(url, monkeypatch):
    def work():
        for each in (ledger, Ledger(url)):
            with pytest.raises(StoreError, match=r"forked with a connection to .*views"):
                each.sessions()
        return ledger.session("s").append(user("a")).version

    with Ledger(url, projections=[view := Empty()]) as ledger:
        ledger.create("s")
        with parked(monkeypatch, lambda wait: ledger.query(view, wait)):
            assert in_a_child(work) == 2
        assert ledger.info("s").messages == 1


def test_a_fork_that_runs_no_hooks_never_shares_a_connection(kind, store_url):
    program = """
        import ctypes, os, sys
        from turnledger import Ledger, Message, StoreError
        ledger = Ledger(sys.argv[1])
        session = ledger.create("s")
        if ctypes.PyDLL(None).fork() == 0:
            try:
                print(session.append(Message.user("a")).version)
            except StoreError as error:
                print("refused" if "after the fork" in str(error) else error)
            sys.exit()
        os.wait()
        print(ledger.info("s").messages)
    """
    command = [sys.executable, "-c", textwrap.dedent(program), store_url]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert printed == (["refused", "0"] if kind == "sqlite" else ["2", "1"])


SERVICE = """
import asyncio, json, os
from turnledger import AsyncLedger, Ledger, Message

ledger, async_ledger = Ledger(os.environ["STORE"]), AsyncLedger(os.environ["STORE"])
ledger.sessions(), asyncio.run(async_ledger.sessions())

def app(request, start):
    _, tenant, id = request["PATH_INFO"].split("/")
    ledger.for_tenant(tenant).create(id).append(Message.user(id))
    listed = asyncio.run(async_ledger.for_tenant(tenant).sessions(limit=None))
    start("200 OK", [])
    return [json.dumps([os.getpid(), [info.id for info in listed]]).encode()]
"""


@pytest.mark.long
def test_a_module_level_ledger_works_under_gunicorn_with_preload(
    kind, store_url, tmp_path, times, figures
):
    (tmp_path / "service.py").write_text(SERVICE)
    ids = [f"t{number % 3}-{number}" for number in range(times(short=18, full=400))]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Workers retire as they go, so new ones are forked while others are writing.
        options = f"--preload --workers 2 --max-requests 5 --bind fd://{listener.fileno()}"
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options.split(), "service:app"],
            env=os.environ | {"STORE": store_url},
            pass_fds=[listener.fileno()],
        )
        base = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        with httpx.Client(timeout=60, trust_env=False) as client, ThreadPoolExecutor(4) as pool:
            answers = [*pool.map(lambda id: client.get(f"{base}/{id[:2]}/{id}").json(), ids)]
    finally:
        server.terminate()
        server.wait()
    assert len({worker for worker, _ in answers}) > 2
    for id, (_, listed) in zip(ids, answers, strict=True):
        assert id in listed
        assert {other[:2] for other in listed} == {id[:2]}
    with Ledger(store_url) as ledger:
        assert [ledger.for_tenant(id[:2]).session(id).context()[0].text for id in ids] == ids
    figures(f"{kind}: {len(ids)} requests to gunicorn --preload, none lost or crossed")
