import json
from pathlib import Path

import pytest

from support.conversation import (
    valid_renderings,
)
from support.manual import ROOT
from support.validators import problems
from turnledger_infrastructure.formats.arrangement import OPENING

SAMPLES = ROOT.parent / "shared" / "samples"
FILES = sorted(file for name in ("openai-chat", "anthropic") for file in SAMPLES.glob(f"{name}/*"))

CHAT = [{"role": "user", "content": "héllo"}, {"role": "assistant", "content": "hi"}]
EVENTS = [
    {"type": "user", "content": "hello", "ts": 1234},
    {"type": "tool_use", "name": "ls", "input": {"path": ".", "all": True}},
    {"type": "tool_result", "content": "a.txt"},
    {"type": "assistant", "content": "One file."},
]


def lines(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


def write(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def requests_in(file):
    text = file.read_text(encoding="utf-8")
    for document in map(
        json.loads, text.strip().split("\n") if file.suffix == ".jsonl" else [text]
    ):
        if isinstance(document, list):
            yield {"messages": document}
        elif "history" in document:
            yield {"messages": list(map(as_sent, document["history"]))}
        else:
            yield {key: document[key] for key in ("system", "messages") if key in document}


def as_sent(message):
    sent = {key: message[key] for key in ("role", "content", "tool_calls") if key in message}
    return sent | ({"tool_call_id": message["tool_call_ids"][0]} if sent["role"] == "tool" else {})


@pytest.mark.skipif(not FILES, reason="the sample conversations are not beside this checkout")
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_a_real_conversation_comes_back_equal_and_is_valid_for_every_provider(on_disk, file):
    imported = on_disk.import_file(file)
    for found, request in zip(imported, requests_in(file), strict=True):
        session = on_disk.resume(found.id)
        assert (found.format, found.warnings) == (file.parent.name, [])
        if file.stem == "server-compaction":  # The server reads nothing before its summary.
            request["messages"][0] = {"role": "user", "content": OPENING}
        assert session.render(found.format) == request
        valid_renderings(session)
        session.compact(keep_turns=1)
        valid_renderings(on_disk.resume(found.id))
    assert [found.new for found in on_disk.import_file(file)] == [False] * len(imported)
    assert on_disk.verify().ok


@pytest.mark.parametrize("records", [CHAT, EVENTS], ids=["chat", "events"])
def test_the_same_conversation_however_saved_is_imported_once(cli, records):
    plain = lines(records)
    files = [
        write("plain.jsonl", plain),
        write("bom.jsonl", plain, "utf-8-sig"),
        write("wide.jsonl", lines(records, ensure_ascii=False), "utf-16"),
        write("crlf.jsonl", plain.replace("\n", "\r\n\r\n")),
        write("pretty.jsonl", lines(records, indent=2, sort_keys=True)),
        write("shouted.jsonl", plain.replace('"user"', '"User"')),
    ]
    sessions = cli("import", *files, "--json").json["sessions"]
    assert [session["new"] for session in sessions] == [True] + [False] * 5
    [listed] = cli("list", "--json").json
    assert (listed["messages"], listed["labels"]) == (len(records), {"source": "plain.jsonl"})


def test_a_bad_file_writes_nothing_and_does_not_stop_the_others(cli):
    write(
        "bad.jsonl", lines([{"messages": CHAT}, {"messages": [{"role": "robot", "content": ""}]}])
    )
    write("good.jsonl", lines(EVENTS))
    Path("empty").mkdir()
    ran = cli("import", "bad.jsonl", "absent.json", "empty", "good.jsonl", "--json")
    assert ran.status == 1
    assert [failure["path"] for failure in ran.json["failed"]] == [
        "bad.jsonl",
        "absent.json",
        "empty",
    ]
    assert "bad.jsonl, line 2" in ran.err
    assert [session["format"] for session in ran.json["sessions"]] == ["events"]
    assert [session["title"] for session in cli("list", "--json").json] == ["hello"]


def test_a_folder_is_imported_in_name_order(cli):
    Path("logs/deep").mkdir(parents=True)
    write("logs/b.json", json.dumps(CHAT))
    write("logs/a.jsonl", lines(EVENTS))
    write("logs/deep/notes.txt", "not a conversation")
    found = cli("import", "logs", "--json").json
    assert ([s["format"] for s in found["sessions"]], found["failed"]) == (
        ["events", "openai-chat"],
        [],
    )


def test_twin_runs_in_one_file_and_two_users_copies_are_all_kept(ledger):
    file = write("twins.jsonl", lines([{"messages": CHAT}] * 2))
    for user_name in ("alice", "bob", "alice"):
        ledger.import_file(file, user=user_name)
    assert sorted(info.user for info in ledger.sessions()) == ["alice", "alice", "bob", "bob"]


def test_a_conversation_that_ends_on_a_call_is_held_until_resolved(cli):
    [session] = cli("import", write("open.jsonl", lines(EVENTS[:2])), "--json").json["sessions"]
    assert "has no result" in session["warnings"][0]
    assert cli("show", session["id"], "--format", "anthropic").status == 3
    assert cli("resolve", session["id"], "--unknown").status == 0
    assert problems("anthropic", cli("show", session["id"], "--format", "anthropic").json) == []
