import json
from pathlib import Path

import pytest

from support.validators import problems

SAMPLES = Path(__file__).parents[3] / "shared" / "samples"


def user(*blocks, **keys):
    return {"role": "user", "content": list(blocks) or "hi", **keys}


def assistant(*blocks, **keys):
    return {"role": "assistant", "content": list(blocks) or "hello", **keys}


def text(value="hi", **keys):
    return {"type": "text", "text": value, **keys}


def use(id="a", **keys):
    return {"type": "tool_use", "id": id, "name": "f", "input": {}, **keys}


def result(id="a", **keys):
    return {"type": "tool_result", "tool_use_id": id, "content": "ok", **keys}


def calls(*ids, **keys):
    function = {"name": "f", "arguments": "{}", **keys}
    made = [{"id": id, "type": "function", "function": function} for id in ids]
    return {"role": "assistant", "tool_calls": made}


def tool(id="a", content="ok"):
    return {"role": "tool", "tool_call_id": id, "content": content}


def call(call_id="a", **keys):
    return {"type": "function_call", "call_id": call_id, "name": "f", "arguments": "{}", **keys}


def output(call_id="a", value="ok"):
    return {"type": "function_call_output", "call_id": call_id, "output": value}


def reasoning(**keys):
    return {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "e", **keys}


SYSTEM = {"role": "system", "content": "Be brief."}
SEARCH = use("s", type="server_tool_use")
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
CACHED = text(cache_control={"type": "ephemeral"})
IMAGE_URL = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}

VALID = {
    "anthropic": [
        [],
        [user(), user(), assistant()],
        [user(), {"role": "assistant", "content": []}],
        [user(), assistant(use("a"), use("b")), user(result("b")), user(result("a"), text())],
        [user(), assistant(use()), user(result(content=""))],
        [user(), SYSTEM, assistant(SEARCH, FOUND), SYSTEM],
        [user(), assistant({"type": "thinking", "thinking": "", "signature": "s"}, text())],
        [user(), assistant({"type": "compaction", "content": None}, {"type": "new_kind"})],
    ],
    "openai-chat": [
        [],
        [assistant(), SYSTEM, user(IMAGE_URL), assistant()],
        [user(), calls("a"), tool(content=""), calls("a", "b"), tool("b"), tool("a")],
    ],
    "openai-responses": [
        [],
        [user(), reasoning(), call(id="fc_1"), output(), assistant(id="msg_1", phase="final")],
        [user(), reasoning(id=None), user()],
        [call(), output(value=[{"type": "input_image", "image_url": "data:,"}])],
    ],
}

BROKEN = {
    "anthropic": [
        ("over 100,000", [user()] * 100_001),
        ("unknown role", [user(), {"role": "tool", "content": "ok"}]),
        ("unknown key 'name'", [user(name="alice")]),
        ("string or a list of blocks", [user(content=None)]),
        ("needs a type", [user({"text": "hi"})]),
        ("foreign block", [user(IMAGE_URL)]),
        ("foreign block", [user(), assistant({"type": "compaction", "encrypted_content": "e"})]),
        ("foreign field", [user(text(annotations=[]))]),
        ("foreign field", [user(), assistant(text(parsed_output=None))]),
        ("first message", [assistant(), user()]),
        ("first message", [SYSTEM, assistant()]),
        ("has no result", [user(), assistant(use())]),
        ("has no result", [user(), assistant(use()), user(), assistant(), user(result())]),
        ("answers no call", [user(result())]),
        ("answers no call", [user(), assistant(SEARCH), user(result("s"))]),
        ("answers no call", [user(), assistant(FOUND)]),
        ("come first", [user(), assistant(use()), user(text(), result())]),
        ("come first", [user(), assistant(use()), user(), user(result())]),
        ("more than one result", [user(), assistant(use()), user(result(), result())]),
        ("not unique", [user(), *[assistant(use()), user(result())] * 2]),
        ("pattern", [user(), assistant(use("a.b")), user(result("a.b"))]),
        ("pattern", [user(), assistant(use("é")), user(result("é"))]),
        ("needs a name", [user(), assistant(use(name="")), user(result())]),
        ("must be an object", [user(), assistant(use(input="{}")), user(result())]),
        ("a result must be", [user(), assistant(use()), user(result(content=4))]),
        ("needs content", [user(), assistant(use()), user(result(content="", is_error=True))]),
        ("blank text", [user(content=" \n")]),
        ("blank text", [user(), assistant(use()), user(result(content=[text("")]))]),
        ("empty message", [user(content=[])]),
        ("empty message", [user(), assistant(content=""), user()]),
        ("trailing whitespace", [user(), assistant(text("hello "))]),
        ("system must follow", [user(), assistant(), SYSTEM]),
        ("system must precede", [user(), SYSTEM, user()]),
        ("its signature", [user(), assistant({"type": "thinking", "thinking": "hm"})]),
        ("must be a string", [user(), assistant({"type": "thinking", "signature": "s"})]),
        ("its data", [user(), assistant({"type": "redacted_thinking"})]),
        ("does not belong", [user({"type": "redacted_thinking", "data": "d"})]),
        ("does not belong", [user(), assistant({"type": "image", "source": {}})]),
        ("needs a source", [user({"type": "image"})]),
        ("null but not empty", [user(), assistant({"type": "compaction", "content": ""})]),
        ("over four", [user(*[CACHED] * 4), assistant(use()), user(result(content=[CACHED]))]),
    ],
    "openai-chat": [
        ("unknown role", [{"role": "context", "content": "hi"}]),
        ("unknown key 'agent'", [user(agent="main")]),
        ("unknown key 'parsed_arguments'", [calls("a", parsed_arguments={}), tool()]),
        ("foreign block", [assistant({"type": "thinking", "thinking": "hm"})]),
        ("foreign field", [user(CACHED)]),
        ("has no result", [calls("a", "b"), tool("a")]),
        ("has no result", [calls("a"), user(), tool()]),
        ("answers no call", [user(), tool()]),
        ("more than one result", [calls("a"), tool(), tool()]),
        ("left out or hold calls", [assistant(tool_calls=[])]),
        ("1 to 40", [calls("a" * 41), tool("a" * 41)]),
        ("not unique", [calls("a", "a"), tool()]),
        ("function or custom", [assistant(tool_calls=[{"id": "a"}]), tool()]),
        ("needs a name", [calls("a", name=""), tool()]),
        ("must be a string", [calls("a", arguments={}), tool()]),
        ("content is required", [assistant(content=None)]),
        ("one part or more", [user(content=[])]),
        ("lacks its text", [user({"type": "text"})]),
        ("does not belong", [calls("a"), tool(content=[IMAGE_URL])]),
    ],
    "openai-responses": [
        ("unknown role", [{"role": "tool", "content": "ok"}]),
        ("unknown key 'name'", [user(name="alice")]),
        ("foreign block", [use()]),
        ("foreign field", [call(parsed_arguments={}), output()]),
        ("has no result", [call()]),
        ("answers no call", [output(), call()]),
        ("answers no call", [call(), output(), output()]),
        ("among open calls", [call(), call(), output()]),
        ("item id 'x' is not unique", [assistant(id="x"), assistant(id="x")]),
        ("1 to 64", [call("a" * 65), output("a" * 65)]),
        ("needs a name", [call(name=""), output()]),
        ("must be a string", [call(arguments={}), output()]),
        ("string or a list of parts", [call(), output(value={"ok": True})]),
        ("that it led to", [user(), reasoning()]),
        ("that it led to", [reasoning(), user()]),
        ("encrypted_content", [reasoning(encrypted_content=None), assistant()]),
        ("encrypted_content", [{"type": "compaction", "content": "so far"}]),
        ("summary list", [reasoning(summary=None), assistant()]),
        ("does not belong", [assistant({"type": "input_text", "text": "hi"})]),
        ("does not belong", [user({"type": "output_text", "text": "hi"})]),
        ("lacks its text", [user({"type": "input_text"})]),
    ],
}


def request(format, messages):
    return {"input" if format == "openai-responses" else "messages": messages}


@pytest.mark.parametrize(("format", "messages"), [(f, m) for f in VALID for m in VALID[f]])
def test_what_a_provider_accepts_has_no_problems(format, messages):
    assert problems(format, request(format, messages)) == []


@pytest.mark.parametrize(
    ("format", "rule", "messages"), [(f, *case) for f in BROKEN for case in BROKEN[f]]
)
def test_each_rule_can_fail(format, rule, messages):
    assert rule in "\n".join(problems(format, request(format, messages)))


@pytest.mark.parametrize("format", VALID)
@pytest.mark.parametrize("value", ["\ud83d", float("nan"), b"bytes", {1: 2}])
def test_a_body_must_be_strict_utf8_json(format, value):
    assert "strict UTF-8 JSON" in problems(format, request(format, [user(content=value)]))[0]


@pytest.mark.parametrize("format", VALID)
def test_a_body_holds_its_list_and_nothing_else(format):
    unknown, missing = problems(format, {"model": "m"})
    assert "unknown key 'model'" in unknown
    assert "list of objects" in missing


@pytest.mark.parametrize("system", [None, " ", [text("")], [use()]])
def test_a_system_prompt_is_text_and_not_blank(system):
    (problem,) = problems("anthropic", {"system": system, "messages": [user()]})
    assert problem.startswith("system")


def test_an_item_that_reasoning_led_to_keeps_its_id_only_with_that_reasoning():
    def check(*items):
        return problems("openai-responses", {"input": [user(), *items]}, reasoned={"msg_1"})

    assert check(reasoning(), assistant(id="msg_1")) == check(assistant()) == []
    assert "needs its reasoning item" in check(assistant(id="msg_1"))[0]


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample set is not beside the checkout")
@pytest.mark.parametrize("format", ["anthropic", "openai-chat"])
def test_real_requests_have_no_problems(format):
    paths = [path for path in (SAMPLES / format).iterdir() if not path.name.startswith("swe-")]
    assert paths
    for path in paths:
        data = path.read_bytes()
        for document in data.splitlines() if path.suffix == ".jsonl" else [data]:
            value = json.loads(document)
            value = {"messages": value} if isinstance(value, list) else value
            body = {key: value[key] for key in ("system", "messages") if key in value}
            assert problems(format, body) == [], path.name
