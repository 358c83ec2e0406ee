"""One call: what is sent, what is appended, and what is refused."""

import asyncio

import openai
import pydantic
import pytest

from support.conversation import FORMATS, assistant, calls, roles, system, texts, user
from support.guarding import OUTPUT, Scripted, ask, chat, outcomes, replays
from support.provider_server import Call, Said
from support.strict_provider import StrictProvider
from turnledger import (
    AsyncLedger,
    Conflict,
    ContextGuard,
    InvalidArgument,
    InvalidMessage,
    Message,
    ReplyIncomplete,
    SessionArchived,
    SessionHeld,
    Usage,
)

guard = ContextGuard(window=8000)


@pytest.mark.parametrize("format", FORMATS)
def test_a_reply_is_appended_with_its_usage_and_returned_as_it_came(ledger, server, format):
    session, usage = ledger.create("s"), Usage(20, 5, cache_read_tokens=7)
    session.append(system("Be brief."), user("Refund 17"))
    rendered, params = session.render(format), {"model": "m", OUTPUT[format]: 50}
    server.queue(Said("On it.", [Call("c1", "refund", {"order": 17})], usage=usage))

    response = guard.call(session, server.create(format), format=format, **params)

    assert response.id == "reply_1"
    assert server.requests == [rendered | params] == replays(ledger)
    reply = session.context()[-1]
    assert (reply.text, reply.usage, reply.version) == ("On it.", usage, session.version)
    assert [call.name for call in session.open_calls] == ["refund"]
    (call,) = ledger.calls("s")
    assert (call.number, call.outcome, call.usage) == (1, "replied", usage)
    assert call.versions == (reply.version,)


@pytest.mark.parametrize("format", FORMATS)
def test_the_system_parameter_goes_first_and_stays_out_of_the_conversation(memory, session, format):
    session.append(system("Stored."), user("Hi"))
    provider = StrictProvider(format)
    ask(guard, session, provider, system="Given.")
    (sent,) = provider.requests
    if format == "anthropic":
        assert sent["system"] == "Given.\n\nStored."
    else:
        leading = (sent.get("messages") or sent["input"])[:2]
        assert [message["content"] for message in leading] == ["Given.\n\nStored.", "Hi"]
        assert "system" not in sent
    assert replays(memory) == [sent]
    assert "Given." not in texts(session.history())


def test_stored_cache_marks_give_way_to_the_callers_own(session):
    marked = {"type": "text", "text": "x", "cache_control": {"type": "ephemeral"}}
    session.append(*Message.parse("anthropic", [{"role": "user", "content": [marked] * 4}]))
    provider = StrictProvider("anthropic")
    ask(guard, session, provider, system=[marked])
    (sent,) = provider.requests
    assert sent["system"] == [marked]
    assert ["cache_control" in block for block in sent["messages"][0]["content"]] == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"messages": []}, "messages= cannot"),
        ({"input": "Hi"}, "input= cannot"),
        ({"previous_response_id": "r"}, "previous_response_id= cannot"),
        ({"conversation": "c"}, "conversation= cannot"),
        ({"extra_body": {"messages": []}}, "messages= cannot"),
        ({"background": True}, "background"),
        ({"stream": True}, "guard.stream"),
        ({"system": 5}, "system= is text"),
        ({"temperature": float("nan")}, "temperature= cannot be recorded"),
        ({"metadata": object()}, "functools.partial"),
        ({"format": "gemini"}, "no format 'gemini'"),
    ],
)
def test_a_call_that_could_not_be_replayed_is_refused_before_it_is_sent(session, params, cause):
    session.append(user("Hi"))
    send = Scripted()
    with pytest.raises(InvalidArgument, match=cause):
        guard.call(session, send, **{"format": "anthropic"} | params)
    assert (send.requests, session.version) == ([], 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"window": 0},
        {"window": "8k"},
        {"threshold": 80},
        {"keep_turns": -1},
        {"compaction": "never"},
        {"summarizer": "gpt"},
        {"overflow_patterns": ["("]},
        {"max_attempts": 0},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(InvalidArgument, match=r"window|threshold|keep|compaction|summar|regul|max"):
        ContextGuard(**{"window": 8000} | settings)


def test_parameters_named_like_the_guards_own_arguments_reach_the_provider(session):
    session.append(user("Hi"))
    send = Scripted()
    guard.call(session, send, format="anthropic", session="a", send="b", self="c")
    assert send.requests[0].items() >= {"session": "a", "send": "b", "self": "c"}.items()


def test_nothing_is_sent_for_a_held_empty_archived_or_outdated_session(memory):
    send = Scripted()
    held, empty, archived, outdated = (memory.create(id) for id in "abcd")
    held.append(user("Hi"), calls("c1"))
    archived.append(user("Hi"))
    archived.archive()
    outdated.append(user("Hi"))
    memory.resume("d").append(assistant("Hello"))
    errors = SessionHeld, InvalidArgument, SessionArchived, Conflict
    for session, error in zip((held, empty, archived, outdated), errors, strict=True):
        with pytest.raises(error):
            ask(guard, session, send)
        assert memory.calls(session.id) == []
    assert send.requests == []


@pytest.mark.every_store
def test_a_reply_that_loses_a_race_is_kept_on_its_attempt_and_on_the_error(ledger):
    session = ledger.create("s")
    session.append(user("Hi"))

    def slow():
        ledger.resume("s").append(user("Never mind"))
        return Said("Paid for.", [Call("c1", "refund")])

    with pytest.raises(Conflict) as lost:
        ask(guard, session, Scripted(slow))
    assert lost.value.reply["content"][0]["text"] == "Paid for."
    (call,) = ledger.calls("s")
    assert (call.outcome, texts(call.reply), call.usage) == (
        "conflict",
        ["Paid for."],
        Usage(10, 5),
    )
    assert texts(ledger.resume("s").history()) == ["Hi", "Never mind"]
    with pytest.raises(Conflict):
        ask(guard, session, Scripted())


def test_a_label_set_during_the_call_is_no_race(memory, session):
    session.append(user("Hi"))
    ask(guard, session, Scripted(lambda: memory.resume("s").label({"a": "b"}) and "Hello"))
    assert texts(session.context()) == ["Hi", "Hello"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_cut_off_by_the_output_limit_never_opens(memory, session, format):
    session.append(user("Pay 1200"))
    said = Said("Paying.", [Call("c1", "pay", {"amount": 12})], stop="length")
    ask(guard, session, StrictProvider(format, script=lambda _: said))
    assert (session.open_calls, session.context()[-1].text) == ([], "Paying.")
    (call,) = memory.calls("s")
    assert (call.outcome, [dropped.name for dropped in call.dropped]) == ("cut_off", ["pay"])


def test_an_answer_that_is_no_reply_appends_nothing_and_is_not_lost(memory, session):
    session.append(user("Hi"))
    failed = {"id": "r", "status": "failed", "output": [], "error": {"message": "Server on fire"}}
    for answer, error in (("text", InvalidMessage), (failed, ReplyIncomplete)):
        with pytest.raises(error) as raised:
            guard.call(session, lambda answer=answer, **_: answer, format="openai-responses")
        assert raised.value.reply == answer
    assert (outcomes(memory), roles(session.context())) == (["invalid", "failed"], ["user"])


def test_an_interrupt_is_recorded_as_abandoned(memory, session):
    session.append(user("Hi"))
    with pytest.raises(KeyboardInterrupt):
        ask(guard, session, Scripted(KeyboardInterrupt()))
    assert outcomes(memory) == ["abandoned"]
    assert session.interrupted


def test_an_async_client_in_a_sync_call_is_named(session, server):
    session.append(user("Hi"))
    create = server.create("anthropic", asynchronous=True)
    with pytest.raises(InvalidArgument, match="acall"):
        guard.call(session, create, format="anthropic", model="m", max_tokens=9)


@pytest.mark.parametrize("format", FORMATS)
def test_acall_compacts_with_an_async_summarizer_and_hook(url, server, format):
    seen, provider = [], StrictProvider(format, 2000)
    server.queue("Hello.")

    async def summarizer(request):
        return "Earlier."

    async def after(compaction):
        seen.append(texts(await compaction.session.context())[0])

    async def main():
        async with AsyncLedger(url) as ledger:
            session = await ledger.create("s", history=[*chat(10), user("Hi")])
            guard = ContextGuard(provider.window, summarizer=summarizer, after_compaction=after)
            params = {"format": format, "model": "m", OUTPUT[format]: 50}
            before = await guard.ameasure(session, **params)
            await guard.acall(session, server.create(format, asynchronous=True), **params)
            assert (await guard.ameasure(session, **params)).share < 0.8 < before.share
            assert [await ledger.request("s", 1)] == server.requests
            return texts(await session.context())[-1]

    assert (asyncio.run(main()), seen) == ("Hello.", ["Earlier."])


def test_a_cancelled_acall_is_recorded_as_abandoned(memory, session):
    session.append(user("Hi"))

    async def main():
        sending = asyncio.Event()

        async def send(**_):
            sending.set()
            await asyncio.sleep(60)

        task = asyncio.create_task(guard.acall(session, send, format="anthropic"))
        await sending.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert outcomes(memory) == ["abandoned"]


@pytest.mark.parametrize(
    ("usage", "read"),
    [
        ({"input_tokens": 12.25, "output_tokens": 3}, Usage(12, 3)),
        ({"input_tokens": -1}, None),
        ("unknown", None),
    ],
)
def test_odd_usage_does_not_cost_the_reply(session, usage, read):
    session.append(user("Hi"))
    reply = {"content": [{"type": "text", "text": "Hello"}], "usage": usage}
    guard.call(session, lambda **_: reply, format="anthropic")
    assert (session.context()[-1].text, session.context()[-1].usage) == ("Hello", read)


def test_a_reply_that_parse_refuses_as_cut_off_is_kept_with_its_usage(memory, session, server):
    class Verdict(pydantic.BaseModel):
        approved: bool

    session.append(user("Judge"))
    server.queue(Said('{"appr', stop="length", usage=Usage(20, 5)))
    parse = server.client("openai-chat").chat.completions.parse
    with pytest.raises(openai.LengthFinishReasonError):
        guard.call(session, parse, format="openai-chat", model="m", response_format=Verdict)
    (call,) = memory.calls("s")
    assert (call.usage, texts(call.reply)) == (Usage(20, 5), ['{"appr'])
