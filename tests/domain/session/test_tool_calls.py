import pytest

from support.conversation import calls, result, user
from support.rules import adopt, after, append, call_states, live, said, session_with
from turnledger import CallConflict, CallNotFound, InvalidArgument
from turnledger_domain.exchange import Slot
from turnledger_domain.session.events import (
    ApprovalRequested,
    CallDecided,
    CallStarted,
    LeaseRenewed,
    WaitEnded,
)
from turnledger_domain.session.tool_calls import unknown_result

A, B = (3, 0), (3, 1)
CALLED = session_with(user("refund it"), calls("a", "b"))
STARTED = CALLED.given(CallStarted(A, after(60)))
WAITING = CALLED.given(ApprovalRequested(A))


def start(at=0, lease=60, again=False):
    return lambda session: session.start_call("a", after(at), lease, again)


def decide(approved, reason=""):
    return lambda session: session.decide("a", approved, reason)


def resolve(text, is_error=False):
    return lambda session: session.resolve("a", text, is_error)


def test_a_call_starts_under_a_lease():
    started = CALLED.when(start()).then(CallStarted(A, after(60)))
    assert call_states(started) == {"a": "started", "b": "requested"}


@pytest.mark.parametrize("lease", [-1, float("nan"), float("inf"), "60", None, True])
def test_a_lease_is_a_sane_number_of_seconds(lease):
    CALLED.when(start(lease=lease)).then_refused(InvalidArgument, match="lease")


def test_a_call_that_may_have_run_starts_again_only_when_the_host_says_so():
    STARTED.when(start(at=59, again=True)).then_refused(CallConflict, match="do not run it")
    STARTED.when(start(at=61)).then_refused(CallConflict, match="again=True")
    again = STARTED.when(start(at=61, again=True)).then(CallStarted(A, after(121)))
    assert again.state.open_calls[0].key == STARTED.state.open_calls[0].key


def test_only_a_started_call_has_a_lease_to_renew():
    renewed = STARTED.when(lambda s: s.renew_lease("a", after(50), 60))
    assert renewed.then(LeaseRenewed(A, after(110))).state.open_calls[0].is_leased(after(100))
    STARTED.when(lambda s: s.renew_lease("b", after(0), 60)).then_refused(
        CallConflict, match="no lease"
    )


def test_a_waiting_call_starts_only_once_approved():
    (
        CALLED.when(lambda session: session.request_approval("a", "over 100"))
        .then(ApprovalRequested(A, "over 100"))
        .when(lambda session: session.request_approval("a", "again"))
        .then()
        .when(start())
        .then_refused(CallConflict, match="waiting for approval")
        .when(decide(True))
        .then(CallDecided(A, True))
        .when(start())
        .then(CallStarted(A, after(60)))
    )


def test_a_denial_answers_the_call():
    denied = WAITING.when(decide(False, "too much"))
    answer = live(denied)[-1].result
    assert denied.events[0] == CallDecided(A, False, "too much")
    assert (answer.outcome, answer.is_error, "too much" in answer.text) == ("denied", True, True)
    assert call_states(denied) == {"b": "requested"}


@pytest.mark.parametrize("first", [True, False])
def test_the_first_decision_stands_even_when_erased(first):
    decided = WAITING.when(decide(first)).then_accepted()
    for session in (decided, decided.erased()):
        session.when(decide(first)).then()
        session.when(decide(not first)).then_refused(CallConflict, match="first decision stands")


def test_a_started_call_is_past_approval_unless_the_tool_itself_pauses():
    for command in (decide(True), lambda session: session.request_approval("a", "")):
        STARTED.when(command).then_refused(CallConflict, match="too late")
    paused = STARTED.when(lambda s: s.pause_call("a", "sure?")).then(ApprovalRequested(A, "sure?"))
    ended = paused.when(lambda s: s.end_wait("a")).then(WaitEnded(A))
    ended.when(lambda s: s.end_wait("a")).then()
    assert (call_states(paused)["a"], call_states(ended)["a"]) == ("waiting", "requested")


@pytest.mark.parametrize(
    "answer", [resolve("done"), resolve("done", is_error=True), append(result("b"), result("a"))]
)
def test_a_waiting_call_takes_no_result_even_once_closed_as_unknown(answer):
    WAITING.when(answer).then_refused(CallConflict, match="waiting for approval")
    WAITING.given(unknown_result(Slot("a", A))).when(answer).then_refused(
        CallConflict, match="closed while it"
    )
    assert live(WAITING.when(decide(True)).when(answer))[-1].text == "done"


def test_a_waiting_call_is_known_not_to_have_run_so_its_outcome_is_never_unknown():
    WAITING.when(resolve(None)).then_refused(CallConflict, match="--deny")


def test_an_adopted_result_for_a_waiting_call_is_kept_as_a_misfit():
    assert "waiting for approval" in live(WAITING.when(adopt(result("a"))))[-1].misfit


def test_an_answered_call_takes_no_other_answer():
    paid = CALLED.when(resolve("paid")).then(*said(result("a", "paid")))
    paid.when(resolve("paid")).then()
    for other in ("failed", None):
        paid.when(resolve(other)).then_refused(CallConflict, match="no longer open")


def test_a_result_after_unknown_is_a_correction():
    unknown = CALLED.when(resolve(None)).when(resolve(None)).then()
    [late] = unknown.when(resolve("it went through")).events
    assert (late.corrects, late.message.result.outcome, late.message.name) == (A, "late", "refund")


def test_a_call_that_was_never_made_is_named_with_those_that_are_open():
    CALLED.when(lambda session: session.resolve("z", "x", False)).then_refused(
        CallNotFound, match=r"no call 'z' \(open: a, b\)"
    )


@pytest.mark.parametrize(
    ("seconds", "left"), [(59, {"a": "started", "b": "waiting"}), (61, {"b": "waiting"})]
)
def test_repair_leaves_calls_that_are_waiting_or_under_a_live_lease(seconds, left):
    session = STARTED.given(*said(calls("c")), ApprovalRequested(B))
    assert call_states(session.when(lambda s: s.resolve_abandoned(after(seconds)))) == left
