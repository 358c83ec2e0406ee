"""With no option given, a command reaches only what was meant, and says what it did not reach."""

import json
import os
import shlex
import stat
import subprocess
from pathlib import Path

import pytest
from mcp.server import MCPServer

from support.conversation import assistant, spoil, sql, user
from support.viewer import visitor
from turnledger import Ledger, ToolCall
from turnledger_infrastructure.stores.sqlite.store import SqliteStore

WRITING = [
    *("append ID x", "resolve ID --unknown", "compact ID", "fork ID", "archive ID"),
    *("remember ID x", "handoff ID", "end ID --no-writeback x", "recover ID --salvage"),
    "decide ID c --approve",
    *("export ID", "export ID --record", "export ID --html", "erase ID --yes"),
]
READING = ["show ID", "status ID", "calls ID", "diff ID --from 1", "search x --session ID"]


@pytest.fixture(autouse=True)
def usual_account(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data 100%?"))
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize("command", WRITING)
def test_what_writes_or_exports_takes_a_whole_id_and_suggests_it(cli, on_disk, command):
    on_disk.create("chat-42")
    head = on_disk.health().head
    ran = cli(*command.replace("ID", "chat").split())
    assert (ran.status, ran.out, on_disk.health().head) == (1, "", head)
    assert "Did you mean chat-42?" in ran.err


@pytest.mark.parametrize("command", WRITING + READING)
def test_an_erased_id_is_reported_and_is_the_start_of_no_other(cli, on_disk, command):
    on_disk.create("chat-4")
    on_disk.erase(session_id="chat-4")
    on_disk.create("chat-42").append(user("x"))
    ran = cli(*command.replace("ID", "chat-4").split())
    assert "chat-4 was erased" in ran.err and "chat-42" not in ran.out + ran.err
    assert (ran.status, on_disk.session("chat-42").version) == (int("erase " not in command), 2)


def test_an_erased_work_is_reported_as_erased(cli, on_disk):
    on_disk.work("plan").plan("Tidy", tasks={"T1": "Sweep"})
    on_disk.erase(work="plan")
    assert "was erased" in cli("work", "show", "plan").err
    assert visitor(on_disk).get("/works/plan").status_code == 410


@pytest.mark.parametrize("name", ["s.md", "s.html", "s.jsonl"])
def test_an_export_is_private_and_one_that_is_replaced_keeps_its_mode(cli, on_disk, name):
    on_disk.create("s")
    cli("export", "s", "-o", name)
    assert mode(name) == 0o600
    Path(name).chmod(0o640)
    assert (cli("export", "s", "-o", name, "--force").status, mode(name)) == (0, 0o640)


def staged():
    for words in (["init", "-q"], ["add", "-A"], ["ls-files", ".turnledger"]):
        ran = subprocess.run(["git", *words], check=True, capture_output=True, text=True)
    return ran.stdout.split()


@pytest.mark.parametrize("command", ["new", "migrate", "copy URL sqlite:///.turnledger/ledger.db"])
def test_a_new_default_store_is_private_and_git_passes_over_it(cli, on_disk, url, command):
    assert cli(*command.replace("URL", url).split(), store=None).status == 0
    assert (mode(".turnledger"), staged()) == (0o700, [])


def test_an_older_default_store_leaves_git_even_when_named_by_its_path(cli, tmp_path):
    store = f"sqlite:///{tmp_path}/.turnledger/ledger.db"
    Ledger(store).close()
    cli("list", store=store)
    assert staged() == []
    Path(".turnledger/.gitignore").write_text("mine")
    cli("new", store=store)
    assert Path(".turnledger/.gitignore").read_text() == "mine"


def test_a_folder_of_the_users_own_gets_no_gitignore(cli, tmp_path):
    cli("new")
    assert list(tmp_path.rglob(".gitignore")) == []


def session_end(tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": "Move billing"}]))
    event = {"hook_event_name": "SessionEnd", "transcript_path": str(tmp_path / "chat.json")}
    return json.dumps(event).encode()


def test_new_hook_settings_save_to_the_per_user_store_and_say_how_to_read_it(cli, tmp_path):
    cli("new", "earlier", store=None)
    ran = cli("hook", "config", store=None)
    [hook] = ran.json["hooks"]["SessionEnd"][0]["hooks"]
    cli(*hook["args"][3:], stdin=session_end(tmp_path), store=None)
    assert mode(tmp_path / "data 100%?" / "turnledger") == 0o700
    assert "Move billing" not in cli("list", store=None).out

    read, bring = (shlex.split(line)[1:] for line in ran.err.splitlines() if line[0] == " ")
    cli(*bring, store=None)
    listed = cli(*read, store=None).out
    assert "Move billing" in listed and "earlier" in listed


@pytest.mark.parametrize("command", ["hook", "mcp"])
@pytest.mark.parametrize("has_store", [False, True])
def test_an_agent_starts_no_store_in_a_project_and_keeps_one_that_is_there(
    cli, tmp_path, monkeypatch, command, has_store
):
    monkeypatch.setattr(MCPServer, "run", lambda server: None)
    if has_store:
        Ledger("sqlite:///.turnledger/ledger.db").close()
    assert cli(command, stdin=session_end(tmp_path), store=None).status == 0
    assert Path(".turnledger").exists() == has_store
    assert cli("list", store="per-user").status == has_store
    assert ("--store per-user" in cli("list", store=None).err) != has_store


@pytest.fixture
def tenants(on_disk):
    for name in ("acme", "b\x1b[2J\nc"):
        on_disk.for_tenant(name).create("chat", user="alice").append(user("Pay 10"))
    return on_disk


def test_verify_checks_every_tenant_in_one_walk_unless_one_is_named(
    cli, tenants, path, monkeypatch
):
    assert cli("verify").out == "Checked 4 events in 2 streams of 2 tenants: no damage.\n"
    spoil(path, "stream LIKE 'b%' AND version = 2")
    ran, as_json = cli("verify"), cli("verify", "--json")
    assert (ran.status, as_json.status, as_json.json["tenants"]) == (4, 4, tenants.tenants())
    assert ran.out.startswith("Tenant b\\x1b[2J c: Session chat is damaged at version 2")
    assert [problem["tenant"] for problem in as_json.json["problems"]] == ["b\x1b[2J\nc"]
    monkeypatch.setenv("TURNLEDGER_TENANT", "acme")
    assert cli("verify").out == "Checked 2 events in 1 stream: no damage.\n"


@pytest.mark.parametrize(
    "command",
    [
        *("--tenant acne verify", "--tenant default verify --json", "verify chat"),
        *("--tenant acne verify --save-anchor a.json", "erase chat --yes"),
        "erase --user alice --yes",
        *("erase --before 2999-01-01 --dry-run", "--tenant acne erase --work w --yes"),
    ],
)
def test_verify_and_erase_fail_on_an_empty_tenant(cli, tenants, command):
    ran = cli(*command.split())
    assert (ran.status, ran.out, Path("a.json").exists()) == (1, "", False)
    assert "holds nothing, but the store has these tenants: acme, b\\x1b[2J c." in ran.err


@pytest.mark.parametrize(
    "command",
    [
        *("list --json", "search x", "show chat", "events", "knowledge", "brief", "work list"),
        *("export --user alice", "notes pages", "append chat x", "new", "--tenant acne health"),
    ],
)
def test_any_command_on_an_empty_tenant_says_so(cli, tenants, command):
    ran = cli(*command.split())
    assert ran.err.count("holds nothing") == 1 and "holds nothing" not in ran.out


@pytest.mark.parametrize("command", ["hook", "mcp"])
def test_one_users_agent_is_not_told_the_other_tenants_names(cli, tenants, monkeypatch, command):
    monkeypatch.setattr(MCPServer, "run", lambda server: None)
    ran = cli(command, "--user", "alice", stdin=b'{"hook_event_name": "SessionStart"}')
    assert (ran.status, ran.out) == (0, "")
    assert "holds nothing" in ran.err and "acme" not in ran.err


def test_a_tenant_in_use_costs_no_listing_and_a_quiet_one_gets_no_warning(
    cli, tenants, monkeypatch
):
    tenants.create("busy").append(*[user("x")] * 40)
    assert cli("--tenant", "acme", "list").err == ""
    monkeypatch.setattr(SqliteStore, "streams", lambda store: pytest.fail("It listed them."))
    assert cli("new").status == cli("--tenant", "acme", "append", "chat", "x").status == 0


def test_an_erasure_that_matches_nothing_says_which_tenants_it_left(cli, tenants):
    tenants.create("other")
    for command in ("erase --user nobody --yes", "--tenant default erase --user alice --yes"):
        ran = cli(*command.split())
        assert ran.status == 0 and "not searched: acme" in ran.err


@pytest.mark.parametrize("name", ["alice", "carol"])
@pytest.mark.parametrize("flag", ["--yes", "--dry-run"])
def test_erasing_a_user_who_is_only_in_another_tenant_fails(cli, tenants, name, flag):
    tenants.create("stray")
    tenants.for_tenant("acme").work("plan", user="carol").note("learnings", "Hers")
    ran = cli("erase", "--user", name, flag)
    assert (ran.status, ran.out) == (1, "") and "acme" in ran.err and "--tenant" in ran.err


def test_an_anchor_of_one_tenant_says_so_and_finds_that_it_was_emptied(cli, tenants, path):
    tenants.create("mine")
    cli("--tenant", "default", "verify", "--save-anchor", "a.json")
    assert "covers only tenant default" in cli("verify", "--anchor", "a.json").err
    for table in ("events", "heads", "removed_heads"):
        sql(path, f"DELETE FROM turnledger_{table} WHERE stream LIKE 'default/%'")
    assert cli("verify", "--anchor", "a.json").status == 4


def test_a_tenant_that_has_lost_its_heads_is_damaged_and_can_be_erased(cli, tenants, path):
    tenants.create("busy").append(*[user("x")] * 40)
    sql(path, "DELETE FROM turnledger_heads WHERE stream LIKE 'acme/%'")
    assert cli("verify").status == cli("--tenant", "acme", "verify").status == 4
    assert cli("--tenant", "acme", "erase", "--user", "alice", "--yes", "--json").json["parts"]


def test_a_result_answers_one_call_and_unknown_passes_over_one_that_waits(cli, on_disk):
    session = on_disk.create("s")
    session.append(user("Pay"), assistant(tool_calls=[ToolCall(id, "pay") for id in "abc"]))
    session.request_approval("c")

    def resolved(*words):
        ran = cli("resolve", "s", *words)
        return ran.status, [call.id for call in on_disk.session("s").open_calls]

    assert resolved("--result", "Paid") == (1, ["a", "b", "c"])
    assert resolved("--unknown") == (0, ["c"])
    assert resolved("--unknown") == (3, ["c"])
    on_disk.session("s").decide("c", approved=True)
    assert resolved("--result", "Paid") == (0, [])
    assert resolved("--result", "Paid again") == (1, [])


@pytest.mark.parametrize("words", ["--unknown", "--result Paid", "c --result Paid"])
@pytest.mark.parametrize(("verdict", "left"), [("--approve", 1), ("--deny", 0)])
def test_resolving_a_waiting_call_advises_a_command_that_works(cli, on_disk, words, verdict, left):
    session = on_disk.create("s")
    session.append(user("Pay"), assistant(tool_calls=[ToolCall("c", "pay")]))
    session.request_approval("c")
    ran = cli("resolve", "s", *words.split())
    assert ran.status and "turnledger decide s c --approve" in ran.err
    assert "session.decide" not in ran.err
    assert cli("decide", "s", "c").status == 2
    assert cli("decide", "s", "c", verdict).status == 0
    states = [call.state for call in on_disk.session("s").open_calls]
    assert len(states) == left and "waiting" not in states


@pytest.mark.parametrize("option", ["--store", "--tenant", "--feature"])
@pytest.mark.parametrize("command", ["list", "work list"])
def test_a_shared_option_after_the_command_is_told_where_it_goes(cli, command, option):
    ran = cli(*command.split(), option, "x", store="memory://")
    assert ran.status == 2 and f"before the command, {command.split()[0]}." in ran.err
    unknown = cli(*command.split(), "--nothing", store="memory://")
    assert unknown.status == 2 and "No such option" in unknown.err
