"""The rules of a work's draft, plan and notes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple, TypeVar, get_args

from turnledger_domain.errors import InvalidArgument, WorkRuleBroken
from turnledger_domain.events import Event
from turnledger_domain.folds import Receipt
from turnledger_domain.values import checked_id, checked_text
from turnledger_domain.work import events as ev
from turnledger_domain.work.aggregate import Work
from turnledger_domain.work.events import Planned
from turnledger_domain.work.values import DraftEntry, WorkPlan, WorkTask

T = TypeVar("T")

_MOST_LISTED = 20

_NO_PLAN = WorkPlan(0, "", {}, {}, {}, (), "", 0)


def broken(work: Work, rule: str, text: str) -> WorkRuleBroken:
    where = f"Work {work.name}: " if work.name else ""
    return WorkRuleBroken(f"{where}{text} (Rule: {rule}.)", rule=rule)


def claimed(work: Work, task: WorkTask, way_out: str) -> WorkRuleBroken:
    by = f" by {task.agent}" if task.agent else ""
    return broken(
        work,
        "one_claim",
        f"Task {task.id} is in progress, claimed{by} at version {task.version}. {way_out}",
    )


def require_unfinished(work: Work) -> None:
    if work.status == "finished":
        raise broken(work, "finished_for_good", "It is finished. Open another work to carry on.")


def require_plan(work: Work) -> WorkPlan:
    require_unfinished(work)
    if work.plan is None:
        raise broken(work, "plan_first", "There is no plan yet. Make one with plan().")
    return work.plan


def task_in(work: Work, task: str | WorkTask) -> WorkTask:
    id = id_of(task)
    require_plan(work)
    if id not in work.tasks:
        raise broken(
            work,
            "in_the_plan",
            f"The plan has no task {id}, only {listed(work.tasks)}. Add one with revise().",
        )
    return work.tasks[id]


def id_of(task: str | WorkTask) -> str:
    return checked_id(task.id if isinstance(task, WorkTask) else task, "task id")


def checked_ids(given: str | Iterable[str], what: str) -> tuple[str, ...]:
    """One id or several, each once."""
    if not isinstance(given, Iterable):
        raise InvalidArgument(f"Give a list of {what}s, not {type(given).__name__}.")
    ids = [given] if isinstance(given, str) else given
    return tuple(dict.fromkeys(checked_id(id, what) for id in ids))


def checked_words(text: object, what: str) -> str:
    words = checked_text(text, what)
    if not words.strip():
        raise InvalidArgument(f"The {what} is blank. Give it some text.")
    return words


def checked_choice(choice: object, what: str, known: Sequence[T]) -> T:
    for each in known:
        if each == choice:
            return each
    raise InvalidArgument(f"There is no {what} {choice!r}. Use one of: {listed(map(str, known))}.")


def listed(ids: Iterable[str]) -> str:
    ids = list(ids)
    more = f" and {len(ids) - _MOST_LISTED} more" if len(ids) > _MOST_LISTED else ""
    return ", ".join(ids[:_MOST_LISTED]) + more


class Proposal(NamedTuple):
    """What a plan or a revision says. None, or a task that is left out, stays as it is."""

    goal: str | None
    tasks: dict[str, str]
    reviewers: tuple[str, ...] | None
    dependencies: dict[str, tuple[str, ...]]
    acceptance: dict[str, str]


def proposal(
    goal: str | None,
    tasks: Mapping[str, str] | None,
    reviewers: Iterable[str] | None,
    dependencies: Mapping[str, Iterable[str]] | None,
    acceptance: Mapping[str, str] | None,
) -> Proposal:
    return Proposal(
        None if goal is None else checked_words(goal, "goal"),
        _by_task(tasks, "tasks", partial(checked_words, what="task's text")),
        None if reviewers is None else checked_ids(reviewers, "reviewer id"),
        _by_task(dependencies, "dependencies", partial(checked_ids, what="task id")),
        _by_task(acceptance, "acceptance", partial(checked_text, what="acceptance criteria")),
    )


def plan(work: Work, proposed: Proposal) -> list[Event]:
    if proposed.goal is None or not proposed.tasks:
        raise InvalidArgument(
            'A plan needs a goal and at least one task, such as tasks={"T1": "Add the route"}.'
        )
    require_unfinished(work)
    first = _change(_NO_PLAN, proposed, "")
    if work.plan is None:
        _require_sound(work, _NO_PLAN, first)
        return [first]
    made = work.plans[0]
    as_made = Proposal(made.goal, made.tasks, made.reviewers, made.dependencies, made.acceptance)
    if first == _change(_NO_PLAN, as_made, ""):
        return []  # A planner that crashed cannot know that its plan was recorded.
    raise broken(work, "one_plan", "It already has a plan. Change that with revise(reason=...).")


def revise(work: Work, proposed: Proposal, reason: str, reopen: tuple[str, ...]) -> list[Event]:
    reason, current = checked_words(reason, "reason"), require_plan(work)
    asked = {task_in(work, id).id for id in reopen}
    change = _change(current, proposed, reason)
    # Evidence was for the task as it was worded, so a done task that changes must be done again.
    touched = {*asked, *change.worded, *change.has_acceptance, *change.dependencies}
    reopens = tuple(id for id, task in work.tasks.items() if task.done and id in touched)
    change = _change(current, proposed, reason, reopens)
    if change == Planned(current.reviewers, reason=reason):
        return []
    _require_sound(work, current, change)
    return [change]


def _change(old: WorkPlan, new: Proposal, reason: str, reopens: tuple[str, ...] = ()) -> Planned:
    goal = "" if new.goal in (None, old.goal) else new.goal or ""
    tasks = _differing(new.tasks, old.tasks, "")
    acceptance = _differing(new.acceptance, old.acceptance, "")
    return Planned(
        reviewers=old.reviewers if new.reviewers is None else new.reviewers,
        dependencies=_differing(new.dependencies, old.dependencies, ()),
        reopens=reopens,
        has_goal=bool(goal),
        worded=tuple(tasks),
        has_acceptance=tuple(acceptance),
        goal=goal,
        tasks=tasks,
        acceptance=acceptance,
        reason=reason,
    )


def _require_sound(work: Work, old: WorkPlan, change: Planned) -> None:
    if work.open_questions:
        asked = listed(str(question.version) for question in work.open_questions)
        raise broken(
            work,
            "questions_answered",
            f"The draft has open questions, at versions {asked}. Settle them with answer().",
        )
    tasks, dependencies = {*old.tasks, *change.tasks}, old.dependencies | change.dependencies
    named = {*change.acceptance, *dependencies}.union(*dependencies.values())
    if unknown := sorted(named - tasks):
        raise broken(
            work,
            "in_the_plan",
            f"Dependencies or acceptance name {listed(unknown)}, and there is no such task. "
            "Correct the id, or add the task.",
        )
    if both := sorted(tasks.intersection(change.reviewers)):
        raise broken(
            work, "distinct_ids", f"{listed(both)} is both a task and a reviewer. Rename one."
        )
    try:
        TopologicalSorter(dependencies).prepare()
    except CycleError as cycle:
        raise broken(
            work,
            "no_cycles",
            f"The dependencies form a cycle, so none of {listed(cycle.args[1][1:])} could start. "
            "Remove one of them.",
        ) from None


def _differing(new: dict[str, T], old: dict[str, T], empty: T) -> dict[str, T]:
    return {id: value for id, value in new.items() if value != old.get(id, empty)}


def _by_task(given: object, what: str, check: Callable[[Any], T]) -> dict[str, T]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidArgument(
            f'{what} is a mapping by task id, such as {{"T1": ...}}, not {type(given).__name__}.'
        )
    return {checked_id(id, "task id"): check(value) for id, value in given.items()}


def draft(work: Work, section: str, text: str) -> list[Event]:
    chosen = checked_choice(section, "draft section", get_args(ev.Section))
    require_unfinished(work)
    return [ev.Drafted(chosen, checked_words(text, "draft's text"))]


def answer(work: Work, question: object, text: str) -> list[Event]:
    text = checked_words(text, "answer")
    require_unfinished(work)
    asked = _question(work, question)
    return [] if asked.answer == text else [ev.Answered(asked.version, text)]


def note(work: Work, pad: str, text: str) -> list[Event]:
    chosen = checked_choice(pad, "notepad", get_args(ev.Pad))
    require_unfinished(work)
    return [ev.Noted(chosen, checked_words(text, "note"))]


def assign(work: Work, agent: str) -> list[Event]:
    agent = checked_id(agent, "agent")
    require_unfinished(work)
    return [] if work._assigned and work.agent == agent else [ev.Assigned(agent)]


def _question(work: Work, question: object) -> DraftEntry:
    if isinstance(question, DraftEntry | Receipt):
        question = question.version
    if type(question) is not int:
        question = checked_text(question, "question")
    # Of two questions in the same words, the one still open is meant.
    for entry in (*work.open_questions, *reversed(work.draft)):
        if entry.section == "questions" and question in (entry.version, entry.text):
            return entry
    still_open = listed(str(entry.version) for entry in work.open_questions) or "none"
    raise broken(
        work,
        "in_the_draft",
        "The draft has no such question. Give its version or its exact words. "
        f"Open questions: {still_open}.",
    )
