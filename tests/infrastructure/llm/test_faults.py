"""Errors are classified as the real SDKs deliver them."""

import asyncio

import anthropic
import msgspec
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.provider_errors import ROWS, anthropic_error, openai_error
from support.provider_server import least_request
from turnledger_infrastructure.llm.faults import Fault, classify
from turnledger_infrastructure.llm.replies import read_reply
from turnledger_infrastructure.llm.streams import assembler

SDK_ERRORS = (anthropic.APIError, openai.APIError)
OVERFLOW = "prompt is too long: 9000 tokens > 8000 maximum"


def arriving(*ways):
    rows = [row for row in ROWS.values() if row.arrives in ways]
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


def meaning(fault):
    return fault.kind, (fault.input_tokens, fault.output_tokens, fault.limit)


def raised(server, row):
    server.queue(row.answer())
    with pytest.raises(SDK_ERRORS) as caught:
        list(server.create(row.format)(**least_request(row.format), stream=row.arrives == "stream"))
    return caught.value


def caused_by(cause, error=None):
    error = error or RuntimeError("The model call failed.")
    error.__cause__ = cause
    return error


@arriving("status", "stream")
def test_what_an_sdk_raises_is_classified(server, row):
    error = raised(server, row)
    fault = classify(error)
    assert meaning(fault) == (row.kind, row.numbers)
    assert fault.status == row.status or row.arrives == "stream"
    assert classify(caused_by(caused_by(error))) == fault


@arriving("stream")
def test_what_an_async_stream_manager_raises_is_classified(server, row):
    async def read():
        stream = server.stream(row.format, asynchronous=True)
        async with stream(**least_request(row.format)) as events:
            return [event async for event in events]

    server.queue(row.answer())
    with pytest.raises(SDK_ERRORS) as caught:
        asyncio.run(read())
    assert meaning(classify(caught.value)) == (row.kind, row.numbers)


@arriving("event")
def test_an_error_event_that_the_sdk_lets_through_is_classified(server, row):
    server.queue(row.answer())
    stream = assembler(row.format)
    for event in server.create(row.format)(**least_request(row.format), stream=True):
        stream.take(event)
    assert meaning(classify(event)) == meaning(classify(stream.error)) == (row.kind, row.numbers)


@arriving("reply")
def test_a_200_that_is_not_a_whole_answer_is_noticed(server, row):
    server.queue(row.answer())
    reply = read_reply(row.format, server.create(row.format)(**least_request(row.format)))
    assert reply.cut_off or not reply.messages
    assert (reply.error and classify(reply.error).kind) == row.kind
    assert reply.out_of_window == (row.name == "anthropic-during-generation")


@arriving("exception")
def test_what_a_library_raises_in_process_is_classified(row):
    assert meaning(classify(row.exception())) == (row.kind, row.numbers)


@arriving("stream", "event")
def test_a_streams_error_means_the_same_as_a_dict(row):
    assert meaning(classify(row.body)) == (row.kind, row.numbers)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("anthropic", "invalid_request_error"),
        ("anthropic-image-code", "image_dimensions_too_large"),
        ("chat", "context_length_exceeded"),
        ("gemini", "INVALID_ARGUMENT"),
        ("llama.cpp", "exceed_context_size_error"),
        ("litellm", None),
    ],
)
def test_the_code_is_the_most_telling_one(server, name, code):
    assert classify(raised(server, ROWS[name])).code == code


def test_no_text_of_a_message_is_kept():
    fault = classify({"code": "Alice lives at 4 Elm Street", "type": "x" * 65, "message": "Alice"})
    assert fault == Fault("other")


@pytest.mark.parametrize("mark", [{"status": 429}, {"code": "429"}, {"type": "rate_limit_error"}])
def test_a_rate_limit_is_never_an_overflow_whatever_it_says(mark):
    assert classify(mark | {"message": OVERFLOW}, ["too long"]).kind == "rate_limit"


def test_a_spent_quota_is_billing_though_it_comes_as_a_429():
    error = openai_error("You exceeded your current quota", "insufficient_quota")
    assert classify(error | {"status": 429}).kind == "billing"


@pytest.mark.parametrize(
    "words", ["too many tokens", "too large", "too long", "token limit", "reduce"]
)
def test_loose_words_are_not_an_overflow(words):
    assert classify(anthropic_error(f"Refused: {words}.")).kind == "other"


@pytest.mark.parametrize("pattern", [r"window\s+FULL", "full (", "^no_room$|no_room"])
def test_a_caller_can_add_a_wording(pattern):
    error = openai_error("Window full (9 over)", "no_room")
    assert (classify(error).kind, classify(error, [pattern]).kind) == ("other", "overflow")


def test_an_error_that_was_merely_being_handled_is_not_a_cause():
    error = KeyError("model")
    error.__context__ = ValueError(OVERFLOW)
    assert classify(error).kind == "other"


def test_what_a_failed_response_echoes_is_not_evidence():
    response = {
        "error": {"code": "server_error", "message": "Try again."},
        "instructions": OVERFLOW,
        "metadata": {"message": OVERFLOW},
        "output": [{"message": OVERFLOW}],
    }
    fault = classify({"type": "response.failed", "response": response})
    assert fault == Fault("other", code="server_error")


def test_an_error_that_a_gateway_quotes_is_read():
    quoted = '{"error":{"message":"prompt is too long: 9,000 tokens \\u003e 8,000 maximum"}}'
    error = openai_error("Provider returned error", 400, metadata={"raw": quoted})
    assert meaning(classify(error)) == ("overflow", (9000, None, 8000))


def test_an_error_shaped_like_botocores_is_read():
    error = Exception("An error occurred")
    error.response = {
        "Error": {"Code": "ThrottlingException", "Message": "Slow down."},
        "ResponseMetadata": {"HTTPStatusCode": 400},
    }
    assert classify(error) == Fault("rate_limit", 400, "ThrottlingException")


def test_a_long_tool_description_is_not_content_to_clip():
    message = "string too long. Expected a string with maximum length 1024"
    assert classify(openai_error(message, param="tools[0].function.description")).kind == "other"


def test_an_error_that_loops_or_breaks_when_read_is_still_classified():
    class Broken(Exception):
        @property
        def body(self):
            raise RuntimeError

        def __str__(self):
            raise RuntimeError

    inner, looped = ValueError(OVERFLOW), {}
    looped["error"] = looped
    assert classify(caused_by(caused_by(Broken(), inner), Broken())).kind == "overflow"
    assert classify(caused_by(inner, inner)).kind == "overflow"
    assert classify(looped) == Fault("other")


KEYS = st.sampled_from(["error", "message", "code", "status", "type", "param", "n_ctx", "body"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()


@pytest.mark.long
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)))
def test_anything_at_all_gives_a_fault_that_can_be_stored(value):
    fault = classify(value)
    assert msgspec.json.decode(msgspec.json.encode(fault), type=Fault) == fault
