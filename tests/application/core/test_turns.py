import asyncio
import os
import signal
import threading
import time
from contextlib import nullcontext, suppress

import pytest

from turnledger import (
    AsyncLedger,
    Conflict,
    ContextGuard,
    InvalidArgument,
    KeyReused,
    Ledger,
    Message,
    SessionBusy,
    SessionErased,
    SessionHeld,
    ToolCall,
    TurnLost,
)
from turnledger.core import turns
from turnledger.core.cache import FEW_ERASURES
from turnledger.testing.workers import Worker

HI, OK = Message.user("hi"), Message.assistant("ok")


def calling(*ids):
    return Message.assistant(tool_calls=[ToolCall(id, "refund") for id in ids])


def texts(messages):
    return [message.text for message in messages]


def reply(text="ok"):
    return {
        "choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}]
    }


def ask(session, send=lambda **_: reply(), guard=None):
    (guard or ContextGuard(8000)).call(session, send, format="openai-chat", model="m")


@pytest.fixture
def one(clock):
    with Ledger("memory://", clock=clock) as ledger:
        ledger.create("s")
        yield ledger


def abandoned(ledger, *messages, key="k"):
    """A handle in a turn that it will neither renew nor leave."""
    session = ledger.session("s")
    session.turn(*messages, key=key).__enter__()
    return session


@pytest.mark.every_store
def test_a_repeated_key_gives_its_own_answer_and_writes_nothing(ledger):
    session = ledger.create("s")
    for key in "ab":
        with session.turn(Message.user(key), key=key) as turn:
            assert not turn.answered and not turn.repeated
            session.append(Message.assistant(f"about {key}"))
        assert texts(turn.replies) == [f"about {key}"]
    session.compact(keep_turns=1)
    with (other := ledger.session("s")).turn(Message.user("a"), key="a") as turn:
        assert turn.answered and turn.repeated and texts(turn.replies) == ["about a"]
    assert other.version == session.version
    with pytest.raises(KeyReused), other.turn(Message.user("else"), key="a"):
        pass
    assert ledger.verify().ok


@pytest.mark.every_store
def test_a_live_worker_and_a_dead_one_look_different(ledger, clock):
    ledger.create("s")
    abandoned(ledger, HI).append(calling("c1"))

    def seen():
        listed = {s for s in ("running", "held", "active") if ledger.sessions(status=s)}
        return {ledger.session("s").status, ledger.info("s").status, *listed}

    assert seen() == {"running"} and ledger.resume("s", unanswered="unknown").open_calls
    clock.advance(61)
    assert seen() == {"held"} and ledger.replay("s", version=4).status == "running"
    with pytest.raises(SessionHeld):
        ledger.resume("s")


CHANGES = {
    "append": lambda s: s.append(HI),
    "adopt": lambda s: s.adopt([OK]),
    "rewrite": lambda s: s.rewrite([HI]),
    "retract": lambda s: s.retract([2]),
    "compact": lambda s: s.compact(lambda _: 1 / 0, keep_turns=1),
    "archive": lambda s: s.archive(),
    "end": lambda s: s.end(no_writeback="none"),
    "handoff": lambda s: s.handoff(),
    "clear": lambda s: s.commit(lambda batch: batch.clear()),
    "guard": lambda s: ask(s, lambda **_: 1 / 0),
    "turn": lambda s: s.turn(HI).__enter__(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_stale", [False, True])
@pytest.mark.parametrize("said", [[], [HI], [HI, calling("c1")]], ids=len)
def test_nobody_else_changes_the_conversation_during_a_turn(one, change, is_stale, said):
    session = one.session("s")
    session.append(HI, OK, HI, OK)
    early = one.session("s")
    with session.turn():
        session.append(*said)
        version = session.version
        with pytest.raises(SessionBusy) as refused:
            CHANGES[change](early if is_stale else one.session("s"))
        assert refused.value.retryable and one.replay("s").version == version


def test_decisions_results_labels_and_notes_go_ahead_and_cost_the_owner_nothing(one):
    with (session := one.session("s")).turn(HI):
        session.append(calling("c1", "c2"))
        other = one.session("s")
        other.append(Message.tool_result("c1", "done"))
        other.decide("c2", approved=False)
        other.label({"topic": "refunds"})
        other.checkpoint(goal="Refund")
        other.fork("aside").append(OK)
        one.erase(session_id="s", versions=[2])
        session.append(OK)
    assert [m.role for m in session.context()] == ["user", "assistant", "tool", "tool", "assistant"]
    session.append(HI)


def test_a_retry_takes_over_from_an_owner_that_failed(one):
    with pytest.raises(ZeroDivisionError), (first := one.session("s")).turn(HI, key="k"):
        first.append(calling("c1"), Message.tool_result("c1", "done"))
        raise ZeroDivisionError
    assert one.info("s").status == "interrupted"
    with (second := one.session("s")).turn(HI, key="k") as turn:
        assert turn.repeated and not turn.answered
        second.append(OK)
    assert texts(turn.replies) == ["", "ok"] and texts(second.history()).count("hi") == 1


def test_an_owner_that_died_after_its_reply_has_answered(one, clock):
    abandoned(one, HI).append(OK)
    with pytest.raises(SessionBusy), one.session("s").turn(HI, key="k"):
        pass
    clock.advance(61)
    abandoned(one, Message.user("next"), key="other")
    with one.session("s").turn(HI, key="k") as turn:
        assert turn.answered and texts(turn.replies) == ["ok"]


def test_a_request_that_was_withdrawn_is_not_answered_from_thin_air(one, clock):
    abandoned(one, HI)
    clock.advance(61)
    one.session("s").retract([2])
    with pytest.raises(Conflict, match="new key"), one.session("s").turn(HI, key="k"):
        pass


@pytest.mark.parametrize("by_a_turn", [True, False])
def test_an_owner_that_was_taken_over_reports_only_its_own_result(one, clock, by_a_turn):
    frozen = abandoned(one, HI)
    frozen.append(calling("c1", "c2"))
    frozen.start_call("c1")
    clock.advance(61)
    with pytest.raises(SessionHeld), one.session("s").turn(HI, key="k"):
        pass
    if by_a_turn:
        with (heir := one.session("s")).turn(HI, key="k", unanswered="unknown"):
            heir.append(calling("c3"))
    else:
        one.resume("s", unanswered="unknown").append(calling("c3"))
    for late in (
        lambda: frozen.start_call("c3"),
        lambda: frozen.resolve("c3", result="not mine"),
        lambda: frozen.resolve("c2", result="never started"),
        lambda: frozen.append(OK),
    ):
        with pytest.raises(TurnLost):
            late()
    one.session("s").resolve("c3", result="done")
    frozen.append(Message.tool_result("c1", "refunded"))
    assert one.replay("s").context()[-1].result.outcome == "late"
    with pytest.raises(TurnLost):
        ask(frozen, lambda **_: 1 / 0)


def test_an_owner_whose_lease_lapsed_unnoticed_goes_on(one, clock):
    slow = abandoned(one, HI)
    clock.advance(61)
    slow.append(OK)
    assert texts(slow.context()) == ["hi", "ok"]


def test_a_turn_continues_after_an_approval_but_not_after_a_second_crash(one, clock):
    with (session := one.session("s")).turn(HI, key="k"):
        session.append(calling("c1", "c2"))
        session.request_approval("c1")
    for message, key in ((HI, "k"), (Message.user("other"), None)):
        with pytest.raises(SessionHeld), one.session("s").turn(message, key=key):
            pass
    one.session("s").decide("c1", approved=True)
    assert len(abandoned(one, key=None).open_calls) == 2
    clock.advance(61)
    with pytest.raises(SessionHeld) as held, one.session("s").turn():
        pass
    assert held.value.session.open_calls[0].approved


def test_a_claim_outlasts_a_compaction(one):
    with (session := one.session("s")).turn(HI):
        session.append(OK, HI, OK, HI)
        session.compact(keep_turns=1)
        with pytest.raises(SessionBusy):
            one.session("s").append(OK)
    session.append(OK, HI, OK)
    session.compact(keep_turns=1)
    assert one.session("s").status == "active"


def test_a_turn_moves_with_the_guards_handoff(one):
    session = one.session("s")
    session.append(*[Message.user("word " * 300), OK] * 8)

    def send(**_):
        assert one.session(session.id).status == "running"
        return reply()

    with session.turn(HI, key="k") as turn:
        ask(session, send, ContextGuard(2000, compaction="handoff"))
    assert session.id != "s" and session.status == "active" and texts(turn.replies) == ["ok"]
    with one.session(session.id).turn(HI, key="k") as again:
        assert again.answered and texts(again.replies) == ["ok"]


def test_a_session_that_is_erased_during_a_turn_stays_erased(one):
    with pytest.raises(SessionErased), (session := one.session("s")).turn(HI):
        one.erase(session_id="s")
        session.append(OK)
    assert not one.exists("s")


@pytest.mark.parametrize(
    "bad",
    [
        {"lease": 0},
        {"lease": 1e12},
        {"wait": -1},
        {"wait": float("nan")},
        {"key": ""},
        {"unanswered": "x"},
    ],
)
def test_a_bad_option_writes_nothing(one, bad):
    with pytest.raises(InvalidArgument), one.session("s").turn(HI, **bad):
        pass
    assert one.replay("s").version == 1


def test_a_keyed_batch_is_written_once(one):
    def commit(content):
        return one.session("s").commit(lambda batch: batch.append(HI), key="k", content=content)

    assert not commit("a").duplicate and commit("a").duplicate
    with pytest.raises(KeyReused):
        commit("b")
    assert texts(one.replay("s").history()) == ["hi"]


def test_a_lease_is_renewed_until_the_block_is_left():
    ledger = Ledger("memory://")
    with (session := ledger.create("s")).turn(HI, lease=0.03):
        while len(ledger.events(type="turn_renewed")) < 3:
            time.sleep(0.01)
        session.append(OK)
    for thread in threading.enumerate():
        if thread.name == "turnledger-lease":
            thread.join(30)
            assert not thread.is_alive()
    assert ledger.events(session_id="s")[-1].data.outcome == "finished"


def test_async_turns_queue_and_a_cancelled_one_gives_way():
    async def handle(ledger, text, pause):
        session = await ledger.session("s", create=True)
        async with session.turn(Message.user(text), wait=60) as turn:
            await asyncio.sleep(pause)
            await session.append(Message.assistant(text))
        return texts(turn.replies)

    async def main():
        async with AsyncLedger("memory://") as ledger:
            assert await asyncio.gather(*(handle(ledger, t, 0.01) for t in "abc")) == [
                ["a"],
                ["b"],
                ["c"],
            ]
            said = texts(await (await ledger.session("s")).context())
            assert said[::2] == said[1::2]
            for steps in range(12):
                task = asyncio.create_task(handle(ledger, "x", 60))
                await asyncio.sleep(steps / 2000)
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
                assert (await ledger.session("s")).status != "running"

    asyncio.run(main())


def serve(report, url, send, lease=60):
    session = Ledger(url).session("s", create=True)
    try:
        with session.turn(HI, key="k", wait=100, lease=lease) as turn:
            if not turn.answered:
                ask(session, lambda **_: send(report))
        report(texts(turn.replies))
    except TurnLost:
        report("lost")


def test_eight_processes_with_one_request_make_one_model_call(durable_url):
    def send(_):
        time.sleep(0.3)
        return reply(f"from {os.getpid()}")

    Ledger(durable_url).close()
    workers = [Worker(serve, durable_url, send) for _ in range(8)]
    answers = []
    for worker in workers:
        with worker:
            answers += worker.reports()
    with Ledger(durable_url) as ledger:
        said = texts(ledger.replay("s").history())
        assert len(ledger.calls("s")) == 1 and len(said) == 2 and answers == [said[1:]] * 8


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_retry_takes_over_from_a_process_that_is_gone(durable_url, fate):
    def send(report):
        report(os.getpid())
        os.kill(os.getpid(), fate)
        return reply("too late")

    def owner(report):
        # Frozen in mid-renewal, it would keep a file store's lock, and so stop every writer.
        turns._beat = lambda *_: None
        serve(report, durable_url, send, lease=0.3)

    with Worker(owner) as first:
        pid = first.next_report()
        with Worker(serve, durable_url, lambda _: reply("in time")) as second:
            assert list(second.reports()) == [["in time"]]
        if fate == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)
            assert list(first.reports()) == ["lost"]
    with Ledger(durable_url) as ledger:
        assert texts(ledger.replay("s").history()) == ["hi", "in time"] and ledger.verify().ok


@pytest.mark.every_store
def test_a_cleared_chat_is_quoted_nowhere_and_stays_in_the_history(ledger):
    session = ledger.create("s", user="alice", history=[Message.user("my diagnosis"), OK])
    session.checkpoint(goal="Explain the diagnosis")
    session.fork("before")
    assert ledger.search("diagnosis")
    session.commit(lambda batch: batch.clear())
    session.append(Message.user("the weather"), OK, HI, OK)
    session.compact(keep_turns=1)
    session.fork("after")
    for _ in range(2):
        assert not ledger.search("diagnosis") and ledger.search("weather")
        assert not ledger.search("diagnosis", session_id="after")
        assert ledger.search("diagnosis", session_id="before")
        assert ledger.info("s").title == ledger.info("after").title == "the weather"
        ledger.rebuild()
    told = [*texts(session.context()), ledger.briefing(user="alice", session_id="s")]
    assert "diagnosis" not in str([*told, session.handoff().injected])
    assert session.history()[0].text == "my diagnosis"


@pytest.mark.parametrize("breaks", [False, True])
def test_a_call_that_needs_approval_waits_from_the_replys_own_commit(one, breaks):
    def needs_approval(call):
        return 1 / 0 if breaks else call.name == "refund" and "Money moves."

    calls = [
        {"id": n, "type": "function", "function": {"name": n, "arguments": "{}"}}
        for n in ("refund", "look")
    ]
    answer = {
        "choices": [
            {"message": {"role": "assistant", "tool_calls": calls}, "finish_reason": "tool_calls"}
        ]
    }
    with (
        pytest.raises(ZeroDivisionError) if breaks else nullcontext(),
        (session := one.session("s")).turn(HI),
    ):
        ask(session, lambda **_: answer, ContextGuard(8000, needs_approval=needs_approval))
    states = [call.state for call in one.session("s").open_calls]
    assert states == ["waiting", "waiting" if breaks else "requested"]
    asked = one.events(type="approval_requested")[0]
    assert not one.event("s", asked.version - 1).ends_commit
    assert asked.data.reason == ("" if breaks else "Money moves.")


def test_a_turn_that_is_opening_is_held_by_any_open_call_but_those_it_answers(ledger):
    session = ledger.create("s", history=[Message.user("Refund 17")])
    session.append(Message.assistant(tool_calls=[ToolCall("c1", "refund", "{}")]))
    session.request_approval("c1")
    version = session.version
    session.turn().check()
    with pytest.raises(SessionHeld):
        session.turn(opening=True).check()
    with pytest.raises(SessionHeld), session.turn(opening=True):
        pass
    assert ledger.session("s").version == version
    with session.turn(opening=True, answering=["c1"], unanswered="unknown") as turn:
        assert (turn.replies, len(session.open_calls)) == ([], 1)


def test_a_turn_knows_of_an_erasure_from_its_own_session_alone(ledger):
    ledger.create("other")
    with ledger.create("s").turn(Message.user("Hi")) as turn:
        ledger.erase(session_id="other")
        assert not turn.erased
        ledger.erase(session_id="s", versions=[2])
        assert turn.erased


@pytest.mark.parametrize("claimed", [True, False])
def test_a_sweep_of_another_tenant_erases_nothing_of_a_turn(one, claimed):
    turn, theirs = (session := one.session("s")).turn(HI), one.for_tenant("other")
    with turn if claimed else nullcontext(turn.check()):
        for _ in range(FEW_ERASURES):
            theirs.erase(session_id=theirs.create("s").id)
        session.refresh()
        assert not turn.erased


def opened(session, *messages, key="k", fails=False):
    """A turn that adds its own input, in a commit for each message."""
    with suppress(OSError), session.turn(key=key, opening=True) as turn:
        for message in () if turn.answered else messages:
            session.append(message)
        if fails:
            raise OSError
    return turn


@pytest.mark.parametrize("input", ["never stored", "taken out"])
def test_an_opening_key_whose_input_is_not_there_is_not_given_anothers_answer(one, input):
    session = one.session("s")
    opened(session, *[HI] * (input == "taken out"), fails=True)
    with session.turn(opening=True):
        session.commit(lambda batch: batch.retract([m.version for m in batch.context()]))
        session.append(Message.user("other"), Message.assistant("to the other"))
    retry, again = opened(session, HI, OK), opened(session, HI, OK)
    assert (retry.answered, retry.repeated, again.answered) == (False, False, True)
    assert texts(again.replies) == ["ok"] and len(session.context()) == 4


def test_an_opening_key_is_answered_once_an_owner_finishes_whatever_it_stored(one):
    session, sealed = one.session("s"), Message.assistant("[encrypted]")
    opened(session, sealed, sealed, fails=True)
    retry = opened(session)
    assert (retry.answered, retry.repeated, opened(session).answered) == (False, True, True)
