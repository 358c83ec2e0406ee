import pytest

from support.conversation import (
    assistant,
    calls,
    context,
    result,
    roles,
    system,
    texts,
    turns,
    user,
)
from support.rules import call_states, live, said, session_with
from turnledger import Conflict, EmptySummary
from turnledger_domain.session import compaction
from turnledger_domain.session.events import Pinned


def compact(keep_turns=1, summary="summary", plan=None):
    def command(session):
        chosen = plan or session.plan_compaction(keep_turns, 500)
        if chosen is None:
            return []
        return compaction.commit(session, chosen, summary, "summarizer", compaction.Carried())

    return command


def test_instructions_and_recent_turns_stay_with_their_context():
    session = session_with(system("rules"), *turns(2), context("today"), *turns(1, start=2))
    assert texts(live(session.when(compact()))) == ["rules", "summary", "today", "q2", "a2"]


@pytest.mark.parametrize("keep_turns", [0, 1, 2])
def test_no_cut_falls_between_a_call_and_its_result(keep_turns):
    turn = [user("q"), calls("a"), result("a"), assistant("ok")]
    compacted = session_with(*turn * 3).when(compact(keep_turns))
    assert roles(live(compacted)) == ["summary", *roles(turn) * keep_turns]


def test_an_open_call_is_never_summarised_away():
    compacted = session_with(*turns(2), user("go"), calls("a")).when(compact(0))
    assert ("summary" in roles(live(compacted)), call_states(compacted)) == (
        True,
        {"a": "requested"},
    )


def test_the_previous_summary_feeds_the_next_once_there_is_more_to_say():
    first = session_with(*turns(2)).when(compact(summary="first")).when(compact()).then()
    request = first.given(*said(*turns(1, start=2))).state.plan_compaction(1, 500).request
    assert (request.previous_summary, texts(request.messages)) == ("first", ["q1", "a1"])


def test_a_blank_summary_is_refused():
    session_with(*turns(2)).when(compact(summary=" \n")).then_refused(EmptySummary)


def test_while_the_summary_is_written_appends_and_pins_survive_and_edits_conflict():
    session = session_with(*turns(2))
    finish = compact(plan=session.state.plan_compaction(1, 500))
    compacted = session.given(*said(user("meanwhile")), Pinned(2)).when(finish)
    assert texts(live(compacted)) == ["summary", "q0", "q1", "a1", "meanwhile"]
    for edited in (session.when(lambda s: s.retract([2], "")), session.erased(2)):
        edited.when(finish).then_refused(Conflict)
