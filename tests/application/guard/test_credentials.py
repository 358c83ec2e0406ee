"""Credentials reach the provider, and never the log."""

import asyncio
import copy
import json
from contextlib import suppress

import openai
import pydantic
import pytest

from support.conversation import FORMATS, calls, result, user
from support.guarding import Scripted, ask
from support.provider_server import Failure, reply_body
from turnledger import Conflict, ContextGuard
from turnledger.features.model_calls.credentials import Credentials

guard = ContextGuard(window=100_000)
SECRET = "Zq81xTk40PvLm2"
RESPONSES, STORED = "openai-responses", "turnledger.parameter_stored"


def mcp(url="https://tools.test/mcp", **fields):
    return {"type": "mcp", "server_label": "t", "server_url": url, **fields}


def policy(secret):
    secrets = [{"domain": "a.test", "name": "KEY", "value": secret}]
    return {"type": "allowlist", "allowed_domains": ["a.test"], "domain_secrets": secrets}


def source(**parameters):
    return {"extra_body": {"data_sources": [{"type": "azure_search", "parameters": parameters}]}}


# A plain word, wherever the place alone must give it away.
def carriers(word="hunter", key=SECRET):
    shell = {"type": "container_auto", "network_policy": policy(word)}
    server = {"type": "url", "name": "n", "url": f"https://t.test/{key}/sse?k={word}"}
    return [
        {"tools": [{"type": "shell", "environment": shell}]},
        {"tools": [{"type": "code_interpreter", "container": {"network_policy": policy(word)}}]},
        {"tools": [mcp(authorization=word, headers={"X-Anything": word})]},
        {"tools": [mcp(f"https://me:{word}@tools.test/mcp?any={word}#{word}")]},
        {"tools": [mcp(f"https://{word}@tools.test/api/s/{key}/mcp")]},
        {"tools": [mcp(f"tools.test/token/{word}")]},
        {"extra_body": {"mcp_servers": [server | {"authorization_token": word}]}},
        {"extra_body": {"mcpServers": {"git": {"command": "x", "env": {"GH": word}}}}},
        {"extra_body": {"a": [{"b": {"apiKey": word, "X-Auth-Token": word, "password": word}}]}},
        {"extra_body": {"fallbacks": [{"extra_query": {"q": word}, "extra_headers": {"h": word}}]}},
        {"extra_body": {"hook": f"https://me:{word}@h.test/?page=2&access_token={word}"}},
        {"extra_body": {"settings": [{"name": "CLIENT_SECRET", "value": word}]}},
        {"extra_body": {"gateway_key": key, "pass_on": f"Bearer {key}"}},
        source(authentication={"type": "api_key", "key": word}),
        source(endpoint="https://s.test", key=word, embeddingKey=word, connection_string=word),
        {"metadata": {"user_api_key": word, "github_token": word}},
        {"extra_query": {"k": word}, "extra_headers": {"X-Key": word}},
        {"extra_body": {"tokens": [word], "github_tokens": {"a": word}, "gateway_keys": [key]}},
        {"extra_body": {"OpenAIKey": word, "HFToken": word, "DBPASSWORD": word, "AWSKey": key}},
        {"extra_body": {"api_key_2": word, "password1": word, "tokenV2": word}},
        {"extra_body": {"s": {"args": ["-v", "--api-key", word, f"--token={word}", "--key", key]}}},
        {"extra_body": {"s": {"args": ["-e", f"GH={word}", "-H", f"X-Any: {word}"]}}},
        {"extra_body": {"s": {"args": [f"--env=GH={word}", f"--header=X-Any: {word}"]}}},
        {"extra_body": {"s": {"args": [f"--db=mysql://u:{word}@h/d", f"API_KEY={word}"]}}},
        {"extra_body": {"s": {"header": [f"Authorization: Basic {word}"], "env": [f"GH={word}"]}}},
        {"extra_body": {"s": {"header": f"X-Any: {word}", "send": f"Authorization: {word}"}}},
        {"extra_body": {"a": {"type": "object", "api_key": word, "properties": {"token": word}}}},
        {"extra_body": {"api_key": {"type": "string", "default": word}}},
        {"extra_body": {"a": {"anyOf": [{"password": word}]}, "auth": {"$ref": "a", "b": word}}},
        {"extra_body": {"db": [f"postgresql://u:{word}{mark}{word}@h/d" for mark in "/#?@"]}},
        {"extra_body": {"db": [f"redis://:12/{word}@h", f"jdbc:mysql://u:a@b/{word}@h/d"]}},
        {"extra_body": {"proxy": f"https://u:a/{word}@h.test/"}},
        {
            "extra_body": {
                "s": {"command": f"npx x --api-key {word} --token='a {word}' -e GH={word}"}
            }
        },
        {"extra_body": {"s": {"cmd": f"cd /a && API_KEY={word} curl -H 'X-Any: {word}' h.test"}}},
        {"extra_body": {"s": {"args": ["-c", f"run --password {word} 'mysql://u:{word}@h/d'"]}}},
        {"extra_body": {"db": f"Server=h;Uid=u;Pwd={word};", "dsn": f"host=h password='a {word}'"}},
        {"extra_body": {"config": f'{{"port": 1, "api_key": "a {word}"}}'}},
        {
            "metadata": {
                "note": f"Send Bearer {key} or sk-{key * 2} to https://h.test/?token={word}"
            }
        },
    ]


def stored(ledger):
    return b"".join(ledger.export(session_id="s")).decode() + repr(list(ledger.events()))


def leaks(ledger):
    return [secret for secret in ("hunter", SECRET) if secret in stored(ledger)]


async def drain(events):
    return [event async for event in events]


@pytest.mark.long
@pytest.mark.parametrize("way", ["call", "stream", "acall", "astream"])
def test_the_sdk_sends_every_credential_and_the_log_holds_none(memory, session, server, way):
    server.handler = lambda *_: "Done."
    for params in carriers():
        session.append(user("Go"))
        send = server.create(RESPONSES, asynchronous=way.startswith("a"))
        given = copy.deepcopy(params)
        made = getattr(guard, way)(session, send, format=RESPONSES, model="m", **given)
        if way == "stream":
            list(made)
        elif way != "call":
            asyncio.run(made if way == "acall" else drain(made))
        body = {name: value for name, value in params.items() if not name.startswith("extra_")}
        assert server.requests[-1].items() >= (body | params.get("extra_body", {})).items()
        assert given == params and leaks(memory) == [], params
        assert memory.request("s", len(server.requests))["input"] == server.requests[-1]["input"]


@pytest.mark.parametrize("params", carriers())
def test_a_call_that_the_host_records_holds_none(memory, session, params):
    session.append(user("Go"))
    declared = {"type": "additional_tools", "role": "developer", "tools": params.get("tools", [])}
    request = {"input": [*session.render(RESPONSES)["input"], declared], **params}
    session.commit(lambda batch: batch.begin_model_call(RESPONSES, request))
    assert leaks(memory) == []
    assert memory.request("s", 1)["input"][0] == request["input"][0]


def test_nothing_that_is_kept_depends_on_a_credential(memory, session):
    session.append(user("Go"))
    for one, other in zip(carriers(), carriers("tiger", "B7" * 20), strict=True):
        kept = []
        for params in (one, other):
            with pytest.raises(OSError, match="down"):
                ask(guard, session, Scripted(OSError("down")), **params)
            attempt = list(memory.events(type="turnledger.model_called"))[-1].data
            kept.append((attempt.digest, attempt.params, attempt.stored, attempt.estimate))
        assert kept[0] == kept[1], one


@pytest.mark.parametrize(
    ("url", "recorded"),
    [
        ("https://u:p@t.test:8443/v1/mcp?x=1", "https://t.test:8443/v1/mcp"),
        (
            "https://t.test/3f2b8c1e-77aa-4c1d-9e0b-5a6d7c8e9f01/app",
            "https://t.test/[redacted]/app",
        ),
        ("https://t.test/s/YWJjZGVmZ2hpams=/mcp", "https://t.test/s/[redacted]/mcp"),
        ("https://t.test/qwertzuiopasdfghjklyx/sse", "https://t.test/[redacted]/sse"),
        ("https://t.test/@acme/google-calendar/2025-03-26/v1beta1/mcp/", None),
        ("http://[::1]:8000/mcp", None),
    ],
)
def test_an_mcp_address_keeps_what_names_the_server(memory, session, url, recorded):
    session.append(user("Go"))
    ask(guard, session, Scripted(), tools=[mcp(url)])
    assert memory.request("s", 1)["tools"] == [mcp(recorded or url)]


class Login(pydantic.BaseModel):
    password: str = "changeme"
    headers: dict[str, str] | None = None


def test_schemas_prompts_and_innocent_parameters_replay_exactly(memory, session):
    schema, send = Login.model_json_schema(), Scripted()
    session.append(user("password: x"), calls("c"), result("c", "https://u:p@a.test/?token=t"))
    params = {
        "system": "https://u:p@a.test/?token=t",
        "tools": [
            {"name": "a", "input_schema": schema, "input_examples": [{"password": "example"}]},
            {"type": "function", "function": {"name": "b", "parameters": schema}},
            {"type": "file_search", "filters": {"type": "eq", "key": "token", "value": "word"}},
            {"type": "mcp_toolset", "configs": {"get_secret": {"enabled": False}}},
        ],
        "response_format": {"type": "json_schema", "json_schema": {"name": "l", "schema": schema}},
        "text_format": schema,
        "prompt_cache_key": SECRET,
        "storage_routing": {"routing_key": SECRET},
        "thinking": {"type": "enabled", "budget_tokens": 100},
        "metadata": {"key": "value", "env": "prod", "issue_key": "PAY-17", "author": "Ann"},
        "extra_body": {
            "eos_token": "</s>",
            "format": schema,
            "page": "https://a.test/A1b2C3d4?p=2",
        },
    }
    ask(guard, session, send, **params)
    assert send.requests[0].items() >= params.items()
    assert memory.request("s", 1) == send.requests[0]


@pytest.mark.parametrize("format", FORMATS)
def test_a_refusal_that_repeats_a_credential_is_recorded_without_it(
    memory, session, server, format
):
    session.append(user("Go"))
    params = {"model": "m", "extra_headers": {"Authorization": f"Bearer {SECRET}"}}
    params |= {"max_tokens": 9} if format == "anthropic" else {}
    server.queue(Failure(401, {"error": {"code": f"bad_{SECRET}", "message": f"Bad {SECRET}"}}))
    with pytest.raises(Exception, match=SECRET):
        guard.call(session, server.create(format), format=format, **params)
    assert memory.calls("s")[0].failure.code == "bad_[redacted]" and leaks(memory) == []


def test_a_code_is_not_mistaken_for_the_kind_of_credential_that_it_names(memory, session, server):
    session.append(user("Go"))
    server.queue(Failure(401, {"error": {"code": "invalid_api_key", "message": "No."}}))
    params = source(authentication={"type": "api_key", "key": SECRET})
    with pytest.raises(openai.AuthenticationError):
        guard.call(session, server.create(RESPONSES), format=RESPONSES, model="m", **params)
    assert memory.calls("s")[0].failure.code == "invalid_api_key"


@pytest.mark.parametrize("format", ["anthropic", RESPONSES])
@pytest.mark.parametrize("conflict", [False, True])
def test_a_hosted_tools_error_is_kept_without_the_address_key(memory, session, format, conflict):
    url = f"https://t.test/mcp?k={SECRET}"
    body, said = reply_body(format, "It failed."), f"Cannot reach {url}"
    if format == "anthropic":
        use = {"type": "mcp_tool_use", "id": "m", "name": "n", "server_name": "t", "input": {}}
        error = {"is_error": True, "content": [{"type": "text", "text": said}]}
        body["content"][:0] = [use, {"type": "mcp_tool_result", "tool_use_id": "m", **error}]
    else:
        body["output"].insert(0, {"type": "mcp_call", "id": "m", "name": "n", "error": said})

    def send(**_):
        if conflict:
            memory.session("s").append(user("Meanwhile"))
        return body

    session.append(user("Go"))
    with suppress(Conflict):
        guard.call(session, send, format=format, model="m", tools=[mcp(url)])
    assert memory.calls("s")[0].outcome == ("conflict" if conflict else "replied")
    assert "Cannot reach https://t.test/mcp?k=[redacted]" in stored(memory)
    assert leaks(memory) == [] and SECRET in json.dumps(body)


def test_a_call_that_was_stored_with_a_credential_still_replays(memory, session, monkeypatch):
    send, tools = Scripted(), [mcp(f"https://t.test/mcp?k={SECRET}")]
    with monkeypatch.context() as earlier:
        earlier.setattr(Credentials, "taken_from", lambda _, params: dict(params))
        session.append(user("Go"))
        ask(guard, session, send, tools=tools)
    session.append(user("Again"))
    ask(guard, session, send, tools=tools)
    assert memory.request("s", 1) == send.requests[0]
    assert memory.request("s", 2) == send.requests[1] | {"tools": [mcp("https://t.test/mcp")]}

    memory.erase(session_id="s", versions=[memory.events(type=STORED)[0].version])
    assert leaks(memory) == [] and memory.request("s", 2) and memory.verify().ok


SECRET_FIELD = {"password": {"type": "string", "default": "changeme"}, "token": {"title": "T"}}


@pytest.mark.parametrize(
    "params",
    [
        *({"parameters": {of: [{"properties": SECRET_FIELD}]}} for of in ("oneOf", "allOf")),
        {"format": {"type": ["object", "null"], "properties": SECRET_FIELD}},
        {"parameters": {"password": {"type": ["string", "null"], "description": "Theirs"}}},
        {"format": {"type": "array", "items": {"type": "object", "properties": SECRET_FIELD}}},
        {"format": {"type": "object", "dependentRequired": {"password": ["user"]}}},
        {"parameter_definitions": {"password": {"type": "str", "description": "Theirs"}}},
        {"prompt": {"id": "p", "variables": {"secret": "a birthday party", "token": "rook"}}},
        {"metadata": {"issue_key": "PLATFORM2-12345", "project_key": "PLATFORM"}},
        {"max_tokens": 9, "max_output_tokens": "inf", "tokens": 5, "spent_tokens": "120"},
        {"stop_tokens": ["</s>"], "settings": [{"name": "max_tokens", "value": "9"}]},
        {"args": ["--max-tokens", "9", "--no-auth", "--port", "80", "--key", "name", "a=b"]},
        {
            "env": "prod:eu",
            "h": "a=b",
            "header": "Orders",
            "description": "Token: a piece of a word",
        },
        {"command": "sh  -c 'serve --port 80 --max-tokens=9' && echo \"it's done\" | tee a=b"},
        {"note": "The Bearer instrument is at https://a.test/?p=2, with max_tokens=9."},
        {"tools": [{"name": "a", "description": "Fetches https://a.test/?token=EXAMPLE for you."}]},
        {"db": "postgresql://h:5432/d?user=a@b", "page": "https://a.test:8443/@acme"},
    ],
)
def test_what_only_resembles_a_credential_is_kept(params):
    for given in (params, {"extra_body": params}):
        assert Credentials().taken_from(given) == given


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (r'echo \" --token a "b"', r'echo \" --token [redacted] "b"'),
        ("npx  x --api-key a -v; ls", "npx  x --api-key [redacted] -v; ls"),
        ("env TOKEN=a curl 'ws://u:a@h/?x=1&y'", "env TOKEN=[redacted] curl 'ws://h/?x=1&y'"),
        ("A=b curl -H 'X-Key: a' h", "A=b curl -H 'X-Key: [redacted]' h"),
    ],
)
def test_a_whole_command_keeps_all_but_the_secret(given, kept):
    assert Credentials().taken_from({"command": given}) == {"command": kept}


def test_a_command_line_and_a_database_address_keep_all_but_the_secret():
    given = {"args": ["--token", "a", "--token=a", "-v"], "db": "mysql://u:a/b#c@h:1/d?x=a@b"}
    assert Credentials().taken_from(given) == {
        "args": ["--token", "[redacted]", "--token=[redacted]", "-v"],
        "db": "mysql://h:1/d?x=a@b",
    }
