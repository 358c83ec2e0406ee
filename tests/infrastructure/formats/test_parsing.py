import re

import pytest

from turnledger_domain.blocks import Reasoning, Text, ToolCall
from turnledger_domain.errors import InvalidArgument, InvalidMessage
from turnledger_infrastructure.formats import FORMATS, parse, render

HI = {"role": "user", "content": "hi"}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [HI, [HI], (HI | {"role": "User"},)])
def test_one_message_and_a_list_of_it_read_alike(format, value):
    (message,) = parse(format, value)
    assert (message.role, message.text, message.origin) == ("user", "hi", format)


@pytest.mark.parametrize(
    ("format", "request_"),
    [
        ("anthropic", {"model": "m", "system": "Be brief.", "messages": [HI]}),
        ("openai-chat", {"messages": [{"role": "developer", "content": "Be brief."}, HI]}),
        ("openai-responses", {"model": "m", "instructions": "Be brief.", "input": "hi"}),
    ],
)
def test_instructions_become_a_system_message(format, request_):
    said = [(message.role, message.text) for message in parse(format, request_)]
    assert said == [("system", "Be brief."), ("user", "hi")]


def test_each_result_is_its_own_message_and_pairing_is_not_judged():
    results = [{"type": "tool_result", "tool_use_id": id, "content": id} for id in "ab"]
    messages = parse("anthropic", {"role": "user", "content": results})
    assert [(m.role, m.result.call_id) for m in messages] == [("tool", "a"), ("tool", "b")]


def test_a_run_of_responses_items_is_one_message():
    items = [
        {"type": "reasoning", "summary": [], "encrypted_content": "e"},
        {"role": "assistant", "content": "On it."},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
    ]
    (message,) = parse("openai-responses", items)
    assert message.content == (Reasoning(encrypted="e"), Text("On it."), ToolCall("a", "f"))


def test_a_server_run_tool_opens_no_call():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    (message,) = parse("anthropic", {"role": "assistant", "content": [search]})
    assert message.tool_calls == []


def test_parsed_messages_share_nothing_with_their_source():
    block = {"type": "novel", "items": [1]}
    (message,) = parse("anthropic", {"role": "user", "content": [block]})
    block["items"].clear()
    assert message.content[0].value == {"type": "novel", "items": [1]}


def circular():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("format", "value", "error"),
    [
        ("anthropic", "hi", "Expected a request, a reply, a list of messages or one message"),
        ("anthropic", {"type": "error"}, "The value has no messages and no role"),
        ("anthropic", {"system": 1, "messages": []}, "system must be text or a list of blocks"),
        ("anthropic", {"system": "s", "messages": [HI, 1]}, "messages[1] must be an object"),
        ("anthropic", [HI | {"role": "tool"}], "messages[0].role must be one of user, assistant"),
        ("anthropic", [HI | {"content": [{"type": "tool_use"}]}], "messages[0].content[0] is a"),
        ("anthropic", [HI | {"x": circular()}], "messages[0] cannot be stored: JSON is nested"),
        ("openai-chat", [HI, {"role": "tool"}], "messages[1].tool_call_id is missing"),
        ("openai-chat", [HI | {"x": b"1"}], "messages[0] cannot be stored: JSON has no bytes"),
        ("openai-chat", {"choices": []}, "choices is empty"),
        ("openai-responses", [HI, {"type": "function_call"}], "input[1].call_id is missing"),
        ("openai-responses", {"output": [], "usage": {"input_tokens": -1}}, "usage.input_tokens"),
    ],
)
def test_malformed_input_is_refused_with_its_place_and_cause(format, value, error):
    with pytest.raises(InvalidMessage, match=f"^{re.escape(error)}"):
        parse(format, value)


@pytest.mark.parametrize("function", [parse, render])
@pytest.mark.parametrize("format", ["openai", None, []])
def test_an_unknown_format_is_answered_with_the_known_ones(function, format):
    with pytest.raises(InvalidArgument, match="anthropic, openai-chat, openai-responses"):
        function(format, [])
