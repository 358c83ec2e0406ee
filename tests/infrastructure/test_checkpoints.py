"""Up to SQLite 3.51.2, a checkpoint that a commit can overlap may lose later commits."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from support.conversation import user
from turnledger import Ledger, StoreError
from turnledger_infrastructure.stores.sqlite import database

LONGEST = 2**17
connect = sqlite3.connect


def can_write(file):
    with closing(connect(file, timeout=0, isolation_level=None)) as rival:
        try:
            rival.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return False
        return True


@pytest.fixture
def watch(monkeypatch):
    """Calls a function with the file and the mode just before each checkpoint."""
    monkeypatch.setattr(database, "_LONGEST_WAL", LONGEST)
    watchers = []

    class Watched(sqlite3.Connection):
        def execute(self, statement, *parameters):
            if statement.startswith("PRAGMA wal_checkpoint"):
                assert super().execute("PRAGMA wal_autocheckpoint").fetchall() == [(0,)]
                [(_, _, file)] = super().execute("PRAGMA database_list").fetchall()
                for watcher in watchers:
                    watcher(file, statement.strip(")").partition("(")[2])
            return super().execute(statement, *parameters)

    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, factory=Watched, **k))
    return watchers.append


def test_the_wal_stays_short_by_checkpoints_that_no_commit_can_overlap(watch, url, path):
    overlaps = {}
    watch(lambda file, _: overlaps.setdefault(Path(file).name, set()).add(can_write(file)))
    with Ledger(url) as keeps_it_open:
        keeps_it_open.create("s")
        for _ in range(40):
            with Ledger(url) as short_lived:
                short_lived.session("s").append(user("word " * 2000))
            keeps_it_open.sessions()
            assert Path(f"{path}-wal").stat().st_size < 2 * LONGEST
    assert overlaps == {"ledger.db": {False}, "ledger.db.views": {False}}


def test_truncating_copies_no_page_even_if_a_commit_gets_in_first(watch, url, path):
    copied = []

    def overtake(file, mode):
        if mode == "TRUNCATE" and file == str(path.resolve()) and not copied:
            other.append(user("overtakes"))
            with closing(connect(file)) as rival:
                copied.append(rival.execute("PRAGMA wal_checkpoint").fetchone()[2])

    with Ledger(url) as ledger, Ledger(url) as second:
        ledger.create("s").append(user("zqsecret"))
        other = second.create("other")
        watch(overtake)
        ledger.erase(session_id="s")
        assert copied == [0]
        assert not any(b"zqsecret" in file.read_bytes() for file in path.parent.iterdir())
        assert ledger.session("other").version == 2


def test_a_long_read_fails_an_erasure_clearly_and_it_finishes_later(url, path, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.1)
    with Ledger(url) as ledger, closing(connect(path, isolation_level=None)) as reader:
        ledger.create("s").append(user("zqsecret"))
        reader.execute("BEGIN"), reader.execute("SELECT * FROM turnledger_heads").fetchall()
        with pytest.raises(StoreError, match="long read"):
            ledger.erase(session_id="s")
        reader.rollback()
        Ledger(url).close()
        assert not any(b"zqsecret" in file.read_bytes() for file in path.parent.iterdir())
