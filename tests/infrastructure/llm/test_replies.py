"""A reply becomes messages that a session takes and its provider takes back."""

import pytest

from support.provider_server import Call, Said, least_request, reply_body
from support.validators import problems
from turnledger import Ledger
from turnledger_domain.blocks import Reasoning, ToolCall
from turnledger_domain.errors import InvalidArgument, InvalidMessage
from turnledger_domain.messages import Message, Usage
from turnledger_infrastructure.formats import FORMATS
from turnledger_infrastructure.llm.replies import Reply, read_reply

USAGE = Usage(10, 5, 70, 20)
LOOK, PAY = Call("c1", "look", {"order": 17}), Call("c2", "pay", {"amount": 12})
every_format = pytest.mark.parametrize("format", FORMATS)


def read(format, *args, **fields):
    return read_reply(format, reply_body(format, Said(*args, **fields)))


def ids(calls):
    return [call.id for call in calls]


def kept(reply):
    return ids(call for message in reply.messages for call in message.tool_calls)


def sent_back(format, reply, reasoned=()):
    """The next request of a session that appended the reply, which must be valid."""
    with Ledger("memory://") as ledger:
        session = ledger.create()
        results = [Message.tool_result(call_id, "done") for call_id in kept(reply)]
        session.append(Message.user("Go."), *reply.messages, *results, Message.user("And?"))
        request = session.render(format)
    assert problems(format, request, reasoned=reasoned) == []
    return request


@every_format
def test_an_sdks_object_reads_as_its_json_does(server, format):
    said = Said("On it.", [LOOK, PAY], "Hm.", USAGE)
    server.queue(said)
    response = server.create(format)(**least_request(format))
    reply = read_reply(format, response)
    assert reply == read_reply(format, reply_body(format, said))
    (message,) = reply.messages
    assert (message.text, message.model, message.usage) == ("On it.", "test-model", USAGE)
    assert (reply.id, reply.model, reply.usage) == ("reply_1", "test-model", USAGE)
    assert (kept(reply), reply.dropped, reply.cut_off) == (["c1", "c2"], (), False)


@every_format
def test_a_call_that_may_be_cut_off_is_dropped_though_it_parses(format):
    reply = read(format, "On it.", [LOOK, PAY], stop="length")
    assert (kept(reply), ids(reply.dropped), reply.cut_off) == (["c1"], ["c2"], True)
    assert "c2" not in str(sent_back(format, reply))


@every_format
def test_a_reply_that_was_only_a_cut_off_call_leaves_its_usage_and_no_message(format):
    reply = read(format, calls=[PAY], thinking="Hm.", usage=USAGE, stop="length")
    assert (reply.messages, ids(reply.dropped), reply.usage) == ((), ["c2"], USAGE)


@every_format
def test_text_that_was_cut_off_is_kept(format):
    reply = read(format, "It was the best of", stop="length")
    assert (reply.messages[0].text, reply.cut_off) == ("It was the best of", True)
    assert "It was the best of" in str(sent_back(format, reply))


@every_format
@pytest.mark.parametrize("text", ["", " \n"])
def test_an_empty_reply_has_no_message(format, text):
    reply = read(format, text)
    assert (reply.messages, reply.usage, reply.cut_off) == ((), Usage(10, 5), False)


@every_format
def test_calls_with_empty_or_repeated_ids_can_still_be_appended(format):
    reply = read(format, calls=[Call("", "a"), Call("call_1", "b"), Call("call_1", "c")])
    assert kept(reply) == ["call_2", "call_1", "call_3"]
    assert sent_back(format, reply)


def test_running_out_of_window_is_told_from_running_out_of_output():
    reply = read("anthropic", "So", [PAY], stop="model_context_window_exceeded")
    assert (reply.out_of_window, reply.cut_off, ids(reply.dropped)) == (True, True, ["c2"])
    assert not read("anthropic", "So", stop="length").out_of_window


def test_a_call_that_text_follows_was_finished():
    body = reply_body("anthropic", Said(calls=[LOOK], stop="length"))
    body["content"].append({"type": "text", "text": "And th"})
    assert kept(read_reply("anthropic", body)) == ["c1"]


def test_when_anthropic_names_the_unfinished_call_the_others_stay():
    body = reply_body("anthropic", Said(calls=[LOOK], stop="length"))
    cut = {"tool_use_id": "c2", "name": "pay", "partial_json": '{"amount":12'}
    body["incomplete_content"] = [cut | {"type": "incomplete_tool_use"}]
    reply = read_reply("anthropic", body)
    assert (kept(reply), reply.dropped) == (["c1"], (ToolCall("c2", "pay", '{"amount":12'),))


@pytest.mark.parametrize(("stop", "blocks"), [("max_tokens", 1), ("pause_turn", 2)])
def test_a_server_tool_call_goes_only_if_it_may_be_cut_off(stop, blocks):
    body = reply_body("anthropic", Said("Searching.", stop=stop))
    body["content"].append({"type": "server_tool_use", "id": "s1", "name": "web", "input": {}})
    reply = read_reply("anthropic", body)
    assert (len(reply.messages[0].content), reply.dropped) == (blocks, ())


def test_an_earlier_call_that_is_visibly_unfinished_is_dropped_too():
    reply = read("openai-chat", calls=[Call("c1", "look", '{"ord'), PAY], stop="length")
    assert ids(reply.dropped) == ["c1", "c2"]


def test_bad_arguments_that_the_model_finished_are_for_the_host_to_answer():
    assert kept(read("openai-chat", calls=[Call("c1", "look", "{order: 17}")])) == ["c1"]


def test_the_last_call_of_an_incomplete_response_goes_whatever_its_status():
    body = reply_body("openai-responses", Said(calls=[LOOK, PAY], stop="length"))
    body["output"][-1]["status"] = "completed"
    reply = read_reply("openai-responses", body)
    assert (ids(reply.dropped), reply.stop_reason) == (["c2"], "max_output_tokens")


def test_reasoning_is_not_sent_without_the_call_that_it_led_to():
    body = reply_body("openai-responses", Said(calls=[LOOK, PAY], thinking="Hm."))
    body["output"][1]["status"] = "in_progress"
    reply = read_reply("openai-responses", body)
    assert (kept(reply), ids(reply.dropped)) == (["c2"], ["c1"])
    request = sent_back("openai-responses", reply, [item["id"] for item in body["output"][1:]])
    assert "reasoning" not in str(request)


def test_reasoning_that_led_to_nothing_is_left_out():
    body = reply_body("openai-responses", Said("First.", thinking="Hm.", stop="length"))
    body["output"].reverse()
    (message,) = read_reply("openai-responses", body).messages
    assert not any(isinstance(block, Reasoning) for block in message.content)


def test_the_first_of_several_choices_is_read():
    body = reply_body("openai-chat", "First.")
    body["choices"] += reply_body("openai-chat", Said("Second.", stop="length"))["choices"]
    reply = read_reply("openai-chat", body)
    assert (reply.messages[0].text, reply.cut_off) == ("First.", False)


def test_no_choices_is_an_empty_reply():
    assert read_reply("openai-chat", {"choices": []}) == Reply(())


@every_format
def test_a_200_that_holds_an_error_is_a_failure(server, format):
    error = {"code": "overloaded", "message": "Busy."}
    server.queue({"error": error})
    response = server.create(format)(**least_request(format))
    assert read_reply(format, response) == Reply((), error=error)
    assert read_reply(format, {"error": "Busy."}).error == {"message": "Busy."}


def test_a_failed_response_is_a_failure_even_with_no_cause():
    body = reply_body("openai-responses", Said(calls=[PAY])) | {"status": "failed"}
    reply = read_reply("openai-responses", body)
    assert reply.error
    assert (reply.messages, reply.usage) == ((), Usage(10, 5))


@every_format
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (None, "not NoneType"),
        ("Hello.", "not str"),
        (iter([]), "not list_iterator"),
        ({"messages": [], "input": []}, "has no (content|choices|output)"),
        ({"content": 7, "choices": 7, "output": 7}, "not a number"),
        ({"role": "user", "content": "", "choices": [], "output": []}, "not from 'user'"),
    ],
)
def test_what_is_no_reply_is_refused_with_the_cause(format, value, cause):
    with pytest.raises(InvalidMessage, match=cause):
        read_reply(format, value)


def test_an_unknown_format_is_refused():
    with pytest.raises(InvalidArgument, match="no format 'gemini'"):
        read_reply("gemini", {})
