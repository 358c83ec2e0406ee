"""What a provider counts corrects the estimate, and a wrong count never ends a session."""

import pytest

from support.conversation import system, user
from support.guarding import Refusal, Scripted, ask, chat, edits, prose
from support.provider_server import Said, reply_body
from turnledger import ContextGuard, ContextOverflow, Usage


def measured(guard, session):
    return guard.measure(session, format="anthropic", model="m").tokens


@pytest.mark.parametrize("count", [10, 100, 400, 1000, 2000])
def test_a_count_that_never_changes_is_not_believed(memory, session, count):
    guard = ContextGuard(1000)
    for turn in range(30):
        session.append(user(prose(60, turn)))
        ask(guard, session, Scripted(Said("Yes.", usage=Usage(count, 1))), output=50)
    uncorrected = guard.measure(session, format="anthropic", model="another").tokens
    assert measured(guard, session) == uncorrected < 1000


def test_an_excess_too_large_for_an_overhead_is_put_down_to_the_text(session):
    session.append(*chat(4, words=30), user("Go on"))
    send = Scripted(Refusal("prompt is too long: 2500 tokens > 2000 maximum"))
    ask(ContextGuard(2000), session, send)
    assert send.sizes[1] < send.sizes[0]


def test_a_correction_alone_never_stops_a_request_from_being_tried(memory, session):
    guard = ContextGuard(2000)
    session.append(system(prose(900)), user("Hi"))
    refusal = Refusal("prompt is too long: 3000 tokens > 2000 maximum")
    with pytest.raises(ContextOverflow) as raised:
        ask(guard, session, Scripted(refusal))
    assert raised.value.__cause__ is refusal
    ask(guard, session, Scripted())
    assert (session.context()[-1].text, edits(memory)) == ("Done.", [])


def test_usage_added_up_over_a_servers_own_tool_runs_is_not_the_requests_size(session):
    guard = ContextGuard(40_000)
    session.append(*chat(50), user("Search"))
    before = measured(guard, session)
    reply = reply_body("anthropic", Said("Found.", usage=Usage(3 * before, 5)))
    reply["content"][:0] = [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
    ]
    guard.call(session, lambda **_: reply, format="anthropic", model="m")
    assert measured(guard, session) < before + 200
