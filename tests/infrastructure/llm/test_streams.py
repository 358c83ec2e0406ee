"""A stream gives the reply that would have come whole, and never a call that it cut off."""

import asyncio
import copy
import json

import pytest
from pydantic import BaseModel

from support.provider_server import (
    Call,
    Events,
    Said,
    events_of,
    least_request,
    reply_body,
    reply_events,
)
from support.rendering import sent
from turnledger_domain.blocks import ToolCall
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.messages import Message, Usage
from turnledger_infrastructure.formats import FORMATS
from turnledger_infrastructure.llm.replies import read_reply
from turnledger_infrastructure.llm.streams import assembler

ANTHROPIC, CHAT, RESPONSES = FORMATS
USAGE = Usage(10, 5, 70, 20)
LOOK, PAY = Call("c1", "look", {"order": "注文 17"}), Call("c2", "pay", {"amount": 1200})
FULL = Said("On it, at once.", [LOOK, Call("c0", "now"), PAY], "Let me think.", USAGE)
every_format = pytest.mark.parametrize("format", FORMATS)


def assembled(format, events):
    stream = assembler(format)
    for event in events:
        stream.take(event)
    return stream


def calls(reply):
    return [call for message in reply.messages for call in message.tool_calls]


def raw(server, format):
    return list(server.create(format)(**least_request(format), stream=True))


def managed(server, format, **params):
    with server.stream(format)(**least_request(format), **params) as events:
        return list(events)


def managed_async(server, format):
    async def read():
        async with server.stream(format, asynchronous=True)(**least_request(format)) as events:
            return [event async for event in events]

    return asyncio.run(read())


def with_content(format, content):
    body = reply_body(format, "")
    if format == CHAT:
        body["choices"][0]["message"] |= content
        return body
    return body | {"content" if format == ANTHROPIC else "output": content}


CITATION = {"type": "web_search_result_location", "url": "u", "cited_text": "x", "title": None}
SEARCH = [
    {"type": "compaction", "content": "Earlier.", "encrypted_content": "e"},
    {"type": "redacted_thinking", "data": "secret"},
    {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "tides"}},
    {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []},
    {"type": "text", "text": "High at noon.", "citations": [CITATION, CITATION]},
]
REFUSING = [
    {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}},
    {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
    | {"content": [{"type": "refusal", "refusal": "I cannot do that."}]},
]
BODIES = {
    **{f"{format}-full": (format, reply_body(format, FULL)) for format in FORMATS},
    **{f"{format}-empty": (format, reply_body(format, "")) for format in FORMATS},
    **{
        f"{format}-ran-out": (format, reply_body(format, Said("So", [LOOK, PAY], stop="length")))
        for format in FORMATS
    },
    "anthropic-server-tools": (ANTHROPIC, with_content(ANTHROPIC, SEARCH)),
    "chat-refusal": (CHAT, with_content(CHAT, {"refusal": "I cannot do that."})),
    "chat-only-calls": (CHAT, reply_body(CHAT, Said(calls=[LOOK]))),
    "responses-refusal": (RESPONSES, with_content(RESPONSES, REFUSING)),
}


@pytest.mark.parametrize("read", [raw, managed, managed_async])
@pytest.mark.parametrize("name", BODIES)
def test_an_sdks_stream_gives_the_whole_reply(server, name, read):
    format, body = BODIES[name]
    server.queue(Events(events_of(format, body)))
    stream = assembled(format, read(server, format))
    assert stream.reply() == read_reply(format, body)
    assert (stream.finished, stream.error, stream.usage) == (True, None, stream.reply().usage)


@pytest.mark.parametrize("name", BODIES)
def test_dicts_give_the_whole_reply_and_are_left_as_they_were(name):
    format, body = BODIES[name]
    events = events_of(format, body)
    before = copy.deepcopy(events)
    stream = assembler(format)
    for event in events:
        for each in (event, {"type": "novelty", "index": 0, "delta": "x"}, None):
            stream.take(each)
        stream.reply()
    assert (stream.reply(), events) == (read_reply(format, body), before)


@every_format
def test_wherever_a_stream_stops_only_whole_calls_are_kept(format):
    events = reply_events(format, FULL)
    whole = {call.id: json.loads(call.text) for call in FULL.calls}
    for end in range(len(events)):
        stream = assembled(format, events[:end])
        reply = stream.reply()
        assert reply.cut_off != stream.finished
        assert all(json.loads(call.arguments) == whole[call.id] for call in calls(reply))
        begun = [call_id for call_id in whole if f'"{call_id}"' in json.dumps(events[:end])]
        assert [call.id for call in (*calls(reply), *reply.dropped)] == begun
        results = [Message.tool_result(call.id, "done") for call in calls(reply)]
        if format != CHAT:  # `reasoning_content` is no field of OpenAI's own
            assert sent(format, [Message.user("Go."), *reply.messages, *results])


@every_format
@pytest.mark.parametrize("read", [raw, managed])
def test_a_number_cut_in_half_never_becomes_a_call(server, format, read):
    server.queue(Said("Paying.", [LOOK, Call("c2", "pay", '{"amount":12')], stop="length"))
    reply = assembled(format, read(server, format)).reply()
    assert [call.id for call in calls(reply)] == ["c1"]
    assert [(call.id, call.arguments) for call in reply.dropped] == [("c2", '{"amount":12')]


@every_format
def test_a_dropped_connection_leaves_the_text_that_had_arrived(server, format):
    events = reply_events(format, "Once upon a time")
    end = next(n for n, event in enumerate(events) if "a tim" in str(event))
    server.queue(Events(events[:end], broken=True))
    stream = assembler(format)
    with pytest.raises(Exception, match=r"(?i)connection"):
        for event in server.create(format)(**least_request(format), stream=True):
            stream.take(event)
    reply = stream.reply()
    assert (stream.finished, reply.cut_off, reply.messages[0].text) == (False, True, "Once upon ")


@pytest.mark.parametrize(("format", "preamble"), [(ANTHROPIC, 0), (CHAT, 0), (RESPONSES, 2)])
def test_a_stream_is_opening_only_through_its_preamble(format, preamble):
    events = reply_events(format, "Hi.")
    assert assembled(format, events[:preamble]).opening
    assert not assembled(format, events[: preamble + 1]).opening


@every_format
def test_an_error_event_is_reported_and_finishes_nothing(format):
    error = {"type": "overloaded_error", "message": "Busy."}
    stream = assembled(
        format, [*reply_events(format, "Hi.")[:2], {"type": "error", "error": error}]
    )
    assert (stream.error, stream.finished) == (error, False)
    assert (stream.reply().error, stream.reply().cut_off) == (error, True)


def test_a_failed_response_streams_as_it_reads():
    body = reply_body(RESPONSES, "Hi.") | {"status": "failed", "error": {"code": "server_error"}}
    stream = assembled(RESPONSES, events_of(RESPONSES, body))
    assert (stream.error, stream.finished) == ({"code": "server_error"}, False)
    assert stream.reply() == read_reply(RESPONSES, body)


def test_usage_is_known_as_soon_as_it_is_reported():
    assert assembled(ANTHROPIC, reply_events(ANTHROPIC, FULL)[:1]).usage == Usage(10, 1, 70, 20)
    chat = assembled(CHAT, reply_events(CHAT, FULL)[:-1])
    assert (chat.finished, chat.usage) == (True, None)


@pytest.mark.parametrize("format", [ANTHROPIC, CHAT])
def test_a_character_split_between_deltas_is_put_together(format):
    reply = assembled(format, reply_events(format, "1234\ud83d\ude00")).reply()
    assert reply.messages[0].text == "1234\U0001f600"


@every_format
def test_an_sdks_snapshots_are_never_read(server, format):
    """Each holds all that came before it, so reading them would be quadratic."""

    class Untouchable(BaseModel):
        def model_dump(self, **_):
            raise AssertionError("a snapshot was dumped")

    server.queue(FULL)
    events = managed(server, format)
    for event in events:
        if hasattr(event, "snapshot"):
            event.snapshot = Untouchable()
    assert any(hasattr(event, "snapshot") for event in events)
    assert assembled(format, events).reply() == read_reply(format, reply_body(format, FULL))


class Tide(BaseModel):
    high: int


@pytest.mark.parametrize(
    ("format", "param"),
    [(ANTHROPIC, "output_format"), (CHAT, "response_format"), (RESPONSES, "text_format")],
)
def test_what_an_sdk_parsed_is_not_kept(server, format, param):
    server.queue('{"high":12}')
    reply = assembled(format, managed(server, format, **{param: Tide})).reply()
    assert reply == read_reply(format, reply_body(format, '{"high":12}'))


def test_a_block_that_another_model_took_over_is_left_out():
    start, _, *call, _, ending, stop = reply_events(ANTHROPIC, Said(calls=[PAY], stop="end_turn"))
    fallback = {"type": "fallback", "from": {"model": "test-model"}, "to": {"model": "other"}}
    handover = [
        {"type": "content_block_stop", "index": 0, "incomplete": True},
        {"type": "content_block_start", "index": 0, "content_block": fallback},
        {"type": "content_block_stop", "index": 0},
    ]
    reply = assembled(ANTHROPIC, [start, *call, *handover, ending, stop]).reply()
    assert (calls(reply), reply.dropped, reply.model) == ([], (), "other")


def test_a_call_that_arrives_whole_in_the_first_event_is_kept():
    body = reply_body(ANTHROPIC, Said(calls=[LOOK]))
    events = [{"type": "message_start", "message": body}, {"type": "message_stop"}]
    assert assembled(ANTHROPIC, events).reply() == read_reply(ANTHROPIC, body)


def chat_reply(*deltas):
    choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "stop"}]
    return assembled(CHAT, [{"choices": [choice]} for choice in choices]).reply()


def piece(arguments, name=None, **fields):
    return {"tool_calls": [fields | {"function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    "deltas",
    [
        [
            *(piece("{", "f", index=0, id="a"), piece("{", "g", index=1, id="b")),
            *(piece("}", index=0), piece("}", index=1)),
        ],
        [piece("{}", "f", index=0, id="a"), piece("{}", "g", index=0, id="b")],
        [piece("{", "f", id="a"), piece("}"), piece("{}", "g", id="b")],
        [
            piece("{", "f", index=0, id="a"),
            piece("}", "f", index=0, id="a"),
            piece("{}", "g", index=1, id="b"),
        ],
    ],
    ids=["interleaved", "one index", "no index", "repeated id and name"],
)
def test_calls_are_told_apart_however_a_compatible_server_numbers_them(deltas):
    assert calls(chat_reply(*deltas)) == [ToolCall("a", "f"), ToolCall("b", "g")]


def test_a_compatible_servers_own_fields_are_put_together():
    detail = {"type": "reasoning.text", "index": 0, "format": "v1"}
    (message,) = chat_reply(
        {"reasoning": "Le", "reasoning_details": [detail | {"text": "Le"}]},
        {"reasoning": "t", "reasoning_details": [detail | {"text": "t", "signature": "s"}]},
        {"content": "Hi.", "reasoning": None},
    ).messages
    details = [detail | {"text": "Let", "signature": "s"}]
    assert message.extra == {"reasoning": "Let", "reasoning_details": details}


def test_only_the_first_choice_is_assembled():
    body = reply_body(CHAT, "First.")
    body["choices"].insert(0, reply_body(CHAT, "Second.")["choices"][0] | {"index": 1})
    assert assembled(CHAT, events_of(CHAT, body)).reply().messages[0].text == "First."


@pytest.mark.parametrize("signature", [None, "another"])
def test_encrypted_content_comes_from_the_item_when_it_is_done(signature):
    *events, last = reply_events(RESPONSES, FULL)
    last = copy.deepcopy(last)
    last["response"]["output"][0]["encrypted_content"] = signature
    reply = assembled(RESPONSES, [*events, last]).reply()
    assert reply.messages[0].content[0].encrypted == "signed"


def test_a_last_event_with_no_output_loses_nothing():
    *events, last = reply_events(RESPONSES, FULL)
    last = last | {"response": last["response"] | {"output": []}}
    whole = read_reply(RESPONSES, reply_body(RESPONSES, FULL))
    assert assembled(RESPONSES, [*events, last]).reply() == whole


def test_an_unknown_format_is_refused():
    with pytest.raises(InvalidArgument, match="no format 'gemini'"):
        assembler("gemini")
