"""Replies as the providers' own SDKs build them. No client is made, and nothing is sent."""

from datetime import date

import pytest
from anthropic.types import Message as AnthropicReply
from anthropic.types import TextBlock
from anthropic.types.parsed_message import ParsedTextBlock
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk, ParsedChatCompletionMessage
from openai.types.responses import ParsedResponseFunctionToolCall, Response
from pydantic import BaseModel

from support.rendering import round_trip, sent
from turnledger_domain.messages import Message, Usage
from turnledger_infrastructure.formats import parse

USAGE = Usage(input_tokens=10, output_tokens=5, cache_read_tokens=70, cache_write_tokens=20)
CACHED = {"cached_tokens": 70, "cache_write_tokens": 20}

BLOCKS = [
    {"type": "thinking", "thinking": "hm", "signature": "s"},
    {"type": "text", "text": "On it."},
    {"type": "tool_use", "id": "a", "name": "f", "input": {"q": None}},
]
ANTHROPIC = AnthropicReply(
    id="msg_1",
    type="message",
    role="assistant",
    model="m",
    content=BLOCKS,
    stop_reason="tool_use",
    usage={
        "input_tokens": 10,
        "output_tokens": 5,
        "cache_read_input_tokens": 70,
        "cache_creation_input_tokens": 20,
    },
)

CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}
COMPLETION = {"id": "c", "created": 1, "model": "m"}


def completion(message):
    return ChatCompletion(
        **COMPLETION,
        object="chat.completion",
        choices=[{"index": 0, "finish_reason": "stop", "message": message}],
        usage={
            "prompt_tokens": 100,
            "completion_tokens": 5,
            "total_tokens": 105,
            "prompt_tokens_details": CACHED,
        },
    )


ITEMS = [
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "e"},
    {
        "type": "message",
        "id": "msg_1",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": "On it.", "annotations": []}],
    },
    {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "f", "arguments": "{}"},
]
RESPONSE = Response.construct(
    id="resp_1",
    object="response",
    model="m",
    instructions="Be brief.",
    output=ITEMS,
    usage={"input_tokens": 100, "output_tokens": 5, "input_tokens_details": CACHED},
)


class Booking(BaseModel):
    day: date


BOOKING = Booking(day=date(2026, 3, 1))


@pytest.mark.parametrize("as_given", [lambda reply: reply, lambda reply: reply.model_dump()])
@pytest.mark.parametrize(
    ("format", "reply", "expected"),
    [
        ("anthropic", ANTHROPIC, [{"role": "assistant", "content": BLOCKS}]),
        ("openai-chat", completion(CALLING | {"refusal": None, "annotations": []}), [CALLING]),
        ("openai-responses", RESPONSE, ITEMS),
    ],
)
def test_a_reply_is_one_message_with_its_model_and_usage(format, reply, expected, as_given):
    (message,) = parse(format, as_given(reply))
    assert (message.model, message.usage, message.extra) == ("m", USAGE, None)
    assert sent(format, [Message.user("hi"), message, Message.tool_result("a", "1")])[1:-1] == (
        expected
    )


def test_sdk_objects_are_read_inside_dicts_and_lists():
    (message,) = parse("anthropic", [{"role": "assistant", "content": ANTHROPIC.content}])
    assert message.content == parse("anthropic", ANTHROPIC)[0].content
    assert parse("openai-responses", RESPONSE.output) == parse("openai-responses", ITEMS)
    assert parse("openai-chat", [completion(CALLING).choices[0].message]) == (
        parse("openai-chat", CALLING)
    )


def test_what_an_sdk_parsed_is_not_kept():
    block = ParsedTextBlock[Booking](type="text", text="{}", parsed_output=BOOKING)
    message = ParsedChatCompletionMessage[Booking](role="assistant", content="{}", parsed=BOOKING)
    call = ParsedResponseFunctionToolCall(**ITEMS[2], parsed_arguments=BOOKING)
    assert parse("anthropic", {"role": "assistant", "content": [block]})[0].content[0].extra is None
    assert parse("openai-chat", message)[0].extra is None
    assert parse("openai-responses", call)[0].content[0].extra == {"id": "fc_1"}


def test_a_chat_stream_that_the_sdk_assembled_goes_back_clean():
    stream = ChatCompletionStreamState()
    delta = {"role": "assistant", "tool_calls": [CALL | {"index": 0}]}
    choice = {"index": 0, "delta": delta, "finish_reason": "tool_calls"}
    stream.handle_chunk(
        ChatCompletionChunk(**COMPLETION, object="chat.completion.chunk", choices=[choice])
    )
    messages = parse("openai-chat", stream.get_final_completion())
    assert sent("openai-chat", [*messages, Message.tool_result("a", "1")])[0] == CALLING


def test_nulls_that_a_dump_adds_to_items_are_not_sent():
    items = [item.model_dump() for item in RESPONSE.output[:2]]
    reasoning, message = round_trip("openai-responses", items)["input"]
    assert "status" not in reasoning
    assert message["content"] == ITEMS[1]["content"]


def test_a_citations_file_id_is_not_sent():
    citation = {
        "type": "page_location",
        "cited_text": "a",
        "document_index": 0,
        "document_title": None,
        "start_page_number": 1,
        "end_page_number": 2,
    }
    block = TextBlock(type="text", text="a", citations=[citation | {"file_id": "f"}])
    messages = parse("anthropic", {"role": "assistant", "content": [block]})
    assert sent("anthropic", messages)[1]["content"][0]["citations"] == [citation]


def test_a_spoken_reply_goes_back_as_its_id_and_its_words():
    audio = {"id": "audio_1", "data": "QUJD", "expires_at": 1, "transcript": "Hello."}
    messages = parse("openai-chat", completion({"role": "assistant", "audio": audio}))
    assert sent("openai-chat", messages) == [
        {"role": "assistant", "content": "Hello.", "audio": {"id": "audio_1"}}
    ]


def test_a_refusal_is_what_the_assistant_said():
    messages = parse("openai-chat", completion({"role": "assistant", "refusal": "No."}))
    assert sent("anthropic", messages)[1] == {"role": "assistant", "content": "No."}
