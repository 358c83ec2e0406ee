"""Streams, through the real SDKs: `create` and `.stream`, sync and async."""

import asyncio
from contextlib import aclosing

import anthropic
import httpx2
import openai
import pytest

from support.conversation import FORMATS, roles, texts, user
from support.guarding import OUTPUT, Scripted, ask, chat, edits, outcomes, replays
from support.provider_errors import anthropic_error
from support.provider_server import Call, Events, Said, reply_events
from support.strict_provider import StrictProvider
from turnledger import ContextGuard, InvalidArgument, InvalidMessage, ReplyIncomplete, Usage

PAYING = Said("Paying now.", [Call("c1", "pay", {"amount": 1200})], usage=Usage(20, 9))


@pytest.fixture
def guard():
    return ContextGuard(window=200_000)


@pytest.fixture(params=["create", "stream", "async create", "async stream"])
def read(request, guard, server, session):
    """Reads a guarded stream, calling `each` on every event until it returns True."""
    is_async, method = request.param.startswith("async"), request.param.split()[-1]

    def read(format, each=lambda event: False):
        send = getattr(server, method)(format, asynchronous=is_async)
        params, seen = {"format": format, "model": "m", OUTPUT[format]: 100}, []
        if format == "openai-chat":
            params["stream_options"] = {"include_usage": True}

        async def read_async():
            async with aclosing(guard.astream(session, send, **params)) as events:
                async for event in events:
                    if seen.append(event) or each(event):
                        break

        if is_async:
            asyncio.run(read_async())
            return seen
        for event in guard.stream(session, send, **params):
            if seen.append(event) or each(event):
                break
        return seen

    return read


@pytest.mark.parametrize("format", FORMATS)
def test_the_reply_is_committed_as_its_last_event_is_yielded(memory, session, server, read, format):
    session.append(user("Pay"))
    server.queue(PAYING)
    appended = []
    events = read(format, lambda _: appended.append(len(session.context()) - 1))
    assert len(events) > 3 and all(hasattr(event, "model_dump") for event in events)
    assert appended == sorted(appended) and (appended[1], appended[-1]) == (0, 1)
    reply = session.context()[-1]
    assert (reply.text, reply.usage) == ("Paying now.", Usage(20, 9))
    assert [call.arguments for call in session.open_calls] == ['{"amount":1200}']
    assert [request | {"stream": True} for request in replays(memory)] == server.requests


@pytest.mark.parametrize("format", FORMATS)
def test_an_overflow_before_the_first_event_is_retried_unseen(
    memory, session, server, read, format
):
    session.append(*chat(30), user("Go on"))
    server.handler = StrictProvider(format, 3000).handle
    read(format)
    assert outcomes(memory)[0] == "overflow" and session.context()[-1].text == "Noted."


@pytest.mark.parametrize("broken", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_a_stream_that_stops_inside_a_call_appends_nothing(
    memory, session, server, read, format, broken
):
    session.append(user("Pay"))
    events = reply_events(format, Said("Paying.", [Call("c1", "pay", '{"amount":12')]))
    last = next(index for index, event in enumerate(events) if "12" in str(event))
    server.queue(Events(events[: last + 1], broken))
    with pytest.raises((ReplyIncomplete, httpx2.HTTPError, anthropic.APIError, openai.APIError)):
        read(format)
    assert (roles(session.context()), len(server.requests)) == (["user"], 1)
    (call,) = memory.calls("s")
    assert (call.outcome, texts(call.reply)) == ("failed", ["Paying."])


def test_a_call_cut_off_by_the_output_limit_never_opens(session, server, read):
    session.append(user("Pay"))
    server.queue(Said("Paying.", [Call("c1", "pay", '{"amount":12')], stop="length"))
    read("anthropic")
    assert (session.open_calls, session.context()[-1].text) == ([], "Paying.")


def test_a_reader_that_leaves_early_abandons_the_reply(memory, session, server, read):
    session.append(user("Pay"))
    server.queue(PAYING)
    read("anthropic", lambda event: event.type == "content_block_stop")
    assert (outcomes(memory), session.interrupted) == (["abandoned"], True)


def test_an_overflow_midway_is_raised_and_the_next_call_is_smaller(
    guard, memory, session, server, read
):
    session.append(*chat(12), user("Go on"))
    error = anthropic_error("Input is too long for requested model")
    server.queue(Events([*reply_events("anthropic", "Half")[:3], error]))
    with pytest.raises(anthropic.APIStatusError):
        read("anthropic")
    assert (len(server.requests), edits(memory)) == (1, [])
    ask(guard, session, Scripted())
    assert edits(memory) == ["compacted"]


def test_a_failure_that_the_sdk_does_not_raise_is_yielded_and_then_raised(
    guard, memory, session, server
):
    session.append(user("Hi"))
    error = {"type": "error", "code": "rate_limit_exceeded", "message": "Slow down", "param": None}
    server.queue(Events([*reply_events("openai-responses", "Hi")[:1], error]))
    seen, create = [], server.create("openai-responses")
    with pytest.raises(ReplyIncomplete, match="Slow down"):
        seen.extend(guard.stream(session, create, format="openai-responses", model="m"))
    assert [event.type for event in seen] == ["response.created", "error"]
    assert memory.calls("s")[0].failure.kind == "rate_limit"


@pytest.mark.parametrize("method", ["create", "stream"])
def test_a_wrapped_method_is_streamed_whichever_it_is(guard, session, server, method):
    session.append(user("Hi"))
    server.queue("Hello.")
    send = getattr(server, method)("anthropic")
    params = {"format": "anthropic", "model": "m", "max_tokens": 9}
    list(guard.stream(session, lambda **request: send(**request), **params))
    assert session.context()[-1].text == "Hello."


def test_a_send_that_gives_no_stream_is_named(guard, session):
    session.append(user("Hi"))
    with pytest.raises(InvalidArgument, match="returned dict, which is not a stream"):
        list(guard.stream(session, Scripted(), format="anthropic"))


@pytest.mark.parametrize(("breaks", "outcome"), [(False, "invalid"), (True, "failed")])
def test_an_unreadable_stream_still_ends_its_attempt(memory, guard, session, breaks, outcome):
    def send(**_):
        block = {"type": "tool_use", "id": 5, "name": "pay", "input": {}}
        yield {"type": "content_block_start", "index": 0, "content_block": block}
        yield {"type": "content_block_stop", "index": 0}
        if breaks:
            raise ConnectionError
        yield {"type": "message_stop"}

    session.append(user("Pay"))
    with pytest.raises(ConnectionError if breaks else InvalidMessage):
        list(guard.stream(session, send, format="anthropic"))
    assert outcomes(memory) == [outcome]
