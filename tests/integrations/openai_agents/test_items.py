import asyncio
import copy
import json
import random
import sqlite3
import sys
import threading

import pytest
from agents import SQLiteSession
from agents.memory import Session

from support.adapters import SEEDS, awaiting, bytes_on_disk, in_another_process, times_stored
from turnledger import InvalidTranscript, Ledger, Message, SessionHandle, StoreError
from turnledger.integrations.openai_agents import LedgerSession

PICTURE = {"type": "input_image", "image_url": "data:image/png;base64,QUJDREVG", "detail": "low"}
CITED = {"type": "output_text", "text": "a\0b", "annotations": [{"type": "x"}], "logprobs": None}
ITEMS = [
    {"role": "user", "content": "yes"},
    {"role": "user", "content": ""},
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "é"}, PICTURE]},
    {"role": "developer", "content": "Be brief."},
    {"role": "assistant", "content": "plain"},
    {"type": "message", "id": "m1", "role": "assistant", "status": None, "content": [CITED]},
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"},
    {"type": "function_call", "call_id": "c1", "name": "f", "arguments": '{"n": 1}', "new": 1.0},
    {"type": "function_call", "call_id": "c2", "name": "", "arguments": "{"},
    {"type": "function_call", "call_id": "c" * 300, "name": "f", "arguments": ""},
    {"type": "function_call_output", "call_id": "c1", "output": "ok"},
    {"type": "function_call_output", "call_id": "c2", "output": [PICTURE]},
    {"type": "function_call_output", "call_id": "c1", "output": {"odd": True}},
    {"type": "shell_call", "call_id": "c1", "action": {"commands": ["ls"]}},
    {"type": "shell_call_output", "call_id": "c1", "output": [{"stdout": "a"}]},
    {"type": "compaction", "encrypted_content": "opaque"},
    {"__enc__": 1, "v": 1, "kid": "k", "payload": "gAAA"},
    {"role": "martian", "content": 2**70},
    {},
]


def said(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("seed", SEEDS)
@awaiting
async def test_any_operations_give_the_answers_of_the_sdks_own_session(database_url, seed):
    chance, theirs = random.Random(seed), SQLiteSession("s")
    with Ledger(database_url) as ledger:
        ours = [LedgerSession("s", ledger), LedgerSession("s", ledger)]
        for _ in range(70):
            name, arguments = chance.choices(
                [
                    ("add_items", [chance.choices(ITEMS, k=chance.randint(0, 5))]),
                    ("get_items", [chance.choice([None, -1, 0, 1, 3, 2147483647])]),
                    ("pop_item", []),
                    ("clear_session", []),
                ],
                [8, 6, 6, 1],
            )[0]
            session = chance.choice([*ours, LedgerSession("s", ledger)])
            answers = [await getattr(s, name)(*arguments) for s in (session, theirs)]
            assert json.dumps(answers[0]) == json.dumps(answers[1])
        assert await ours[0].get_items() == await theirs.get_items()
        assert ledger.verify().ok
    theirs.close()


@awaiting
async def test_reading_creates_nothing_and_limits_follow_the_protocol():
    ledger = Ledger("memory://")
    session = LedgerSession("s", ledger, session_settings={"limit": 1})
    assert isinstance(session, Session)
    assert (await session.get_items(), await session.pop_item()) == ([], None)
    await session.clear_session()
    await session.add_items([])
    assert not ledger.exists("s")

    await session.add_items([said("a"), said("b")])
    (await session.get_items())[0]["content"] = "changed by the caller"
    assert await session.get_items() == [said("b")]
    assert await session.get_items(-1) == [said("a"), said("b")]


@awaiting
async def test_changing_an_item_that_was_read_or_added_changes_nothing_stored():
    session, given = LedgerSession("s", Ledger("memory://")), copy.deepcopy(ITEMS)
    await session.add_items(given)
    for items in (given, await session.get_items()):
        items[5]["content"][0]["annotations"][0].clear()
        items[0]["content"] = "no"
    assert await session.get_items() == ITEMS


@awaiting
async def test_pop_and_clear_erase_nothing():
    ledger = Ledger("memory://")
    session = LedgerSession("s", ledger)
    await session.add_items([said("first"), said("second")])
    await session.pop_item()
    await session.clear_session()
    assert [message.text for message in ledger.session("s").history()] == ["first", "second"]


@awaiting
async def test_a_picture_is_stored_once():
    ledger = Ledger("memory://")
    await LedgerSession("s", ledger).add_items([ITEMS[2]])
    assert times_stored(ledger, "QUJDREVG") == 1


@awaiting
async def test_an_open_session_sees_erasures_and_outlives_its_own(on_disk, path):
    session = LedgerSession("s", on_disk, user="alice")
    await session.add_items([said("card 4111-1111") | {"note": "pin 9876-5432"}, said("thanks")])
    await session.get_items()

    on_disk.erase(session_id="s", versions=[2])
    assert await session.get_items() == [said("[erased]"), said("thanks")]
    assert b"4111-1111" not in bytes_on_disk(path) and b"9876-5432" not in bytes_on_disk(path)

    on_disk.erase(user="alice")
    assert await session.get_items() == []
    await session.add_items([said("again")])
    assert await session.get_items() == [said("again")]


@awaiting
async def test_messages_from_other_writers_come_as_items():
    ledger = Ledger("memory://")
    ledger.create("s").append(Message.user("hi"), Message.assistant("hello"))
    assert await LedgerSession("s", ledger).get_items() == [
        said("hi"),
        {"role": "assistant", "content": "hello"},
    ]


def test_writers_in_several_processes_and_tasks_keep_each_batch_whole(database_url):
    def writer(name):
        async def write():
            with Ledger(database_url) as ledger:
                session = LedgerSession("s", ledger)
                batches = ([said(f"{name}{n}")] * 2 for n in range(8))
                await asyncio.gather(*map(session.add_items, batches))

        return write

    Ledger(database_url).close()
    in_another_process(writer("a"), writer("b"))
    with Ledger(database_url) as ledger:
        texts = [message.text for message in ledger.session("s").context()]
    assert texts[::2] == texts[1::2] and len(set(texts)) == 16


@awaiting
async def test_a_turn_reads_no_old_events_and_none_on_the_event_loop(monkeypatch):
    ledger, reads = Ledger("memory://"), []
    session = LedgerSession("s", ledger)
    await session.add_items([said("old")] * 50)
    store = ledger._scope.log.store
    read = store.read

    def counted(*arguments, **options):
        assert threading.current_thread() is not threading.main_thread()
        reads.extend(rows := read(*arguments, **options))
        return rows

    await LedgerSession("s", ledger).add_items([said("from elsewhere")])
    monkeypatch.setattr(store, "read", counted)
    assert len(await session.get_items()) == 51
    await session.add_items([said("new")] * 4)
    assert 0 < len(reads) < 5


async def their_database(path, **conversations):
    for id, items in conversations.items():
        session = SQLiteSession(id, path)
        await session.add_items(items)
        session.close()


@awaiting
async def test_an_imported_database_keeps_its_ids_and_items(cli, url, tmp_path, monkeypatch):
    (folder := tmp_path / "old?").mkdir()
    await their_database(folder / "sdk.db", a=ITEMS, b=[said("hello")])
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with monkeypatch.context() as without_the_sdk:
        without_the_sdk.setitem(sys.modules, "agents", None)
        imported = cli("import", folder / "sdk.db", "--json").json["sessions"]

    assert [(s["id"], s["format"], s["messages"]) for s in imported] == [
        ("a", "openai-agents", len(ITEMS)),
        ("b", "openai-agents", 1),
    ]
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    with Ledger(url) as ledger:
        assert await LedgerSession("a", ledger).get_items() == ITEMS


@awaiting
async def test_importing_again_adds_what_is_new_and_nothing_erased_or_foreign(tmp_path):
    ledger, path = Ledger("memory://"), tmp_path / "sdk.db"
    ledger.create("taken").append(Message.user("ours"))
    await their_database(path, erased=[said("1")], grows=[said("1")], taken=[said("1")])
    ledger.import_file(path)
    ledger.erase(session_id="erased")
    await their_database(path, grows=[said("2")])
    with sqlite3.connect(path) as database:
        database.execute("INSERT INTO agent_messages(session_id, message_data) VALUES('grows','{')")
    database.close()

    erased, grows, taken = ledger.import_file(path)

    assert "erased" in erased.warnings[0] and not ledger.exists("erased")
    assert "skipped" in grows.warnings[0]
    assert await LedgerSession("grows", ledger).get_items() == [said("1"), said("2")]
    assert "already has this id" in taken.warnings[0] and ledger.info("taken").messages == 1
    assert not any(imported.new for imported in ledger.import_file(path))


def test_another_kind_of_database_is_refused(on_disk, path):
    with pytest.raises(InvalidTranscript, match="no items of a SQLiteSession"):
        Ledger("memory://").import_file(path)


@pytest.mark.parametrize("fault", ["cancelled", "reply lost", "not stored"])
@awaiting
async def test_items_are_stored_once_if_the_call_that_failed_is_repeated(monkeypatch, fault):
    session, commit = LedgerSession("s", Ledger("memory://")), SessionHandle.commit
    await session.add_items([said("yes")])
    loop = asyncio.get_running_loop()

    def failing(handle, build):
        if fault == "not stored":
            return commit(handle, lambda batch: (build(batch), fail()))
        commit(handle, build)
        if fault == "reply lost":
            fail()
        return asyncio.run_coroutine_threadsafe(cancel(), loop).result()

    async def cancel():
        adding.cancel()

    def fail():
        raise StoreError("The server went away.")

    with monkeypatch.context() as patch:
        patch.setattr(SessionHandle, "commit", failing)
        adding = asyncio.create_task(session.add_items([said("yes")]))
        with pytest.raises((asyncio.CancelledError, StoreError)):
            await adding
    await session.add_items([said("yes")])
    assert await session.get_items() == [said("yes")] * 2
    await session.add_items([said("yes")])  # The user says it again.
    assert await session.get_items() == [said("yes")] * 3
