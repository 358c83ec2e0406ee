import asyncio
import json

import pytest

from support.provider_errors import anthropic_error
from support.provider_server import Call, Failure, ProviderServer, Said
from support.replaying import PROMPTS, Agent, scripted
from turnledger import AsyncLedger, ContextGuard, Erased, InvalidArgument, Ledger, Message
from turnledger.testing import arerun, rerun
from turnledger_infrastructure.formats import FORMATS

each_format = pytest.mark.parametrize("format", FORMATS)


@pytest.fixture
def server(monkeypatch):
    for name in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{name}_API_KEY", "unused")
    monkeypatch.setenv("no_proxy", "*")
    with ProviderServer(lambda *_: Said("Again.", [Call("n1", "refund")], model="new")) as server:
        yield server


def recorded(ledger, format="anthropic", **options):
    ledger.create("s", history=[Message.system("Old rules.")])
    return Agent(format, **options).record(ledger)


@each_format
def test_with_no_change_the_same_request_is_sent_and_nothing_is_stored(ledger, server, format):
    recorded(ledger, format, streams=True)
    events, expected = list(ledger.events()), ledger.request("s", 2)
    result = rerun(ledger, "s", 2, server.create(format))
    del expected["stream"]
    assert server.requests == [expected] == [result.request]
    assert [m.text for m in (*result.recorded.reply, *result.new.reply)] == [
        "17 is late.",
        "Again.",
    ]
    assert (result.new.model, result.new.reply[0].tool_calls[0].name) == ("new", "refund")
    assert list(ledger.events()) == events


@each_format
@pytest.mark.parametrize("to", FORMATS)
def test_a_new_system_prompt_takes_the_place_of_the_whole_old_one(ledger, server, format, to):
    recorded(ledger, format, params={"service_tier": "flex", "top_p": 0.5})
    changes = {"model": "other", "system": "New rules.", "service_tier": "auto", "top_p": None}
    rerun(ledger, "s", 4, server.create(to), format=to, **changes)
    (sent,), text = server.requests, json.dumps(server.requests)
    assert (sent["model"], sent["service_tier"], "top_p" in sent) == ("other", "auto", False)
    assert [text.count(said) for said in ("New rules.", "Old rules.", "Be kind.")] == [1, 0, 0]
    assert "refund of order 17 is done" in text
    assert "Find an order." in text


@each_format
def test_another_model_is_sent_the_same_prompt(ledger, server, format):
    recorded(ledger, format)
    rerun(ledger, "s", 3, server.create(format), model="other")
    assert server.requests == [ledger.request("s", 3) | {"model": "other"}]


def test_tools_that_the_provider_would_run_are_left_out(ledger, server):
    own = {"type": "function", "name": "track", "parameters": {"type": "object"}}
    hosted = {"type": "mcp", "server_label": "bank", "server_url": "https://example.com"}
    recorded(ledger, "openai-responses", params={"tools": [own, hosted]})
    result = rerun(ledger, "s", 1, server.create("openai-responses"))
    assert (server.requests[0]["tools"], result.left_out) == ([own], ("mcp",))


def test_what_cannot_be_sent_again_is_refused_before_any_request(ledger, server):
    session, send = recorded(ledger), server.create("anthropic")
    for number, changes in [
        (9, {}),
        (1, {"messages": []}),
        (1, {"stream": True}),
        (1, {"format": "x"}),
    ]:
        with pytest.raises(InvalidArgument):
            rerun(ledger, "s", number, send, **changes)
    ledger.erase(session_id="s", versions=[session.history()[1].version])
    with pytest.raises(Erased):
        rerun(ledger, "s", 1, send)
    assert server.requests == []


def test_it_works_with_await(url, server):
    with Ledger(url) as ledger:
        recorded(ledger)

    async def run():
        async with AsyncLedger(url) as ledger:
            return await arerun(ledger, "s", 2, server.create("anthropic", asynchronous=True))

    assert asyncio.run(run()).new.reply[0].text == "Again."


@each_format
def test_the_command_shows_both_replies_side_by_side(on_disk, cli, server, format):
    version = recorded(on_disk, format).version
    server.queue(Said("[bold]No\x1b[2J."))
    command = ["rerun", "s", "--call", 2, "--base-url", f"{server.url}/v1", "--model", "other"]
    ran = cli(*command, "--system", "New rules.", "--param", "top_k=3", "--param", "user=ann")
    assert any(
        "17 is late." in line and r"[bold]No\x1b[2J." in line for line in ran.out.split("\n")
    )
    (sent,) = server.requests
    assert (sent["model"], sent["top_k"], sent["user"]) == ("other", 3, "ann")
    assert "New rules." in json.dumps(sent)
    shown = cli(*command, "--json").json
    assert [shown[side]["reply"][0]["text"] for side in ("recorded", "new")] == [
        "17 is late.",
        "Again.",
    ]
    assert shown["request"] == server.requests[1]
    assert on_disk.session("s").version == version


def test_the_command_explains_a_refusal_and_a_bad_parameter(on_disk, cli, server):
    recorded(on_disk)
    server.queue(Failure(404, anthropic_error("No such model")))
    command = ["rerun", "s", "--call", 1, "--base-url", server.url]
    ran = cli(*command)
    assert (ran.status, "answered 404: No such model" in ran.err) == (1, True)
    assert [cli(*command, "--param", bad).status for bad in ("seed", "tools=[1,")] == [2, 2]


@pytest.mark.parametrize("given", [None, "Be kind.", [{"type": "text", "text": "Be kind."}]])
@pytest.mark.parametrize("where", ["fork", "rewritten fork", "rewritten session"])
def test_a_request_that_is_used_again_brings_no_second_prompt(ledger, given, where):
    session = recorded(ledger, params={"system": given})
    params = {name: v for name, v in ledger.request("s", 1).items() if name != "messages"}
    session = session.fork("f") if "fork" in where else session
    if "rewritten" in where:
        session.rewrite([Message.system("New rules."), *session.context()[1:]])
    session.append(PROMPTS[0])
    ContextGuard(9000).call(session, scripted("anthropic", "Ok."), format="anthropic", **params)
    text = json.dumps(ledger.request(session.id, 5)["system"])
    counts = [text.count(said) for said in ("Be kind.", "Old rules.", "New rules.")]
    assert counts == [bool(given), where == "fork", where != "fork"]


def test_a_prompt_that_was_moved_out_of_the_session_is_still_sent(ledger):
    session = recorded(ledger)
    session.rewrite(session.context()[1:])
    Agent(params={"system": "Old rules."}).record(ledger, "Ok.", prompts=PROMPTS[:1])
    assert ledger.request("s", 5)["system"] == "Old rules."
