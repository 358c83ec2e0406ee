"""A real synchronous standby: whatever was acknowledged is there after its promotion."""

import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from support.conversation import texts, user
from support.postgres import (
    PostgresServer,
    order_locked,
    replicated,
    skip_unless_installed,
    with_options,
)
from turnledger import Ledger, StoreError

WAITING = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture
def primary():
    with skip_unless_installed():
        server = PostgresServer()
    with server:
        yield server


@pytest.fixture
def standby(primary):
    with replicated(primary) as server:
        yield server


@pytest.fixture
def pool(primary):
    with ThreadPoolExecutor() as pool:
        yield pool
        primary.stop(crash=True)  # A failed test may have left a call waiting.


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def waits_for_the_standby(primary, *calls):
    def waiting():
        return primary.ask(f"SELECT count(*) {WAITING}") == [(len(calls),)]

    until(lambda: waiting() or any(call.done() for call in calls))
    return not any(call.done() for call in calls)


def promoted(primary, standby):
    primary.stop(crash=True)
    standby.start()
    assert standby.ask("SELECT pg_promote()") == [(True,)]
    return Ledger(standby.url)


@pytest.mark.long
def test_a_retry_that_finds_its_own_rows_waits_for_the_standby(primary, standby, pool, figures):
    with Ledger(primary.url) as ledger:
        session = ledger.create("s")
        standby.stop()
        append = pool.submit(session.append, user("once"))
        assert waits_for_the_standby(primary, append)
        primary.restart()
        assert waits_for_the_standby(primary, append)
        standby.start()
        assert append.result().version == 2
    with promoted(primary, standby) as ledger:
        assert texts(ledger.session("s").history()) == ["once"]
    figures("postgres: a commit retried over a restart was on the promoted standby")


@pytest.mark.long
def test_nothing_that_the_standby_lacks_is_acknowledged(primary, standby, pool, tmp_path, figures):
    # Neither a quiet client nor an asynchronous default may hide the wait.
    options = "-cclient_min_messages=error -csynchronous_commit=off"
    url = with_options(primary.url, reconnect_timeout=0, options=options)
    file = tmp_path / "chat.json"
    file.write_text('[{"role": "user", "content": "imported"}]')
    with Ledger(url) as ledger, Ledger("memory://") as source:
        keyed, _ = ledger.create("keyed"), ledger.create("closed")
        source.create("copied")
        ledger.create("erased", user="alice"), ledger.erase(user="alice")
        standby.stop()
        writes = [
            lambda: keyed.append(user("once"), key="k"),
            lambda: ledger.session("closed").archive(),
            lambda: ledger.import_file(file),
            lambda: source.copy_to(ledger),
        ]
        for write in writes:
            first = pool.submit(write)
            assert waits_for_the_standby(primary, first)
            primary.ask(f"SELECT pg_cancel_backend(pid) {WAITING}")
            with pytest.raises(StoreError, match="may not survive a failover"):
                first.result()
        writes.append(lambda: ledger.session("keyed").append(user("once"), key="k"))
        writes.append(lambda: ledger.erase(user="alice"))
        retries = [pool.submit(write) for write in writes]
        assert waits_for_the_standby(primary, *retries)
        primary.stop(crash=True)
        assert all(isinstance(retry.exception(), StoreError) for retry in retries)
    with promoted(primary, standby) as ledger:
        assert ledger.session("keyed").append(user("once"), key="k").duplicate is False
    figures(f"postgres: none of {len(retries)} retries was acknowledged with the standby away")


@pytest.mark.long
def test_a_duplicate_that_a_failover_has_lost_is_not_acknowledged(primary, standby, pool):
    hosts = {"host": "127.0.0.1,127.0.0.1", "port": f"{primary.port},{standby.port}"}
    with Ledger(with_options(primary.url, **hosts, target_session_attrs="read-write")) as ledger:
        session = ledger.create("s")
        standby.ask("ALTER SYSTEM RESET synchronous_standby_names")
        standby.stop()
        first = pool.submit(session.append, user("once"), key="k")
        assert waits_for_the_standby(primary, first)
        primary.ask(f"SELECT pg_cancel_backend(pid) {WAITING}")
        assert isinstance(first.exception(), StoreError)
        store, name = ledger._scope.log.store, "default/session/s"
        has_read_it, seen = ledger.session("s"), store.head(name)
        promoted(primary, standby).close()
        with pytest.raises(StoreError, match="no longer has the event"):
            store.confirm((name, seen))
        with pytest.raises(StoreError, match="no longer has the history"):
            has_read_it.append(user("once"), key="k")
        assert not ledger.session("s").append(user("once"), key="k").duplicate


def test_a_session_that_is_found_made_or_claimed_waits_for_the_standby(primary, standby, pool):
    with Ledger(primary.url) as ledger:
        ledger.create("nobodys"), ledger.create("hers", user="alice")
        ledger.sessions()  # A claim reads the catalog, whose own writes would wait too.
        standby.stop()
        opens = [
            lambda: ledger.session("nobodys", user="alice"),
            lambda: ledger.session("new", create=True),
            lambda: ledger.session("his", create=True, user="bob"),
        ]
        for write in opens:
            first = pool.submit(write)
            assert waits_for_the_standby(primary, first)
            primary.ask(f"SELECT pg_cancel_backend(pid) {WAITING}")
            assert isinstance(first.exception(30), StoreError)
        for user_named in (None, "alice"):  # These only read.
            pool.submit(ledger.session, "hers", user=user_named).result(30)
        retries = [pool.submit(write) for write in opens]
        assert waits_for_the_standby(primary, *retries)
        standby.start()
        assert [retry.result(30).user for retry in retries] == ["alice", None, "bob"]


def test_commits_wait_for_the_standby_side_by_side(primary, standby, pool, first_position):
    with Ledger(primary.url) as ledger:
        sessions = [ledger.create() for _ in range(4)]
        standby.stop()
        appends = [pool.submit(session.append, user("hello")) for session in sessions]
        assert waits_for_the_standby(primary, *appends)
        standby.start()
        assert [append.result(30).version for append in appends] == [2] * 4
        assert [event.position - first_position for event in ledger.events()] == list(range(8))


@pytest.mark.long
@pytest.mark.parametrize("is_read_only", ["off", "on"])
def test_no_follower_is_given_an_event_that_the_standby_lacks(primary, standby, pool, is_read_only):
    options = f"-csynchronous_commit=off -cdefault_transaction_read_only={is_read_only}"
    with Ledger(primary.url) as ledger, Ledger(with_options(primary.url, options=options)) as other:
        session = ledger.create("s")
        assert len(other.events()) == 1
        standby.stop()
        append = pool.submit(session.append, user("doubtful"))
        assert waits_for_the_standby(primary, append)
        assert len(pool.submit(other.events).result(30)) == 1
        primary.ask(f"SELECT pg_cancel_backend(pid) {WAITING}")
        assert isinstance(append.exception(30), StoreError)
        first = pool.submit(other.events)
        assert waits_for_the_standby(primary, first)
        primary.ask(f"SELECT pg_cancel_backend(pid) {WAITING}")
        assert isinstance(first.exception(30), StoreError)
        second = pool.submit(other.events)
        assert waits_for_the_standby(primary, second)
        standby.start()
        assert len(second.result(30)) == 2


def test_a_replica_is_given_the_last_commits_of_a_burst(primary, standby, first_position):
    url = with_options(primary.url, options="-csynchronous_commit=remote_apply")
    options = "-csearch_path=turnledger"
    with Ledger(url) as ledger, psycopg.connect(primary.url, options=options) as admin:
        with order_locked(admin):
            ledger.create("s")
        with Ledger(standby.url, views="memory://") as replica:
            assert [event.position for event in replica.events()] == [first_position]
