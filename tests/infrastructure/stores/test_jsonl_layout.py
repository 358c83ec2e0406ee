import json
import os
import re
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest

from support.conversation import texts, user
from turnledger import Ledger, NewerFormat, StoreError, StoreNotFound
from turnledger.testing.support import commit
from turnledger_infrastructure.stores.jsonl import JsonlStore, folder
from turnledger_infrastructure.stores.jsonl.folder import file_name


def test_each_event_is_one_line_of_json_that_holds_its_hashed_bytes(jsonl, files):
    jsonl.resume("s").append(user("one\u2028line\u2029only\u0085\n"))
    stored = files.events("s").read_bytes().split(b"\n")[:-1]
    assert [json.loads(line)["version"] for line in stored] == list(range(1, 9))
    assert json.loads(stored[1])["body"]["data"]["message"]["content"][0]["text"] == "q0"
    headers = [re.search(rb'"header":(.*?),"body":', line)[1] for line in stored]
    assert [sha256(h).digest() for h in headers] == [e.hash for e in jsonl.events(session_id="s")]
    assert texts(jsonl.resume("s").context())[-1] == "one\u2028line\u2029only\u0085\n"


def test_a_record_that_is_not_json_still_makes_a_line_of_json(files):
    with closing(JsonlStore(files.root)) as store:
        commit(store, "a", 0, [b"\xff\n\0", b"1 ", b""])
    [stored] = files.streams().values()
    assert [json.loads(line)["body_base64"] for line in stored.splitlines()] == ["/woA", "MSA=", ""]


def test_file_names_are_short_plain_and_distinct_whatever_the_case():
    streams = ["a", "A", "../a", "", ".", "-", "\0", "é", "e\u0301", "x" * 9999, "x" * 9998, "con"]
    names = [file_name(stream) for stream in streams]
    assert len(set(names)) == len(streams)
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9-]{32,100}\.jsonl", name) for name in names)


def test_a_commit_syncs_its_files_in_order_and_the_folders_of_new_ones(jsonl, files, monkeypatch):
    synced = []
    for call in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, call, lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    jsonl.create("new")
    events, head = files.events("new"), files.head("new")
    expected = [files.order, events, events.parent, head, head.parent]
    assert synced == [path.stat().st_ino for path in expected]


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="It counts bytes through /proc.")
def test_opening_appending_and_reading_a_range_read_little_of_a_long_log(files):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    with closing(JsonlStore(files.root)) as store:
        for after in range(0, 20_000, 100):
            commit(store, "a", after, [b'"%b"' % (b"x" * 1000)] * 100)
    before = bytes_read()
    with closing(JsonlStore(files.root)) as store:
        commit(store, "a", 20_000, [b"0"])
        assert [row[1] for row in store.read("a", 7777, 7779)] == [7777, 7778, 7779]
        assert [each.id for each in store.select_notifications(15_000, 2)] == [15_000, 15_001]
    assert bytes_read() - before < sum(map(len, files.streams().values())) / 20


def test_views_go_in_the_folder(jsonl, files):
    assert len(jsonl.sessions()) == 2
    assert (files.root / "views.db").exists()


def test_a_store_is_created_only_when_allowed(files):
    with pytest.raises(StoreNotFound):
        Ledger(files.url, create=False)
    assert not files.root.exists()


def test_a_file_in_the_folders_place_is_left_alone(files):
    files.root.write_text("my notes")
    with pytest.raises(StoreError, match="could not be opened"):
        Ledger(files.url)
    assert files.root.read_text() == "my notes"


def test_a_store_that_lost_its_log_id_is_not_started_afresh(jsonl, files):
    (files.root / "log.json").unlink()
    before = files.order.read_bytes()
    with pytest.raises(StoreError, match="lost its log id"):
        Ledger(files.url)
    assert files.order.read_bytes() == before


def test_a_store_from_a_later_release_is_not_opened(jsonl, files):
    (files.root / "log.json").write_text('{"schema_version":2}')
    with pytest.raises(NewerFormat):
        Ledger(files.url)


def test_a_stuck_writer_makes_writers_time_out_and_holds_up_no_reader(jsonl, files, monkeypatch):
    monkeypatch.setattr(folder, "BUSY_SECONDS", 0.05)
    with folder.FolderLock(files.root).held():
        session = jsonl.resume("s")
        with pytest.raises(StoreError, match="locked") as error:
            session.append(user("wait"))
        assert error.value.retryable
        assert jsonl.verify().ok
    assert session.append(user("now")).version == 8
