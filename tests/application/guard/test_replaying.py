"""Every attempt can be built again, exactly."""

import dataclasses
import hashlib
import json
import sys
from contextlib import suppress

import anthropic
import msgspec
import openai
import pydantic
import pytest

from support import warm
from support.conversation import FORMATS, calls, context, result, system, user
from support.guarding import Scripted, ask, chat, image, outcomes, prose, replays
from support.provider_server import Call, Said
from support.strict_provider import StrictProvider
from turnledger import (
    Conflict,
    ContextGuard,
    Erased,
    InvalidArgument,
    Ledger,
    Message,
    NewerFormat,
    ReplayMismatch,
    SessionNotFound,
    Text,
)
from turnledger_infrastructure import formats
from turnledger_infrastructure.formats import arrangement

guard = ContextGuard(window=3000)
TOOLS = [{"name": "refund", "description": prose(100), "input_schema": {"type": "object"}}]


class Verdict(pydantic.BaseModel):
    approved: bool


@dataclasses.dataclass
class Plain:
    approved: bool


def converse(session, provider, turns, **params):
    for turn in range(turns):
        session.append(user(f"q{turn} {prose(150, turn)}"))
        ask(guard, session, provider, **params)


@pytest.mark.every_store
def test_every_attempt_replays_after_compactions_in_a_copy_and_in_a_fork(ledger):
    session, provider = ledger.create("s"), StrictProvider("anthropic", 3000)
    converse(session, provider, 30, tools=TOOLS)
    converse(session.fork("f"), provider, 1, tools=TOOLS)
    assert ledger.info("s").compactions > 1
    with Ledger("memory://") as copy:
        ledger.copy_to(copy)
        assert replays(copy, "f") == provider.requests
    assert replays(ledger) == provider.requests[:-1]
    for number in (0, 31):
        with pytest.raises(InvalidArgument, match=r"from 1 up|attempts are 1 to 30"):
            ledger.request("s", number)
    for other in (ledger.for_tenant("other"), ledger.for_user("other")):
        with pytest.raises(SessionNotFound):
            other.request("s", 1)
        with pytest.raises(SessionNotFound):
            other.calls("s")


def test_tools_and_instructions_are_stored_only_when_they_change(memory, session):
    send = Scripted()
    for instructions in "aaabb":
        converse(session, send, 1, tools=TOOLS, system=instructions)
        session = memory.resume("s")
    stored = memory.events(type="turnledger.parameter_stored")
    assert [event.data.name for event in stored] == ["tools", "system", "system"]
    assert replays(memory) == send.requests


def test_transport_options_and_credentials_are_passed_on_and_never_stored(memory, session):
    server = {"type": "url", "name": "n", "authorization_token": "SECRET"}
    transport = {"timeout": openai.Timeout(5), "extra_headers": {"x-key": "SECRET"}}
    transport |= {"temperature": anthropic.omit, "top_p": openai.NOT_GIVEN, "api_key": "SECRET"}
    send = Scripted()
    converse(session, send, 1, mcp_servers=[server], system=anthropic.omit, **transport)
    assert send.requests[0].items() >= (transport | {"mcp_servers": [server]}).items()
    assert set(memory.request("s", 1)) == {"messages", "model", "max_tokens", "mcp_servers"}
    assert b"SECRET" not in b"".join(memory.export(session_id="s"))


@pytest.mark.parametrize("cls", [Verdict, Plain])
def test_a_class_is_sent_as_itself_and_recorded_as_its_schema(memory, session, cls):
    send = Scripted()
    converse(session, send, 1, output_format=cls)
    assert send.requests[0]["output_format"] is cls
    assert memory.request("s", 1)["output_format"] == pydantic.TypeAdapter(cls).json_schema()


def test_an_iterator_outlasts_a_retry_and_a_send_that_changes_its_arguments(memory, session):
    session.append(*chat(30), user("Go on"))
    provider = StrictProvider("anthropic", 3000)

    def send(**request):
        try:
            return provider(**request)
        finally:
            request["tools"].clear(), request["messages"].clear()

    ContextGuard(100_000).call(session, send, format="anthropic", tools=iter(TOOLS))
    assert [request["tools"] for request in provider.requests] == [TOOLS, TOOLS]
    assert replays(memory) == provider.requests


def test_only_the_calls_that_sent_erased_content_are_lost(ledger):
    session, send = ledger.create("s"), Scripted()
    converse(session, send, 3, system="Rules.")
    second = next(m for m in session.context() if m.text.startswith("q1"))
    ledger.erase(session_id="s", versions=[second.version])
    converse(session, send, 1, system="Rules.")
    assert [ledger.request("s", n) for n in (1, 4)] == [send.requests[0], send.requests[3]]
    for number in (2, 3):
        with pytest.raises(Erased, match=f"Attempt {number} of session s"):
            ledger.request("s", number)

    (stored,) = ledger.events(type="turnledger.parameter_stored")
    ledger.erase(session_id="s", versions=[stored.version])
    with pytest.raises(Erased):
        ledger.request("s", 1)
    converse(session, send, 1, system="Rules.")
    assert ledger.request("s", 5) == send.requests[4]
    ledger.erase(session_id="s")
    with pytest.raises(Erased):
        ledger.request("s", 5)


def test_the_same_request_has_another_digest_in_another_session(memory):
    for id in "ab":
        converse(memory.create(id), Scripted(), 1)
    assert memory.request("a", 1) == memory.request("b", 1)
    assert len({event.data.digest for event in memory.events(type="turnledger.model_called")}) == 2


def test_a_request_that_would_come_out_differently_is_never_served(memory, session, monkeypatch):
    session.append(*chat(30))
    converse(session, Scripted(), 1)
    monkeypatch.setattr(arrangement, "SUMMARY", "Reworded.")
    with pytest.raises(ReplayMismatch):
        memory.request("s", 1)
    monkeypatch.setattr(formats, "REVISION", 0)
    with pytest.raises(NewerFormat):
        memory.request("s", 1)


@pytest.mark.parametrize(
    ("revision", "digest"), [(1, "f4030c4a94548875"), (formats.REVISION, "06fa63c40bf47384")]
)
def test_rendering_has_not_changed_within_its_revision(
    memory, session, monkeypatch, revision, digest
):
    """If this fails, recorded calls no longer replay. See `formats.REVISION`."""
    monkeypatch.setattr(formats, "REVISION", revision)
    session.append(system("Rules."), *chat(2, words=0))
    session.compact(lambda _: "Earlier.", keep_turns=1)
    session.append(context("Repo"), Message("user", (Text("Look"), image(0))), calls("a b", "c"))
    session.resolve("a b")
    session.append(Message.tool_result("c", "No.", is_error=True), system("Later."), user("On"))
    for number, format in enumerate(FORMATS * 2):
        said = Said("Hm.", [Call(f"c{number}", "look")], None if "chat" in format else "Thought.")
        provider = StrictProvider(format, 100_000, script=lambda _, said=said: said)
        ask(ContextGuard(100_000), session, provider, system="Lead.")
        session.append(result(f"c{number}"))
    monkeypatch.undo()
    sent = hashlib.sha256(json.dumps(replays(memory), sort_keys=True).encode()).hexdigest()
    assert sent[:16] == digest


def test_an_attempt_is_on_disk_before_it_is_sent(durable_url):
    program = f"""
import os, signal, turnledger
session = turnledger.Ledger({durable_url!r}).create("s")
session.append(turnledger.Message.user("Hi"))
kill = lambda **_: os.kill(os.getpid(), signal.SIGKILL)
turnledger.ContextGuard(1000).call(session, kill, format="openai-chat", model="m")
"""
    assert warm.run([sys.executable, "-c", program]).returncode == -9
    with Ledger(durable_url) as ledger:
        ask(guard, ledger.resume("s"), Scripted())
        assert outcomes(ledger) == ["unknown", "replied"]
        assert ledger.request("s", 1)["messages"] == [{"role": "user", "content": "Hi"}]


def test_the_cli_lists_calls_and_prints_a_request(on_disk, cli):
    send = Scripted()
    converse(on_disk.create("s"), send, 2)
    assert cli("show", "s", "--call", 2).json == send.requests[1]
    assert cli("calls", "s", "--json").json == json.loads(msgspec.json.encode(on_disk.calls("s")))
    assert cli("calls", "s").out.count("replied") == 2
    assert cli("show", "s", "--call", 3).status == 1
    assert cli("show", "s", "--call", 1, "--all").status == 2


def test_a_generic_type_is_recorded_as_its_schema(memory, session):
    session.append(user("Judge these"))
    send = Scripted()
    ask(guard, session, send, output_format=list[Verdict])
    assert send.requests[0]["output_format"] == list[Verdict]
    assert memory.request("s", 1)["output_format"]["type"] == "array"


def test_a_change_in_the_order_of_a_schema_is_a_change(memory, session):
    send = Scripted()
    for properties in ({"why": {}, "verdict": {}}, {"verdict": {}, "why": {}}):
        session.append(user("Judge"))
        ask(guard, session, send, tools=[{"input_schema": {"properties": properties}}])
    assert [str(r["tools"]) for r in replays(memory)] == [str(r["tools"]) for r in send.requests]


@pytest.mark.parametrize("during", [False, True])
@pytest.mark.parametrize("kept_as", ["reply", "dropped"])
def test_text_kept_on_an_attempt_is_erased_with_what_the_model_had_read(ledger, kept_as, during):
    session = ledger.create("s", history=[user("My card is SECRET")])

    def erase():
        ledger.erase(session_id="s", versions=[2])

    def answer():
        if during:
            erase()
        if kept_as == "dropped":
            return Said("Paying.", [Call("c1", "pay", {"card": "SECRET"})], stop="max_tokens")
        ledger.resume("s").append(user("Wait"))
        return "Charging SECRET."

    with suppress(Conflict):
        ask(guard, session, Scripted(answer))
    if not during:
        assert "SECRET" in str(getattr(ledger.calls("s")[0], kept_as))
        erase()
    assert "SECRET" not in str(list(ledger.events())) and ledger.verify().ok
