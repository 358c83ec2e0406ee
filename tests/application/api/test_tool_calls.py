from contextlib import suppress

import pytest

from support.conversation import (
    FORMATS,
    assistant,
    calls,
    context,
    result,
    system,
    texts,
    turns,
    user,
    valid_renderings,
)
from support.validators import problems
from turnledger import (
    CallConflict,
    CallNotFound,
    Message,
    SessionHeld,
)


@pytest.fixture
def session(ledger):
    session = ledger.create("s")
    session.append(user("refund it"), calls("a", "b"))
    return session


def states(session):
    return {call.id: call.state for call in session.open_calls}


def test_a_call_with_no_result_holds_the_session_and_nothing_is_invented(ledger, session):
    session.start_call("a")
    with pytest.raises(SessionHeld, match="turnledger resolve s a --result") as held:
        ledger.resume("s")
    assert states(held.value) == {"a": "started", "b": "requested"}
    handle = held.value.session
    for refused in (
        lambda: handle.append(user("hello?")),
        lambda: handle.render("anthropic"),
        lambda: handle.rewrite([]),
        handle.archive,
    ):
        with pytest.raises(SessionHeld):
            refused()
    assert ledger.session("s").version == 4


def test_an_unknown_outcome_is_an_error_result_before_the_next_user_text(ledger, session):
    resumed = ledger.resume("s", unanswered="unknown")
    assert ledger.resume("s", unanswered="unknown").version == resumed.version
    resumed.append(user("and now?"))
    blocks = [b for m in resumed.render("anthropic")["messages"][2:] for b in as_blocks(m)]
    assert [(b["type"], b.get("is_error")) for b in blocks] == [
        ("tool_result", True),
        ("tool_result", True),
        ("text", None),
    ]
    assert "unknown" in str(blocks[0]["content"])


def as_blocks(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def test_repair_keeps_the_real_result_and_gives_each_call_exactly_one(ledger, session):
    session.append(result("a", "real"))
    ledger.resume("s", unanswered="unknown")
    repaired = ledger.resume("s", unanswered="unknown")
    answers = [(m.result.call_id, m.result.outcome) for m in repaired.context() if m.result]
    assert answers == [("a", None), ("b", "unknown")]
    assert all("real" in text for text in valid_renderings(repaired))


def test_repair_never_edits_a_signed_turn(ledger):
    turn = [
        {"type": "thinking", "thinking": "first", "signature": "s1"},
        {"type": "tool_use", "id": "a", "name": "f", "input": {}},
        {"type": "thinking", "thinking": "", "signature": "s2"},
        {"type": "tool_use", "id": "b", "name": "f", "input": {}},
    ]
    reply = Message.parse("anthropic", {"role": "assistant", "content": turn})
    ledger.create("s").append(user("go"), *reply, result("a"))
    rendered = ledger.resume("s", unanswered="unknown").render("anthropic")
    assert rendered["messages"][1]["content"] == turn


def test_repair_leaves_calls_that_are_waiting_or_under_a_live_lease(ledger, session, clock):
    session.append(calls("c"))
    session.start_call("a", lease=60)
    session.request_approval("b")
    with pytest.raises(SessionHeld) as held:
        ledger.resume("s", unanswered="unknown")
    assert states(held.value) == {"a": "started", "b": "waiting"}
    clock.advance(61)
    with pytest.raises(SessionHeld) as held:
        ledger.resume("s", unanswered="unknown")
    assert states(held.value) == {"b": "waiting"}
    assert ledger.info("s").status == "waiting"


def test_a_renewed_lease_lasts_longer(ledger, session, clock):
    session.start_call("a", lease=60)
    clock.advance(50)
    session.renew_lease("a", lease=60)
    clock.advance(50)
    assert ledger.session("s").open_calls[0].is_leased(clock())
    with pytest.raises(CallConflict, match="no lease"):
        session.renew_lease("b")


@pytest.mark.every_store
def test_of_two_workers_one_starts_a_call_but_each_may_take_its_own(ledger, session):
    other = ledger.session("s")
    session.start_call("a")
    with pytest.raises(CallConflict, match="do not run it"):
        other.start_call("a")
    other.start_call("b")
    session.resolve("a", result="1")
    other.resolve("b", result="2")
    assert texts(ledger.resume("s").context())[2:] == ["1", "2"]


def test_a_call_that_may_have_run_starts_again_only_when_the_host_says_so(session, clock):
    first = session.start_call("a", lease=5)
    with pytest.raises(CallConflict):
        session.start_call("a", again=True)
    clock.advance(6)
    with pytest.raises(CallConflict, match="again=True"):
        session.start_call("a")
    assert session.start_call("a", again=True).key == first.key


def test_a_key_is_stable_and_differs_for_every_call_even_with_the_same_id(ledger, session):
    keys = [call.key for call in session.open_calls]
    assert [call.key for call in ledger.session("s").open_calls] == keys
    session.append(result("a"), result("b"), user("again"), calls("a"))
    fork = session.fork(version=2)
    fork.append(calls("a"))
    assert len({*keys, session.open_calls[0].key, fork.open_calls[0].key}) == 4


def test_a_slow_worker_cannot_answer_a_later_call_that_reuses_its_id(ledger, session):
    slow = ledger.session("s")
    resumed = ledger.resume("s", unanswered="unknown")
    resumed.append(user("try again"), calls("a"))
    slow.resolve("a", result="first attempt worked")
    now = ledger.session("s")
    assert [call.id for call in now.open_calls] == ["a"]
    assert now.context()[-1].result.outcome == "late"


def test_a_waiting_call_starts_only_once_approved(ledger, session):
    session.request_approval("a", reason="over 100")
    with pytest.raises(CallConflict, match="waiting for approval"):
        session.start_call("a")
    ledger.acting_as("manager").session("s").decide("a", approved=True)
    assert session.start_call("a").approved
    assert ledger.events(type="call_decided")[0].actor == "manager"


def test_a_denial_tells_the_model_its_reason(session):
    session.decide("a", approved=False, reason="too much")
    assert "too much" in session.context()[-1].result.text


@pytest.mark.every_store
@pytest.mark.parametrize("first", [True, False])
def test_the_first_decision_wins(ledger, session, first):
    session.request_approval("a")
    other = ledger.session("s")
    version = session.decide("a", approved=first).version
    with pytest.raises(CallConflict, match="first decision stands"):
        other.decide("a", approved=not first)
    assert other.decide("a", approved=first).version == version


@pytest.mark.parametrize("by", ["id", "key", "append"])
def test_a_result_after_unknown_is_a_correction_and_the_model_is_told(ledger, session, by):
    key = session.open_calls[0].key
    session = ledger.resume("s", unanswered="unknown")
    session.append(assistant("not sure"), *turns(2))
    session.compact(keep_turns=1)
    session = ledger.resume("s")
    if by == "append":
        session.append(result("a", "it went through"))
    else:
        session.resolve("a" if by == "id" else key, result="it went through")
    late = session.context()[-1]
    assert (late.result.outcome, late.name) == ("late", "refund")
    assert all("it went through" in text for text in valid_renderings(session))
    assert [m.result.outcome for m in session.history() if m.result] == [
        "unknown",
        "unknown",
        "late",
    ]


def test_ids_that_repeat_across_turns_are_stored_as_given_and_renamed_on_the_way_out(ledger):
    session = ledger.create()
    for n in "12":
        session.append(user(n), calls("call_0"), result("call_0", f"r{n}"), assistant(n))
    assert [m.result.call_id for m in session.context() if m.result] == ["call_0", "call_0"]
    assert all("r1" in text and "r2" in text for text in valid_renderings(session))


@pytest.mark.parametrize(("last", "length"), [(0, 0), (1, 1), (2, 4), (3, 4), (5, 6), (99, 6)])
def test_a_window_widens_so_as_not_to_split_an_exchange_or_a_context(ledger, last, length):
    session = ledger.create()
    session.append(
        context("c"), user("q"), calls("a", "b"), result("a"), result("b"), assistant("ok")
    )
    assert session.context(last=last) == session.context()[6 - length :]
    for format in FORMATS:
        assert problems(format, session.render(format, last=last)) == []


@pytest.mark.parametrize("compacted", [False, True])
def test_a_retried_result_never_corrects_an_earlier_call_with_the_same_id(ledger, compacted):
    session = ledger.create("s")
    session.append(user("pay"), calls("c1"))
    session.resolve("c1")
    session.append(user("weather?"), calls("c1", name="weather"), result("c1", "sunny"), *turns(1))
    if compacted:
        session.compact(keep_turns=1)
    session = ledger.resume("s")
    with suppress(CallNotFound):
        session.resolve("c1", result="sunny")
    with pytest.raises(CallNotFound):
        session.append(result("c1", "sunny"))
    [refund] = session.unknown_calls
    session.resolve(refund, result="paid")
    late = [(m.name, m.text) for m in session.history() if m.result and m.result.outcome == "late"]
    assert (late, session.unknown_calls) == ([("refund", "paid")], [])


def test_taking_in_a_label_does_not_change_which_call_an_id_means(ledger, session):
    ledger.resume("s", unanswered="unknown").append(user("weather?"), calls("a", name="weather"))
    session.label(["slow"])
    session.resolve("a", result="refunded")
    assert [call.name for call in ledger.session("s").open_calls] == ["weather"]


@pytest.mark.parametrize("drop", [lambda s: s.adopt([user("on")]), lambda s: s.retract([3])])
def test_a_started_call_that_a_lenient_command_drops_is_not_forgotten(ledger, session, drop):
    key = session.start_call("a").key
    drop(session)
    session.append(*turns(2))
    session.compact(keep_turns=1)
    session = ledger.resume("s")
    assert [(call.key, call.state) for call in session.unknown_calls] == [(key, "started")]
    session.resolve("a", result="it ran")
    assert all("it ran" in text for text in valid_renderings(session))


@pytest.mark.parametrize("last", range(8))
def test_a_window_keeps_the_last_copy_of_each_standing_system_message(ledger, last):
    session = ledger.create()
    session.append(system("Rules"), Message.system("Hurry", turn_only=True), user("q1"))
    session.append(system("Limits"), system("Rules"), user("q2"), assistant("a2"))
    kept = [m.text for m in session.context(last=last) if m.role == "system"]
    assert kept == ["Rules"] * (last > 6) + ["Hurry"] * (last > 5) + ["Limits", "Rules"]
    assert ledger.replay(session.id).context(last=last) == session.context(last=last)
    for format in FORMATS if last > 1 else ():
        request = session.render(format, last=last)
        assert "Limits" in str(request) and problems(format, request) == []


ANSWERS = {
    "resolve": lambda session: session.resolve("c1", result="done"),
    "resolve as failed": lambda session: session.resolve("c1", result="done", is_error=True),
    "append": lambda session: session.append(result("c2"), result("c1")),
    "batch": lambda session: session.commit(lambda batch: batch.append(result("c1"))),
}


@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
def test_a_waiting_call_takes_no_result_until_it_is_decided(ledger, answer):
    session = ledger.create("s", history=[user("q"), calls("c1", "c2")])
    asked = ledger.session("s").request_approval("c1")
    with pytest.raises(CallConflict, match="waiting for approval"):
        answer(session)
    assert ledger.session("s").version == asked.version
    ledger.session("s").decide("c1", approved=True)
    answer(session)
    assert session.context()[-1].text == "done"


def test_repairing_a_crash_from_an_old_handle_leaves_a_call_that_now_waits(ledger):
    session = ledger.create("s", history=[user("q"), calls("c1")])
    [call] = session.open_calls
    ledger.session("s").request_approval("c1")
    with pytest.raises(CallConflict, match="waiting for approval"):
        session.resolve(call)
    assert ledger.info("s").status == "waiting"


def test_an_adopted_result_for_a_waiting_call_is_kept_as_a_misfit(ledger):
    session = ledger.create("s", history=[user("q"), calls("c1")])
    session.request_approval("c1")
    session.adopt([result("c1")])
    assert "waiting for approval" in ledger.resume("s").context()[-1].misfit
