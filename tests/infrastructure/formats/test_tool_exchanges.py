"""Calls and results that a provider would refuse as they were recorded."""

import pytest

from support.rendering import sent
from turnledger_domain.blocks import Text, ToolCall, ToolResult
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats import FORMATS, parse

HI = Message.user("hi")
each_format = pytest.mark.parametrize("format", FORMATS)


def calling(*ids, arguments="{}"):
    return Message.assistant(tool_calls=[ToolCall(id, "refund", arguments) for id in ids])


def answer(id, text="done", **fields):
    return Message("tool", (ToolResult(id, (Text(text),), **fields),), name="refund")


@each_format
def test_a_result_that_outlived_its_call_is_sent_as_user_text(format):
    summary = Message("summary", (Text("A refund was begun."),))
    assert sent(format, [summary, Message.assistant("Ok."), answer("a", "refunded")])[2] == {
        "role": "user",
        "content": "[The result of tool call a (refund), which is not shown in this "
        "conversation:]\nrefunded",
    }


@each_format
def test_a_late_result_is_sent_as_a_correction(format):
    unknown = answer("a", "Nobody knows.", is_error=True, outcome="unknown")
    late = sent(format, [HI, calling("a"), unknown, answer("a", "refunded", outcome="late")])[-1]
    assert late["role"] == "user"
    assert late["content"].startswith("[Correction: the outcome of tool call a (refund) was")
    assert late["content"].endswith("\nrefunded")


@each_format
def test_a_call_that_the_history_left_behind_is_sent_as_text(format):
    said = sent(format, [HI, calling("a", arguments='{"order":17}'), HI])[1]
    assert said["content"].startswith('[Tool call: refund({"order":17}). No result was recorded')


def test_an_id_reused_across_turns_is_renamed_and_each_call_keeps_its_own_result():
    turns = [HI, calling("call_0"), answer("call_0", "1"), calling("call_0"), answer("call_0", "2")]
    blocks = [message["content"][0] for message in sent("anthropic", turns)[1:]]
    assert [block["id"] for block in blocks[::2]] == ["call_0", "call_0_2"]
    results = [(block["tool_use_id"], block["content"]) for block in blocks[1::2]]
    assert results == [("call_0", "1"), ("call_0_2", "2")]


def test_a_new_name_holds_when_a_later_call_arrives_with_it():
    ids = ["a", "a", "a_2", "fn.get:0", "x" * 41, ""]
    messages = sent("openai-chat", [m for id in ids for m in (calling(id), answer(id))])
    given = [message["tool_call_id"] for message in messages[1::2]]
    assert given == ["a", "a_2", "a_2_2", "fn_get_0", "x" * 32, "call"]


def test_results_keep_their_order_and_what_stood_between_follows_them():
    history = [calling("a"), Message.system("s"), calling("b"), answer("b"), answer("z")]
    messages = sent("openai-chat", [*history, Message.context("c"), answer("a")])
    assert [call["id"] for call in messages[0]["tool_calls"]] == ["a", "b"]
    order = [message.get("tool_call_id", message["role"]) for message in messages[1:]]
    assert order == ["b", "a", "system", "user"]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (answer("a", "no such order", is_error=True), "Error: no such order"),
        (answer("a", "Error 404", is_error=True), "Error 404"),
        (answer("a", "", is_error=True), "Error: the tool failed and gave no output."),
        (answer("a", "Denied.", is_error=True, outcome="denied"), "Denied."),
    ],
)
def test_an_error_reads_as_one_where_there_is_no_field_for_it(result, expected):
    assert sent("openai-chat", [calling("a"), result])[1]["content"] == expected
    assert sent("openai-responses", [calling("a"), result])[1]["output"] == expected


@pytest.mark.parametrize(
    "arguments",
    ['{"amount":12', "[1]", '{"n":NaN}', '{"n":1e999}', '{"a":' * 5000 + "1" + "}" * 5000],
    ids=lambda arguments: arguments[:12],
)
def test_arguments_that_are_no_json_object_are_wrapped_for_anthropic_alone(arguments):
    history = [HI, calling("a", arguments=arguments), answer("a")]
    assert sent("anthropic", history)[1]["content"][0]["input"] == {"input": arguments}
    assert sent("openai-responses", history)[1]["arguments"] == arguments


@pytest.mark.parametrize(("arguments", "input"), [("", {}), ('{"q":"\\ud83d"}', {"q": "\ufffd"})])
def test_arguments_that_are_nearly_an_object_become_one(arguments, input):
    history = [HI, calling("a", arguments=arguments), answer("a")]
    assert sent("anthropic", history)[1]["content"][0]["input"] == input


def test_a_deprecated_call_is_an_ordinary_one_for_other_providers():
    function = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
    history = parse("openai-chat", [function, {"role": "function", "name": "f", "content": "1"}])
    assert sent("openai-responses", history) == [
        {"type": "function_call", "call_id": "f", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "f", "output": "1"},
    ]


def test_a_built_in_call_without_its_output_never_takes_an_ordinary_calls_result():
    shell = parse("openai-responses", {"type": "local_shell_call", "call_id": "a"})
    history = [HI, calling("a"), answer("a")]
    assert sent("openai-responses", [*shell, *history]) == sent("openai-responses", history)
