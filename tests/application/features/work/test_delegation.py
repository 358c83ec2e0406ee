import asyncio
import os
import signal

import pytest

from support.conversation import calls, texts, turns, user
from support.work import do, planned, refused
from turnledger import AsyncLedger, Ledger, WorkRuleBroken
from turnledger.core import sessions
from turnledger.testing.workers import Worker, team


def test_a_child_is_tied_to_its_work_task_agent_and_user(ledger):
    planner = ledger.create(labels=["planner"], work="w")
    work = planned(ledger, user="alice")
    child = work.delegate("T1", agent="explore")
    assert (child.user, child.labels) == (
        "alice",
        {"turnledger.work": "w", "turnledger.task": "T1", "turnledger.agent": "explore"},
    )
    tied = ledger.sessions(labels={"turnledger.work": "w"})
    assert {session.id for session in tied} == {planner.id, child.id}
    assert [(d.task, d.session_id) for d in work.state.delegations] == [("T1", child.id)]


def test_asking_again_resumes_the_child_after_a_failure_or_a_rejection(in_memory):
    work = planned(in_memory)
    child = work.delegate("T1", agent="explore")
    child.append(user("look"), calls("c1"))
    held = in_memory.work("w").delegate("T1", agent="explore")
    assert (held.id, held.status, work.replay().version) == (child.id, "held", 2)
    do(work, "T1", "T2").review("F1", approved=False, reason="no", reopen=["T1"])
    assert texts(work.delegate("T1", agent="explore").context()) == ["look", ""]


def test_each_work_task_agent_and_reviewer_has_a_child_of_its_own(in_memory):
    work = planned(in_memory)
    pairs = [("T1", "a"), ("T1", "b"), ("T2", "a"), ("F1", "a")]
    ids = {work.delegate(task, agent=agent).id for task, agent in pairs}
    in_memory.erase(work="w")
    assert len(ids | {planned(in_memory).delegate("T1", agent="a").id}) == 5


def test_an_unknown_or_cancelled_task_is_not_delegated(in_memory):
    work = planned(in_memory)
    work.cancel("T1", reason="not needed")
    for task, rule in (("T9", "in_the_plan"), ("T1", "done_once")):
        with refused(work, rule):
            work.delegate(task, agent="explore")
    assert in_memory.sessions() == []


def test_asking_again_gives_the_live_successor_of_a_child_that_handed_off(ledger):
    work = planned(ledger, user="alice")
    first = work.delegate("T1", agent="explore")
    ledger.create(user="bob", labels={"turnledger.handoff_from": first.id})
    second = first.handoff()
    second.fork()
    third = second.handoff()
    ledger.erase(session_id=first.id)
    assert work.delegate("T1", agent="explore").id == third.id
    assert work.delegate("T1", agent="explore").id == third.id
    assert (work.version, third.id in work.briefing(), first.id in work.briefing()) == (
        4,
        True,
        False,
    )


def test_an_archived_child_is_given_as_it_is_until_it_is_forked(in_memory):
    work = planned(in_memory)
    child = work.delegate("T1", agent="explore")
    child.fork("an experiment")
    child.archive()
    assert work.delegate("T1", agent="explore").id == child.id
    child.fork("onward")
    assert work.delegate("T1", agent="explore").id == "onward"


def plan_in(url):
    with Ledger(url) as ledger:
        planned(ledger)


def test_a_kill_between_the_two_writes_leaves_one_child(durable_url):
    def die_before_creating(report):
        sessions.create = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        Ledger(durable_url).work("w").delegate("T1", agent="explore")

    plan_in(durable_url)
    with Worker(die_before_creating) as worker:
        assert list(worker.reports()) == []
    with Ledger(durable_url) as ledger:
        work = ledger.work("w")
        [recorded] = work.state.delegations
        assert not ledger.exists(recorded.session_id)
        assert work.delegate("T1", agent="explore").id == recorded.session_id
        assert (len(ledger.sessions()), work.version) == (1, 2)


def test_of_processes_that_claim_one_task_one_wins_and_all_get_one_child(durable_url):
    def race(report, meet, name):
        with Ledger(durable_url) as ledger:
            work = ledger.work("w")
            meet()
            try:
                work.start("T1", agent=name)
                outcome = name
            except WorkRuleBroken as refusal:
                outcome = refusal.rule
            report((outcome, work.delegate("T1", agent="explore").id))

    plan_in(durable_url)
    with team(race, [(name,) for name in "abc"]) as racers:
        outcomes, children = zip(*(racer.next_report() for racer in racers), strict=True)
    with Ledger(durable_url) as ledger:
        work = ledger.work("w").state
        assert sorted(outcomes) == [work.tasks["T1"].agent, "one_claim", "one_claim"]
        assert (set(children), work.version) == ({s.id for s in ledger.sessions()}, 3)
        assert len(set(children)) == 1


def test_a_work_is_driven_with_await():
    async def scenario():
        async with AsyncLedger("memory://") as root:
            ledger = root.for_user("alice")
            work = await ledger.work("w")
            await work.plan("goal", tasks={"T1": "task"}, reviewers=["F1"])
            [task] = await work.next()
            await work.start(task)
            child = await work.delegate(task, agent="explore")
            await child.append(user("look"))
            with pytest.raises(WorkRuleBroken):
                await work.finish()
            assert work.state.tasks["T1"].state == "in_progress"
            assert (await work.replay(version=2)).tasks["T1"].state == "pending"
            assert [info.user for info in await root.works()] == ["alice"]
            assert len([line async for line in ledger.export(work="w")]) == 1 + work.version

    asyncio.run(scenario())


def test_asking_again_finishes_a_handoff_that_a_crash_cut_short(in_memory, monkeypatch):
    work = planned(in_memory)
    child = work.delegate("T1", agent="explore")
    with monkeypatch.context() as crash, pytest.raises(ZeroDivisionError):
        crash.setattr("turnledger.features.memory.handoff._opening", lambda *_: 1 / 0)
        child.handoff("next")
    assert work.delegate("T1", agent="explore").id == "next"


def test_completing_a_task_bridges_the_session_that_did_it(in_memory):
    work = planned(in_memory)
    child = work.delegate("T1", agent="explore")
    child.append(*turns(1))
    work.start("T1")
    work.complete("T1", evidence="Looked.")
    assert [snapshot.trigger for snapshot in in_memory.replay(child.id).snapshots()] == ["task"]


def test_compactions_handoffs_briefings_and_notes_carry_the_work_until_it_is_erased(
    ledger, tmp_path
):
    work = planned(ledger, user="alice")
    child = work.delegate("T1", agent="explore")
    tied, stranger = (
        ledger.create(user=user, work="w", history=turns(3)) for user in ("alice", "eve")
    )
    for session in (tied, stranger):
        session.compact(lambda _: "Nonsense.", keep_turns=1)
    brief, successor = work.briefing(), tied.handoff()
    assert child.id in brief and stranger.context()[0].text == "Nonsense."
    carriers = [tied.context()[0].text, successor.injected[0]]
    carriers += [ledger.briefing(user="alice"), ledger.briefing(user="alice", work="w")]
    assert all(brief in text for text in carriers)
    assert "plans/w.md" in ledger.notes(tmp_path / "notes").written

    ledger.erase(work="w")
    assert "Goal: " not in str(list(ledger.events()))
    assert ledger.notes(tmp_path / "notes").removed == ["plans/w.md"]
