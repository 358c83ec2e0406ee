"""What the ledger adds never spoils a request, and a stricter server gets the shape it takes."""

import re
from itertools import pairwise

import openai
import pytest

from support.conversation import assistant, calls, context, result, system, turns, user
from support.guarding import edits, replays
from support.provider_server import Failure
from turnledger import ContextGuard
from turnledger_infrastructure.formats import FORMATS, Dialect, render

CHAT = "openai-chat"


def roles(request):
    return [
        item.get("role", item.get("type")) for item in request.get("messages") or request["input"]
    ]


def alternating(request):
    said = roles(request)[roles(request)[0] == "system" :]
    if any(role != ("user", "assistant")[index % 2] for index, role in enumerate(said)):
        return "Conversation roles must alternate user/assistant/user/assistant/..."
    return None


def without_system(request):
    return "System role not supported" if "system" in roles(request) else alternating(request)


def qwen(request):
    return "system" in roles(request)[1:] and "System message must be at the beginning."


def mistral(request):
    for before, role in pairwise(roles(request)):
        if (before, role) in (("tool", "user"), ("tool", "system"), ("assistant", "system")):
            return f"Unexpected role '{role}' after role '{before}'"
    for call in (call for m in request["messages"] for call in m.get("tool_calls", ())):
        if not re.fullmatch("[a-zA-Z0-9]{9}", call["id"]):
            return f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9."
    return None


def serve(server, rule):
    def handle(_, request):
        said = rule(request)
        return Failure(400, {"error": {"message": said}}) if said else "Fine."

    server.handler = handle


def ask(guard, session, server, format=CHAT, **params):
    """The number of requests that the call took."""
    before, limit = len(server.requests), {"max_tokens": 50} if format == "anthropic" else {}
    guard.call(session, server.create(format), format=format, **{"model": "m"} | limit | params)
    return len(server.requests) - before


def awkward(session):
    session.append(system("Be kind."), assistant("Welcome."), user("Refund 17"), user("And 18"))
    session.append(assistant("On it."), calls("toolu_1", "toolu_2"))
    session.append(result("toolu_1"), result("toolu_2", "second"), user("Well?"))
    session.append(assistant("Done."), system("It is late."), user("Thanks"))


@pytest.mark.parametrize("format", FORMATS)
def test_nothing_that_the_ledger_adds_draws_a_refusal(session, server, format):
    serve(server, alternating)
    session.append(system("Be kind."), *turns(4))
    session.pin(session.context()[1].version)
    session.compact(keep_turns=1)
    session.append(context("It is Monday."), user("And now?"))
    assert ask(ContextGuard(8000), session, server, format, system="Use grams.") == 1
    assert r"Use grams.\n\nBe kind." in str(server.requests[0])


@pytest.mark.parametrize("rule", [alternating, without_system, qwen, mistral])
def test_the_shape_is_found_once_and_loses_no_word(memory, session, server, rule):
    serve(server, rule)
    awkward(session)
    guard = ContextGuard(8000)
    assert ask(guard, session, server, system="Use grams.") > 1
    words = ["Use grams.", "refund", *(m.text for m in session.context()[:-1])]
    assert [word for word in words if word not in str(server.requests[-1])] == []
    assert {call.failure.kind for call in memory.calls("s")[:-1]} == {"shape"}

    session.append(user("More"))
    assert ask(ContextGuard(8000), session, server) == 1  # as another process would
    assert (replays(memory), edits(memory)) == (server.requests, [])
    awkward(other := memory.create())
    assert ask(guard, other, server) == 1
    other.append(user("More"))
    assert ask(guard, other, server, model="another") > 1


@pytest.mark.parametrize("format", ["anthropic", "openai-responses"])
def test_the_other_formats_are_reshaped_too(session, server, format):
    serve(server, alternating)
    session.append(user("One"), user("Two"), assistant("A"), assistant("B"), system("S"), user("3"))
    assert ask(ContextGuard(8000), session, server, format) == 2


def test_a_refusal_inside_a_stream_is_retried_unseen(session):
    session.append(user("One"), user("Two"))

    def send(**request):
        choice = {"delta": {"content": "Hi."}, "finish_reason": "stop"}
        said = alternating(request)
        return iter([{"error": {"message": said}} if said else {"choices": [choice]}])

    [event] = ContextGuard(8000).stream(session, send, format=CHAT, model="m")
    assert ("error" in event, session.context()[-1].text) == (False, "Hi.")


def test_rules_that_did_not_help_are_forgotten(session, server):
    serve(server, lambda _: "Roles must alternate.")
    awkward(session)
    guard = ContextGuard(8000)
    with pytest.raises(openai.BadRequestError, match="alternate"):
        ask(guard, session, server)
    server.queue("Fine.")
    ask(guard, session, server)
    assert server.requests[-1] == server.requests[0]


@pytest.mark.parametrize(
    ("status", "said"),
    [(429, "Slow down, or alternate between keys."), (400, "Unknown parameter: 'temprature'.")],
)
def test_another_error_is_not_taken_for_one_of_shape(session, server, status, said):
    awkward(session)
    server.queue(Failure(status, {"error": {"message": said}}))
    with pytest.raises(openai.APIStatusError):
        ask(ContextGuard(8000), session, server)
    assert len(server.requests) == 1


@pytest.mark.parametrize("format", FORMATS)
def test_the_first_revision_keeps_context_and_prompt_apart(format):
    body = render(format, [context("Monday."), user("Well?")], dialect=Dialect(revision=1))
    assert [*body.values()] == [[{"role": "user", "content": t} for t in ("Monday.", "Well?")]]
