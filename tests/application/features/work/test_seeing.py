"""No handle approves or undoes a change that it has not seen."""

import asyncio
from contextlib import suppress

import pytest

from support.work import do, planned, states
from turnledger import AsyncLedger, Work, WorkRuleBroken
from turnledger_domain.work import events as ev

MOVES = {
    "complete": lambda work, task: work.complete(task, evidence="Done"),
    "release": lambda work, task: work.release(task),
    "block": lambda work, task: work.block(task, reason="Stuck"),
    "cancel": lambda work, task: work.cancel(task, reason="Not needed"),
}


def a_refusal(work):
    with suppress(WorkRuleBroken):
        work.start("T9")


# Each loads the latest state, and none shows the change to the caller.
CATCH_UPS = {
    "nothing": lambda work: None,
    "a note": lambda work: work.note("learnings", "Hm"),
    "a command that writes nothing": lambda work: work.revise(reason="No change"),
    "a refusal": a_refusal,
    "a revision of something else": lambda work: work.revise(reason="More", goal="More"),
    "a delegation": lambda work: work.delegate("F1", agent="reader"),
    "next": lambda work: work.next(),
    "a replay of the past": lambda work: work.replay(version=1),
}
moves = pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
catch_ups = pytest.mark.parametrize("catch_up", CATCH_UPS.values(), ids=CATCH_UPS)


@pytest.fixture
def work(in_memory):
    return planned(in_memory)


@pytest.fixture
def other(in_memory, work):
    return lambda: in_memory.work("w")


def refusal(command, *arguments, **options):
    with pytest.raises(WorkRuleBroken) as caught:
        command(*arguments, **options)
    return caught.value.rule


@moves
@catch_ups
def test_a_claim_taken_again_under_the_same_name_is_left_alone(work, other, move, catch_up):
    work.start("T1", agent="builder")
    other().release("T1")
    claim = other().start("T1", agent="builder")
    catch_up(work)
    assert [refusal(move, work, "T1") for _ in range(2)] == ["one_claim"] * 2
    assert other().state.tasks["T1"].version == claim.version
    work.refresh()
    assert move(work, "T1").version > claim.version


@moves
def test_a_task_that_was_seen_pending_is_not_taken_from_its_claimant(work, other, move):
    other().start("T1")
    assert refusal(move, work, "T1") == "one_claim"


@moves
@pytest.mark.parametrize("change", ["tasks", "acceptance"])
@catch_ups
def test_a_task_that_was_revised_must_be_read_again(work, other, move, change, catch_up):
    work.start("T1")
    other().revise(reason="Changed", **{change: {"T1": "something else"}})
    catch_up(work)
    assert refusal(move, work, "T1") == "task_is_current"
    move(work, work.state.tasks["T1"])
    assert states(work)["T1"] != "in_progress"


def test_a_revised_task_is_not_started_on_its_old_words(work, other):
    other().revise(reason="Changed", tasks={"T1": "something else"})
    assert refusal(work.start, "T1") == "task_is_current"
    assert [task.text for task in work.next()] == ["something else"]
    do(work, "T1")


def test_a_newer_block_is_not_lifted(work, other):
    work.block("T1", reason="No access")
    other().block("T1", reason="Legal says no")
    assert refusal(work.unblock, "T1") == "task_is_current"


@moves
def test_a_task_that_shows_an_older_claim_is_refused_on_any_handle(work, other, move):
    work.start("T1")
    mine = work.state.tasks["T1"]
    other().release("T1"), other().start("T1")
    assert refusal(move, other(), mine) == "one_claim"


@catch_ups
@pytest.mark.parametrize("verdict", [{"approved": True}, {"approved": False, "reason": "No"}])
@pytest.mark.parametrize(
    "change",
    [
        lambda work: work.revise(reason="Changed", goal="another goal"),
        lambda work: (work.revise(reason="Again", reopen=["T2"]), do(work, "T2")),
        lambda work: (work.review("F2", approved=False, reason="?", reopen="T2"), do(work, "T2")),
        lambda work: work.review("F1", approved=False, reason="Unsafe"),
    ],
)
def test_a_review_covers_only_what_was_seen(work, other, change, verdict, catch_up):
    do(work, "T1", "T2")
    change(other())
    catch_up(work)
    assert [refusal(work.review, "F1", **verdict) for _ in range(2)] == ["review_is_current"] * 2


@pytest.mark.parametrize("read", ["refresh", "briefing", "pages", "replay"])
def test_reading_the_work_is_seeing_it(work, other, read):
    do(other(), "T1", "T2")
    getattr(work, read)()
    work.review("F1", approved=True)
    assert work.state.verdicts["F1"] == "approved"


def test_as_of_speaks_for_a_reviewer_who_read_elsewhere(work, other):
    read = do(other(), "T1", "T2").version
    work.review("F1", approved=True, as_of=read)
    assert work.state.verdicts["F1"] == "approved"


def test_a_plan_that_was_revised_unseen_is_not_finished(work, other):
    do(work, "T1", "T2")
    other().revise(reason="Hurry", reviewers=[])
    assert refusal(work.finish) == "plan_is_current"


def test_changes_elsewhere_and_a_handles_own_stop_nothing(in_memory):
    lead, worker, reviewer = (in_memory.work("w") for _ in range(3))
    lead.plan("Goal", tasks={"A": "a", "B": "b"}, reviewers=["F1"])
    worker.start("A"), lead.start("B")
    lead.revise(reason="Clearer", tasks={"B": "bb"})
    worker.complete("A", evidence="Done"), lead.complete("B", evidence="Done")
    reviewer.briefing()
    lead.note("learnings", "Easy")
    reviewer.review("F1", approved=True)
    lead.finish()
    assert lead.state.status == "finished"


def test_a_claim_that_a_retry_finds_is_the_handles_own(work, other):
    other().start("T1", key="claim")
    assert work.start("T1", key="claim").duplicate
    work.complete("T1", evidence="Done")
    assert states(work)["T1"] == "completed"


def test_keys_that_earlier_releases_stored_are_still_duplicates(in_memory, work, other):
    def store(event, *content):
        in_memory.aggregate(Work, "w").execute(
            lambda _: [event], key=content[0], content=[*content]
        )

    store(ev.TaskStarted("T1", "a"), "start", "T1", "a")
    store(ev.TaskCompleted("T1", "Done"), "complete", "T1", "Done")
    do(other(), "T2")
    store(ev.Reviewed("F1", True), "review", "F1", True, "", [], None)
    other().revise(reason="Changed", tasks={"T1": "something else"})
    for handle in (work, other()):
        assert handle.start("T1", agent="a", key="start").duplicate
        assert handle.complete(handle.state.tasks["T1"], evidence="Done", key="complete").duplicate
        assert handle.review("F1", approved=True, key="review").duplicate


def test_an_async_handle_keeps_the_rule(url, on_disk):
    async def release_late():
        async with AsyncLedger(url) as ledger:
            old = await ledger.work("w")
            on_disk.work("w").start("T1")
            await old.note("issues", "Slow")
            await old.release("T1")

    planned(on_disk)
    assert refusal(asyncio.run, release_late()) == "one_claim"
