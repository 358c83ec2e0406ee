"""No call opens that must not run, and nothing that an SDK can send goes unjudged."""

from typing import Literal, get_args, get_origin

import pytest
from anthropic import types as claude
from anthropic.types import beta
from openai.types import chat, responses
from openai.types.chat import chat_completion, chat_completion_chunk
from openai.types.responses.response import IncompleteDetails

from support.provider_server import Call, Said, events_of, reply_body
from turnledger import Message
from turnledger_infrastructure.formats import FORMATS
from turnledger_infrastructure.formats.vocabulary import BLOCKS, STOPS
from turnledger_infrastructure.llm.replies import read_reply
from turnledger_infrastructure.llm.streams import assembler

ANTHROPIC, CHAT, RESPONSES = FORMATS
CALLS = [Call("c1", "pay", {"amount": 1}), Call("c2", "pay", {"amount": 2})]
ADVICE = "An SDK has something new. Read what it means for tools, and add it to vocabulary.py."


def words(annotation):
    """The values of a literal, or the `type` of each model in a union."""
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    if hasattr(annotation, "model_fields"):
        return field(annotation, "type")
    return set().union(*map(words, get_args(annotation)))


def field(model, name):
    return words(model.model_fields[name].annotation)


def both_ways(format, body):
    stream = assembler(format)
    for event in events_of(format, body):
        stream.take(event)
    assert stream.reply() == read_reply(format, body)
    return stream.reply()


def opened(messages):
    return [call.id for message in messages for call in message.tool_calls]


def test_every_stop_reason_in_the_sdks_is_classified():
    found = [
        *(words(claude.StopReason), words(beta.BetaStopReason)),
        *(
            field(module.Choice, "finish_reason")
            for module in (chat_completion, chat_completion_chunk)
        ),
        *(words(responses.ResponseStatus), field(IncompleteDetails, "reason")),
    ]
    assert all(found)
    assert set().union(*found) - STOPS.keys() == set(), ADVICE


@pytest.mark.parametrize(
    ("format", "union"),
    [
        (ANTHROPIC, claude.ContentBlock),
        (ANTHROPIC, beta.BetaContentBlock),
        (CHAT, chat.ChatCompletionMessageToolCallUnion),
        (RESPONSES, responses.ResponseOutputItem),
    ],
    ids=["anthropic", "anthropic beta", "chat", "responses"],
)
def test_every_block_type_in_the_sdks_is_classified(format, union):
    assert len(words(union)) > 1
    assert words(union) - BLOCKS[format].keys() == set(), ADVICE


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "stop", ["filter", "schema_enforcement_failed", "SAFETY", "pause_turn", "a_new_reason"]
)
def test_no_call_opens_from_a_reply_that_the_provider_did_not_stand_by(format, stop):
    reply = both_ways(format, reply_body(format, Said("Paying.", CALLS, "Hm.", stop=stop)))
    assert (opened(reply.messages), [call.id for call in reply.dropped]) == ([], ["c1", "c2"])
    assert reply.messages[0].text == "Paying."


@pytest.mark.parametrize("stop", ["stop", "STOP", "eos", "tool_use", ""])
def test_a_compatible_servers_word_for_an_ordinary_ending_opens_its_calls(stop):
    reply = read_reply(CHAT, reply_body(CHAT, Said(calls=CALLS, stop=stop)))
    assert (opened(reply.messages), reply.cut_off) == (["c1", "c2"], False)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("stop", [None, "filter", "a_new_reason", *STOPS])
def test_parse_gives_the_calls_that_the_guard_would_open(format, stop):
    body = reply_body(format, Said("Paying.", CALLS, "Hm.", stop=stop))
    assert tuple(Message.parse(format, body)) == read_reply(format, body).messages


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("stop", "ids"), [("length", ["c1"]), ("filter", []), ("pause_turn", [])])
def test_parse_leaves_out_the_calls_that_must_not_run(format, stop, ids):
    assert opened(Message.parse(format, reply_body(format, Said(calls=CALLS, stop=stop)))) == ids


def test_an_item_that_says_it_is_unfinished_opens_no_call_unless_it_was_answered():
    call = {"type": "function_call", "call_id": "a", "name": "pay", "arguments": "{}"}
    cut = call | {"status": "incomplete"}
    answer = {"type": "function_call_output", "call_id": "a", "output": "Paid."}
    assert opened(Message.parse(RESPONSES, [cut])) == []
    assert opened(Message.parse(RESPONSES, [cut, answer, cut])) == ["a"]


def test_no_call_opens_beside_a_refusal_in_words():
    body = reply_body(CHAT, Said(calls=CALLS))
    body["choices"][0]["message"]["refusal"] = "I cannot."
    assert opened(both_ways(CHAT, body).messages) == []
    assert opened(Message.parse(CHAT, body["choices"][0]["message"])) == []
    body = reply_body(RESPONSES, Said("x", CALLS))
    body["output"][0]["content"] = [{"type": "refusal", "refusal": "I cannot."}]
    assert opened(both_ways(RESPONSES, body).messages) == []
    assert opened(Message.parse(RESPONSES, body)) == []


@pytest.mark.parametrize(("stop", "left"), [(None, 3), ("length", 2), ("filter", 1)])
def test_a_built_in_tool_that_the_host_runs_is_held_to_the_same_rules(stop, left):
    body = reply_body(RESPONSES, Said("Running.", stop=stop))
    shell = {"type": "shell_call", "status": "completed", "action": {"commands": ["rm x"]}}
    body["output"] += [shell | {"call_id": "a"}, shell | {"call_id": "b"}]
    assert len(both_ways(RESPONSES, body).messages[0].content) == left
    assert len(Message.parse(RESPONSES, body)[0].content) == left


def test_only_the_last_model_of_a_fallback_has_its_calls_and_thinking_kept():
    def hop(id):
        return reply_body(ANTHROPIC, Said(id, [Call(id, "pay")], "Hm."))["content"]

    def search(id):
        return {"type": "server_tool_use", "id": id, "name": "web_search", "input": {}}

    fallback = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "test-model"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}
    content = [
        *hop("a"),
        search("s1"),
        found,
        fallback,
        *hop("b"),
        search("s2"),
        fallback,
        *hop("c"),
    ]
    body = reply_body(ANTHROPIC, Said(calls=CALLS)) | {"content": content}
    reply = both_ways(ANTHROPIC, body)
    assert ([call.id for call in reply.dropped], reply.cut_off) == (["a", "b"], False)
    expected = [hop("a")[1], search("s1"), found, fallback, hop("b")[1], fallback, *hop("c")]
    [whole] = Message.parse(ANTHROPIC, {"role": "assistant", "content": content})
    assert reply.messages[0].content == whole.content
    assert [getattr(b, "value", None) or type(b).__name__ for b in whole.content] == [
        {"text": "Text", "thinking": "Reasoning", "tool_use": "ToolCall"}.get(b["type"], b)
        for b in expected
    ]


def test_a_history_keeps_a_call_before_a_fallback_that_did_run():
    call = {"type": "tool_use", "id": "a", "name": "pay", "input": {}}
    history = [
        {"role": "assistant", "content": [call, {"type": "fallback"}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]},
    ]
    assert opened(Message.parse(ANTHROPIC, history)) == ["a"]
