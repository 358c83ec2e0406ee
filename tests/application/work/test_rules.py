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


def test_there_is_no_plan_or_revision_while_a_question_is_open(in_memory):
    work = in_memory.work("w")
    asked = [work.draft("questions", f"q{n}") for n in range(4)]
    for question in (asked[0], asked[1].version, "q2", work.state.draft[3]):
        with refused(work, "questions_answered"):
            planned(in_memory)
        work.answer(question, "settled")
    planned(in_memory)
    work.draft("questions", "q0")
    with refused(work, "questions_answered"):
        work.revise(reason="why", goal="another")
    work.answer("q0", "settled again")
    work.revise(reason="why", goal="another")
    assert [entry.answer for entry in work.state.draft] == [*["settled"] * 4, "settled again"]


def test_only_a_question_can_be_answered(work):
    with refused(work, "in_the_draft"):
        work.answer("never asked", "a")
    scope = work.draft("scope", "not a question")
    with refused(work, "in_the_draft"):
        work.answer(scope, "a")


def test_a_plan_is_fixed_and_making_the_same_one_again_writes_nothing(in_memory, work):
    work.revise(reason="more", tasks={"T3": "third"})
    assert planned(in_memory).version == 2
    with refused(work, "one_plan"):
        work.plan("the goal", tasks={"T1": "first task"})


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("no_cycles", {"dependencies": {"A": ["B"], "B": ["A"]}}),
        ("no_cycles", {"dependencies": {"A": "A"}}),
        ("in_the_plan", {"dependencies": {"A": ["C"]}}),
        ("in_the_plan", {"dependencies": {"C": ["A"]}}),
        ("in_the_plan", {"acceptance": {"C": "works"}}),
        ("distinct_ids", {"reviewers": ["A"]}),
    ],
)
def test_a_plan_or_revision_that_could_not_be_carried_out_is_refused(in_memory, rule, options):
    work, tasks = in_memory.work("w"), {"A": "a", "B": "b"}
    with refused(work, rule):
        work.plan("goal", tasks=tasks, **options)
    work.plan("goal", tasks=tasks)
    with refused(work, rule):
        work.revise(reason="why", **options)


def test_a_revision_keeps_what_it_leaves_out_and_the_old_plan_stays_readable(work):
    work.revise(reason="more", tasks={"T3": "third"}, dependencies={"T2": []}, reviewers=["F3"])
    first, second = work.state.plans
    assert (list(first.tasks), first.dependencies) == (["T1", "T2"], {"T2": ("T1",)})
    assert (list(second.tasks), second.dependencies) == (["T1", "T2", "T3"], {})
    assert (second.number, second.goal, second.reason) == (2, "the goal", "more")
    assert (first.reviewers, second.reviewers) == (("F1", "F2"), ("F3",))
    assert work.revise(reason="no change", goal="the goal", tasks={"T3": "third"}).version == 2


def test_a_revision_reopens_only_the_done_tasks_that_it_changes_or_names(work):
    do(work, "T1", "T2")
    work.revise(reason="stricter", tasks={"T1": "first task"}, acceptance={"T2": "and lint"})
    assert states(work) == {"T1": "completed", "T2": "pending"}
    work.revise(reason="it broke", reopen=["T1"])
    assert (work.state.tasks["T1"].evidence, work.state.tasks["T1"].reason) == ("", "it broke")


def test_a_task_is_ready_once_its_dependencies_are_completed(in_memory, work):
    assert [task.id for task in work.next()] == ["T1"]
    with refused(work, "dependencies_first"):
        work.start("T2")
    do(in_memory.work("w"), "T1")
    assert [task.id for task in work.next()] == ["T2"]


def test_a_cancelled_dependency_is_not_a_completed_one(work):
    work.cancel("T1", reason="not needed")
    with refused(work, "dependencies_first"):
        work.start("T2")
    work.revise(reason="T1 is gone", dependencies={"T2": []})
    assert do(work, "T2").state.status == "reviewing"


COMMANDS = {
    "start": lambda work: work.start("T1"),
    "complete": lambda work: work.complete("T1", evidence="proof"),
    "block": lambda work: work.block("T1", reason="why"),
    "unblock": lambda work: work.unblock("T1"),
    "release": lambda work: work.release("T1"),
    "cancel": lambda work: work.cancel("T1", reason="why"),
}
# After these commands, what each of the above gives: a state, a rule, or - for no event.
OUTCOMES = {
    "": "in_progress start_first blocked - - cancelled",
    "start": "one_claim completed blocked - pending cancelled",
    "block": "unblock_first start_first - pending - cancelled",
    "start complete": "done_once done_once done_once done_once done_once done_once",
    "cancel": "done_once done_once done_once done_once done_once -",
}


@pytest.mark.parametrize("earlier", OUTCOMES)
def test_every_command_has_one_outcome_in_every_state(in_memory, earlier):
    outcomes = []
    for name, command in COMMANDS.items():
        work = planned(in_memory, name)
        for step in earlier.split():
            COMMANDS[step](work)
        before = work.version
        try:
            outcomes.append("-" if command(work).version == before else states(work)["T1"])
        except WorkRuleBroken as refusal:
            outcomes.append(refusal.rule)
    assert outcomes == OUTCOMES[earlier].split()


def test_completing_needs_evidence(work):
    work.start("T1")
    for evidence in ({}, {"evidence": " \n"}):
        with refused(work, "evidence_given"):
            work.complete("T1", **evidence)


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


def test_notes_only_ever_grow(in_memory, work):
    work.note("issues", "flaky")
    in_memory.acting_as("builder").work("w").note("issues", "flaky")
    assert [(n.text, n.actor) for n in work.replay().notes] == [
        ("flaky", None),
        ("flaky", "builder"),
    ]


def test_the_current_agent_is_the_one_assigned_or_else_the_last_to_take_a_task(work):
    work.start("T1", agent="builder")
    assert work.state.agent == "builder"
    assert work.assign("builder") == work.assign("builder")
    work.delegate("T2", agent="explorer")
    assert work.state.agent == "builder"


def test_review_waits_for_every_task_and_finishing_for_every_reviewer(work):
    do(work, "T1")
    for command in (lambda: work.review("F1", approved=True), work.finish):
        with refused(work, "tasks_done"):
            command()
    do(work, "T2")
    with refused(work, "in_the_plan"):
        work.review("F9", approved=True)
    assert work.review("F1", approved=True) == work.review("F1", approved=True)
    work.review("F2", approved=False, reason="unclear")
    with refused(work, "all_approved"):
        work.finish()
    work.review("F2", approved=True)
    assert work.finish() == work.finish()


@pytest.mark.parametrize(
    "change",
    [
        lambda work: work.revise(reason="clearer", goal="another"),
        lambda work: (work.review("F2", approved=False, reason="no", reopen="T2"), do(work, "T2")),
    ],
)
def test_a_later_change_voids_an_approval_and_a_note_does_not(work, change):
    read = do(work, "T1", "T2").version
    work.review("F1", approved=True)
    work.note("learnings", "harmless")
    work.review("F2", approved=True, as_of=read)
    assert work.state.verdicts == {"F1": "approved", "F2": "approved"}
    change(work)
    assert (work.state.verdicts["F1"], work.state.reviews[0].void) == ("pending", True)
    with refused(work, "review_is_current"):
        work.review("F1", approved=True, as_of=read)
    work.review("F2", approved=True)
    with refused(work, "all_approved"):
        work.finish()


def test_a_finished_work_takes_no_more_commands(in_memory):
    work = in_memory.work("w")
    work.plan("goal", tasks={"T1": "task"})
    do(work, "T1").finish()
    for command in (
        *COMMANDS.values(),
        lambda work: work.note("issues", "late"),
        lambda work: work.draft("scope", "late"),
        lambda work: work.revise(reason="late", goal="another"),
        lambda work: work.assign("late"),
        lambda work: work.delegate("T1", agent="late"),
    ):
        with refused(work, "finished_for_good"):
            command(work)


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
