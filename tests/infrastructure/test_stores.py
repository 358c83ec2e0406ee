import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from support.conversation import sql, user
from turnledger import InvalidArgument, Ledger, NewerFormat, StoreError, StoreNotFound
from turnledger_infrastructure.stores.sqlite.store import SqliteStore


def test_a_commit_is_synced_to_disk(path):
    with closing(SqliteStore(path)) as store:
        writer = store._database._idle[0].driver_connection
        assert writer.execute("PRAGMA synchronous").fetchone() == (2,)
        assert writer.execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_text_that_is_not_utf8_is_reported_as_damage(on_disk, path):
    on_disk.create("s").append(user("one"), user("two"))
    sql(path, "UPDATE turnledger_events SET topic = CAST(x'ff' AS TEXT) WHERE version = 2")
    assert [(each.session_id, each.version) for each in on_disk.verify().problems] == [("s", 2)]


def test_a_read_does_not_wait_for_a_writer_that_is_waiting_its_turn(on_disk, path):
    session, store = on_disk.create("s"), on_disk._scope.log.store._headers()
    with ThreadPoolExecutor() as pool, closing(sqlite3.connect(path)) as rival:
        rival.execute("BEGIN IMMEDIATE")
        writing = pool.submit(session.append, user("waits"))
        while not store._write_lock._holders:
            time.sleep(0.001)
        assert on_disk.replay("s").version == 1
        rival.rollback()
        assert writing.result().version == 2


@contextmanager
def amid_a_read(handler):
    """Call it where a signal's handler runs: after a statement starts and before its rows come."""

    def profile(frame, event, called):
        if event == "c_return" and called.__name__ == "execute":
            sys.setprofile(None)
            handler()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_a_write_does_not_wait_for_a_read(on_disk):
    session, store = on_disk.create("s"), on_disk._scope.log.store
    with (
        ThreadPoolExecutor() as pool,
        amid_a_read(lambda: pool.submit(session.append, user("meanwhile")).result(timeout=20)),
    ):
        store.streams()
    assert session.version == 2


def test_an_interrupted_read_does_not_hold_up_the_erasures_of_others(on_disk, path):
    def interrupt():
        raise KeyboardInterrupt

    on_disk.create("s")
    with pytest.raises(KeyboardInterrupt), amid_a_read(interrupt):
        on_disk._scope.log.store.streams()
    with closing(sqlite3.connect(path, timeout=0)) as other:
        assert other.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone() == (0, 0, 0)


def test_closing_amid_a_read_leaves_no_file_open(path):
    store = SqliteStore(path)
    with amid_a_read(store.close):
        store.max_notification_id()
    assert [file.name for file in path.parent.glob(f"{path.name}*")] == [path.name]


def test_a_failed_write_reaches_the_caller_and_the_next_one_works(on_disk):
    session = on_disk.create("s")
    writer = on_disk._scope.log.store._headers()._database._idle[0].driver_connection
    writer.execute("PRAGMA max_page_count = 1")
    with pytest.raises(StoreError, match="full") as error:
        session.append(user("private " * 50_000))
    assert error.value.retryable
    assert "private" not in str(error.value)
    writer.execute("PRAGMA max_page_count = 100000")
    assert session.append(user("next")).version == 2


@pytest.mark.parametrize(
    "url",
    ["", "agents.db", "sqlite://", "sqlite://agents.db", "sqlite:///a.db?x=1", "memory:///x", None],
)
def test_a_bad_url_is_refused_with_examples(url):
    with pytest.raises(InvalidArgument, match=r"sqlite:///relative\.db"):
        Ledger(url)
    assert list(Path().iterdir()) == []


def test_an_unknown_scheme_is_named_without_its_password():
    with pytest.raises(InvalidArgument, match="mysql://") as error:
        Ledger("mysql://me:hunter2@localhost/db")
    assert "hunter2" not in str(error.value)


def test_a_store_is_created_only_when_allowed(url, path):
    with pytest.raises(StoreNotFound):
        Ledger(url, create=False)
    assert not path.exists()
    sql(path, "CREATE TABLE theirs (x)")
    with pytest.raises(StoreNotFound):
        Ledger(url, create=False)
    assert sql(path, "PRAGMA journal_mode") == [("delete",)]


def test_a_file_that_is_no_database_is_left_alone(url, path):
    path.write_text("my notes " * 999)
    with pytest.raises(StoreError, match="not a database"):
        Ledger(url)
    assert path.read_text() == "my notes " * 999


def test_a_store_from_a_later_release_is_not_opened(on_disk, url, path):
    sql(path, "UPDATE turnledger_log SET schema_version = 2")
    with pytest.raises(NewerFormat):
        Ledger(url)


def test_a_relative_store_stays_put_when_the_directory_changes(tmp_path, monkeypatch):
    with Ledger("sqlite:///deep/er/ledger.db") as ledger:
        monkeypatch.chdir(tmp_path / "deep")
        ledger.create("s")
        assert len(ledger.sessions()) == 1
    assert sorted(file.name for file in tmp_path.rglob("*.db*")) == ["ledger.db", "ledger.db.views"]


@pytest.mark.every_store
def test_a_closed_ledger_says_so(ledger):
    session = ledger.create("s")
    ledger.close()
    for use in (lambda: session.append(user("x")), lambda: ledger.resume("s"), ledger.sessions):
        with pytest.raises(StoreError, match="closed"):
            use()
