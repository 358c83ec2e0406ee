import shutil
import sqlite3
from contextlib import closing
from itertools import count

import pytest

from turnledger import Ledger, Message, StoreError
from turnledger.testing.support import commit
from turnledger_infrastructure.stores.opening import open_store
from turnledger_infrastructure.stores.sqlite import store as sqlite_store
from turnledger_infrastructure.stores.sqlite import tenants
from turnledger_infrastructure.stores.sqlite.database import SqliteDatabase


def sql(path, script):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return [connection.execute(each).fetchall() for each in script.split(";")][-1]


def unindex(path):
    sql(
        path,
        "DROP TRIGGER turnledger_index_stretch; DROP TRIGGER turnledger_index_edit;"
        "DROP TABLE turnledger_tenant_events; DROP TABLE turnledger_indexed",
    )


def fill(url, others=70):
    with Ledger(url) as ledger:
        for id in ("one", "two", "three"):
            ledger.create(id, user="zelda", history=[Message.user("Hi"), Message.assistant("Yes")])
            ledger.for_tenant("other").create(id, history=[Message.user("Hi")] * others)
        return cursors(ledger)


def cursors(ledger):
    return [event.cursor for event in ledger.follow(timeout=0)]


def test_a_file_with_no_index_gets_one_however_far_an_earlier_try_got(url, path, monkeypatch):
    expected, build_some = fill(url), tenants.build_some
    monkeypatch.setattr(tenants, "_STEP", 60)
    monkeypatch.setattr(sqlite_store, "_TURN_FOR_WRITERS", 0)
    entries = "SELECT count(*) FROM turnledger_tenant_events"
    for dying_at in range(4):
        steps = count()

        def dying(cursor, steps=steps, dying_at=dying_at):
            is_whole = build_some(cursor)
            if next(steps) == dying_at:
                raise KeyboardInterrupt
            return is_whole

        unindex(path)
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(tenants, "build_some", dying)
            Ledger(url)
        with Ledger(url) as ledger:
            assert cursors(ledger) == expected
            assert ledger.verify(all_tenants=True).ok
            assert sql(path, entries) == [(ledger.health().head,)]


def test_a_file_that_cannot_be_indexed_is_still_read(url, path, monkeypatch):
    expected, connect = fill(url), SqliteDatabase._connect
    unindex(path)

    def read_only(database):
        connection = connect(database)
        connection.execute("PRAGMA query_only = ON")
        return connection

    monkeypatch.setattr(SqliteDatabase, "_connect", read_only)
    with Ledger(url, views="memory://") as ledger:
        assert cursors(ledger) == expected
        assert ledger.tenants() == ["default", "other"]
    assert sql(path, tenants.IS_BUILT) == [(0,)]


def test_a_writer_that_knows_nothing_of_the_index_keeps_it(url, path):
    with closing(open_store(url, create=True)) as store:
        insert = "INSERT INTO turnledger_events VALUES (NULL, 'a/session/s', {}, 't', x'', NULL)"
        sql(path, ";".join(map(insert.format, range(1, 71))))
        assert [each.id for each in store.events_of("a", 0, 99).events] == list(range(1, 71))
    assert sql(path, "SELECT count(*) FROM turnledger_tenant_events") == [(tenants.STRETCH,)]


def test_the_index_adds_hardly_a_page_to_what_commits_write(tmp_path):
    def written(path, *, indexed):
        with closing(open_store(f"sqlite:///{path}", create=True)) as store:
            if not indexed:
                unindex(path)
            store.scrub([])
            for version in range(2 * tenants.STRETCH):
                commit(store, "a/session/s", version, [b"0" * 500])
            return path.with_name(f"{path.name}-wal").stat().st_size

    plain = written(tmp_path / "plain.db", indexed=False)
    assert plain < written(tmp_path / "indexed.db", indexed=True) < plain * 1.02


@pytest.mark.parametrize("when", ["indexed", "not yet reached", "before there was an index"])
def test_a_tenant_finds_a_session_that_was_deleted_with_its_head(url, path, when):
    fill(url, others=1 if when == "not yet reached" else 70)
    for table in ("events", "heads"):
        sql(path, f"DELETE FROM turnledger_{table} WHERE stream = 'default/session/two'")
    if when == "before there was an index":
        unindex(path)
    with Ledger(url) as ledger:
        gap, named = ledger.verify().problems
    assert "nothing stands at" in gap.reason and named.session_id == "two"


def test_a_session_deleted_from_another_tenant_shows_only_there_and_with_all_tenants(url, path):
    fill(url)
    for table in ("events", "heads"):
        sql(path, f"DELETE FROM turnledger_{table} WHERE stream = 'other/session/one'")
    with Ledger(url) as ledger:
        assert ledger.verify().ok
        assert not ledger.for_tenant("other").verify().ok
        assert not ledger.verify(all_tenants=True).ok


def test_an_event_that_the_index_lost_is_reported_and_put_back(url, path):
    expected = fill(url)
    sql(path, "DELETE FROM turnledger_tenant_events WHERE position = 2")
    with Ledger(url) as ledger:
        with pytest.raises(StoreError, match="turnledger rebuild"):
            cursors(ledger)
        for all_tenants in (False, True):
            [problem] = ledger.verify(all_tenants=all_tenants).problems
            assert "index of tenants" in problem.reason
        ledger.rebuild()
        assert (cursors(ledger), ledger.verify().ok) == (expected, True)


def test_erasure_finds_a_session_that_the_index_lost(url, path):
    fill(url)
    sql(path, "DELETE FROM turnledger_tenant_events WHERE position <= 3")
    with Ledger(url) as ledger:
        assert {part.id for part in ledger.erase(user="zelda").parts} == {"one", "two", "three"}


def test_an_entry_in_the_index_opens_no_other_tenants_or_users_data(url, path):
    expected = fill(url)
    sql(
        path,
        "INSERT OR REPLACE INTO turnledger_tenant_events"
        " SELECT 'default/', position, 1 FROM turnledger_events",
    )
    with Ledger(url) as ledger:
        assert cursors(ledger) == expected
        assert not any(b"session/" in line for line in ledger.export(user="bob"))


def test_the_index_is_the_same_whoever_the_user_was(tmp_path):
    def index_of(user):
        path = tmp_path / f"{user}.db"
        with Ledger(f"sqlite:///{path}") as ledger:
            ledger.create("chat", user=user, history=[Message.user("Hi")] * 70)
        return sql(path, "SELECT * FROM turnledger_tenant_events")

    assert index_of("alice") == index_of("bob") != []


def without_line(number):
    def change(file):
        lines = file.read_bytes().splitlines(keepends=True)
        del lines[number]
        file.write_bytes(b"".join(lines))

    return change


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("default-*", without_line(0)),
        ("default-*", without_line(1)),
        ("default-*", without_line(-1)),
        ("default-*", lambda file: file.write_bytes(file.read_bytes().replace(b"two", b"one"))),
        ("default-*", lambda file: file.unlink()),
        ("reach.json", without_line(0)),
        ("reach.json", lambda file: shutil.rmtree(file.parent)),
    ],
)
def test_a_damaged_jsonl_index_changes_no_answer_and_is_made_again(
    jsonl_url, tmp_path, name, change
):
    expected = fill(jsonl_url, others=180)
    [file] = (tmp_path / "ledger/tenants").glob(name)
    change(file)
    for _ in range(2):
        with Ledger(jsonl_url) as ledger:
            assert cursors(ledger) == expected
    [file] = (tmp_path / "ledger/tenants").glob("default-*")
    assert [id in file.read_text() for id in ("one", "two", "three")] == [True] * 3


def test_a_jsonl_index_from_a_later_backup_is_not_believed(jsonl_url, tmp_path):
    fill(f"jsonl:///{tmp_path}/later", others=180)
    expected = fill(jsonl_url, others=1)
    shutil.copytree(tmp_path / "later/tenants", tmp_path / "ledger/tenants")
    with Ledger(jsonl_url) as ledger:
        assert cursors(ledger) == expected
