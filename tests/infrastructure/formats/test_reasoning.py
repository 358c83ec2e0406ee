"""Reasoning is a proof about what surrounds it: it goes back whole, or not at all."""

import pytest

from support.rendering import sent
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats import parse

HI = {"role": "user", "content": "hi"}
THINKING = {"type": "thinking", "thinking": "secret", "signature": "s"}
REDACTED = {"type": "redacted_thinking", "data": "secret"}
TEXT = {"type": "text", "text": "Done."}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "secret"}
SAID = {"role": "assistant", "content": "Done."}
CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "1"}


def turn(*blocks):
    return parse("anthropic", [HI, {"role": "assistant", "content": list(blocks)}])


def use(id):
    return {"type": "tool_use", "id": id, "name": "f", "input": {}}


def items(*wire):
    return sent("openai-responses", parse("openai-responses", wire))


def test_signed_thinking_survives_storage_and_unsigned_thinking_is_left_out():
    history = turn(THINKING, {"type": "thinking", "thinking": "unsigned"}, TEXT)
    assert sent("anthropic", history)[1]["content"] == [THINKING, TEXT]


def test_a_signed_turn_is_repaired_with_a_result_and_never_edited():
    blocks = [THINKING, use("a"), THINKING, use("b")]
    history = [*turn(*blocks), Message.tool_result("a", "1"), Message.user("Stop.")]
    _, response, results, _ = sent("anthropic", history)
    assert response["content"] == blocks
    real, added = results["content"]
    assert (real["content"], added["tool_use_id"], added["is_error"]) == ("1", "b", True)
    assert added["content"].startswith("No result was recorded")


def test_thinking_made_before_an_edit_of_its_prefix_is_left_out():
    history = [*turn(THINKING, REDACTED, TEXT), *turn(THINKING, TEXT)]
    responses = sent("anthropic", history, stale=[1, 2])[1::2]
    assert [response["content"] for response in responses] == [[TEXT], [THINKING, TEXT]]


def test_a_turn_whose_thinking_is_stale_may_be_edited():
    history = [*turn(THINKING, use("a")), Message.user("Stop.")]
    assert [block["type"] for block in sent("anthropic", history, stale={2})[1]["content"]] == [
        "text"
    ]


def test_reasoning_goes_to_no_other_provider():
    history = [*turn(THINKING, REDACTED, TEXT), *parse("openai-responses", [HI, REASONING, SAID])]
    assert sent("openai-chat", history) == [HI, SAID, HI, SAID]
    assert sent("openai-responses", history)[:2] == sent("anthropic", history)[2:] == [HI, SAID]


@pytest.mark.parametrize("after", [[], [HI]])
def test_reasoning_that_lost_its_following_item_is_left_out(after):
    assert items(HI, REASONING, *after) == [HI, *after]


def test_reasoning_is_not_joined_to_the_reply_of_a_later_attempt():
    retry = parse("openai-responses", {"model": "m", "output": [SAID]})
    assert sent("openai-responses", [*parse("openai-responses", REASONING), *retry]) == [SAID]


def test_reasoning_keeps_its_unanswered_call_even_when_stored_item_by_item():
    call = CALL | {"id": "fc_1"}
    history = [m for item in (REASONING, call, HI) for m in parse("openai-responses", item)]
    *response, output, _ = sent("openai-responses", history)
    assert response == [REASONING, call]
    assert output["output"].startswith("No result was recorded")


def test_reasoning_that_the_server_never_kept_is_left_out_with_the_ids_that_need_it():
    unkept = {"type": "reasoning", "id": "rs_1", "summary": []}
    search = {"type": "web_search_call", "id": "ws_1"}
    later = SAID | {"id": "msg_2"}
    response = [unkept, search, SAID | {"id": "msg_1"}, CALL | {"id": "fc_1"}]
    assert items(*response, OUTPUT, later) == [SAID, CALL, OUTPUT, later]


def test_a_response_stored_twice_repeats_no_item_id():
    response = [REASONING, SAID | {"id": "msg_1"}]
    assert items(*response, HI, *response) == [*response, HI, SAID]
