import pickle

import pytest

from support.work import do, planned, refused, states
from turnledger import InvalidArgument, KeyReused, WorkRuleBroken


@pytest.fixture
def work(in_memory):
    return planned(in_memory)


def test_a_work_writes_nothing_until_its_first_command(in_memory):
    work = in_memory.for_user("alice").work("w")
    with refused(work, "plan_first"):
        work.start("T1")
    assert (work.next(), work.briefing(), work.pages()) == ([], "", {})
    assert (work.version, in_memory.events(), in_memory.works()) == (0, [], [])


def test_a_task_is_ready_once_its_dependencies_are_completed(in_memory, work):
    assert [task.id for task in work.next()] == ["T1"]
    with refused(work, "dependencies_first"):
        work.start("T2")
    do(in_memory.work("w"), "T1")
    assert [task.id for task in work.next()] == ["T2"]


def test_each_command_reaches_its_rule_with_its_arguments(in_memory):
    work = in_memory.work("w")
    work.answer(work.draft("questions", "which?"), "this")
    work.plan("goal", tasks={"T1": "a", "T2": "b"}, dependencies={"T2": "T1"}, reviewers=["F1"])
    work.block("T1", reason="no key")
    assert states(work)["T1"] == "blocked"
    work.unblock("T1")
    work.start("T1", agent="builder")
    with refused(work, "evidence_given"):
        work.complete("T1")
    work.release("T1")
    work.cancel("T2", reason="not needed")
    assert states(work) == {"T1": "pending", "T2": "cancelled"}
    assert work.assign("lead") == work.assign("lead")
    read = do(work, "T1").version
    work.revise(
        reason="more",
        goal="another",
        tasks={"T2": "c"},
        dependencies={"T2": []},
        acceptance={"T2": "lint"},
        reviewers=["F2"],
        reopen=["T1"],
    )
    plan = work.state.plan
    assert (plan.goal, plan.tasks["T2"], plan.reason) == ("another", "c", "more")
    assert (plan.dependencies, plan.acceptance) == ({}, {"T2": "lint"})
    do(work, "T1", "T2").review("F2", approved=False, reason="no", reopen="T2")
    do(work, "T2")
    with refused(work, "review_is_current"):
        work.review("F2", approved=True, as_of=read)
    assert work.review("F2", approved=True) == work.review("F2", approved=True)
    in_memory.acting_as("builder").work("w").note("issues", "flaky")
    assert work.finish() == work.finish()
    state = work.replay()
    assert (state.status, state.agent, state.draft[0].answer) == ("finished", "lead", "this")
    assert [(note.text, note.actor) for note in state.notes] == [("flaky", "builder")]
    with refused(work, "finished_for_good"):
        work.delegate("T1", agent="late")


def test_of_two_that_take_over_a_dead_claim_one_wins(in_memory, work):
    work.start("T1", agent="dead")
    other, dead = in_memory.acting_as("second").work("w"), work.state.tasks["T1"]
    other.release(dead)
    other.start(dead)
    with refused(work, "one_claim"):
        work.release(dead)
    assert work.state.tasks["T1"].agent == "second"


def test_a_retry_with_its_key_adds_nothing_and_the_key_fits_no_other_command(in_memory, work):
    first = work.start("T1", key="k")
    again = in_memory.work("w").start(work.state.tasks["T1"], key="k")
    assert (again.version, again.duplicate) == (first.version, True)
    with pytest.raises(KeyReused):
        work.complete("T1", evidence="proof", key="k")


@pytest.mark.parametrize(
    ("cause", "command"),
    [
        ("Use one of: requirements", lambda w: w.draft("ideas", "text")),
        ("Use one of: learnings", lambda w: w.note(["issues"], "text")),
        ("note is blank", lambda w: w.note("issues", " ")),
        ("must be text", lambda w: w.answer(None, "text")),
        ("at least one task", lambda w: w.plan("goal", tasks={})),
        ("needs a goal", lambda w: w.plan(None, tasks={"T1": "a"})),
        ("mapping by task id", lambda w: w.plan("goal", tasks=["a"])),
        ("1 to 256", lambda w: w.plan("goal", tasks={"": "a"})),
        ("list of reviewer ids", lambda w: w.plan("goal", tasks={"T1": "a"}, reviewers=4)),
        ("reason is blank", lambda w: w.revise(reason="", goal="another")),
        ("task id must be text", lambda w: w.start(1)),
        ("agent must be text", lambda w: w.delegate("T1", agent=None)),
        ("True or False", lambda w: w.review("F1", approved="no")),
        ("needs a reason", lambda w: w.review("F1", approved=False)),
        ("Only a rejection", lambda w: w.review("F1", approved=True, reopen=["T1"])),
        ("as_of is a version", lambda w: w.review("F1", approved=True, as_of="1")),
        ("whole number of tokens", lambda w: w.briefing(budget=-1)),
    ],
)
def test_bad_input_is_refused_with_its_cause(work, cause, command):
    with pytest.raises(InvalidArgument, match=cause):
        command(work)
    assert work.replay().version == 1


def test_a_refusal_keeps_its_rule_between_processes(work):
    with pytest.raises(WorkRuleBroken) as caught:
        work.start("T9")
    assert pickle.loads(pickle.dumps(caught.value)).rule == "in_the_plan"
