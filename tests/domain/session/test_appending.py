import pytest

from support.conversation import assistant, calls, context, result, system, texts, turns, user
from support.rules import adopt, append, call_states, live, said, session_with
from turnledger import InvalidMessage, Message, SessionHeld, Text
from turnledger_domain.session.events import Appended, Injected


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([Message("summary", (Text("forged"),))], "only compaction"),
        ([context("alone")], "directly before a user message"),
        ([context("x"), assistant("y")], "directly before a user message"),
        ([result("nobody")], "no open call 'nobody'"),
        ([calls("a"), user("go on")], "has no result yet"),
        ([calls("a"), system("new rules")], "has no result yet"),
        ([calls("a", "b"), result("a"), assistant("done")], "has no result yet"),
        ([calls("a"), result("a"), result("a")], "no open call"),
        ([calls("a", "a")], "Two open calls"),
        ([calls("a"), calls("a")], "Two open calls"),
        ([calls("")], "call id"),
        ([calls("a", name="")], "names no tool"),
    ],
)
def test_messages_that_break_a_rule_are_refused_together(messages, cause):
    session_with().when(append(user("fine"), *messages)).then_refused(InvalidMessage, match=cause)


def test_each_message_is_one_event_and_none_is_none():
    session_with().when(append(*turns(2))).then(*said(*turns(2))).when(append()).then()


def test_an_open_call_holds_the_session_even_when_erased():
    held = session_with(user("go"), calls("a"))
    for session in (held, held.erased()):
        session.when(append(user("hello?"))).then_refused(SessionHeld, session_id="s")
        session.when(append(result("a"))).then(*said(result("a")))


def test_more_of_the_same_response_may_follow_an_open_call():
    more = [assistant("and"), calls("b"), result("b"), result("a")]
    done = session_with(user("go"), calls("a")).when(append(*more)).then(*said(*more))
    assert call_states(done) == {}


def test_injected_context_is_delivered_once_and_only_before_a_user_message():
    (
        session_with()
        .when(lambda session: session.inject("Monday"))
        .then(Injected("Monday"))
        .when(append(system("be brief")))
        .then(*said(system("be brief")))
        .when(append(*turns(2)))
        .then(Appended(context("Monday"), delivers=2), *said(*turns(2)))
        .when(append(user("again")))
        .then(*said(user("again")))
    )


@pytest.mark.parametrize(
    ("messages", "misfit"),
    [
        ([result("x")], "answers no open call (x)"),
        ([calls("a"), user("on")], "follows a call with no result (a)"),
        ([context("alone")], "is not directly before a user message"),
        ([calls("a", "a")], "has a call whose id or name is empty, too long or repeated"),
    ],
)
def test_what_append_refuses_adopt_keeps_and_marks(messages, misfit):
    *fitting, last = live(session_with().when(adopt(*messages)))
    assert (last.misfit, [message for message in fitting if message.misfit]) == (misfit, [])


def test_an_adopted_summary_stands_for_all_before_it_but_the_instructions():
    adopted = session_with(system("rules"), *turns(2)).when(
        adopt(Message("summary", (Text("so far"),), origin="codex"))
    )
    [compacted] = adopted.events
    assert (compacted.origin, compacted.replaced) == ("codex", ((3, 6),))
    assert texts(live(adopted)) == ["rules", "so far"]
