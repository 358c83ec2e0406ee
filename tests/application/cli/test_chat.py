import json
import os
import pty
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from support import warm
from support.conversation import assistant, user
from support.encryption import keyring_variables
from support.guarding import chat, prose
from support.provider_server import Call, Events, Failure, ProviderServer, Said, reply_events
from support.strict_provider import StrictProvider
from turnledger import Message, SessionBusy, ToolCall

FORMATS = ["openai-chat", "anthropic", "openai-responses"]
SEARCH, FETCH = "search_memory", "fetch_message"


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in os.environ.keys() - keyring_variables():
        if re.match(r"(?i)OPENAI_|ANTHROPIC_|TURNLEDGER_|FORCE_COLOR|.*_proxy$", name):
            monkeypatch.delenv(name)


@pytest.fixture
def server():
    with ProviderServer() as server:
        yield server


@pytest.fixture
def ledger(on_disk):
    return on_disk


@pytest.fixture
def no_backoff(monkeypatch):
    """The SDKs still retry, but without waiting."""
    monkeypatch.setattr("time.sleep", lambda seconds: None)


@pytest.fixture
def talk(cli, server):
    def run(*lines, id="s", **options):
        options = {"model": "m", "base_url": f"{server.url}/v1", **options}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        typed = "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
        return cli("chat", *([id] if id else []), *flags, stdin=typed)

    return run


def said(ledger, id="s"):
    return [(message.role, message.text) for message in ledger.replay(id).history()]


def results(ledger, id="s"):
    return [message.result for message in ledger.replay(id).history() if message.result]


def calling(name, **arguments):
    return Said(calls=[Call("c1", name, arguments)])


def stalled(format, until):
    """A stream that stops after the word "Once"."""
    for event in reply_events(format, "Once upon a time"):
        yield event
        if '"Once "' in json.dumps(event):
            until.wait()


@contextmanager
def at_a_terminal(command):
    """Gives the process, and a function that types a line. Its output goes to pipes."""
    keyboard, stdin = pty.openpty()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with warm.Popen(command, imported=warm.SDKS, stdin=stdin, **pipes) as process:
        # A read that would hang ends with the process instead.
        watchdog = threading.Timer(60, process.kill)
        watchdog.start()
        try:
            yield process, lambda line: os.write(keyboard, f"{line}\n".encode())
        finally:
            watchdog.cancel()
            process.kill()
            os.close(keyboard)
            os.close(stdin)


@pytest.mark.long
@pytest.mark.parametrize("format", ["openai-chat", "anthropic"])
def test_ctrl_c_returns_to_the_prompt_and_a_killed_chat_resumes(server, url, ledger, format):
    command = [sys.executable, "-m", "turnledger", "--store", url, "chat", "s", "--model", "m"]
    command += ["--format", format, "--base-url", f"{server.url}/v1"]
    over = threading.Event()
    server.queue(Events(stalled(format, over)), Events(stalled(format, over)), "The end.", "Bye.")
    with at_a_terminal(command) as (process, type_line):
        type_line("A story")
        assert process.stdout.read(5) == b"Once "
        process.send_signal(signal.SIGINT)
        type_line("A short one")
        assert process.stdout.read(6) == b"\nOnce "
        process.send_signal(signal.SIGKILL)
        assert b"Stopped.\nYour message is saved: type /retry" in process.stderr.read()
    over.set()

    resumed = warm.run(
        command, imported=warm.SDKS, input="Thanks\n", capture_output=True, text=True
    )
    assert (resumed.returncode, resumed.stdout) == (0, "The end.\nBye.\n")
    texts = [text for _, text in said(ledger)]
    assert texts == ["A story", "A short one", "The end.", "Thanks", "Bye."]
    outcomes = [call.outcome for call in ledger.calls("s")]
    assert outcomes == ["abandoned", "unknown", "replied", "replied"]


@pytest.mark.long
@pytest.mark.parametrize("format", FORMATS)
def test_a_chat_with_tools_outlives_its_window_and_replays(talk, server, ledger, format):
    def script(request):
        if request.get("tool_choice"):
            return "Found."
        return Said(calls=[Call(f"c{len(provider.requests)}", SEARCH, {"query": "parcel"})])

    provider = StrictProvider(format, window=2000, script=script)
    server.handler = lambda f, r: provider.handle(f, r) if r.get("stream") else "The gist."
    ran = talk(*(prose(200, n) for n in range(6)), format=format, window=2000, tool_rounds=1)
    assert (ran.status, ran.out, provider.violations) == (0, "Found.\n" * 6, [])
    assert "Compacting" in ran.err
    assert len(re.findall(r"(?m)^\[#+\.*\] \d+% of 2,000 tokens", ran.err)) == 6
    assert ("summary", "The gist.") in said(ledger)
    assert [
        ledger.request("s", c.number) for c in ledger.calls("s") if c.number
    ] == provider.requests


def test_a_new_session_says_how_to_resume_it(talk, cli, server, ledger):
    server.queue("Hi.", "Again.")
    started = talk("Hello", id=None, user="alice", system="Be brief.")
    command = shlex.split(re.search(r"(?m)^  turnledger (.*)", started.err)[1])
    assert cli(*command, store=None, stdin=b"More").out == "Again.\n"
    assert [(info.user, info.messages) for info in ledger.sessions()] == [("alice", 4)]
    assert server.requests[1]["messages"][0] == {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize("shape", ["http://me:hunter2@{}/v1", "http://{}/v1?key=hunter2"])
@pytest.mark.parametrize("joint", ["=", " "])
def test_the_command_to_resume_repeats_no_password(cli, server, shape, joint):
    url = shape.format(server.url.removeprefix("http://"))
    ran = cli("chat", "--model", "m", *f"--base-url{joint}{url}".split())
    assert f"--model m --base-url{joint}URL " in ran.err and "hunter2" not in ran.err


def test_the_command_to_resume_repeats_no_url_of_a_database(cli, server, postgres_url):
    options = ["--model", "m", "--base-url", server.url]
    ran = cli("--views", postgres_url, "chat", *options, store=postgres_url)
    assert f"turnledger --store URL --views URL chat {shlex.join(options)} " in ran.err


@pytest.mark.parametrize(("format", "sdk"), [("openai-chat", "OPENAI"), ("anthropic", "ANTHROPIC")])
def test_settings_come_from_the_environment(cli, server, monkeypatch, format, sdk):
    ours = {"MODEL": "small", "FORMAT": format, "MAX_TOKENS": "77", "TOOL_ROUNDS": "0"}
    for name, value in ours.items():
        monkeypatch.setenv(f"TURNLEDGER_CHAT_{name}", value)
    monkeypatch.setenv(f"{sdk}_BASE_URL", f"{server.url}/v1")
    server.queue("Hi.")
    assert cli("chat", stdin=b"Hello").out == "Hi.\n"
    [request] = server.requests
    assert (request["model"], request["max_tokens"], "tools" in request) == ("small", 77, False)


def test_commands_are_not_sent_to_the_model(talk, server, ledger):
    ledger.create("s").append(*chat(3))
    server.queue("The gist.", "A file.")
    ran = talk(
        "/help", "/nope", "", "/retry", "/compact", "/etc/hosts is \udcff?", "/quit", "Unread"
    )
    assert (ran.status, ran.out) == (0, "A file.\n")
    assert all(words in ran.err for words in ("/quit ", "not a command", "No message", "Compacted"))
    assert said(ledger)[6:] == [
        ("summary", "The gist."),
        ("user", "/etc/hosts is \ufffd?"),
        ("assistant", "A file."),
    ]


def test_no_text_from_the_endpoint_acts_on_the_terminal(talk, server):
    # The server sends five characters at a time, which splits each of these.
    text = "1234\x1b[2J5\r\n678\ud83d\ude00[bold]\x9b\u202e\r"
    server.queue(Said(text, calls=[Call("c1", "\x1b[2J[/x]")]), Failure(400, "\x1b[2J[/y]"))
    ran = talk("Hello")
    assert ran.out == "1234\\x1b[2J5\n678😀[bold]\\x9b\\u202e\\r\n"
    assert "\\x1b[2J[/x]" in ran.err
    assert "\\x1b[2J[/y]" in ran.err


@pytest.mark.parametrize(("owner", "found"), [("alice", {"s", "mine"}), (None, {"s"})])
def test_the_tools_reach_only_the_users_own_sessions(talk, server, ledger, owner, found):
    owners = {"s": owner, "mine": "alice", "theirs": "bob", "nobodys": None}
    for id, name in owners.items():
        ledger.create(id, user=name).append(user(f"The code of {id}"), assistant("Noted."))
    fetches = [Call(id, FETCH, {"session_id": id, "version": 2}) for id in owners]
    server.queue(Said(calls=[Call("c", SEARCH, {"query": "code"}), *fetches]), "Done.")
    assert talk("Which code?").status == 0
    searched, *fetched = results(ledger)
    assert sorted(re.findall(r'session_id="(\w+)"', searched.text)) == sorted(found)
    assert {r.call_id for r in fetched if f"code of {r.call_id}" in r.text} == found
    assert {r.call_id for r in fetched if not r.is_error} == found


def test_another_users_session_cannot_be_resumed(talk, server, ledger):
    ledger.create("s", user="bob")
    ran = talk("Hello", user="alice")
    assert (ran.status, server.requests, said(ledger)) == (1, [], [])


def test_a_clipped_result_is_read_whole_in_pages_that_are_not_clipped(talk, server, ledger):
    whole = prose(2500)
    first = ledger.create("first")
    first.append(user("Read it"), Message.assistant(tool_calls=[ToolCall("c0", "read")]))
    first.append(Message.tool_result("c0", whole))
    first.fork("s")
    pages = []

    def script(request):
        last = request["messages"][-1]["content"]
        if clip := re.search(rf'call {FETCH} with session_id="first", version=(\d+)', last):
            return calling(FETCH, session_id="first", version=int(clip[1]))
        page, _, footer = last.rpartition("\n")
        pages.append(page)
        more = re.search(r"offset=(\d+)", footer)
        return (
            calling(FETCH, session_id="first", version=4, offset=int(more[1])) if more else "Read."
        )

    provider = StrictProvider("openai-chat", window=2500, script=script)
    server.handler = lambda f, r: provider.handle(f, r) if r.get("stream") else "The gist."
    assert talk(window=2500, tool_rounds=30).out == "Read.\n"
    assert "".join(pages) == whole


def test_a_bad_tool_call_is_started_and_answered_as_an_error(talk, server, ledger):
    mistakes = [
        ("delete", {}, "no such tool"),
        (SEARCH, "[1]", "Bad arguments"),
        (SEARCH, "{query", "Invalid JSON"),
        (SEARCH, {"query": "x", "user": "bob"}, "user: Extra"),
        (FETCH, {"session_id": "s"}, "version: Field required"),
        (FETCH, {"session_id": "s", "version": 1}, "not a message"),
        (FETCH, {"session_id": "s", "version": 10**30}, "version"),
        (FETCH, {"session_id": "s", "version": 2, "offset": 6}, "only 5 characters"),
    ]
    server.queue(Said(calls=[Call(f"c{n}", *m[:2]) for n, m in enumerate(mistakes)]), "Sorry.")
    assert talk("Hello").out == "Sorry.\n"
    for result, (*_, words) in zip(results(ledger), mistakes, strict=True):
        assert result.is_error
        assert words in result.text
    types = [event.type for event in ledger.events(session_id="s")]
    assert " ".join(types).count("call_started appended") == len(mistakes)


def test_a_model_that_never_stops_calling_tools_is_stopped(talk, server, ledger):
    server.handler = lambda *_: calling(SEARCH, query="x")
    ran = talk("Hello", tool_rounds=2)
    assert (ran.status, "after 2 rounds" in ran.err) == (1, True)
    assert [request.get("tool_choice") for request in server.requests] == [None, None, "none"]
    assert ledger.resume("s").interrupted


def test_its_own_open_calls_are_recorded_as_unknown_and_not_rerun(talk, server, ledger):
    session = ledger.create("s")
    calls = [ToolCall(id, SEARCH, '{"query":"x"}') for id in ("c1", "c2")]
    session.append(user("Look"), Message.assistant(tool_calls=calls))
    session.start_call("c1")
    server.queue("I was interrupted.")
    assert talk().out == "I was interrupted.\n"
    assert [result.outcome for result in results(ledger)] == ["unknown", "unknown"]


@pytest.mark.parametrize(("name", "waits"), [("refund", False), (SEARCH, True)])
def test_any_other_open_call_holds_the_session_untouched(talk, server, ledger, name, waits):
    session = ledger.create("s")
    calls = [ToolCall("c1", SEARCH), ToolCall("c2", name)]
    session.append(user("Go"), Message.assistant(tool_calls=calls))
    if waits:
        session.request_approval("c2")
    ran = talk("Hello")
    assert (ran.status, server.requests, ledger.replay("s").version) == (3, [], session.version)
    assert ran.err.startswith("Session s is held")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda _: Failure(401, {"error": {"message": "Bad key."}}), "401: Bad key. Check"),
        (lambda _: Failure(429, {"error": {"message": "Slow down."}}), "429: Slow down. Wait"),
        (lambda format: Events(reply_events(format, "Hello")[:2], broken=True), "failed"),
        (lambda format: Events(reply_events(format, "Hello")[:2]), "ended before"),
        (lambda _: Said(stop="length"), "empty. Raise --max-tokens"),
    ],
    ids=["auth", "rate", "broken", "early", "empty"],
)
def test_a_failure_gives_one_message_and_loses_nothing(
    talk, server, ledger, no_backoff, format, answer, words
):
    server.handler = lambda *_: answer(format)
    ran = talk("Hello", "Unread", format=format)
    *_, failure, way_out = ran.err.splitlines()
    assert (ran.status, way_out) == (1, "Your message is saved: resume s for its reply.")
    assert words in failure
    server.queue("Hi.")
    assert talk(format=format).status == 0
    assert said(ledger) == [("user", "Hello"), ("assistant", "Hi.")]


@pytest.mark.parametrize("format", ["openai-chat", "anthropic"])
def test_a_refused_connection_names_the_address_without_its_password(talk, no_backoff, format):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        ran = talk("Hello", format=format, base_url=f"http://me:secret@{address}")
    assert ran.status == 1
    assert f"The connection to http://{address} failed" in ran.err


def test_a_failed_compaction_changes_nothing(talk, server, ledger):
    ledger.create("s").append(*chat(3))
    server.queue(Failure(401, "No."))
    ran = talk("/compact")
    assert (ran.status, "401: No." in ran.err, len(ledger.resume("s").context())) == (1, True, 6)


def test_a_message_that_cannot_fit_does_not_end_the_session(talk, server):
    server.handler = lambda *_: "Yes."
    ran = talk(prose(3000), window=2000)
    assert (ran.status, server.requests) == (1, [])
    assert "the user message at version 2" in ran.err
    ran = talk("Still there?", window=2000)
    assert (ran.status, ran.out) == (0, "Yes.\n")


def test_no_other_writer_gets_in_while_the_model_answers(talk, server, ledger):
    def interfere(*_):
        with pytest.raises(SessionBusy):
            ledger.resume("s").append(assistant("First."))
        return "Second."

    server.handler = interfere
    assert (talk("Hello").status, said(ledger)[-1]) == (0, ("assistant", "Second."))


@pytest.mark.parametrize("format", FORMATS)
def test_a_reply_that_ran_out_of_tokens_says_so(talk, server, format):
    server.queue(Said("Once upon", stop="length"))
    ran = talk("Hello", format=format)
    assert (ran.status, ran.out, "cut off" in ran.err) == (0, "Once upon\n", True)


@pytest.mark.parametrize(("format", "sdk"), [("openai-chat", "openai"), ("anthropic", "anthropic")])
def test_what_is_missing_is_named_before_anything_is_written(talk, monkeypatch, path, format, sdk):
    # With no SDK, nothing can be sent even where the base URL is left out.
    monkeypatch.setitem(sys.modules, sdk, None)
    key = f"{sdk.upper()}_API_KEY"
    assert f"pip install 'turnledger[{sdk}]'" in talk(format=format).err
    assert f"Set {key}" in talk(format=format, base_url="").err
    assert "The base URL must" in talk(format=format, base_url="127.0.0.1:80").err
    monkeypatch.setenv(key, "sk-se\ncret")
    ran = talk(format=format)
    assert (ran.status, ran.err.startswith(key), "cret" in ran.err) == (1, True, False)
    assert not path.exists()


@pytest.mark.parametrize(("id", "told"), [("chat", "Did you mean chat-42?"), ("chat-4", "erased")])
def test_the_start_of_an_id_never_resumes_that_session(talk, ledger, id, told):
    ledger.create("chat-4")
    ledger.erase(session_id="chat-4")
    ledger.create("chat-42")
    ran = talk(id=id)
    assert told in ran.err and f"Started session {id}." in ran.err
