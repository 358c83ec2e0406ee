"""An erasure reaches every backup of the log, because its keys are gone."""

import os
import secrets
import shutil
import sqlite3
import subprocess
from contextlib import closing
from itertools import count
from pathlib import Path

import psycopg
import pytest

from support.conversation import sql, texts, turns, user
from support.postgres import program
from turnledger import KeyReused, Ledger, Message, Preserved, SessionErased, StoreError
from turnledger.operations import restored as restoring
from turnledger.testing.workers import Worker
from turnledger_infrastructure.encryption.database import SqliteKeys
from turnledger_infrastructure.stores.base import in_log_order, only_looking
from turnledger_infrastructure.stores.sqlite.store import SqliteStore


def tell(ledger):
    """Alice's words, each of which has `wombat` in it, reach Bob's sessions in several ways."""
    hers = ledger.create("hers", user="alice", title="wombat title", labels={"pet": "wombat"})
    hers.append(user("my wombat is ill"), key="request-1")
    hers.remember("The wombat vet opens at nine", shared=True)
    hers.fork("her-fork").append(user("wombat again"))
    ledger.work("care", user="alice").note("issues", "feed the wombat")
    his = ledger.create("his", user="bob")
    his.append(Message.system(ledger.briefing(user="bob")), *turns(3))
    ledger.acting_as("alice").session("his").retitle("ask about the wombat")
    assert "wombat" in texts(his.context())[0]


def all_that_opens(ledger):
    bodies = [each.state for each in in_log_order(ledger._scope.log.store)]
    return repr([bodies, list(ledger.sessions()), ledger.knowledge(), ledger.search("wombat vet")])


def keys_in(keys_path):
    return {row[0] for row in sql(keys_path, "SELECT stream FROM turnledger_keyring_keys")}


def back_up(path, name="backup.db"):
    with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(path.parent / name)) as to:
        live.backup(to)
    return f"sqlite:///{path.parent / name}"


@pytest.fixture
def backup_of(request, tmp_path):
    """Takes a backup, with its views, and gives the URL of its restored copy."""

    def take(url):
        if url.startswith("sqlite"):
            back_up(tmp_path / "ledger.db.views", "backup.db.views")
            return back_up(tmp_path / "ledger.db")
        if url.startswith("jsonl"):
            return f"jsonl:///{shutil.copytree(tmp_path / 'ledger', tmp_path / 'backup')}"
        server, name = request.getfixturevalue("postgres_server"), f"b{secrets.token_hex(6)}"
        dump = [program("pg_dump"), "--schema", url.rpartition("=")[2], "--dbname", server.url]
        dumped = subprocess.run(dump, check=True, capture_output=True).stdout
        with psycopg.connect(server.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        restored = url.replace("/postgres?", f"/{name}?")
        restore = [program("psql"), "-qX", "-v", "ON_ERROR_STOP=1", restored.partition("?")[0]]
        subprocess.run(restore, input=dumped, check=True, capture_output=True)
        return restored

    return take


def test_a_backup_from_before_an_erasure_gives_none_of_that_users_text(
    durable_url, keyring, backup_of
):
    with Ledger(durable_url, keyring=keyring) as ledger:
        tell(ledger)
        assert "wombat" in all_that_opens(ledger)
        backup = backup_of(durable_url)
        ledger.create("later", user="alice")
        ledger.erase(user="alice")
        expected = texts(ledger.resume("his").context())

    with Ledger(backup, keyring=keyring) as restored:
        assert "wombat" not in all_that_opens(restored)
        report = restored.verify()
        assert (report.problems, report.warnings, restored.health().ok) == ([], [], True)
        assert [info.id for info in restored.sessions()] == ["his"] and restored.works() == []
        assert texts(restored.resume("his").context()) == expected
        assert [hit.session_id for hit in restored.search("q1")] == ["his"]
        for id in ("hers", "her-fork", "later"):
            with pytest.raises(SessionErased):
                restored.resume(id)
        again = restored.create("hers")
        with pytest.raises(KeyReused):
            again.append(user("my wombat is ill"), key="request-1")
        again.append(user("someone else"))
        head = restored.health().head
    with Ledger(backup, keyring=keyring) as restored:
        assert texts(restored.resume("hers").context()) == ["someone else"]
        assert restored.health().head == head and restored.verify().ok


def test_a_backup_has_lost_the_sessions_even_before_it_catches_up(locked, path, keyring):
    locked.create("s").append(user("wombat"))
    backup = back_up(path)
    locked.erase(session_id="s")
    with only_looking():
        restored = Ledger(backup, keyring=keyring)
    assert texts(restored.replay("s").context()) == ["[erased]"] and restored.verify().ok
    restored.close()


def test_a_backup_that_cannot_catch_up_is_not_served(locked, path, keyring, monkeypatch):
    tell(locked)
    backup = back_up(path)
    locked.erase(user="alice")
    monkeypatch.setattr(restoring, "REPLICA_SECONDS", 0)
    store = SqliteStore(path.parent / "backup.db")
    store._query("PRAGMA query_only = ON")
    with pytest.raises(StoreError, match=r"lacks erasures.*readonly"):
        Ledger(store, keyring=keyring)
    with Ledger(backup, keyring=keyring) as restored:
        assert "wombat" not in all_that_opens(restored)


def put_back(backup, path):
    with closing(sqlite3.connect(backup)) as old, closing(sqlite3.connect(path)) as live:
        old.backup(live)


@pytest.mark.long
@pytest.mark.parametrize("with_views", [True, False])
@pytest.mark.parametrize(
    "first",
    [Ledger.sessions, Ledger.knowledge, lambda ledger: ledger.resume("his").context()],
    ids=["list", "knowledge", "resume"],
)
def test_a_log_that_is_restored_under_a_running_process_catches_up_before_it_answers(
    locked, path, with_views, first
):
    tell(locked)
    assert "wombat" in all_that_opens(locked)
    files = {file: f"old-{file.name}" for file in (path, Path(f"{path}.views"))[: 1 + with_views]}
    for file, name in files.items():
        back_up(file, name)
    locked.erase(user="alice")
    for file, name in files.items():
        put_back(path.parent / name, file)
    assert "wombat" not in repr(list(first(locked))) + all_that_opens(locked)
    assert not locked.exists("hers") and locked.verify().ok and locked.health().ok


def test_a_running_process_serves_nothing_until_its_restored_log_can_catch_up(
    locked, path, monkeypatch
):
    tell(locked)
    back_up(path)
    locked.erase(user="alice")
    put_back(path.parent / "backup.db", path)

    def refuse(*_, **__):
        raise StoreError("It is read-only.")

    with monkeypatch.context() as patch:
        patch.setattr(restoring, "REPLICA_SECONDS", 0)
        patch.setattr(SqliteStore, "insert_events", refuse)
        for ask in (locked.sessions, locked.health, lambda: locked.resume("his")):
            with pytest.raises(StoreError, match="set back") as raised:
                ask()
            assert raised.value.retryable
    assert len(locked.sessions()) == 1 and "wombat" not in all_that_opens(locked)


@pytest.mark.parametrize("by", ["opening", "write-off"])
def test_a_restored_keyring_loses_again_the_keys_that_were_destroyed_since(
    locked, url, path, keyring, keys_path, by
):
    tell(locked)
    locked.create("other")
    backup = back_up(path)
    back_up(keys_path, "old.db")
    locked.erase(user="alice")
    put_back(keys_path.parent / "old.db", keys_path)
    assert "default/session/hers" in keys_in(keys_path)
    if by == "opening":
        Ledger(url, keyring=keyring).close()
    else:  # A process that was not restarted has moved the keyring's mark past the gap.
        locked.erase(session_id="other")
        restoring.write_off(locked._scope, dry_run=False)
    assert not any("/her" in stream or "/care" in stream for stream in keys_in(keys_path))
    revision = "SELECT revision FROM turnledger_keyring_logs"
    before = sql(keys_path, revision)
    Ledger(url, keyring=keyring).close()
    assert sql(keys_path, revision) == before
    with Ledger(backup, keyring=keyring) as restored:
        assert "wombat" not in all_that_opens(restored) and restored.verify().ok


def test_a_single_message_is_erased_again_but_not_one_that_has_taken_its_version(
    locked, path, keyring
):
    session = locked.create("s")
    session.append(user("wombat"))
    backup = back_up(path)
    session.append(user("wombat too"))
    with Ledger(backup, keyring=keyring) as restored:
        restored.resume("s").append(user("innocent"))
    locked.erase(session_id="s", versions=[2, 3])
    with Ledger(backup, keyring=keyring) as restored:
        assert texts(restored.resume("s").context()) == ["[erased]", "innocent"]


def test_each_of_several_backups_catches_up_in_any_order(locked, url, path, keyring):
    backups = []
    for id in "abc":
        locked.create(id).append(user("wombat"))
        backups.append(back_up(path, f"{id}.db"))
        locked.erase(session_id=id)
    locked.create("a").append(user("a second use"))
    for store in (backups[1], backups[0], backups[2], url):
        with Ledger(store, keyring=keyring) as ledger:
            assert "wombat" not in all_that_opens(ledger) and ledger.verify().ok
            assert ledger.exists("a") == (store == url)


@pytest.mark.parametrize(
    "selector",
    [{"session_id": "hers"}, {"user": "alice"}, {"tenant": "default"}, {"idle_for": 1}],
    ids=lambda selector: next(iter(selector)),
)
def test_every_way_to_erase_a_session_destroys_its_key_unless_it_is_preserved(
    url, keyring, keys_path, clock, selector
):
    with Ledger(url, keyring=keyring, clock=clock) as ledger:
        ledger.create("hers", user="alice")
        ledger.for_tenant("other").create("hers", user="alice")
        order = ledger.preserve(user="alice", reason="case 17")
        clock.advance(60)
        before = keys_in(keys_path)
        try:
            assert ledger.erase(**selector).preserved == ["hers"]
        except Preserved:
            assert "idle_for" not in selector
        assert keys_in(keys_path) == before
        ledger.release(order.id, reason="closed")
        ledger.erase(**selector)
        assert before - keys_in(keys_path) == {"default/session/hers"}


def test_a_backup_with_a_preservation_that_was_since_released_catches_up(locked, path, keyring):
    tell(locked)
    order = locked.preserve(everything=True, reason="case 17")
    backup = back_up(path)
    locked.release(order.id, reason="closed")
    locked.erase(user="alice")
    with Ledger(backup, keyring=keyring) as restored:
        assert "wombat" not in all_that_opens(restored) and restored.verify().ok


def test_a_destroyed_key_leaves_the_keyrings_files_and_every_cache(locked, url, keyring, keys_path):
    for number in range(300):  # Enough for pages to split.
        locked.create(f"s{number * 7919 % 300}", user="alice" if number % 10 else "bob")
    before = dict(sql(keys_path, "SELECT stream, wrapped FROM turnledger_keyring_keys"))
    with Ledger(url, keyring=keyring) as eraser:
        eraser.erase(user="bob")
    gone = before.keys() - keys_in(keys_path)
    stored = b"".join(map(Path.read_bytes, keys_path.parent.iterdir()))
    assert len(gone) == 30 and not any(before[stream] in stored for stream in gone)
    locked.resume("s119")
    cached = locked._scope.log.store.keys.cached
    assert len(cached) == 270 and gone.isdisjoint(cached)


def test_stores_that_share_a_keyring_share_no_key(locked, keyring, jsonl_url, keys_path):
    locked.create("s").append(user("hello"))
    with Ledger(jsonl_url, keyring=keyring) as copy:
        assert locked.copy_to(copy).ok
        locked.erase(session_id="s")
    with Ledger(jsonl_url, keyring=keyring) as copy:
        assert texts(copy.resume("s").context()) == ["hello"]
        assert locked.copy_to(copy).ok and copy.verify().ok
        assert keys_in(keys_path) == {"/erasure/journal"}


def killed_at(step, work, monkeypatch):
    """Whether `work` got to the end. It dies before that write to the log or the keyring."""

    def run(report):
        left = count(step, -1)

        def fatal(method):
            return lambda *given, **named: (next(left) or os._exit(0), method(*given, **named))[1]

        for name in ("insert_events", "blank", "scrub"):
            monkeypatch.setattr(SqliteStore, name, fatal(getattr(SqliteStore, name)))
        for name in ("transact", "scrub"):
            monkeypatch.setattr(SqliteKeys, name, fatal(getattr(SqliteKeys, name)))
        work()
        report("done")

    with Worker(run) as worker:
        return bool(list(worker.reports()))


@pytest.mark.long
@pytest.mark.parametrize("job", ["erase", "restore", "copy"])
def test_a_kill_between_any_two_steps_loses_no_key_and_spares_none(
    url, path, keyring, keys_path, tmp_path, monkeypatch, job
):
    def opened(store):
        return Ledger(store, keyring=keyring, views="memory://")

    def erase():
        with opened(url) as ledger:
            ledger.erase(user="alice")

    def copy():
        with opened(url) as ledger, opened(f"sqlite:///{path.parent}/copy.db") as other:
            assert ledger.copy_to(other).ok

    with opened(url) as ledger:
        ledger.create("hers", user="alice").remember("The wombat vet is good", shared=True)
        ledger.create("his", user="bob").append(Message.system(ledger.briefing()), user("mine"))
    backup = back_up(path)
    before, work = {
        "erase": ([], erase),
        "restore": ([erase], lambda: opened(backup).close()),
        "copy": ([copy, erase], copy),
    }[job]
    for step in before:
        step()
    files = {file: file.read_bytes() for file in tmp_path.rglob("*.db")}
    for step in count():
        for file in tmp_path.rglob("*.db-*"):
            file.unlink()
        for file, content in files.items():
            file.write_bytes(content)
        is_done = killed_at(step, work, monkeypatch)
        if job == "copy" or (job == "erase" and step == 0):  # Nothing else is left to its caller.
            work()
        for store in (url, backup):
            with opened(store) as ledger:
                bodies = [each.state for each in in_log_order(ledger._scope.log.store)]
                assert "wombat" not in repr(bodies) and ledger.verify().ok
                assert texts(ledger.replay("his").context()) == ["[erased]", "mine"]
        assert "default/session/hers" not in keys_in(keys_path)
        if is_done:
            break
    assert step > 6
