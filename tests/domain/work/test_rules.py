import pytest

from turnledger import Work, WorkRuleBroken
from turnledger.testing import given
from turnledger_domain.work import delegation_rules, plan_rules, task_rules
from turnledger_domain.work import events as ev


def proposal(goal=None, tasks=None, reviewers=None, dependencies=None, acceptance=None):
    return plan_rules.proposal(goal, tasks, reviewers, dependencies, acceptance)


def plan(goal="the goal", **parts):
    return lambda work: plan_rules.plan(work, proposal(goal, **parts))


def revise(reason="why", reopen=(), **parts):
    return lambda work: plan_rules.revise(work, proposal(**parts), reason, reopen)


def answer(question, text="settled"):
    return lambda work: plan_rules.answer(work, question, text)


def start(task, agent=None):
    return lambda work: task_rules.start(work, task, agent)


def review(reviewer, approved=True, reason="", reopen=(), as_of=None):
    return lambda work: task_rules.review(work, reviewer, approved, reason, reopen, as_of)


def delegate(task, agent):
    return lambda work: delegation_rules.delegate(work, task, agent)


def done(*tasks):
    return [e for task in tasks for e in (ev.TaskStarted(task), ev.TaskCompleted(task, "proof"))]


def states(scenario):
    return {task.id: task.state for task in scenario.state.tasks.values()}


def refused(scenario, command, rule):
    scenario.when(command).then_refused(WorkRuleBroken, match=rule, rule=rule)


THE_PLAN = plan(
    tasks={"T1": "first task", "T2": "second task"},
    dependencies={"T2": ["T1"]},
    acceptance={"T2": "tests pass"},
    reviewers=["F1", "F2"],
)
PLANNED = given(Work).when(THE_PLAN).then_accepted()
DONE = PLANNED.given(*done("T1", "T2"))


def test_no_task_starts_before_there_is_a_plan():
    refused(given(Work), start("T1"), "plan_first")


def test_there_is_no_plan_or_revision_while_a_question_is_open():
    work = given(Work, *(ev.Drafted("questions", f"q{n}") for n in range(3)))
    for version, question in enumerate((1, "q1", work.state.draft[2]), 1):
        refused(work, THE_PLAN, "questions_answered")
        work = work.when(answer(question)).then(ev.Answered(version, "settled"))
    work = work.when(THE_PLAN).then_accepted().given(ev.Drafted("questions", "q0"))
    refused(work, revise(goal="another"), "questions_answered")
    revised = work.when(answer("q0", "settled again")).when(revise(goal="another"))
    assert [entry.answer for entry in revised.state.draft] == [*["settled"] * 3, "settled again"]


def test_only_a_question_can_be_answered():
    work = given(Work, ev.Drafted("scope", "not a question"))
    for question in ("never asked", 1):
        refused(work, answer(question), "in_the_draft")


def test_a_plan_is_fixed_and_making_the_same_one_again_writes_nothing():
    revised = PLANNED.when(revise(tasks={"T3": "third"})).when(THE_PLAN).then()
    refused(revised, plan(tasks={"T1": "first task"}), "one_plan")


@pytest.mark.parametrize(
    ("rule", "parts"),
    [
        ("no_cycles", {"dependencies": {"A": ["B"], "B": ["A"]}}),
        ("no_cycles", {"dependencies": {"A": "A"}}),
        ("in_the_plan", {"dependencies": {"A": ["C"]}}),
        ("in_the_plan", {"dependencies": {"C": ["A"]}}),
        ("in_the_plan", {"acceptance": {"C": "works"}}),
        ("distinct_ids", {"reviewers": ["A"]}),
    ],
)
def test_a_plan_or_revision_that_could_not_be_carried_out_is_refused(rule, parts):
    tasks = {"A": "a", "B": "b"}
    refused(given(Work), plan(tasks=tasks, **parts), rule)
    refused(given(Work).when(plan(tasks=tasks)), revise(**parts), rule)


def test_a_revision_keeps_what_it_leaves_out_and_the_old_plan_stays_readable():
    more = revise("more", tasks={"T3": "third"}, dependencies={"T2": []}, reviewers=["F3"])
    revised = PLANNED.when(more)
    first, second = revised.state.plans
    assert (list(first.tasks), first.dependencies) == (["T1", "T2"], {"T2": ("T1",)})
    assert (list(second.tasks), second.dependencies) == (["T1", "T2", "T3"], {})
    assert (second.number, second.goal, second.reason) == (2, "the goal", "more")
    assert (first.reviewers, second.reviewers) == (("F1", "F2"), ("F3",))
    revised.when(revise(goal="the goal", tasks={"T3": "third"})).then()


def test_a_revision_reopens_only_the_done_tasks_that_it_changes_or_names():
    stricter = DONE.when(revise(tasks={"T1": "first task"}, acceptance={"T2": "and lint"}))
    assert states(stricter) == {"T1": "completed", "T2": "pending"}
    task = stricter.when(revise("it broke", reopen=("T1",))).state.tasks["T1"]
    assert (task.evidence, task.reason) == ("", "it broke")


def test_a_task_is_ready_once_its_dependencies_are_completed():
    assert [task.id for task in PLANNED.state.ready] == ["T1"]
    refused(PLANNED, start("T2"), "dependencies_first")
    freed = PLANNED.given(*done("T1"))
    assert [task.id for task in freed.state.ready] == ["T2"]
    freed.when(start("T2")).then(ev.TaskStarted("T2"))


def test_a_cancelled_dependency_is_not_a_completed_one():
    cancelled = PLANNED.given(ev.TaskCancelled("T1", "not needed"))
    refused(cancelled, start("T2"), "dependencies_first")
    freed = cancelled.when(revise(dependencies={"T2": []})).when(start("T2"))
    assert freed.when(lambda w: task_rules.complete(w, "T2", "proof")).state.status == "reviewing"


COMMANDS = {
    "start": start("T1"),
    "complete": lambda work: task_rules.complete(work, "T1", "proof"),
    "block": lambda work: task_rules.block(work, "T1", "why"),
    "unblock": lambda work: task_rules.unblock(work, "T1", ""),
    "release": lambda work: task_rules.release(work, "T1", ""),
    "cancel": lambda work: task_rules.cancel(work, "T1", "why"),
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
def test_every_command_has_one_outcome_in_every_state(earlier):
    work = PLANNED
    for step in earlier.split():
        work = work.when(COMMANDS[step])
    for command, outcome in zip(COMMANDS.values(), OUTCOMES[earlier].split(), strict=True):
        if outcome == "-":
            work.when(command).then()
        elif outcome in ("pending", "in_progress", "completed", "blocked", "cancelled"):
            moved = work.when(command)
            assert (len(moved.events), states(moved)["T1"]) == (1, outcome)
        else:
            refused(work, command, outcome)


@pytest.mark.parametrize("evidence", ["", " \n"])
def test_completing_needs_evidence(evidence):
    started = PLANNED.given(ev.TaskStarted("T1"))
    refused(started, lambda work: task_rules.complete(work, "T1", evidence), "evidence_given")


def test_notes_only_ever_grow():
    def note(work):
        return plan_rules.note(work, "issues", "flaky")

    noted = PLANNED.when(note).then(ev.Noted("issues", "flaky")).acting_as("builder").when(note)
    assert [(n.text, n.actor) for n in noted.state.notes] == [("flaky", None), ("flaky", "builder")]


def test_the_current_agent_is_the_one_assigned_or_else_the_last_to_take_a_task():
    def assign(work):
        return plan_rules.assign(work, "builder")

    started = PLANNED.when(start("T1", "builder"))
    assert started.state.agent == "builder"
    assert started.when(delegate("T2", "explorer")).state.agent == "explorer"
    assigned = started.when(assign).then(ev.Assigned("builder")).when(assign).then()
    assert assigned.when(delegate("T2", "explorer")).state.agent == "builder"


def test_a_task_goes_to_an_agent_once_and_a_cancelled_one_to_none():
    PLANNED.when(delegate("T1", "builder")).when(delegate("T1", "builder")).then()
    refused(PLANNED, delegate("T9", "builder"), "in_the_plan")
    refused(PLANNED.given(ev.TaskCancelled("T1")), delegate("T1", "builder"), "done_once")


def test_review_waits_for_every_task_and_finishing_for_every_reviewer():
    for command in (review("F1"), task_rules.finish):
        refused(PLANNED.given(*done("T1")), command, "tasks_done")
    refused(DONE, review("F9"), "in_the_plan")
    approved = DONE.when(review("F1")).then(ev.Reviewed("F1", True)).when(review("F1")).then()
    rejected = approved.when(review("F2", False, "unclear"))
    refused(rejected, task_rules.finish, "all_approved")
    finished = rejected.when(review("F2")).when(task_rules.finish).then(ev.Finished())
    finished.when(task_rules.finish).then()


@pytest.mark.parametrize(
    "change",
    [
        lambda work: work.when(revise(goal="another")),
        lambda work: (
            work.when(review("F2", False, "no", ("T2",))).then_accepted().given(*done("T2"))
        ),
    ],
)
def test_a_later_change_voids_an_approval_and_a_note_does_not(change):
    noted = DONE.given(ev.Reviewed("F1", True), ev.Noted("learnings", "harmless"))
    approved = noted.when(review("F2", as_of=DONE.version))
    assert approved.state.verdicts == {"F1": "approved", "F2": "approved"}
    changed = change(approved)
    assert (changed.state.verdicts["F1"], changed.state.reviews[0].void) == ("pending", True)
    refused(changed, review("F1", as_of=DONE.version), "review_is_current")
    refused(changed.when(review("F2")), task_rules.finish, "all_approved")


@pytest.mark.parametrize(
    "command",
    [
        *COMMANDS.values(),
        lambda work: plan_rules.note(work, "issues", "late"),
        lambda work: plan_rules.draft(work, "scope", "late"),
        lambda work: plan_rules.assign(work, "late"),
        revise(goal="another"),
        delegate("T1", "late"),
    ],
)
def test_a_finished_work_takes_no_more_commands_even_when_erased(command):
    finished = DONE.given(ev.Finished())
    for work in (finished, finished.erased()):
        refused(work, command, "finished_for_good")
