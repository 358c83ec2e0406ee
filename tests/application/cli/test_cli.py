import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from rich.cells import cell_len

from support import warm
from support.conversation import (
    assistant,
    sql,
    turns,
    user,
)
from turnledger import ToolCall

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e[bold red]x[/nope]\r"


@pytest.fixture
def ledger(on_disk):
    session = on_disk.create("chat-42", user="alice")
    session.append(user("Refund order 17"), assistant("Done."), *turns(2))
    return on_disk


@pytest.mark.parametrize(
    "command",
    [
        "list",
        "search x",
        "show s",
        "status s",
        "health",
        "export s",
        "events",
        "diff a b",
        "verify",
        "rebuild",
    ],
)
def test_a_command_that_only_reads_never_creates_a_store(cli, tmp_path, command):
    ran = cli(*command.split(), store=None)
    assert (ran.status, ran.out, list(tmp_path.iterdir())) == (1, "", [])
    assert "no store at" in ran.err


def test_a_session_can_be_driven_from_the_command_line(cli):
    assert cli("new", "s", "--user", "alice", "--label", "env=prod").out == "s\n"
    cli("append", "s", "today is Monday", "--role", "context")
    assert cli("append", "s", "-", "--key", "k", stdin="héllo".encode()).out == "4\n"
    assert cli("append", "s", "héllo", "--key", "k").out == "4\n"
    call = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
    cli(
        "append",
        "s",
        json.dumps({"role": "assistant", "tool_calls": [call]}),
        "--format",
        "openai-chat",
    )

    held = cli("status", "s", "--json")
    assert (held.status, held.json["open_calls"][0]["name"]) == (3, "refund")
    assert "turnledger resolve s c1 --result TEXT" in held.err
    assert cli("append", "s", "hello?").status == 3
    assert cli("resolve", "s", "c1", "--result", "paid").status == 0
    cli("append", "s", "ok", "--role", "assistant")
    assert cli("fork", "s", "retry", "--at", "4").out == "retry\n"
    assert cli("compact", "s", "--keep-turns", "0", "--summary", "short").out == "8\n"
    cli("archive", "s")

    assert [m["text"] for m in cli("show", "s", "--json").json] == ["short"]
    assert len(cli("show", "s", "--all", "--json").json) == 6
    listed = cli("list", "--json", "--label", "env=prod").json
    assert [(s["id"], s["status"]) for s in listed] == [("s", "archived"), ("retry", "interrupted")]
    assert cli("append", "s", "more").status == 1


def test_json_outputs_have_the_promised_keys(cli, ledger):
    [listed], [hit] = cli("list", "--json").json, cli("search", "refund", "--json").json
    assert listed.keys() >= {"id", "title", "status", "user", "messages", "updated_at"}
    assert hit.items() >= {"session_id": "chat-42", "version": 2, "text": "Refund order 17"}.items()
    assert hit["score"] > 0
    assert cli("verify", "--json").json.items() >= {"ok": True, "problems": [], "events": 7}.items()
    assert [e["version"] for e in cli("events", "chat", "--json").json] == list(range(1, 8))
    added = cli("diff", "chat", "--from", "5", "--json").json["added"]
    assert [message["text"] for message in added] == ["q1", "a1"]
    assert [view["lag"] for view in cli("rebuild", "--json").json] == [0] * 6


def test_a_time_printed_by_events_names_that_moment(cli):
    cli("new", "s")
    for text in "abc":
        cli("append", "s", text)
    time = cli("events", "s").out.splitlines()[3].split()[2]
    assert [m["text"] for m in cli("show", "s", "--at", time, "--json").json] == ["a", "b"]


def test_a_prefix_must_be_unique_unless_it_is_itself_an_id(cli, ledger):
    assert "Refund order 17" in cli("show", "ch").out
    ledger.create("chat").append(user("the short one"))
    assert "the short one" in cli("show", "chat").out
    ran = cli("show", "ch")
    assert (ran.status, ran.err) == (1, "ch could be chat, chat-42. Type more of the id.\n")


def test_the_store_and_tenant_come_from_the_environment(cli, ledger, url, monkeypatch):
    ledger.for_tenant("acme").create("theirs")
    monkeypatch.setenv("TURNLEDGER_STORE", url)
    monkeypatch.setenv("TURNLEDGER_TENANT", "acme")
    assert [s["id"] for s in cli("list", "--json", store=None).json] == ["theirs"]


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("show nobody", 1, "no session nobody"),
        ("show chat --at 99", 1, "versions 1 to 7"),
        ("show chat --at noon", 1, "must be a time"),
        ("show chat --format gemini", 1, "no format 'gemini'"),
        ("new chat-42", 1, "already exists"),
        ("append chat-42 { --format anthropic", 1, "must be JSON"),
        ("export chat-42 -o no/such/folder.md", 1, "No such file"),
        ("export chat-42 -o ledger.db", 1, "--force"),
        ("list --status busy", 1, "no status 'busy'"),
        ("resolve chat", 2, "--unknown"),
        ("diff chat", 2, "--from"),
        ("show chat --all --format anthropic", 2, "--all"),
    ],
)
def test_a_failure_is_one_message_on_stderr(cli, ledger, command, status, message):
    ran = cli(*command.split())
    assert (ran.status, ran.out) == (status, "")
    assert message in ran.err


def test_damage_exits_with_4(cli, ledger, path):
    sql(path, "DELETE FROM turnledger_events WHERE version = 3")
    for command in ("verify", "verify chat", "show chat", "show chat-42 --all", "export chat-42"):
        ran = cli(*command.split())
        assert (ran.status, "version 3" in ran.out + ran.err) == (4, True)
    assert "Warning" in cli("events").err


def test_views_that_disagree_with_the_log_are_a_warning(cli, ledger, path):
    ledger.rebuild()
    sql(f"{path}.views", "UPDATE turnledger_view_runner_v1_tenants SET position = 99")
    ran = cli("list")
    assert (ran.status, "chat-42" in ran.out) == (0, True)
    assert ran.err.startswith("Warning: The views had read an event at position 99")


def test_stored_text_never_reaches_the_terminal_as_escapes_or_markup(cli, on_disk):
    session = on_disk.acting_as(HOSTILE).create(HOSTILE, user=HOSTILE, labels={HOSTILE: HOSTILE})
    call = ToolCall(HOSTILE, HOSTILE, HOSTILE)
    session.append(user(f"find {HOSTILE}", name=HOSTILE), assistant(HOSTILE, tool_calls=[call]))
    commands = [["list"], ["search", "find"], ["events"], ["diff", HOSTILE, "--from", "1"]]
    commands += [[name, HOSTILE] for name in ("show", "status", "export")]
    for command in [*commands, ["show", HOSTILE, "--all"]]:
        for extra in ([], ["--json"]):
            ran = cli(*command, *extra)
            assert "[bold red]x[/nope]" in ran.out
            assert not re.search("[\x07\x1b\x9b\u202e\r]", ran.out + ran.err)


def test_only_the_last_column_gives_way_to_a_narrow_terminal(cli, on_disk, monkeypatch):
    on_disk.create("注文-" + "x" * 30, title="A title that is too long for the terminal")
    piped = cli("list").out.splitlines()
    assert cell_len(piped[0].partition("STATUS")[0]) == cell_len(piped[1].partition("active")[0])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")
    shown = re.sub(r"\x1b\[[0-9;]*m", "", cli("list").out).splitlines()
    assert shown == [piped[0], piped[1].partition("A title")[0] + "A title tha…"]


def test_a_reader_that_stops_early_causes_no_traceback(ledger, url):
    ledger.resume("chat-42").append(*[user("x" * 10_000)] * 100)
    command = [sys.executable, "-m", "turnledger", "--store", url, "show", "chat-42"]
    with warm.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as shown:
        shown.stdout.close()
        assert shown.stderr.read() == b""


@pytest.mark.long
def test_the_demo_repeats_and_every_command_that_it_suggests_works(cli):
    assert cli("demo", store=None).status == 0
    ran = cli("demo", store=None)
    assert ran.status == 0
    for shown in ("exit status -9", "demo-2 is held", "made 1 payment", "0 problems"):
        assert shown in ran.out
    assert re.findall(r"\? (Yes|No)\.", ran.out) == ["No", "Yes", "Yes"]
    assert "the same 8 model calls, and nothing diverged" in ran.out
    assert "demo-2-inquiry diverged at model call 1" in ran.out
    assert "finds version 4: I'm sorry. The label says batch KX-4471" in ran.out
    suggested = [shlex.split(line)[1:] for line in ran.out.partition("Try:\n")[2].splitlines()]
    assert [cli(*command, store=None).status for command in suggested] == [0] * 7
    assert Path(".turnledger/ledger.db").exists()
