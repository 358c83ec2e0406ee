import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from support import warm
from support.conversation import assistant, user
from turnledger import Ledger
from turnledger.extend import absolute_url

PROJECT = "/srv/shop"
ID = "0b0e7c1e-5d0a-4c57-9a43-6f1f6f0c2a11"


def event(name, **fields):
    common = {"session_id": ID, "transcript_path": f"~/{ID}.jsonl", "cwd": PROJECT}
    return json.dumps({"hook_event_name": name, **common, "added_later": [], **fields}).encode()


def write_transcript(*texts, agent=None):
    lines = []
    for number, text in enumerate(texts):
        role = "assistant" if number % 2 else "user"
        reply = {"id": f"msg_{number}", "content": [{"type": "text", "text": text}]}
        line = {
            "type": role,
            "uuid": f"u{number}",
            "parentUuid": f"u{number - 1}" if number else None,
            "sessionId": ID,
            "cwd": PROJECT,
            "isSidechain": bool(agent),
            "agentId": agent,
            "timestamp": f"2026-03-01T14:00:{number:02}.000Z",
            "message": {"role": role, **(reply if number % 2 else {"content": text})},
        }
        lines.append(json.dumps(line) + "\n")
    path = Path.home() / (f"{ID}/subagents/agent-{agent}.jsonl" if agent else f"{ID}.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines))


def injected(output):
    reply = json.loads(output)["hookSpecificOutput"]
    assert reply["hookEventName"] == "SessionStart"
    return reply["additionalContext"]


def warning(status, out, err):
    assert status == 0 and "Traceback" not in err
    [(field, text)] = json.loads(out).items()
    assert field == "systemMessage" and text in err
    return text


def test_the_printed_settings_save_a_session_and_brief_the_next_from_any_folder(cli, tmp_path):
    store = "sqlite:///it's $(a) `b` 100%25%3F/ledger.db"
    hooks = cli("--tenant", "a b", "hook", "config", "--user", "o'neil", store=store).json["hooks"]
    assert list(tmp_path.iterdir()) == []
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "turnledger.py").write_text("raise SystemExit(2)")

    def run(name, **fields):
        [hook] = hooks[name][0]["hooks"]
        assert float(hook["args"][-1]) < hook["timeout"] <= 60
        given = {"input": event(name, **fields), "cwd": elsewhere, "capture_output": True}
        return subprocess.run([hook["command"], *hook["args"]], check=True, **given).stdout

    write_transcript("Move billing", "Done.")
    assert run("PreCompact", trigger="auto", custom_instructions="\ud83d") == b""
    write_transcript("Move billing", "Done.", "Now move invoices 😀", "Moved.")
    assert run("SessionEnd", reason="other") == b""
    assert "Now move invoices 😀" in injected(run("SessionStart", session_id="new", source="clear"))

    assert (tmp_path / "it's $(a) `b` 100%?" / "ledger.db").exists()
    with Ledger(store, tenant="a b", create=False) as ledger:
        session = ledger.resume(ID)
        assert (session.user, len(session.history()), len(session.snapshots())) == ("o'neil", 4, 2)


def test_saving_again_adds_nothing_and_brings_back_nothing_erased(cli, on_disk):
    write_transcript("Move billing", "Done.")
    cli("hook", stdin=event("PreCompact"))
    version = on_disk.session(ID).version
    assert cli("hook", stdin=event("SessionEnd")).out == ""
    assert on_disk.session(ID).version == version
    on_disk.erase(session_id=ID)
    assert cli("hook", stdin=event("SessionEnd")).out == "" and not on_disk.exists(ID)


def test_sub_agents_are_saved_but_neither_speak_for_the_user_nor_crowd_out_a_note(cli, on_disk):
    notes = on_disk.create(labels={"cwd": PROJECT})
    write_transcript("Move billing", "Done.")
    for number in range(10):
        write_transcript("You are an explorer", "Found it.", agent=f"a{number}")
    cli("hook", stdin=event("SessionEnd"))
    assert len(on_disk.sessions(labels={"parent": ID})) == 10
    text = injected(cli("hook", stdin=event("SessionStart", session_id="new")).out)
    assert "Move billing" in text and "explorer" not in text

    notes.checkpoint(notes="Check the export first")
    for child in on_disk.sessions(labels={"parent": ID}):
        on_disk.session(child.id).retitle("Changed since")
    assert "Check the export" in injected(cli("hook", stdin=event("SessionStart")).out)


def test_a_briefing_is_of_one_project_and_one_user(cli, on_disk):
    for owner, project in [("alice", PROJECT), ("alice", "/srv/blog"), ("bob", PROJECT)]:
        on_disk.create(user=owner, labels={"cwd": project}).remember(f"{owner} in {project}")
    text = injected(cli("hook", "--user", "alice", stdin=event("SessionStart")).out)
    assert f"alice in {PROJECT}" in text and "blog" not in text and "bob" not in text
    assert cli("hook", stdin=event("SessionStart", cwd="/srv/new")).out == ""


@pytest.mark.parametrize("words", [[], ["--user", "bob"]])
def test_a_session_id_does_not_bring_in_another_users_session(cli, on_disk, words):
    own = on_disk.create(ID, user="alice", labels={"cwd": "/srv/private"})
    own.append(user("Alice asked"))
    own.remember("Alice decided", kind="decision")
    ran = cli("hook", *words, stdin=event("SessionStart", source="compact"))
    assert (ran.out, ran.err) == ("", "")


def test_a_users_hook_saves_beside_another_users_session_of_that_id(cli, on_disk):
    write_transcript("Move billing", "Done.")
    cli("hook", "--user", "alice", stdin=event("SessionEnd"))
    version = on_disk.session(ID).version
    write_transcript("Move billing", "Done.", "Bob's turn", "Yes.")
    assert cli("hook", "--user", "bob", stdin=event("SessionEnd")).out == ""
    assert on_disk.session(ID).version == version
    assert [saved.messages for saved in on_disk.sessions(user="bob")] == [4]


def test_after_a_compaction_the_sessions_own_note_and_decisions_come_first(cli, on_disk):
    own = on_disk.create(ID, labels={"cwd": PROJECT})
    own.append(user("Move billing"), assistant("On it."))
    own.remember("Use PostgreSQL", kind="decision")
    own.checkpoint(in_progress=["Copy rows"])
    other = on_disk.create(labels={"cwd": PROJECT})
    other.checkpoint(in_progress=["Paint the logo"])
    for number in range(30):
        other.remember(f"Colour number {number} of the logo stays as it is", kind="decision")

    compacted = event("SessionStart", source="compact", cwd=f"{PROJECT}/db")
    text = injected(cli("hook", "--budget", "120", stdin=compacted).out)
    assert text.count("Use PostgreSQL") == 1 and "Copy rows" in text and "Colour" in text
    assert "Paint the logo" not in text
    assert "Move billing" in injected(cli("hook", stdin=compacted).out)
    unsaved = event("SessionStart", source="compact", session_id="unsaved")
    assert "Paint the logo" in injected(cli("hook", stdin=unsaved).out)


@pytest.mark.parametrize("filler", ["word ", "😀", '"\x01'])
def test_a_briefing_fits_the_cap_as_javascript_counts_it(cli, on_disk, filler):
    session = on_disk.create(labels={"cwd": PROJECT})
    for number in range(12):
        session.remember(f"{number} {filler * 600}")
    session.checkpoint(notes="Check the export first")
    out = cli("hook", "--budget", "1000000", stdin=event("SessionStart")).out
    assert 5000 < len(out.encode("utf-16-le")) // 2 <= 10_000
    assert "Check the export first" in injected(out)


@pytest.mark.parametrize("name", ["SessionStart", "SessionEnd", "Stop"])
def test_with_no_store_and_no_transcript_nothing_is_made_or_shown(cli, tmp_path, name):
    ran = cli("hook", stdin=event(name))
    assert (ran.status, ran.out, list(tmp_path.iterdir())) == (0, "", [])


@pytest.mark.parametrize(
    "given",
    [b"", b"\xff\x00{", b"[]", b"[" * 10**5, event(7), event("PreCompact", transcript_path=None)],
    ids=range(6),
)
def test_bad_input_is_a_warning(cli, given):
    ran = cli("hook", stdin=given)
    assert warning(ran.status, ran.out, ran.err)


@pytest.mark.parametrize(
    "words",
    [
        *("hook --nope", "hook extra", "hook --timeout soon", "hook --timeout nan", "hook --user"),
        *("--nope hook", "--nope x hook", "--store hook", "--tenant list --nope hook"),
        *("--store junk hook", "--tenant= hook", "hook --user="),
    ],
)
def test_a_wrong_command_line_is_a_warning(cli, on_disk, words):
    ran = cli(*words.split(), stdin=event("SessionStart"))
    assert warning(ran.status, ran.out, ran.err)


def test_other_commands_keep_their_exit_status_for_wrong_usage(cli):
    assert cli("search", "hook", "--nope").status == cli("--actor", "hook", "show").status == 2
    assert cli("hook", "config", "--nope").status == 1


def test_an_unexpected_exception_is_a_warning(cli, on_disk, monkeypatch):
    monkeypatch.setattr(Ledger, "briefing", lambda *_, **__: 1 / 0)
    ran = cli("hook", stdin=event("SessionStart"))
    assert "ZeroDivisionError" in warning(ran.status, ran.out, ran.err)


@pytest.mark.parametrize("given", [event("PreCompact"), None], ids=["locked store", "open input"])
def test_it_gives_up_on_what_would_keep_the_host_waiting(on_disk, url, path, given):
    write_transcript("Move billing", "Done.")
    command = [sys.executable, "-m", "turnledger", "--store", url, "hook", "--timeout", "0.3"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with closing(sqlite3.connect(path, isolation_level=None)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        with warm.Popen(command, **pipes) as hook:
            out, err = (
                hook.communicate(given) if given else (hook.stdout.read(), hook.stderr.read())
            )
            assert "gave up" in warning(hook.wait(), out, err.decode())
    assert on_disk.verify().ok and not on_disk.exists(ID)


def test_settings_hold_a_store_that_any_folder_can_reach(cli, tmp_path):
    assert absolute_url("jsonl:///~/log") == f"jsonl:///{tmp_path}/log"
    for store in ("memory://", "ledger.db"):
        assert cli("hook", "config", store=store).status == 1
    ran = cli("hook", "config", store="postgresql://alice:secret@localhost/agents")
    assert "postgresql://alice:secret@localhost/agents" in ran.out and "password" in ran.err
