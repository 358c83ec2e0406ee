"""A commit that has no position yet is, to every reader, like any other."""

import subprocess
from contextlib import closing, contextmanager
from random import Random

import psycopg
import pytest

from support.conversation import turns, user
from support.postgres import order_locked, program, with_options
from turnledger import Ledger, StoreError
from turnledger.testing.support import commit
from turnledger_infrastructure.stores.base import OWNER_TOPICS
from turnledger_infrastructure.stores.postgres.order import Order
from turnledger_infrastructure.stores.postgres.store import PostgresStore

HOLDING = "SELECT FROM turnledger_events WHERE position('zorblax' IN body) > 0"


@pytest.fixture(autouse=True)
def no_sweeper(monkeypatch):
    """As if each writer were killed after its commit."""
    monkeypatch.setattr(Order, "_sweep", lambda *_: None)


@pytest.fixture
def ledger(url, restrict):
    Ledger(url).close()
    with Ledger(restrict(), views="memory://") as ledger:
        yield ledger


def unnumbered(admin):
    return admin.execute("SELECT FROM turnledger_events WHERE position IS NULL").rowcount


@pytest.fixture
def queueing(admin):
    @contextmanager
    def queueing():
        with order_locked(admin):
            yield
        assert unnumbered(admin)

    return queueing


@pytest.fixture
def queued(ledger, queueing):
    a, b = ledger.create("a", user="alice"), ledger.create("b")
    with queueing():
        a.append(user("a1"), user("a2"))
        b.append(user("b1"))
        a.append(user("a3"))
    return ledger


def order_of(events):
    return [(event.position, event.stream.id, event.version) for event in events]


def copied(ledger):
    with Ledger("memory://") as destination:
        return ledger.copy_to(destination).events


ORDER = [(1, "a", 1), (2, "b", 1), (3, "a", 2), (4, "a", 3), (5, "b", 2), (6, "a", 4)]

ANSWERS = {
    "events": (lambda ledger: order_of(ledger.events()), ORDER),
    "follow": (lambda ledger: order_of(ledger.follow(all_tenants=True, timeout=0)), ORDER),
    "one session": (lambda ledger: order_of(ledger.events(session_id="b")), ORDER[1::3]),
    "list": (lambda ledger: [(s.id, s.messages) for s in ledger.sessions()], [("a", 3), ("b", 1)]),
    "search": (lambda ledger: [hit.version for hit in ledger.search("a3")], [4]),
    "health": (lambda ledger: ledger.health().head, 6),
    "verify": (lambda ledger: ((report := ledger.verify()).ok, report.events), (True, 6)),
    "copy": (copied, 6),
    "erase": (lambda ledger: ledger.erase(user="alice").events, 4),
}


@pytest.mark.parametrize("question", ANSWERS)
def test_every_reader_has_every_commit_whole_and_in_order(queued, question):
    ask, answer = ANSWERS[question]
    assert ask(queued) == answer


@pytest.mark.parametrize("count", [1, 2, 300])
def test_the_next_writer_numbers_the_queue_before_its_own_events(queued, admin, count):
    queued.create("c", history=[user("c")] * (count - 1))
    assert not unnumbered(admin)
    assert order_of(queued.events(limit=7)) == [*ORDER, (7, "c", 1)]


def test_an_open_transaction_delays_only_its_own_events(url, ledger, admin, queueing):
    with psycopg.connect(url.partition("?")[0]) as slow:
        slow.execute(f"SET search_path = {admin.execute('SHOW search_path').fetchone()[0]}")
        with queueing():
            slow.execute("""
                SELECT turnledger_append_v2(
                    current_schema(), log_id, '0', '0', NULL, NULL, NULL, NULL, NULL,
                    '{slow}', '{1}', '{t}', '{h}', '{b}'
                ) FROM turnledger_log
            """)
            ledger.create("quick")
        assert order_of(ledger.events()) == [(1, "quick", 1)]
    with closing(PostgresStore(url)) as store:
        assert [(n.id, n.originator_id) for n in store.select_notifications(2, 9)] == [(2, "slow")]


def test_one_tenants_queue_holds_up_no_other(url, ledger, queueing):
    with Ledger(with_options(url, lock_timeout=0.05), views="memory://", tenant="small") as small:
        small.create("s")
        with queueing():
            ledger.create("busy")
            assert len(small.events()) == 1
            assert small.resume("s").version == 1


def test_a_huge_message_never_holds_the_lock(ledger, admin):
    ledger.create("s").append(user(Random(0).randbytes(2**21).hex()))
    assert unnumbered(admin) == 1


def test_erasure_follows_sources_into_the_queue(ledger, queueing, admin):
    session = ledger.create("s", history=[user("zorblax"), *turns(3)])
    with queueing():
        session.compact(keep_turns=1)
    assert admin.execute(HOLDING).rowcount == 2
    ledger.erase(session_id="s", versions=[2])
    assert admin.execute(HOLDING).rowcount == 0
    assert ledger.verify().ok


def test_a_queued_writer_erases_what_it_made_from_text_erased_meanwhile(
    ledger, queueing, admin, monkeypatch
):
    fork = ledger.create("s", history=[user("zorblax"), *turns(3)]).fork()
    store = ledger._scope.log.store

    def after_an_erasure(*records, **options):
        monkeypatch.delattr(store, "insert_events")
        ledger.erase(session_id="s", versions=[2])
        with queueing():
            return store.insert_events(*records, **options)

    monkeypatch.setattr(store, "insert_events", after_an_erasure)
    fork.compact(keep_turns=1)
    assert admin.execute(HOLDING).rowcount == 0


def test_a_dump_keeps_the_queue(queued, url, schema, admin, postgres_server):
    command = [program("pg_dump"), "--inserts", "--schema", schema, postgres_server.url]
    dump = subprocess.run(command, check=True, capture_output=True).stdout
    admin.execute(f"CREATE DATABASE {schema}")
    restore = [program("psql"), "-v", "ON_ERROR_STOP=1", f"{postgres_server.url}?dbname={schema}"]
    subprocess.run(restore, input=dump, check=True, capture_output=True)
    with Ledger(with_options(url, dbname=schema), views="memory://") as restored:
        assert order_of(restored.events()) == ORDER
        assert restored.verify().ok


def test_a_reader_that_cannot_number_the_queue_says_so_and_leaves_nothing_out(queued, url):
    options = {"options": "-c default_transaction_read_only=on", "lock_timeout": 0.05}
    with Ledger(with_options(url, **options), views="memory://") as reader:
        with pytest.raises(StoreError, match="no position yet"):
            copied(reader)
        queued.health()
        assert copied(reader) == 6


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM turnledger_queue WHERE streams[1] LIKE '%/b'",
        "DELETE FROM turnledger_events WHERE stream LIKE '%/b' AND version = 2",
    ],
)
def test_a_commit_taken_from_the_queue_is_named(queued, admin, damage):
    admin.execute(damage)
    assert [(found.session_id, found.version) for found in queued.verify().problems] == [("b", 2)]


def test_every_table_of_the_log_works_under_a_publication(url, schema, admin, postgres_server):
    admin.execute(f"CREATE DATABASE {schema}")
    place = {"dbname": schema, "options": f"-c search_path={schema}"}
    with psycopg.connect(postgres_server.url, autocommit=True, **place) as published:
        published.execute("CREATE PUBLICATION everything FOR ALL TABLES")
        with Ledger(with_options(url, dbname=schema), views="memory://") as ledger:
            with order_locked(published):
                ledger.create("s").append(user("zebra"))
            assert ledger.erase(session_id="s").events == 2


@pytest.mark.parametrize("is_analysed", [False, True])
def test_a_tenants_reads_pass_over_no_other_tenants_rows(url, admin, is_analysed):
    def rows_read(driver):
        driver.execute("SELECT pg_stat_force_next_flush()")
        return driver.execute(
            """
            SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_user_tables
            WHERE schemaname = %s
        """,
            [store._database.settings.schema],
        ).fetchone()[0]

    with closing(PostgresStore(url, pool_size=1, max_overflow=0)) as store:
        for tenant in "amz" * 2:
            commit(store, f"{tenant}/session/{store.max_notification_id()}", 0, [b"{}"] * 1000)
        admin.execute("ANALYZE turnledger_events" if is_analysed else "")
        before = store._database.run(rows_read, "read")
        assert store.last_position_of("a") == 4000
        assert len(store.events_of("m", 2000, 5).events) == 5
        assert not store.events_of("m", 0, 5, topics=OWNER_TOPICS).events
        assert 0 < store._database.run(rows_read, "read") - before < 50
