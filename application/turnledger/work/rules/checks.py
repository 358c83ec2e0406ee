"""The checks that the commands share."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from turnledger import InvalidArgument, WorkRuleBroken
from turnledger.extend import checked_id, checked_text
from turnledger.work.aggregate import Work
from turnledger.work.values import WorkPlan, WorkTask

T = TypeVar("T")

_MOST_LISTED = 20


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
