import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count
from threading import Event

import psycopg
import pytest

from support.conversation import assistant, texts, turns, user
from support.postgres import (
    PgBouncer,
    PostgresServer,
    impatient,
    skip_unless_installed,
    with_options,
)
from turnledger import Ledger, StoreError
from turnledger.testing.workers import team
from turnledger_infrastructure.stores.postgres.store import PostgresStore

WRITER = """
    session = Ledger(sys.argv[1]).create()
    print("ready")
    sys.stdin.readline()
    for number in range(int(sys.argv[2])):
        session.append(Message.user(f"q{number}"), Message.assistant("a"), Message.user("b"))
"""


@contextmanager
def writing(ledger, threads=4):
    """Yields each session's acknowledged texts so far, and checks that just those were stored."""
    stop, acknowledged = Event(), {f"s{number}": [] for number in range(threads)}

    def write(id):
        session = ledger.create(id)
        for number in count():
            session.append(user(str(number)))
            acknowledged[id].append(str(number))
            if stop.is_set():
                return

    with ThreadPoolExecutor(threads) as pool:
        writers = [pool.submit(write, id) for id in acknowledged]
        try:
            yield lambda: min(map(len, acknowledged.values()))
        finally:
            stop.set()
            for writer in writers:
                writer.result()
    assert {id: texts(ledger.replay(id).history()) for id in acknowledged} == acknowledged
    assert {info.id: info.messages for info in ledger.sessions()} == {
        id: len(written) for id, written in acknowledged.items()
    }
    assert ledger.verify().ok


def write_when_told(report, meet, url, go):
    session = Ledger(url).create()
    report("ready")
    go.acquire()
    for number in range(40):
        session.append(user(f"q{number}"), assistant("a"), user("b"))


@pytest.mark.long
def test_a_tailing_reader_misses_nothing_and_sees_whole_commits(url, first_position):
    go = multiprocessing.get_context("fork").Semaphore(0)
    with team(write_when_told, [(url, go)] * 8) as writers, closing(PostgresStore(url)) as store:
        assert [writer.next_report() for writer in writers] == ["ready"] * 8
        for _ in writers:
            go.release()
        seen, running = [], True
        while running:
            running = not all(writer.has_ended for writer in writers)
            seen += store.select_notifications(seen[-1].id + 1 if seen else first_position, 10_000)
            assert (len(seen) - 8) % 3 == 0
    assert [event.id - first_position for event in seen] == list(range(8 + 8 * 40 * 3))
    commits = [seen[start : start + 3] for start in range(8, len(seen), 3)]
    assert all(len({event.originator_id for event in commit}) == 1 for commit in commits)


def test_appends_race_safely_whatever_the_default_isolation(url, wait_until):
    strict = with_options(url, options="-c default_transaction_isolation=serializable")
    with Ledger(strict) as ledger, writing(ledger) as written:
        wait_until(lambda: written() > 20)


@pytest.mark.long
def test_restarts_under_load_lose_and_repeat_nothing_even_without_synchronous_commit(wait_until):
    with skip_unless_installed():
        server = PostgresServer(synchronous_commit="off", wal_writer_delay="10s")
    with server, Ledger(with_options(server.url, reconnect_timeout=60)) as ledger:
        with writing(ledger) as written:
            for crash in (True, False, True):
                goal = written() + 10
                wait_until(lambda goal=goal: written() > goal)
                assert len(ledger.sessions()) == 4
                server.restart(crash=crash)
        store = ledger._scope.log.store
        [(*_, body)] = store.read("default/session/s0", 2, 2)
        store.blank("default/session/s0", ((2, 2),))
        server.restart(crash=True)
        assert body and store.read("default/session/s0", 2, 2)[0][4] is None


@pytest.mark.long
def test_everything_works_behind_pgbouncer_and_leaves_nothing_in_its_sessions(
    postgres_server, schema, wait_until
):
    with skip_unless_installed():
        bouncer = PgBouncer(postgres_server)
    with bouncer, Ledger(with_options(bouncer.url, schema=schema)) as ledger:
        with writing(ledger) as written:
            wait_until(lambda: written() > 10)
            bouncer.restart()
            assert len(ledger.sessions()) == 4
        for _ in range(8):
            assert len(ledger.search("1")) == 4
        ledger.rebuild()
        ledger.erase(session_id="s0")
        assert len(ledger.search("1")) == 3
        left = """SELECT name FROM pg_prepared_statements UNION SELECT name FROM pg_settings
                  WHERE name IN ('search_path', 'lock_timeout') AND source <> 'default'"""
        with psycopg.connect(bouncer.url, autocommit=True, prepare_threshold=None) as other:
            assert [other.execute(left).fetchall() for _ in range(10)] == [[]] * 10


def test_queries_that_outnumber_pgbouncers_connections_do_not_deadlock(postgres_server, schema):
    with skip_unless_installed():
        bouncer = PgBouncer(postgres_server, default_pool_size=1)

    def work(number):
        with Ledger(with_options(bouncer.url, schema=schema)) as ledger:
            ledger.create(f"s{number}").append(*turns(1))
            return ledger.info(f"s{number}").messages

    with bouncer, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [2] * 4


def test_a_frozen_writer_holds_up_no_append(url, python, wait_until):
    frozen = python(WRITER, url, 10**9)
    frozen.stdout.readline()
    frozen.stdin.close()
    # Its locks would outlast our patience, if it could hold any.
    with Ledger(with_options(url, lock_timeout=5)) as ledger:
        session, store = ledger.create("s"), ledger._scope.log.store
        for _ in range(25):
            position = store.max_notification_id()
            wait_until(lambda position=position: store.max_notification_id() > position)
            frozen.send_signal(signal.SIGSTOP)
            session.append(user("through"))
            frozen.send_signal(signal.SIGCONT)
        assert session.version == 26


@pytest.mark.long
@pytest.mark.parametrize(
    "last_act",
    ["pass", "driver.pgconn.send_query(b'SELECT repeat(chr(120), 50000000)')"],
    ids=["idle", "receiving"],
)
def test_a_client_frozen_in_a_view_is_cut_off_and_recovers_when_thawed(url, python, last_act):
    program = f"""
        import os, signal
        from turnledger_projections.catalog import Catalog
        apply = Catalog.apply

        def freeze(self, connection, events):
            Catalog.apply, driver = apply, connection.connection.driver_connection
            {last_act}
            print("freezing")
            os.kill(os.getpid(), signal.SIGSTOP)
            while driver.pgconn.get_result():
                pass
            apply(self, connection, events)

        Catalog.apply = freeze
        print(Ledger(sys.argv[1]).info("s").messages)
    """
    url = impatient(url, idle_timeout=0.5)
    with Ledger(url) as ledger:
        ledger.create("s").append(*turns(2))
        frozen = python(program, url)
        assert frozen.stdout.readline() == "freezing\n"
        assert ledger.info("s").messages == 4
    frozen.send_signal(signal.SIGCONT)
    assert frozen.communicate(timeout=60)[0] == "4\n"


def test_a_lock_that_is_never_released_is_a_retryable_error(url, admin):
    with Ledger(with_options(url, lock_timeout=0.05)) as ledger:
        session = ledger.create("s")
        with admin.transaction():
            admin.execute("LOCK turnledger_events IN SHARE MODE")
            with pytest.raises(StoreError, match="lock_timeout") as error:
                session.append(user("blocked"))
        assert error.value.retryable
        assert session.append(user("next")).version == 2
