"""A work has one plan, which only a revision with a reason changes."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple, TypeVar

from turnledger import InvalidArgument
from turnledger.extend import Event, checked_id, checked_text
from turnledger.work.aggregate import Work
from turnledger.work.events import Planned
from turnledger.work.rules.checks import (
    broken,
    checked_ids,
    checked_words,
    listed,
    require_plan,
    require_unfinished,
    task_in,
)
from turnledger.work.values import WorkPlan

T = TypeVar("T")

_NO_PLAN = WorkPlan(0, "", {}, {}, {}, (), "", 0)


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
