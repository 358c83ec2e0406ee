import json
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.server import MCPServer

from support.conversation import assistant, spoil, turns, user
from support.encryption import keyring_variables
from turnledger import Ledger, Message, ToolCall
from turnledger.mcp_server.server import build_server

PROJECT = "/srv/shop"
READING = {
    *("search_memory", "get_briefing", "list_knowledge"),
    *("list_sessions", "read_session", "list_works", "read_work"),
}
AWKWARD = 'a\x00"\\\n😀é語'


class Connection:
    """The official client, driven from a synchronous test."""

    def __init__(self, portal, client):
        self._portal, self._client = portal, client

    def tools(self):
        return self._portal.call(self._client.list_tools).tools

    def start(self, tool, **arguments):
        return self._portal.start_task_soon(self._client.call_tool, tool, arguments)

    def call(self, tool, **arguments):
        result = self.start(tool, **arguments).result()
        assert not result.is_error, result.content
        [shown] = result.content
        assert len(shown.text.encode()) <= 24_000
        assert json.loads(shown.text) == result.structured_content
        return result.structured_content

    def refusal(self, tool, **arguments):
        result = self.start(tool, **arguments).result()
        assert result.is_error
        return result.content[0].text

    def pages(self, tool, **arguments):
        yield (page := self.call(tool, **arguments))
        while page["next_cursor"]:
            yield (page := self.call(tool, **arguments, cursor=page["next_cursor"]))

    def items(self, tool, **arguments):
        return [item for page in self.pages(tool, **arguments) for item in page["items"]]


@contextmanager
def connected(server):
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(server)) as c:
        yield Connection(portal, c)


@pytest.fixture
def ledger():
    with Ledger("memory://") as ledger:
        yield ledger


@pytest.fixture
def client(ledger):
    with connected(build_server(ledger, user="alice", project=PROJECT, read_only=False)) as c:
        yield c


@pytest.mark.long
def test_a_client_on_stdio_reaches_one_user_of_one_tenant_and_briefs_the_project(url, tmp_path):
    with Ledger(url, tenant="acme") as ledger:
        ledger.create("mine", user="alice").append(user(f"Refund order 17 {AWKWARD}\ud800"))
        ledger.create("bobs", user="bob").append(user("Refund order 18"))
        ledger.for_tenant("other").create("theirs", user="alice").append(user("Refund order 19"))
        ledger.work("bobs-plan", user="bob").plan("Secret", tasks={"T1": "Hide"})
        policy = ledger.session("bobs").remember("Parcels go by road", shared=True)
        command = ["-m", "turnledger", "--store", url, "--tenant", "acme", "mcp", "--user", "alice"]
        environment = {"HOME": str(tmp_path), "CLAUDE_PROJECT_DIR": str(tmp_path / "shop")}
        environment |= keyring_variables()
        server = StdioServerParameters(command=sys.executable, args=command, env=environment)

        with connected(server) as client:
            [hit] = client.items("search_memory", query="refund", user="bob", tenant="other")
            assert (hit["session_id"], hit["text"]) == ("mine", f"Refund order 17 {AWKWARD}\ufffd")
            assert [row["session_id"] for row in client.items("list_sessions")] == ["mine"]
            assert client.items("list_works") == []
            for id in ("bobs", "theirs"):
                for tool in ("read_session", "get_briefing", "checkpoint", "remember"):
                    assert "session_not_found" in client.refusal(tool, session_id=id, text="x")
            assert "not found" in client.refusal("read_work", work="bobs-plan")
            assert "Secret" not in client.call("get_briefing", work="bobs-plan")["text"]
            assert "is shared" in client.refusal(
                "remember", text="By rail", supersedes=[policy.id], shared=True
            )
            client.call("remember", text="Use PostgreSQL", kind="decision")
            client.call("checkpoint", in_progress=["Copy rows"])

        briefing = ledger.briefing(user="alice", labels={"cwd": str(tmp_path / "shop")})
        assert "Use PostgreSQL" in briefing and "Copy rows" in briefing
        assert [event.type for event in ledger.events(actor="mcp")] != []


def test_with_no_user_a_client_reaches_only_what_is_shared_or_has_no_owner(ledger):
    ledger.create("open").append(user("A refund is due, some day or other, to someone"))
    ledger.work("open-plan").plan("Tidy", tasks={"T1": "Sweep"})
    for number in range(3):
        session = ledger.create(f"hers-{number}", user="alice")
        session.append(user("refund PRIVATE"))
        session.remember(f"refund PRIVATE {number}")
    session.remember("A refund takes a week", shared=True)
    ledger.work("her-plan", user="alice").plan("PRIVATE", tasks={"T1": "Hide"})
    head = ledger.health().head

    with connected(build_server(ledger, project=PROJECT, read_only=False)) as client:
        hits = client.items("search_memory", query="refund", limit=1)
        assert sorted((hit["session_id"], hit["text"][:10]) for hit in hits) == [
            ("", "A refund t"),
            ("open", "A refund i"),
        ]
        assert [e["text"] for e in client.items("list_knowledge")] == ["A refund takes a week"]
        assert [s["session_id"] for s in client.call("list_sessions", limit=1)["items"]] == ["open"]
        assert [work["work"] for work in client.items("list_works")] == ["open-plan"]
        assert "PRIVATE" not in client.call("get_briefing", work="her-plan")["text"]
        for tool in ("read_session", "search_memory", "get_briefing", "checkpoint", "remember"):
            refusal = client.refusal(tool, session_id="hers-0", text="x", query="refund")
            assert "session_not_found" in refusal
        for tool in ("read_work", "plan_work", "note_work", "finish_work"):
            assert "no work" in client.refusal(tool, work="her-plan", pad="issues", text="x")
    assert ledger.health().head == head


def test_an_erased_session_or_work_is_reported_as_erased(client, ledger):
    ledger.create("chat-4", user="alice")
    ledger.work("plan", user="alice").plan("Tidy", tasks={"T1": "Sweep"})
    ledger.erase(user="alice")
    ledger.create("chat-42", user="alice")
    for tool in ("read_session", "search_memory", "get_briefing", "remember"):
        assert "was erased" in client.refusal(tool, session_id="chat-4", text="x", query="x")
    assert "was erased" in client.refusal("read_work", work="plan")


def test_read_only_has_no_tool_that_writes_and_creates_no_store(cli, url, tmp_path, monkeypatch):
    ran = cli("mcp", "--read-only")
    assert (ran.status, ran.out, list(tmp_path.iterdir())) == (1, "", [])

    def serve(server):
        with connected(server) as client:
            offered.update(tool.name for tool in client.tools())
            assert "Unknown tool" in client.refusal("remember", text="x")

    offered = set()
    Ledger(url).close()
    monkeypatch.setattr(MCPServer, "run", serve)  # A second process costs two seconds.
    assert (cli("mcp", "--read-only").status, offered) == (0, READING)


def test_the_sdk_is_imported_only_on_use_and_a_missing_one_names_the_extra(tmp_path):
    program = "import sys; sys.modules['mcp'] = None; from turnledger.cli import main; main()"
    ran = subprocess.run([sys.executable, "-c", program, "mcp"], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert ran.stderr.endswith("pip install 'turnledger[mcp]'\n") and "Traceback" not in ran.stderr


def test_every_tool_describes_itself_and_none_takes_a_tenant_or_a_user(client):
    for tool in client.tools():
        assert tool.description and tool.annotations.read_only_hint == (tool.name in READING)
        assert not {"tenant", "user", "shared"} & set(tool.input_schema["properties"])


def test_pages_of_a_session_join_up_to_the_whole_even_through_a_giant_message(client, ledger):
    giant = AWKWARD * 4000
    session = ledger.create("s", user="alice")
    session.append(*turns(15), user(giant), assistant("", tool_calls=[ToolCall("c1", "ls", "{}")]))
    session.append(Message.tool_result("c1", "a.txt"))
    session.compact(keep_turns=1)

    texts = {}
    for item in (items := client.items("read_session", session_id="s", limit=25)):
        texts[item["version"]] = texts.get(item["version"], "") + item["text"]
    assert list(texts) == [message.version for message in session.history()]
    assert texts[32] == giant
    assert "[calls ls (c1)] {}" in texts[33] and texts[34] == "[result for c1] a.txt"
    *parts, last = (item["continues"] for item in items if item["version"] == 32)
    assert parts and all(parts) and not last

    for start, end, versions in [(3, 5, [3, 4, 5]), (34, 99, [34, 35]), (99, None, [])]:
        found = client.items("read_session", session_id="s", start=start, end=end, limit=2)
        assert [item["version"] for item in found] == versions


def test_lists_are_bounded_and_give_each_item_once_however_large_the_items(client, ledger):
    big, ids = AWKWARD * 3000, [f"{number}{chr(1) * 250}" for number in range(12)]
    for id in ids:
        session = ledger.create(id, user="alice", title=big, labels={"cwd": big[:16_000]})
        session.append(user(f"parcel {chr(1) * 590}"))
        ledger.work(id, user="alice").plan(big, tasks=dict.fromkeys(ids, "Pack"))
    session.append(assistant(f"{big} needle {big}"))
    session.remember("Small")
    session.remember(big, why=big)

    assert [row["session_id"] for row in client.items("list_sessions")] == ids[::-1]
    assert [row["work"] for row in client.items("list_works")] == sorted(ids)
    hits = client.items("search_memory", query="parcel")
    assert sorted(hit["session_id"] for hit in hits) == sorted(ids)
    [hit] = client.items("search_memory", query="needle")
    assert "needle" in hit["text"] and not hit["whole"]
    known = "".join(item["text"] for item in client.items("list_knowledge"))
    assert known == f"{big}\nWhy: {big}Small"
    briefing = client.pages("get_briefing", this_project=False, budget=8000)
    assert "".join(page["text"] for page in briefing) == ledger.briefing(user="alice", budget=8000)

    first = client.call("read_work", work=ids[0], full=True)
    client.call("note_work", work=ids[0], pad="issues", text="Late")
    stale = client.refusal("read_work", work=ids[0], full=True, cursor=first["next_cursor"])
    assert "has changed" in stale


def test_writes_with_no_session_share_one_that_is_made_only_when_needed(client, ledger):
    assert client.call("get_briefing")["text"] == "" and ledger.sessions() == []
    for call in [client.start("remember", text=f"Fact {number}") for number in range(4)]:
        assert not call.result().is_error
    [own] = ledger.sessions()
    assert (own.user, own.labels) == ("alice", {"cwd": PROJECT})
    assert client.call("checkpoint", goal="Ship it")["session_id"] == own.id

    ledger.session(own.id).archive()
    second = client.call("remember", text="After archiving")["session_id"]
    ledger.erase(session_id=second)
    client.call("remember", text="After erasure")
    briefing = client.call("get_briefing")["text"]
    assert all(text in briefing for text in ("Fact 3", "Ship it", "After erasure"))


def test_a_conflict_is_reported_and_can_be_settled(client):
    old = client.call("remember", text="Use MySQL", key="database")["id"]
    assert client.call("remember", text="Use SQLite", key="database")["conflicts"] == [old]
    client.call("remember", text="Use SQLite", key="database", supersedes=[old])
    assert [item["text"] for item in client.items("list_knowledge")] == ["Use SQLite"]


def test_a_work_goes_from_plan_to_finish_and_a_broken_rule_comes_back_with_advice(client, ledger):
    tasks = [
        {"id": "T1", "text": "Find routes"},
        {"id": "T2", "text": "Add", "dependencies": ["T1"]},
    ]
    planned = client.call("plan_work", work="w", goal="Limit", tasks=tasks, reviewers=["F1"])
    assert planned["ready"] == ["T1"]
    early = client.refusal("advance_task", work="w", task="T2", action="start")
    assert "T1" in early and "work_rule_broken" in early

    client.call("plan_work", work="w", tasks=[{"id": "T3", "text": "Tune"}], reason="Too slow")
    for action in ("block", "unblock", "start", "release", "cancel"):
        client.call("advance_task", work="w", task="T3", action=action, reason="Not needed")
    for task in ("T1", "T2"):
        assert task in client.call("read_work", work="w")["text"]
        for action in ("start", "start", "complete"):
            step = {"action": action, "evidence": "Tests pass", "retry_key": task + action}
            seen = client.call("advance_task", work="w", task=task, **step)
    client.call("review_work", work="w", reviewer="F1", approved=True, as_of=seen["version"])
    assert client.call("finish_work", work="w")["status"] == "finished"
    assert ledger.work("w").state.user == "alice"


def test_a_client_cannot_approve_or_release_what_it_has_not_read(client, ledger):
    work = ledger.work("w", user="alice")
    work.plan("Pay", tasks={"T1": "Pay the supplier"}, reviewers=["F1"])
    work.start("T1", agent="dead")
    client.call("read_work", work="w")
    work.release("T1"), work.start("T1", agent="alive")
    assert "read_work" in client.refusal("advance_task", work="w", task="T1", action="release")
    work.complete("T1", evidence="Paid")
    verdict = {"work": "w", "reviewer": "F1", "approved": True}
    assert "read_work" in client.refusal("review_work", **verdict)
    client.call("read_work", work="w"), client.call("review_work", **verdict)

    ledger.erase(work="w")
    assert "erased" in client.refusal("read_work", work="w")
    assert client.call("plan_work", work="w", goal="Anew", tasks=[{"id": "T", "text": "Do"}])


def test_bad_arguments_are_explained_and_write_nothing(client, ledger):
    twice = [{"id": "T1", "text": "A"}, {"id": "T1", "text": "B"}]
    for tool, arguments, advice in [
        ("search_memory", {"query": "x", "limit": 10**6}, "less than or equal to 100"),
        ("search_memory", {"query": "x", "since": "yesterday"}, "such as 2026"),
        ("read_session", {"session_id": "s", "cursor": "9" * 99}, "not a cursor"),
        ("list_sessions", {"cursor": "junk"}, "not a cursor"),
        ("remember", {"text": "x" * 4001}, "at most 4000"),
        ("note_work", {"work": "typo", "pad": "issues", "text": "x"}, "list_works"),
        ("plan_work", {"work": "w", "goal": "Go", "tasks": twice}, "same id"),
    ]:
        assert advice in client.refusal(tool, **arguments)
    assert ledger.events() == []


def test_advice_names_tools_and_not_python_calls_or_commands(client, ledger):
    ledger.create("old", user="alice").archive()
    tasks = [{"id": id, "text": "Do"} for id in ("taken", "blocked", "free")]
    tasks.append({"id": "later", "text": "Do", "dependencies": ["free"]})
    client.call("plan_work", work="w", goal="Go", tasks=tasks)
    client.call("advance_task", work="w", task="taken", action="start", agent="another")
    client.call("advance_task", work="w", task="blocked", action="block", reason="Why")
    steps = [(id, "start") for id in ("taken", "blocked", "later", "typo")] + [("free", "complete")]
    for tool, arguments in [
        ("read_session", {"session_id": "typo"}),
        ("list_sessions", {"cursor": "x"}),
        ("search_memory", {"query": "x", "role": "tool"}),
        ("remember", {"text": "x", "session_id": "old"}),
        ("remember", {"text": "x", "supersedes": ["typo"]}),
        ("plan_work", {"work": "w", "goal": "Again", "tasks": tasks}),
        ("review_work", {"work": "w", "reviewer": "typo", "approved": True}),
        *(("advance_task", {"work": "w", "task": id, "action": step}) for id, step in steps),
    ]:
        assert not re.search(r"\w\(|`", client.refusal(tool, **arguments))


@pytest.mark.parametrize(("reader", "named"), [("alice", ["hers"]), (None, ["open"])])
def test_search_names_the_damaged_sessions_that_its_reader_may_see(on_disk, path, reader, named):
    for id, owner in (("hers", "alice"), ("his", "bob"), ("open", None)):
        on_disk.create(id, user=owner).append(user("The parcel is late"))
    spoil(path, "version = 2")
    on_disk.verify()
    with connected(build_server(on_disk, user=reader, project=None, read_only=True)) as client:
        found = client.call("search_memory", query="parcel")
    assert (found["items"], found["damaged"]) == ([], named)
