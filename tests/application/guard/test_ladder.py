"""What the guard does when a provider refuses a request."""

import anthropic
import openai
import pydantic
import pytest

from support.conversation import FORMATS, calls, result, system, texts, user
from support.guarding import (
    OUTPUT,
    Refusal,
    Scripted,
    ask,
    chat,
    edits,
    image,
    outcomes,
    prose,
    replays,
    screenshot,
    too_long,
)
from support.provider_errors import LOOK_ALIKES, OVERFLOWS
from support.provider_server import Said
from support.strict_provider import StrictProvider
from turnledger import ContextGuard, ContextOverflow, Message, ReplyIncomplete, Text

ROOMY = 1_000_000


def through_the_sdk(guard, session, server, row):
    params = {"format": row.format, "model": "m", OUTPUT[row.format]: 100}
    create, errors = (
        server.create(row.format),
        [row.exception()] * (row.arrives == "exception"),
    )

    def send(**request):
        if errors:
            server.requests.append(request)
            raise errors.pop()
        return create(**request)

    server.queue(*([] if errors else [row.answer()]), "Done.")
    if row.arrives in ("stream", "event"):
        return list(guard.stream(session, send, **params))
    return guard.call(session, send, **params)


@pytest.mark.parametrize("row", [row for row in OVERFLOWS if row.kind], ids=lambda row: row.name)
def test_every_known_overflow_is_survived_with_a_smaller_request(memory, session, server, row):
    session.append(*chat(12), user("Go on"))
    through_the_sdk(ContextGuard(ROOMY), session, server, row)
    assert (outcomes(memory), session.context()[-1].text) == (["overflow", "replied"], "Done.")
    first, second = server.requests
    assert len(str(second)) < len(str(first)) or second[OUTPUT[row.format]] < 100


LONG_IDS = [row for row in LOOK_ALIKES if row.name.endswith("long-id")]


@pytest.mark.parametrize("row", LONG_IDS, ids=lambda row: row.name)
def test_an_id_that_is_too_long_is_renamed_and_costs_no_history(memory, session, server, row):
    session.append(*chat(12), user("Look"), calls("c" * 39), result("c" * 39, prose(3000)))
    before = session.context()
    through_the_sdk(ContextGuard(ROOMY), session, server, row)
    assert ["c" * 39 in str(request) for request in server.requests] == [True, False]
    assert session.context()[:-1] == before


@pytest.mark.parametrize(
    "row",
    [row for row in LOOK_ALIKES if row.kind and row not in LONG_IDS],
    ids=lambda row: row.name,
)
def test_every_look_alike_passes_through_with_the_history_untouched(memory, session, server, row):
    session.append(*chat(12), user("Look"), calls("c1"), result("c1", prose(3000)))
    before = session.context()
    with pytest.raises((anthropic.APIError, openai.APIError, ReplyIncomplete)):
        through_the_sdk(ContextGuard(ROOMY), session, server, row)
    assert (session.context(), len(server.requests)) == (before, 1)
    (call,) = memory.calls("s")
    assert (call.outcome, call.failure.kind) == ("failed", row.kind)


def test_the_ladder_clips_then_compacts_and_each_step_shrinks_the_request(memory, session):
    session.append(*chat(12), user("Look"), calls("c1"), result("c1", prose(20_000)))
    send = Scripted(too_long(), too_long())
    ask(ContextGuard(ROOMY), session, send)
    assert edits(memory)[0] == "clipped"
    assert send.sizes[0] > send.sizes[1] > send.sizes[2]
    assert replays(memory) == send.requests


def test_attempts_are_bounded_and_the_error_keeps_the_providers_own(memory, session):
    session.append(*chat(40), user("Look"), calls("c1"), result("c1", prose(20_000)))
    send = Scripted(*(too_long() for _ in range(50)))
    with pytest.raises(ContextOverflow, match="each of 4 attempts") as raised:
        ask(ContextGuard(ROOMY, max_attempts=4), session, send)
    assert isinstance(raised.value.__cause__, Refusal)
    assert len(send.sizes) == 4
    assert send.sizes == sorted(set(send.sizes), reverse=True)


def test_a_request_that_cannot_shrink_is_not_sent_twice(memory, session):
    session.append(user(prose(500)))
    send = Scripted(too_long(), too_long())
    with pytest.raises(ContextOverflow, match="nothing more can be left out"):
        ask(ContextGuard(ROOMY), session, send)
    assert (len(send.requests), edits(memory)) == (1, [])


@pytest.mark.parametrize(
    ("messages", "params", "named"),
    [
        ([user(prose(9000))], {}, "the user message at version 8"),
        ([system(prose(9000)), user("Hi")], {}, "the system message at version 8"),
        ([user("Hi")], {"tools": [{"name": "t", "description": prose(9000)}]}, "the tools param"),
    ],
)
def test_what_can_never_fit_is_named_and_nothing_is_edited(
    memory, session, messages, params, named
):
    session.append(*chat(3), *messages)
    send = Scripted()
    with pytest.raises(ContextOverflow, match=f"largest parts, in tokens: {named}"):
        ask(ContextGuard(8000), session, send, **params)
    assert (send.requests, edits(memory)) == ([], [])


def test_a_session_goes_on_after_a_message_that_was_too_large(session):
    guard, provider = ContextGuard(8000), StrictProvider("anthropic")
    session.append(user(prose(30_000)))
    with pytest.raises(ContextOverflow):
        ask(guard, session, provider)
    session.append(user("Sorry. Just say hello."))
    ask(guard, session, provider)
    assert provider.outcomes == ["ok"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_window_set_too_high_is_survived(session, format):
    guard, provider = ContextGuard(200_000), StrictProvider(format, 3000)
    for turn in range(60):
        session.append(user(prose(150, turn)))
        ask(guard, session, provider)
    assert (provider.outcomes.count("ok"), provider.violations) == (60, [])
    # Only Responses does not say what the window is.
    assert provider.outcomes.count("overflow") == 1 or format == "openai-responses"


def test_a_small_excess_lowers_the_output_limit_and_edits_nothing(memory, session):
    session.append(*chat(5), user("Go on"))
    excess = "input length and `max_tokens` exceed context limit: 185000 + 20000 > 200000"
    send = Scripted(Refusal(excess))
    ask(ContextGuard(200_000), session, send, output=20_000)
    assert 14_000 < send.requests[1]["max_tokens"] <= 15_000
    assert (edits(memory), replays(memory)) == ([], send.requests)


def test_the_output_limit_is_never_lowered_to_the_thinking_budget(memory, session):
    session.append(*chat(12), user("Go on"))
    excess = "input length and `max_tokens` exceed context limit: 185000 + 20000 > 200000"
    send, thinking = Scripted(Refusal(excess)), {"type": "enabled", "budget_tokens": 16_000}
    ask(ContextGuard(200_000), session, send, output=20_000, thinking=thinking)
    assert (send.requests[1]["max_tokens"], edits(memory)) == (20_000, ["compacted"])


def test_running_out_of_window_while_writing_is_an_overflow(memory, session):
    session.append(*chat(12), user("Go on"))
    ask(ContextGuard(ROOMY), session, Scripted(Said("Half", stop="model_context_window_exceeded")))
    assert "Half" not in texts(session.history())
    first, second = memory.calls("s")
    assert (first.outcome, texts(first.reply), second.outcome) == ("overflow", ["Half"], "replied")


def test_a_host_can_teach_the_guard_a_new_wording(memory, session):
    session.append(*chat(12), user("Go on"))
    guard = ContextGuard(ROOMY, overflow_patterns=["brain is full"])
    ask(guard, session, Scripted(RuntimeError("My BRAIN is full")))
    assert outcomes(memory) == ["overflow", "replied"]


def test_a_refusal_for_bytes_drops_media_and_nothing_else(memory, session):
    session.append(*chat(6), user("Look"))
    for n in range(8):
        session.append(calls(f"c{n}"), screenshot(f"c{n}", size=30_000, seed=n))
    provider = StrictProvider("anthropic", ROOMY, max_bytes=100_000)
    ask(ContextGuard(ROOMY), session, provider)
    assert (provider.outcomes[-1], set(edits(memory))) == ("ok", {"clipped"})
    assert not session.context()[-2].clipped


def test_one_image_that_the_provider_refuses_does_not_cost_the_small_ones(session):
    session.append(Message("user", (Text("Compare"), image(100), image(90_000), image(100))))
    send = Scripted(Refusal("image exceeds 5 MB maximum: 6000000 bytes > 5242880 bytes"))
    ask(ContextGuard(ROOMY), session, send)
    kinds = [block["type"] for block in send.requests[1]["messages"][0]["content"]]
    assert kinds == ["text", "image", "text", "image"]


def test_a_result_over_a_field_limit_is_clipped_to_it(session):
    session.append(user("Look"), calls("c1"), result("c1", "x " * 20_000))
    error = Refusal(
        "Invalid 'input[2].output': string too long. Expected a string with maximum length 10000"
    )
    error.body = {
        "message": str(error),
        "code": "string_above_max_length",
        "param": "input[2].output",
    }
    ask(ContextGuard(ROOMY), session, Scripted(error))
    assert 5000 < len(session.context()[2].text) <= 10_000


def test_reasoning_that_the_provider_refuses_is_left_out_from_then_on(memory, session):
    guard, provider = ContextGuard(ROOMY), StrictProvider("anthropic", ROOMY)
    session.append(user("Hi"))
    ask(guard, session, Scripted(Said("Hello", thinking="Hm.", signature="another.account")))
    for text in ("Again", "And again"):
        session.append(user(text))
        ask(guard, memory.resume("s"), provider)
        session.refresh()
    assert provider.outcomes == ["reasoning", "ok", "ok"]
    assert replays(memory)[1:] == provider.requests


def test_thinking_made_under_other_tools_is_not_sent(session):
    guard, provider = ContextGuard(ROOMY), StrictProvider("anthropic", ROOMY)
    for params in ({}, {"tools": [{"name": "a"}]}, {"tools": [{"name": "a"}]}, {"system": "New."}):
        session.append(user("Hi"))
        ask(guard, session, provider, **params)
    assert provider.outcomes == ["ok"] * 4
    assert ["thinking" in str(request) for request in provider.requests] == [0, 0, 1, 0]


def test_a_reply_that_fails_to_parse_is_no_overflow_whatever_it_says(memory, session, server):
    session.append(*chat(12), user("Why did it fail?"))
    server.queue("The prompt is too long.")
    parse, params = server.client("anthropic").messages.parse, {"model": "m", "max_tokens": 50}
    with pytest.raises(pydantic.ValidationError):
        ContextGuard(ROOMY).call(
            session, parse, format="anthropic", output_format=list[int], **params
        )
    assert (outcomes(memory), edits(memory)) == (["failed"], [])
