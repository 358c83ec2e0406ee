"""A key that is missing, wrong or out of reach is a `KeyringError`, and nothing else ever is."""

import os
import random
import shutil
import traceback
from base64 import b64encode
from itertools import count
from pathlib import Path

import psycopg
import pytest
from eventsourcing.popo import POPOApplicationRecorder

from support.conversation import sql, texts, user
from support.encryption import MASTER
from turnledger import (
    InvalidArgument,
    Keyring,
    KeyringError,
    Ledger,
    Preserved,
    SessionExists,
    SessionQuarantined,
)
from turnledger.extend import RecorderStore, Store
from turnledger.testing.workers import Worker, team
from turnledger_infrastructure.encryption import keyring as keyrings
from turnledger_infrastructure.encryption.store import EncryptedStore
from turnledger_infrastructure.stores.opening import open_store

NEW = bytes(range(100, 132))
both_keyrings = pytest.mark.parametrize("keys_url", ["sqlite", "postgres"], indirect=True)


class Service:
    """Stands for a key service. `before` runs at each call."""

    def __init__(self, mask=0x55, before=lambda: None):
        self.mask, self.before, self.keys = mask, before, []

    def wrap(self, key):
        self.keys.append(key)
        return self.unwrap(key)

    def unwrap(self, wrapped):
        self.before()
        return bytes(byte ^ self.mask for byte in wrapped)


def said(url, keyring, id="s"):
    with Ledger(url, keyring=keyring) as ledger:
        return texts(ledger.resume(id).context())


def test_an_encrypted_store_opens_with_its_keyring_and_no_other(durable_url, keyring, tmp_path):
    Ledger(durable_url, keyring=keyring).close()
    other = Keyring(f"sqlite:///{tmp_path}/other.db", master=MASTER)
    with pytest.raises(KeyringError, match="is encrypted"):
        Ledger(durable_url)
    with pytest.raises(KeyringError, match="no keyring at"):
        Ledger(durable_url, keyring=other)
    assert not (tmp_path / "other.db").exists()
    assert other.create() and not other.create()
    with pytest.raises(KeyringError, match="not the one"):
        Ledger(durable_url, keyring=other)


@both_keyrings
def test_a_wrong_master_is_refused_for_a_new_store_too(locked, url, keys_url):
    for store in (url, "memory://"):
        with pytest.raises(KeyringError, match="master key is not"):
            Ledger(store, keyring=Keyring(keys_url, master=NEW))


def test_a_plain_store_takes_no_keyring(on_disk, url, keyring, keys_path):
    on_disk.create("s")
    with pytest.raises(KeyringError, match=r"not encrypted.*turnledger copy"):
        Ledger(url, keyring=keyring)
    assert on_disk.create("t") and not keys_path.exists()


def test_a_process_that_opened_the_store_before_it_was_encrypted_writes_nothing(
    durable_url, keyring
):
    with Ledger(durable_url) as keyless, Ledger(durable_url, keyring=keyring) as ledger:
        source = Ledger("memory://")
        source.create("c")
        for write in (lambda: keyless.create("s"), lambda: source.copy_to(keyless)):
            with pytest.raises(KeyringError):
                write()
        assert ledger.health().head == 1


@pytest.mark.parametrize("winner", ["plain", "encrypted"])
def test_when_both_start_a_store_at_once_only_one_has_it(url, path, keyring, winner, monkeypatch):
    store = open_store(url, create=True)
    insert = store.insert_events

    def overtaken(*arguments, **options):
        with Ledger(url, keyring=None if winner == "plain" else keyring) as rival:
            rival.create("first")
        return insert(*arguments, **options)

    monkeypatch.setattr(store, "insert_events", overtaken)
    with pytest.raises(KeyringError):
        Ledger(store, keyring=keyring if winner == "plain" else None).create("s", title="MARKER")
    with Ledger(url, keyring=None if winner == "plain" else keyring) as ledger:
        assert ledger.resume("first").append(user("hello"))
    assert not any(b"MARKER" in file.read_bytes() for file in path.parent.glob("ledger.db*"))


def test_of_two_keyrings_that_start_a_store_at_once_one_is_refused(url, keyring, tmp_path):
    def rival():
        if len(service.keys) == 2:  # It has seen an empty store, and is making that store's key.
            Ledger(url, keyring=keyring).close()

    service = Service(before=rival)
    with pytest.raises(KeyringError, match="not the one"):
        Ledger(url, keyring=Keyring(f"sqlite:///{tmp_path}/other.db", master=service))


def test_the_first_release_is_shut_out_by_a_schema_that_it_refuses(
    locked, path, jsonl_url, keyring
):
    Ledger(jsonl_url, keyring=keyring).close()
    assert sql(path, "SELECT schema_version FROM turnledger_log") == [(101,)]
    assert '"schema_version":101' in (path.parent / "ledger" / "log.json").read_text()


def test_a_keyring_is_refused_among_the_logs_own_files(url, jsonl_url, postgres_url, tmp_path):
    inside = f"sqlite:///{tmp_path}/ledger/keys.db"
    Keyring(postgres_url, master=MASTER).create()
    for store, keys in ((url, url), (url, f"{url}.views"), (jsonl_url, inside), [postgres_url] * 2):
        with pytest.raises(InvalidArgument, match=r"apart|its own"):
            Ledger(store, keyring=Keyring(keys, master=MASTER))


def test_a_keyring_joins_a_logs_database_only_if_its_schema_is_named(postgres_server):
    name = f"d{os.urandom(6).hex()}"
    with psycopg.connect(postgres_server.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    url = postgres_server.url.removesuffix("postgres") + name
    keyring = Keyring(url, master=MASTER)
    assert keyring.create()  # Nothing says yet that the log will go there.
    with pytest.raises(InvalidArgument, match="share a database"):
        Ledger(url, keyring=keyring)
    Ledger(url, keyring=Keyring(f"{url}?schema=turnledger_keys", master=MASTER)).close()


def test_health_fails_when_no_key_could_be_fetched(locked, keys_url):
    locked.create("s")
    assert locked.health().ok
    Keyring(keys_url, master=MASTER).rotate(NEW)
    with pytest.raises(KeyringError, match="master key is not"):
        locked.health()


def test_a_lost_key_is_neither_damage_nor_an_erasure_and_is_never_replaced(
    locked, url, keyring, keys_path
):
    locked.create("s", user="alice").append(user("hello"))
    locked.create("other").append(user("fine"))
    [row] = sql(
        keys_path, "DELETE FROM turnledger_keyring_keys WHERE stream LIKE '%/s' RETURNING *"
    )
    with Ledger(url, keyring=keyring) as ledger:
        for ask in (
            lambda: ledger.resume("s"),
            lambda: ledger.session("s", create=True),
            lambda: ledger.search("hello"),
            lambda: ledger.erase(user="alice"),
            ledger.sessions,
            ledger.verify,
        ):
            with pytest.raises(KeyringError, match="no key for default/session/s"):
                ask()
        with pytest.raises((SessionExists, KeyringError)):
            ledger.create("s")
        assert texts(ledger.resume("other").context()) == ["fine"]
        sql(keys_path, "INSERT INTO turnledger_keyring_keys VALUES (?, ?, ?, ?, ?)", *row)
        assert [info.status for info in ledger.sessions()] == ["interrupted"] * 2


def test_keys_that_an_old_keyring_lacks_can_be_written_off(
    locked, url, keyring, keys_url, keys_path, cli, monkeypatch
):
    locked.create("kept").append(user("hello"))
    locked.create("lost").append(user("hello"))
    sql(keys_path, "DELETE FROM turnledger_keyring_keys WHERE stream LIKE '%/lost'")
    monkeypatch.setenv("TURNLEDGER_KEYRING", keys_url)
    monkeypatch.setenv("TURNLEDGER_MASTER_KEY", b64encode(MASTER).decode())
    assert cli("keys", "write-off").out == "default/session/lost\n"
    assert "write-off" in cli("list").err
    assert cli("keys", "write-off", "--yes").status == 0
    assert [hit.session_id for hit in locked.search("hello")] == ["kept"] and locked.verify().ok
    assert cli("keys", "write-off").out == ""


def test_a_preservation_whose_key_is_written_off_stays_in_force(
    locked, url, keyring, keys_url, keys_path, cli, monkeypatch
):
    locked.create("s", user="alice")
    order = locked.preserve(user="alice", reason="case 17")
    sql(keys_path, "DELETE FROM turnledger_keyring_keys WHERE stream LIKE '%preservation%'")
    monkeypatch.setenv("TURNLEDGER_KEYRING", keys_url)
    monkeypatch.setenv("TURNLEDGER_MASTER_KEY", b64encode(MASTER).decode())
    assert cli("keys", "write-off", "--yes").status == 0
    with Ledger(url, keyring=keyring) as ledger:
        with pytest.raises(Preserved):
            ledger.erase(user="alice")
        ledger.release(order.id, reason="closed")
        assert ledger.erase(user="alice").parts and ledger.verify().ok


def test_a_session_that_is_started_while_its_key_is_looked_for_keeps_its_key(locked, url, keyring):
    def started_meanwhile(streams):
        found = secrets(streams)
        keys.secrets = secrets
        locked.create("s").append(user("first"))
        return found

    with Ledger(url, keyring=keyring) as late:
        secrets = (keys := late._scope.log.store.keys).secrets
        keys.secrets = started_meanwhile
        assert texts(late.session("s", create=True).context()) == ["first"]


def test_a_key_that_was_changed_or_is_another_sessions_is_the_keyrings_fault(
    locked, url, keyring, keys_path
):
    for id in ("s", "t"):
        locked.create(id)
    sql(
        keys_path,
        "UPDATE turnledger_keyring_keys SET (wrapped, proof) = (SELECT wrapped, proof FROM"
        " turnledger_keyring_keys WHERE stream LIKE '%/t') WHERE stream LIKE '%/s'",
    )
    sql(keys_path, "UPDATE turnledger_keyring_keys SET wrapped = 'x' WHERE stream LIKE '%/t'")
    for id in ("s", "t"):
        with pytest.raises(KeyringError, match="damaged in the keyring"):
            said(url, keyring, id)


def test_each_changed_byte_of_a_body_is_damage_and_so_is_a_body_from_elsewhere(locked, path):
    for id in ("s", "t"):
        locked.create(id).append(user("a"), user("a"))
    at = "WHERE stream = 'default/session/s' AND version = 2"
    [(body,)] = sql(path, f"SELECT body FROM turnledger_events {at}")
    changed = [body[:n] + bytes([body[n] ^ 1 << n % 8]) + body[n + 1 :] for n in range(len(body))]
    changed += [bytes([form]) + body[1:] for form in (3, 5, 7)] + [b"", body[:5]]
    others = sql(path, "SELECT body FROM turnledger_events WHERE body != ?", body)
    plain = locked._scope.log.store.read("default/session/s", 2, 2)[0][4]
    for wrong in [*changed, *(row[0] for row in others), plain]:
        sql(path, f"UPDATE turnledger_events SET body = ? {at}", wrong)
        with pytest.raises(SessionQuarantined) as raised:
            locked.replay("s")
        assert (raised.value.version, raised.value.reason) == (2, "the content was changed")


@pytest.mark.parametrize("change", ["DELETE FROM {}", "UPDATE {} SET header = x'00', topic = ''"])
def test_damage_to_the_sign_of_encryption_is_reported_and_the_sessions_open(
    locked, url, path, keyring, change
):
    locked.create("s").append(user("hello"))
    sql(path, change.format("turnledger_events") + " WHERE position = 1")
    assert said(url, keyring) == ["hello"] and not locked.verify().ok
    with pytest.raises(KeyringError, match="is encrypted"):
        Ledger(url)


def test_a_damaged_line_is_named_as_in_a_plain_store(tmp_path, keyring):
    def outcome(folder, keyring):
        with Ledger(f"jsonl:///{folder}", keyring=keyring) as ledger:
            ledger.create("s").append(user("one"), user("two"))
            [file] = folder.glob("streams/default-*")
            file.write_bytes(
                file.read_bytes().replace(b'"version":2,"stream"', b'"version":2,"Stream"')
            )
            return [(each.version, each.reason) for each in ledger.verify().problems]

    assert outcome(tmp_path / "encrypted", keyring) == outcome(tmp_path / "plain", None) != []


def test_a_key_service_that_is_down_writes_nothing_and_shows_no_key(url, keys_url, caplog):
    def fail():
        raise ConnectionError(f"refused {service.keys}")

    service = Service()
    keyring = Keyring(keys_url, master=service)
    with Ledger(url, keyring=keyring) as ledger:
        service.before = fail
        with pytest.raises(KeyringError, match="raised ConnectionError") as raised:
            ledger.create("s")
        service.before = lambda: None
        assert raised.value.retryable and raised.value.__context__ is None
        assert ledger.create("s").version == 1
        store = ledger._scope.log.store
        shown = "".join(traceback.format_exception(raised.value)) + caplog.text
        shown += repr([keyring, vars(keyring), vars(store), vars(store.keys)])
    for key in service.keys:
        assert not any(form in shown for form in (repr(key), key.hex(), b64encode(key).decode()))


def test_a_keyring_that_refuses_us_is_named_without_its_password(url, postgres_server):
    keys = postgres_server.url.replace(postgres_server.password, "hunter2")
    with pytest.raises(KeyringError, match="The keyring at postgresql://") as raised:
        Ledger(url, keyring=(keyring := Keyring(keys, master=MASTER)))
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + repr(keyring)


@pytest.mark.parametrize("master", [b"short", MASTER.hex(), None, [], [MASTER, 7], Service])
def test_what_is_no_master_key_is_refused_without_being_shown(keys_url, master):
    with pytest.raises(InvalidArgument, match="32 random bytes") as raised:
        Keyring(keys_url, master=master)
    assert MASTER.hex() not in str(raised.value)


@pytest.mark.parametrize("content", [b"not a database" * 100, None])
def test_a_file_that_is_no_keyring_is_left_as_it_is(url, keyring, keys_path, content):
    keys_path.parent.mkdir()
    keys_path.mkdir() if content is None else keys_path.write_bytes(content)
    with pytest.raises(KeyringError, match="could not be used"):
        Ledger(url, keyring=keyring)
    assert content is None or keys_path.read_bytes() == content


def start_together(report, meet, url, keyring, name):
    meet()
    with Ledger(url, keyring=keyring) as ledger:
        for number in range(5):
            meet()
            ledger.session(f"s{number}", create=True).remember(f"from {name}")
    report("done")


@both_keyrings
def test_processes_that_make_a_store_and_its_sessions_at_once_agree_on_every_key(url, keyring):
    with team(start_together, [(url, keyring, name) for name in "abc"]) as workers:
        assert [worker.next_report() for worker in workers] == ["done"] * 3
    with Ledger(url, keyring=keyring) as ledger:
        assert ledger.verify().ok and [entry.count for entry in ledger.knowledge()] == [5, 5, 5]


@both_keyrings
def test_a_forked_worker_uses_its_parents_ledger(locked, url, keyring):
    def work(report):
        report(locked.create("child").append(user("hello")).version)

    locked.create("parent")
    with Worker(work) as worker:
        assert worker.next_report() == 2
    assert texts(locked.resume("child").context()) == ["hello"]


def test_a_teams_own_store_is_given_no_text(keyring):
    recorder = POPOApplicationRecorder()
    Ledger(RecorderStore(recorder), keyring=keyring).create("s").append(user("MARKER"))
    assert said(RecorderStore(recorder), keyring) == ["MARKER"]
    assert not any(b"MARKER" in each.state for each in recorder.select_notifications(1, 99))
    with pytest.raises(KeyringError):
        Ledger(RecorderStore(recorder))


def test_whatever_a_store_can_override_is_passed_on_to_it():
    made_of_others = {"select_events", "subscribe", "_searched", "_hash_at"}
    made_of_others |= {"_compresses_from", "_shut_out_first_release", "erases", "schema_version"}
    own = {name for name in vars(Store) if not name.startswith(("__", "_abc"))}
    assert own - set(vars(EncryptedStore)) <= made_of_others


@both_keyrings
def test_a_rotation_changes_no_event_and_ends_the_old_master(locked, url, path, keys_url):
    locked.create("s").append(user("hello"))
    before = sql(path, "SELECT * FROM turnledger_events")
    with Ledger(url, keyring=Keyring(keys_url, master=[NEW, MASTER])) as prepared:
        assert Keyring(keys_url, master=MASTER).rotate(NEW) == 2
        assert sql(path, "SELECT * FROM turnledger_events") == before
        prepared.create("t").append(user("later"))
    with pytest.raises(KeyringError, match="rotated"):
        locked.create("u")
    assert [said(url, Keyring(keys_url, master=NEW), id) for id in "st"] == [["hello"], ["later"]]


def test_a_rotation_leaves_nothing_in_the_file_that_the_old_master_opens(
    locked, keyring, keys_path
):
    for number in range(200):
        locked.create(f"s{number * 7919 % 200}")
    old = sql(keys_path, "SELECT wrapped FROM turnledger_keyring_keys")
    keyring.rotate(NEW)
    stored = b"".join(map(Path.read_bytes, keys_path.parent.iterdir()))
    assert not any(wrapped in stored for (wrapped,) in old)


@both_keyrings
def test_sessions_are_made_and_erased_during_a_rotation(locked, url, keys_url):
    def meanwhile():
        if len(new.keys) == 3:
            new.before = lambda: None
            locked.erase(session_id="s")
            locked.create("a").append(user("new"))

    for id in "st":
        locked.create(id).append(user("hello"))
    new = Service(before=meanwhile)
    assert Keyring(keys_url, master=MASTER).rotate(new) == 3
    assert said(url, Keyring(keys_url, master=new), "a") == ["new"]


@both_keyrings
def test_a_rotation_can_be_killed_at_any_call_and_then_be_finished_or_changed(
    url, keys_url, monkeypatch
):
    def rotate(report, old, mask, calls):
        left = count(calls, -1)
        new = Service(mask, before=lambda: next(left) or os._exit(0))
        report(Keyring(keys_url, master=old).rotate(new))

    monkeypatch.setattr(keyrings, "_NOT_REWRAPPED", keyrings._NOT_REWRAPPED.replace("500", "2"))
    with Ledger(url, keyring=Keyring(keys_url, master=MASTER)) as ledger:
        for id in "abcde":
            ledger.create(id).append(user(id))
    for calls in count():
        mask = random.Random(calls).choice([1, 2])
        with Worker(rotate, MASTER, mask, calls) as worker:
            is_done = list(worker.reports())
        keyring = Keyring(keys_url, master=Service(mask) if is_done else MASTER)
        with Ledger(url, keyring=keyring) as ledger:
            assert ledger.verify().ok
        if is_done:
            break
    assert calls > 4


def test_the_command_line_makes_a_keyring_encrypts_a_copy_and_rotates(
    cli, url, keys_url, tmp_path, monkeypatch
):
    def hashes(store):
        return [event["hash"] for event in cli("events", "s", "--json", store=store).json]

    cli("new", "s")
    cli("append", "s", "MARKER")
    plain, copy = hashes(url), f"jsonl:///{tmp_path}/copy"
    monkeypatch.setenv("TURNLEDGER_KEYRING", keys_url)
    old = cli("keys", "init").out.strip()
    again = cli("keys", "init")
    assert (again.status, again.out) == (1, "")
    assert "TURNLEDGER_MASTER_KEY" in cli("copy", url, copy).err
    monkeypatch.setenv("TURNLEDGER_MASTER_KEY", old[1:])
    assert old[1:] not in (ran := cli("list", store=copy)).err and "base64" in ran.err
    monkeypatch.setenv("TURNLEDGER_MASTER_KEY", old)
    assert cli("copy", url, copy).status == 0 and hashes(copy) == plain
    assert old not in (settings := cli("hook", "config", store=copy).out) and keys_url in settings

    new = cli("keys", "generate").out.strip()
    assert "comma" in cli("keys", "rotate").err
    monkeypatch.setenv("TURNLEDGER_MASTER_KEY", f"{new},{old}")
    assert [cli("keys", "rotate").status for _ in range(2)] == [0, 0]
    monkeypatch.setenv("TURNLEDGER_MASTER_KEY", new)
    assert "MARKER" in cli("show", "s", store=copy).out
    assert cli("copy", "--decrypt", copy, back := f"sqlite:///{tmp_path}/back.db").status == 0

    shutil.rmtree(tmp_path / "copy")
    monkeypatch.delenv("TURNLEDGER_KEYRING")
    assert "no keyring" in cli("new", "t", store=copy).err and not (tmp_path / "copy").exists()
    monkeypatch.delenv("TURNLEDGER_MASTER_KEY")
    assert hashes(back) == plain


def test_the_command_line_takes_a_key_service_by_name(cli, keys_url, tmp_path, monkeypatch):
    (tmp_path / "acme_vault.py").write_text(
        "class Vault:\n    wrap = unwrap = staticmethod(lambda key: key[::-1])\n"
    )
    monkeypatch.setenv("TURNLEDGER_MASTER_KEY", "acme_vault:Vault")
    assert cli("--keyring", keys_url, "keys", "init").out == ""
    assert cli("--keyring", keys_url, "new", "s").status == 0
