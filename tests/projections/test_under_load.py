import asyncio
import sqlite3
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from support.conversation import assistant, turns, user
from support.embedder import Topics
from support.traces import SECRET, traces
from turnledger import AsyncLedger, InvalidArgument, Ledger, StoreError
from turnledger.core.scope import Scope
from turnledger_infrastructure.stores.sqlite import database
from turnledger_projections import columns
from turnledger_projections.runner import positions
from turnledger_projections.runner.runner import Runner
from turnledger_projections.search import analyzer


@pytest.fixture
def restarts(monkeypatch):
    """The name of each view that starts over."""
    names, restart = [], positions.restart

    def noting(connection, projection, *more):
        names.append(projection.name)
        restart(connection, projection, *more)

    monkeypatch.setattr(positions, "restart", noting)
    return names


def once(monkeypatch, owner, name, intrude):
    """Have something happen just before the next call of a method."""
    original = getattr(owner, name)

    def intruded(*given, **options):
        monkeypatch.setattr(owner, name, original)
        intrude()
        return original(*given, **options)

    monkeypatch.setattr(owner, name, intruded)


@pytest.mark.long
@pytest.mark.parametrize("moment", ["blank", "purge", "refold"])
@pytest.mark.parametrize("intruder", ["reader", "eraser", "opener without the options"])
def test_no_view_starts_over_whoever_overlaps_an_erasure(
    durable_url, tmp_path, monkeypatch, restarts, moment, intruder
):
    options = {"embedder": Topics(), "search_tool_output": True}
    with Ledger(durable_url, **options) as ledger, Ledger(durable_url, **options) as other:
        for id in "st":
            ledger.create(id).append(user(SECRET), assistant("zebra"))
        ledger.project()
        restarts.clear()

        def intrude():
            if intruder == "reader":
                other.resume("s").fork("f")
                other.sessions(), other.search(SECRET)
            elif intruder == "eraser":
                other.erase(session_id="t", versions=[3])
            else:
                Ledger(durable_url).close()

        log = ledger._scope.log
        places = {"blank": (log.store, "blank"), "purge": (Runner, "purge")}
        once(monkeypatch, *places.get(moment, (log.feed, "events_of")), intrude)
        ledger.erase(session_id="s", versions=[2])
        ledger.erase(session_id="t", versions=[2])
        assert traces(durable_url, tmp_path) == 0
        ledger.project()
        assert restarts == []


def test_a_batch_that_lands_while_the_catalog_prepares_an_erasure_costs_no_rebuild(
    url, monkeypatch, restarts
):
    has_read, may_write, has_written, finished = (threading.Event() for _ in range(4))
    with Ledger(url) as slow, Ledger(url) as reader, Ledger(url, views="memory://") as far:
        far.create("s").append(user(SECRET), assistant("ok"))
        slow.sessions()
        far.resume("s").fork("f")
        restarts.clear()
        access = slow._scope.runner._views
        writing = access.writing

        @contextmanager
        def late(*given):
            has_read.set()
            assert may_write.wait(60)
            with writing(*given) as connection:
                yield connection
            has_written.set()
            assert finished.wait(60)

        monkeypatch.setattr(access, "writing", late)
        with ThreadPoolExecutor(1) as pool:
            listing = pool.submit(slow.sessions)
            assert has_read.wait(60)
            far.erase(session_id="s", versions=[2])
            feed = reader._scope.log.feed
            once(monkeypatch, feed, "events_of", lambda: may_write.set() or has_written.wait(60))
            titles = [info.title for info in reader.sessions()]
            finished.set()
            assert titles == [info.title for info in listing.result()] == ["", ""]
        assert restarts == []


def test_an_erasure_adds_only_its_own_events_to_the_lag(ledger):
    ledger.create("s").append(*turns(10))
    ledger.project()
    ledger.erase(session_id="s", versions=[2])
    # Each has acted on the event that began the erasure.
    assert {view.lag for view in ledger.health().views} == {2}
    ledger.sessions()
    assert ledger.views()[0].lag == 0


@contextmanager
def frozen_writer(path):
    with closing(sqlite3.connect(f"{path}.views", isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture
def waits(monkeypatch):
    """The milliseconds for which each attempt to write a SQLite file was ready to wait, in vain."""
    found, begin = [], database.SqliteDatabase.begin_writing

    def noting(self, connection):
        try:
            begin(self, connection)
        except sqlite3.OperationalError:
            found.append(connection.execute("PRAGMA busy_timeout").fetchone()[0])
            raise

    monkeypatch.setattr(database.SqliteDatabase, "begin_writing", noting)
    return found


@pytest.mark.parametrize("is_built", [True, False])
def test_commands_know_all_that_was_remembered_without_waiting_for_the_view(
    on_disk, path, waits, is_built
):
    early = on_disk.create("early")
    early.remember("Likes tea")
    on_disk.create(user="bob").remember("Lives in Oslo", key="city")
    session = on_disk.create("s", user="ann")
    first = session.remember("Lives in Rome", key="city")
    on_disk.knowledge() if is_built else on_disk._scope.runner.purge()
    with frozen_writer(path):
        on_disk.session("late", create=True, user="ann").remember("Has a cat")
        assert session.remember("Has a cat").count == 2
        moved = session.remember("Lives in Lyon", key="city")
        assert moved.conflicts == (first.id,)
        assert session.remember("Lives in Nice", key="city", supersedes=[first, moved]).count == 1
        assert session.remember("Likes tea").count == 1
        session.append(*turns(3))
        session.compact(keep_turns=1)
    carried = " ".join(message.text for message in session.context())
    assert ("Nice" in carried, "Rome" in carried) == (True, False)
    assert set(waits) == {50}


def test_a_command_that_goes_round_the_view_meets_no_erased_knowledge(url, path):
    with Ledger(url) as ledger, Ledger(url, views="memory://") as far:
        ledger.create("s").remember(SECRET)
        ledger.knowledge()
        far.erase(session_id="s")
        with frozen_writer(path):
            assert ledger.create().remember(SECRET).count == 1


def test_threads_in_line_for_a_frozen_view_wait_once_between_them(url, path, waits, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.5)
    with Ledger(url) as ledger:
        ledger.sessions()
        ledger.create("s")
        with frozen_writer(path), ThreadPoolExecutor(6) as pool:
            errors = [each.exception() for each in [pool.submit(ledger.sessions) for _ in range(6)]]
        assert all(isinstance(error, StoreError) and error.retryable for error in errors)
        assert len(waits) <= 2  # One thread may be late.
        assert len(ledger.sessions()) == 1


def test_async_queries_in_line_for_a_frozen_view_wait_once(url, path, waits, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.5)

    async def main():
        async with AsyncLedger(url) as ledger:
            await ledger.sessions()
            await ledger.create("s")
            with frozen_writer(path):
                asked = (ledger.sessions() for _ in range(50))
                errors = await asyncio.gather(*asked, return_exceptions=True)
            assert all(isinstance(error, StoreError) and error.retryable for error in errors)
            assert len(await ledger.sessions()) == 1

    asyncio.run(main())
    assert len(waits) <= 2


def test_waiting_searches_hold_up_no_command_no_list_and_no_other_tenant(url):
    entered, released = threading.Event(), threading.Event()

    class Stuck(Topics):
        def embed(self, texts):
            if "stuck" in texts:
                entered.set()
                assert released.wait(60)
            return super().embed(texts)

    async def main():
        async with AsyncLedger(url, embedder=Stuck()) as ledger:
            session, other = await ledger.create(), ledger.for_tenant("other")
            await session.append(user("stuck"))
            searches = [asyncio.create_task(ledger.search("zebra")) for _ in range(100)]
            while not entered.is_set():
                await asyncio.sleep(0.01)
            await session.append(assistant("through"))
            await (await other.create()).append(user("pony"))
            assert (len(await other.search("zebra")), len(await ledger.sessions())) == (1, 1)
            assert not any(search.done() for search in searches)
            released.set()
            await asyncio.gather(*searches)

    asyncio.run(main())


def test_a_long_message_is_indexed_and_found_in_a_few_times_its_size(url, monkeypatch):
    monkeypatch.setattr(analyzer, "_CHARACTERS_IN_FULL", 50_000)
    text = "to be or no " * 150_000 + "getZebra"
    with Ledger(url) as ledger:
        ledger.search("first")
        ledger.create().append(user(text))
        tracemalloc.start()
        try:
            [hit] = ledger.search("zebra")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert hit.snippet.endswith("or no getZebra")
    assert peak < 8 * len(text)


def test_cutting_a_text_into_excerpts_changes_none_of_its_stems(monkeypatch):
    texts = [("Ann", "Running getUserName in src/café.py, 申请退款。 " * 9), ("", ""), ("", "a b")]
    whole = [stems.split() for stems in analyzer.Stemmer().passages(texts)]
    monkeypatch.setattr(analyzer, "_EXCERPT", 7)
    assert [stems.split() for stems in analyzer.Stemmer().passages(texts)] == whole


def test_past_its_first_part_a_text_adds_only_so_many_new_words(monkeypatch):
    for name, value in {
        "_EXCERPT": 4,
        "_CHARACTERS_IN_FULL": 8,
        "_CHARACTERS_OF_NEW_WORDS": 3,
    }.items():
        monkeypatch.setattr(analyzer, name, value)
    [stems] = analyzer.Stemmer().passages([("", "1 1 1 1 2 2 2 3 3 4 5 6 7 8")])
    assert "".join(stems.split()) == "1111234"


def test_a_query_past_the_limit_is_refused():
    with Ledger("memory://") as ledger:
        ledger.create().append(user("zebra"))
        assert len(ledger.search("zebra".ljust(250_000))) == 1
        with pytest.raises(InvalidArgument, match="250,000 characters"):
            ledger.search("zebra".ljust(250_001))


def test_a_long_lineage_gives_what_a_short_one_does(ledger, monkeypatch):
    session = ledger.create("root")
    for number in range(6):
        session.append(user(f"zebra {number}"), assistant("kept"))
        if number == 1:
            session.commit(lambda batch: batch.clear())
        if number == 4:
            session.compact(keep_turns=1)
        parent, session = session, session.fork(f'fork "{number}"\0')
        parent.append(user("zebra too late"))
        parent.commit(lambda batch: batch.clear())

    def answers():
        hits = ledger.search("zebra", session_id=session.id, neighbours=2)
        pages = [ledger.transcript(session.id, start=start, limit=3) for start in range(1, 18, 4)]
        return hits, pages

    hits, _ = short = answers()
    assert sorted(hit.text for hit in hits) == [f"zebra {number}" for number in range(2, 6)]
    monkeypatch.setattr(columns, "_SHORT_LINEAGE", 0)
    assert answers() == short


def test_a_fork_of_any_depth_is_searched_and_read(ledger, monkeypatch):
    # Making so many forks would take minutes, and a view knows them only by this list.
    session, lineage = ledger.create(), Scope.lineage
    session.append(user("zebra"), assistant("pony"))
    forks = [(f"default/session/fork {number}", number + 4) for number in range(40_000)]
    monkeypatch.setattr(Scope, "lineage", lambda *given: [*lineage(*given), *forks])
    [hit] = ledger.search("zebra", session_id=session.id, neighbours=1)
    assert (hit.text, hit.after[0].text) == ("zebra", "pony")
    assert [entry.version for entry in ledger.transcript(session.id)] == [2, 3]


def test_a_users_knowledge_costs_no_more_among_more_users_with_the_same_key():
    def steps_among(users):
        with Ledger("memory://") as ledger:
            for number in range(users):
                session = ledger.create(user=f"u{number}")
                session.remember(f"Lives in city {number}", key="city")
            steps, view = [], ledger._scope.runner.named("knowledge")
            driver = ledger.query(view, lambda db: db.connection.driver_connection)
            driver.set_progress_handler(lambda: steps.append(1), 1)
            assert len(ledger.knowledge(user="u1")) == 1
            assert len(session.remember("Lives in Rome", key="city").conflicts) == 1
            return len(steps)

    assert steps_among(60) < 1.1 * steps_among(6)
