import pytest

from support.conversation import assistant, calls, context, result, system, texts, turns, user
from support.rules import after, call_states, live, said, session_with
from turnledger import InvalidArgument, InvalidMessage, Message, SessionHeld, Text
from turnledger_domain.session.editing import Edited
from turnledger_domain.session.events import CallStarted, Pinned
from turnledger_domain.streams import StreamId

ANSWERED = session_with(user("q"), calls("a"), result("a"), assistant("ok"))


def rewrite(*wanted):
    return lambda s: s.rewrite([m if isinstance(m, int) else Edited(m) for m in wanted], "")


def retract(*versions):
    return lambda session: session.retract(versions, "")


def fork(session):
    return session.fork(StreamId("default", "session", "s"), None, {})


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ([2, 3], "would have no result"),
        ([2, 4], "would have no call"),
        ([3, system("x"), 4], "between a call and its result"),
        ([2, 2], "twice"),
        ([context("x")], "directly before a user message"),
        ([Message("summary", (Text("forged"),))], "only compaction"),
    ],
)
def test_a_rewrite_obeys_the_rules(wanted, cause):
    ANSWERED.when(rewrite(*wanted)).then_refused(InvalidMessage, match=cause)


def test_a_rewrite_records_only_what_is_new_and_waits_for_open_calls():
    ANSWERED.when(rewrite(2, 3, 4, 5)).then()
    rewritten = ANSWERED.when(rewrite(system("new"), 2, 5))
    assert [event.event_type for event in rewritten.events] == ["appended", "rewritten"]
    assert list(rewritten.state.live) == [6, 2, 5]
    session_with(calls("a")).when(rewrite()).then_refused(SessionHeld)


def test_only_a_version_that_exists_is_retracted_and_only_once():
    ANSWERED.when(retract(99)).then_refused(InvalidArgument, match="no version 99")
    assert live(ANSWERED.when(retract(2, 3, 4, 5)).when(retract(2)).then()) == []


def test_retracting_a_result_reopens_its_call_as_far_along_as_it_had_got():
    answered = session_with(calls("a")).given(CallStarted((2, 0), after(60)), *said(result("a")))
    assert call_states(answered.when(retract(4))) == {"a": "started"}


def test_a_staged_message_is_live_only_once_placed():
    staged = session_with(*turns(1)).when(lambda session: session.stage(user("other"), None))
    assert texts(live(staged)) == ["q0", "a0"]
    assert texts(live(staged.when(lambda s: s.place([4, 3], "")))) == ["other", "a0"]
    staged.when(lambda s: s.place([1], "")).then_refused(InvalidArgument, match="not a message")
    staged.when(lambda s: s.place([4, 4], "")).then_refused(InvalidMessage, match="twice")


def test_only_a_live_message_is_pinned_and_only_once():
    ANSWERED.when(lambda s: s.pin(2, False)).then()
    ANSWERED.when(lambda s: s.pin(2, True)).then(Pinned(2)).when(lambda s: s.pin(2, True)).then()
    ANSWERED.when(lambda s: s.pin(1, True)).then_refused(InvalidArgument, match="not a live")


def test_a_fork_cuts_no_exchange_and_no_step():
    session_with(calls("a")).when(fork).then_refused(InvalidMessage, match="cut a tool exchange")
    session_with(context("note")).when(fork).then_refused(InvalidMessage, match="before or after")
    assert ANSWERED.when(fork).state.parent == ("s", 5)
