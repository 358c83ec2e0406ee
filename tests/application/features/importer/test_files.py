"""Damaged files, other encodings, folders, and other people's real files."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from support.agent_files import FORMATS, ClaudeCode, Codex, assert_resumable, brief
from support.manual import ROOT
from support.validators import problems
from turnledger import ContextGuard, InvalidTranscript, Ledger, Message

SAMPLES = ROOT.parent / "shared" / "samples"
LIVE_CALLS = {
    "claude-code/v1.0.108-inline-sidechains": 13,
    "claude-code/v1.0.24-thinking-summary-lines": 32,
    "claude-code/v2.0.42-parallel-thinking": 71,
    "claude-code/v2.0.5-image": 92,
    "claude-code/v2.0.55-subagent-flat": 15,
    "claude-code/v2.1.114-teams-parent": 40,
    "claude-code/v2.1.114-teams-subagent": 7,
    "claude-code/v2.1.42-rewind": 2,
    "codex/v0.128-encrypted-reasoning": 38,
    "codex/v0.66-ghost-snapshot": 5,
}
REPLIES = {
    "anthropic": {"role": "assistant", "content": "ok", "stop_reason": "end_turn"},
    "openai-chat": {"choices": [{"message": {"role": "assistant", "content": "ok"}}]},
    "openai-responses": {"output": [{"role": "assistant", "content": "ok"}]},
}
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the samples are not here")


def test_torn_doubled_and_unknown_lines_are_reported_and_fail_nothing(store, agent):
    for name in (1, 2, 3):
        agent.turn(name)
    texts = [json.dumps(line) for line in agent.lines]
    agent.lines = [
        texts[0] + texts[1],
        texts[3][:-20] + texts[2],
        *texts[3:],
        texts[-1],
        {"type": "mystery"},
        {"type": "mystery"},
        texts[-1][:40],
    ]
    assert brief(agent.imported(store).history()) == ["q1", "a1", "q2", "a2", "q3", "a3"]
    end = len(agent.lines)
    expected = [
        "line 1: The line is doubled",
        "line 2: The line is torn or is not a JSON object. The whole record on it was kept.",
        f"line {end - 3}: The line is doubled",
        f"line {end - 2}: Skipped 2 lines of unknown type 'mystery'.",
        f"line {end}: The line is torn",
    ]
    assert all(w.startswith(e) for w, e in zip(agent.report.warnings, expected, strict=True))


def test_a_message_inside_a_torn_progress_line_is_not_taken_for_a_line(store, claude):
    claude.turn(1)
    nested = claude.lines[0] | {"uuid": "nested", "parentUuid": "u2"}
    claude.add(json.dumps({"type": "progress", "data": {"message": nested, "more": 1}})[:-4])
    assert brief(claude.imported(store).history()) == ["q1", "a1"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_encodings_line_ends_and_raw_separators_make_no_difference(store, agent, encoding):
    agent.user("a\u2028b\x85c")
    first = agent.imported(store)
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in agent.lines)
    agent.path.write_bytes(text.encode(encoding))
    [report] = store.import_file(agent.path)
    assert (report.id, report.new, report.warnings) == (first.id, False, [])
    assert first.context()[0].text == "a\u2028b\x85c"


@pytest.mark.parametrize("as_array", [True, False])
def test_a_reformatted_file_is_refused_with_the_reason(store, agent, as_array):
    agent.turn(1)
    values = [agent.lines] if as_array else agent.lines
    agent.path.write_text("\n".join(json.dumps(value, indent=2) for value in values))
    with pytest.raises(InvalidTranscript, match="one record on each line"):
        store.import_file(agent.path)


def test_a_folder_gives_each_session_once_with_children_after_their_parent(cli):
    files = [
        ClaudeCode(name="home/app/s1.jsonl"),
        ClaudeCode(name="home/app/s1/subagents/agent-z.jsonl", isSidechain=True, agentId="z"),
        Codex(name="home/sessions/rollout-t1.jsonl"),
    ]
    for file in files:
        file.turn(1)
        file.write()
    Path("home/app/s1/subagents/agent-z.meta.json").write_text('{"agentType": "Explore"}')
    Path("home/app/s2.jsonl").write_text('{"type": "summary", "summary": "x", "leafUuid": "u"}')
    Path("home/app/00000000-0000-4000-8000-000000000000.jsonl").touch()
    ran = cli("import", "home", "--json")
    assert [(s["id"], s["format"]) for s in ran.json["sessions"]] == [
        ("s1", "claude-code"),
        ("agent-z-s1", "claude-code"),
        ("t1", "codex"),
    ]
    assert (ran.status, "s2.jsonl holds no messages" in ran.err) == (0, True)


def test_a_folder_gives_the_agents_sdks_databases_and_passes_over_others(cli):
    Path("home").mkdir()
    Ledger("sqlite:///home/ledger.db").close()
    Path("home/Thumbs.db").write_bytes(b"\xd0\xcf")
    with closing(sqlite3.connect("home/chats.db")) as database, database:
        database.execute("CREATE TABLE items (id, session_id, message_data, created_at)")
        item = '{"role": "user", "content": "q"}'
        database.execute("INSERT INTO items VALUES (1, 'chat', ?, NULL)", [item])
    ran = cli("import", "home", "--json")
    assert ([s["id"] for s in ran.json["sessions"]], ran.json["failed"]) == (["chat"], [])


@needs_samples
@pytest.mark.parametrize(("name", "calls"), LIVE_CALLS.items())
def test_a_real_file_has_its_live_calls_and_goes_on_with_any_provider(store, name, calls):
    session = store.session(store.import_file(SAMPLES / f"{name}.jsonl")[0].id)
    assert sum(len(message.tool_calls) for message in session.context()) == calls
    assert_resumable(store, session.id)
    for format in FORMATS:

        def send(format=format, **request):
            assert problems(format, {k: v for k, v in request.items() if k != "model"}) == []
            return REPLIES[format]

        fork = session.fork()
        fork.append(Message.user("Go on."))
        ContextGuard(window=16_000).call(fork, send, format=format, model="m")


@needs_samples
def test_the_synthetic_samples_import_and_render(store):
    for path in [*SAMPLES.glob("claude-code/synthetic-*"), *SAMPLES.glob("codex/synthetic-*")]:
        for report in store.import_file(path):
            assert_resumable(store, report.id)
