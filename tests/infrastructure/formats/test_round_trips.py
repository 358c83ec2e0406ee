"""A provider gets its own messages back as equal JSON, except for what it would refuse."""

import pytest

from support.rendering import round_trip
from turnledger_infrastructure.formats import FORMATS, parse, render

HI = {"role": "user", "content": "hi"}
PNG = "data:image/png;base64,QUJD"


def user(*content):
    return {"role": "user", "content": list(content)}


def assistant(*content):
    return {"role": "assistant", "content": list(content)}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def use(id):
    return {"type": "tool_use", "id": id, "name": "f", "input": {"parsed": [1.5, None, "é\x00"]}}


def result(id, **fields):
    return {"type": "tool_result", "tool_use_id": id, **fields}


ANTHROPIC = {
    "text or a list": [user(text("a")), {"role": "assistant", "content": "b"}, HI],
    "results with words": [HI, assistant(use("a")), user(result("a", content="1"), text("go"))],
    "results, then words": [HI, assistant(use("a")), user(result("a", content="1")), HI],
    "a message each": [
        *(HI, assistant(use("a")), assistant(use("b"))),
        *(user(result("b")), user(result("a"))),
    ],
    "empty results": [
        HI,
        assistant(use("a"), use("b"), use("c")),
        user(result("a", content=""), result("b", content=[]), result("c", is_error=False)),
    ],
    "a long id": [HI, assistant(use("a" * 90)), user(result("a" * 90))],
    "unknown things": [user(text("a", novel=None), {"type": "novel", "x": {}}) | {"novel": 1}],
    "sources": [
        user(
            {"type": "image", "source": {"type": "file", "file_id": "f"}},
            {"type": "image", "source": {"type": "url", "url": "https://example.com", "x": 1}},
            {"type": "document", "source": {"type": "text", "data": "a"}, "title": "t"},
        )
    ],
    "signed empty thinking": [
        HI,
        assistant({"type": "thinking", "thinking": "", "signature": "s"}, text("a")),
    ],
    "later system messages": [
        HI,
        {"role": "system", "content": "a", "clear_at": "never"},
        {"role": "system", "output_config": {"effort": "low"}},
    ],
}


def calling(id, **fields):
    call = {"id": id, "type": "function", "function": {"name": "f", "arguments": '{ "a":'}}
    return {"role": "assistant", "tool_calls": [call], **fields}


def answer(id, content=""):
    return {"role": "tool", "tool_call_id": id, "content": content}


CHAT = {
    "developer": [{"role": "developer", "content": [text("a")], "name": "ops"}, HI],
    "null, absent and empty content under one id": [
        *(calling("a", content=None), answer("a")),
        *(calling("a"), answer("a", [text("1")])),
        *(calling("a", content="", refusal=None), answer("a")),
    ],
    "an id of another server": [calling("functions.f:0"), answer("functions.f:0")],
    "a custom call": [
        {
            "role": "assistant",
            "tool_calls": [{"id": "a", "type": "custom", "custom": {"name": "f", "input": "ls"}}],
        },
        answer("a"),
    ],
    "a deprecated call": [
        {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": None},
    ],
    "media": [
        user(
            {"type": "image_url", "image_url": {"url": PNG, "detail": "low"}},
            {"type": "input_audio", "input_audio": {"data": "QUJD", "format": "mp3"}},
            {"type": "file", "file": {"file_id": "f"}},
            {"type": "file", "file": {"file_data": "QUJD", "filename": "a.pdf"}},
        )
    ],
    "a refusal": [HI, assistant({"type": "refusal", "refusal": "no"})],
    "a spoken reply": [HI, {"role": "assistant", "audio": {"id": "audio_1"}}],
    "unknown things": [
        user({"type": "video_url", "video_url": {"url": "v"}}),
        {"role": "assistant", "content": "a", "reasoning_content": "because"},
    ],
}

SAID = {"type": "output_text", "text": "a", "annotations": [], "logprobs": []}
CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": ""}
SUMMARY = {"type": "summary_text", "text": "a\n\nb"}
THOUGHT = {"type": "reasoning", "summary": [], "encrypted_content": "e"}
RESPONSES = {
    "easy messages": [{"role": "developer", "content": "a"}, HI, HI | {"role": "assistant"}],
    "a whole response": [
        HI | {"type": "message"},
        THOUGHT | {"id": "rs_1", "summary": [SUMMARY, SUMMARY]},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        THOUGHT | {"summary": [SUMMARY], "content": None},
        assistant(SAID, {"type": "refusal", "refusal": "no"}) | {"id": "m", "phase": "commentary"},
        assistant(SAID),
        assistant(),
        CALL | {"id": "fc_1", "namespace": "n"},
        OUTPUT,
    ],
    "a repeated id": [
        CALL,
        OUTPUT,
        CALL,
        OUTPUT | {"output": [{"type": "input_text", "text": ""}]},
    ],
    "a custom call": [
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "*** Begin"},
        OUTPUT | {"type": "custom_tool_call_output"},
    ],
    "tools that the host runs": [
        {"type": "local_shell_call", "call_id": "a", "action": {}},
        OUTPUT,
        {"type": "computer_call", "call_id": "b", "action": {}},
        {"type": "computer_call_output", "call_id": "b", "output": {}},
    ],
    "media": [
        user(
            {"type": "input_image", "image_url": PNG},
            {"type": "input_image", "file_id": "f", "image_url": None, "detail": "low"},
            {"type": "input_file", "file_url": "https://example.com/a.pdf"},
            {"type": "input_file", "file_data": "data:text/csv;base64,QUJD", "filename": "a.csv"},
        )
    ],
    "unknown things": [{"type": "compaction", "encrypted_content": "e"}, {"type": "novel"}, HI],
}


@pytest.mark.parametrize("case", ANTHROPIC)
@pytest.mark.parametrize("system", ["Be brief.", [text("Be brief.")], [text("a"), text("b")]])
def test_anthropic_gets_back_what_it_sent(case, system):
    request = {"system": system, "messages": ANTHROPIC[case]}
    assert round_trip("anthropic", request) == request


@pytest.mark.parametrize("case", CHAT)
def test_chat_gets_back_what_it_sent(case):
    assert round_trip("openai-chat", CHAT[case]) == {"messages": CHAT[case]}


@pytest.mark.parametrize("case", RESPONSES)
def test_responses_gets_back_what_it_sent(case):
    assert round_trip("openai-responses", RESPONSES[case]) == {"input": RESPONSES[case]}


@pytest.mark.parametrize("case", RESPONSES)
def test_responses_items_may_be_stored_one_by_one(case):
    messages = [m for item in RESPONSES[case] for m in parse("openai-responses", item)]
    assert render("openai-responses", messages) == {"input": RESPONSES[case]}


def test_swe_agents_keys_are_stored_and_not_sent():
    observed = {"role": "tool", "content": "1", "tool_call_ids": ["a"], "agent": "main"}
    history = [calling("a", thought="hm", action="ls", message_type="action"), observed]
    assert parse("openai-chat", history)[0].extra["thought"] == "hm"
    assert round_trip("openai-chat", history) == {"messages": [calling("a"), answer("a", "1")]}


def test_a_result_after_the_users_words_still_answers_its_call():
    history = [HI, assistant(use("a")), user(text("go"), result("a"))]
    assert round_trip("anthropic", history)["messages"][2] == user(result("a"), text("go"))


@pytest.mark.parametrize(
    ("format", "history"),
    [
        ("anthropic", [HI, assistant(text("a"), use("a")), user(result("a", content="1"))]),
        ("openai-chat", [HI, calling("a", content=None), answer("a", "1")]),
        ("openai-responses", [HI, THOUGHT | {"summary": [SUMMARY]}, CALL, OUTPUT]),
    ],
)
def test_the_usual_spelling_costs_no_stored_bytes(format, history):
    owners = [owner for message in parse(format, history) for owner in (message, *message.content)]
    assert {(owner.extra, owner.shape) for owner in owners} == {(None, None)}


def test_no_messages_render_as_empty_lists():
    assert [render(f, []) for f in FORMATS] == [{"messages": []}, {"messages": []}, {"input": []}]
