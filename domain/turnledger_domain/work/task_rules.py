"""The rules of a work's tasks and reviews, and of what their caller must have seen."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Event
from turnledger_domain.values import checked_id, checked_text
from turnledger_domain.work import events as ev
from turnledger_domain.work.aggregate import Work
from turnledger_domain.work.events import Finished, Reviewed
from turnledger_domain.work.plan_rules import (
    broken,
    checked_words,
    claimed,
    listed,
    require_plan,
    task_in,
)
from turnledger_domain.work.values import WorkTask

_LOOK_AGAIN = "Call refresh(), read what changed, and decide again."


def start(work: Work, which: str | WorkTask, agent: str | None) -> list[Event]:
    agent = None if agent is None else checked_id(agent, "agent")
    task = _undone(work, which)
    if task.state == "in_progress":
        raise claimed(work, task, "Take another from next(), or release() it if its agent is gone.")
    if task.state == "blocked":
        raise broken(work, "unblock_first", f"Task {task.id} is blocked. Call unblock() first.")
    if awaited := work.awaited(task.id):
        states = listed(f"{id} is {_words(work.tasks[id])}" for id in awaited)
        raise broken(
            work,
            "dependencies_first",
            f"Task {task.id} needs its dependencies completed, and {states}. "
            "Complete them, or revise() the dependencies.",
        )
    return [ev.TaskStarted(task.id, agent)]


def complete(work: Work, which: str | WorkTask, evidence: str) -> list[Event]:
    evidence, task = checked_text(evidence, "evidence"), _undone(work, which)
    if task.state != "in_progress":
        raise broken(
            work, "start_first", f"Task {task.id} is {_words(task)}. Claim it with start() first."
        )
    if not evidence.strip():
        raise broken(
            work,
            "evidence_given",
            f"Task {task.id} cannot be completed without evidence. Say what shows that it is done.",
        )
    return [ev.TaskCompleted(task.id, evidence)]


def block(work: Work, which: str | WorkTask, reason: str) -> list[Event]:
    reason, task = checked_words(reason, "reason"), _undone(work, which)
    if (task.state, task.reason) == ("blocked", reason):
        return []
    return [ev.TaskBlocked(task.id, reason)]


def unblock(work: Work, which: str | WorkTask, reason: str) -> list[Event]:
    reason, task = checked_text(reason, "reason"), _undone(work, which)
    return [ev.TaskReleased(task.id, reason)] if task.state == "blocked" else []


def release(work: Work, which: str | WorkTask, reason: str) -> list[Event]:
    reason, task = checked_text(reason, "reason"), _undone(work, which)
    return [ev.TaskReleased(task.id, reason)] if task.state == "in_progress" else []


def cancel(work: Work, which: str | WorkTask, reason: str) -> list[Event]:
    reason = checked_words(reason, "reason")
    if task_in(work, which).state == "cancelled":
        return []
    return [ev.TaskCancelled(_undone(work, which).id, reason)]


def _undone(work: Work, which: str | WorkTask) -> WorkTask:
    task = task_in(work, which)
    if task.done:
        raise broken(
            work,
            "done_once",
            f"Task {task.id} is already {task.state}. Only a rejection or a revision reopens it.",
        )
    return task


def _words(task: WorkTask) -> str:
    return task.state.replace("_", " ")


def review(
    work: Work,
    reviewer: str,
    approved: bool,
    reason: str,
    reopen: tuple[str, ...],
    as_of: int | None,
) -> list[Event]:
    reviewer, reason = checked_id(reviewer, "reviewer id"), checked_text(reason, "reason")
    _check_verdict(approved, reason, reopen, as_of)
    reviewers = require_plan(work).reviewers
    if reviewer not in reviewers:
        raise broken(
            work,
            "in_the_plan",
            f"{reviewer} is not among the reviewers ({listed(reviewers) or 'it has none'}). "
            "Add one with revise().",
        )
    reopens = tuple(task_in(work, id).id for id in reopen)
    _require_tasks_done(work, "reviewed")
    changed_at = work._board.changed_at
    if as_of is not None and as_of < changed_at:
        raise broken(
            work,
            "review_is_current",
            f"It changed at version {changed_at}, after the version {as_of} that {reviewer} read. "
            "Review it again.",
        )
    # A review that is repeated, with nothing changed since, has nothing to add.
    standing = [r for r in work.reviews if r.reviewer == reviewer and r.version > changed_at]
    if (
        standing
        and not reopens
        and (standing[-1].approved, standing[-1].reason) == (approved, reason)
    ):
        return []
    return [Reviewed(reviewer, approved, reopens, reason)]


def finish(work: Work) -> list[Event]:
    if work.status == "finished":
        return []
    require_plan(work)
    _require_tasks_done(work, "finished")
    if lacking := [f"{id} ({v})" for id, v in work.verdicts.items() if v != "approved"]:
        raise broken(
            work,
            "all_approved",
            f"Every reviewer must approve it as it stands. Get a review from {listed(lacking)}.",
        )
    return [Finished()]


def _require_tasks_done(work: Work, verb: str) -> None:
    if work.open_tasks:
        raise broken(
            work,
            "tasks_done",
            f"It cannot be {verb} while tasks are open. "
            f"Complete or cancel {listed(task.id for task in work.open_tasks)}.",
        )


def _check_verdict(approved: object, reason: str, reopen: tuple[str, ...], as_of: object) -> None:
    if not isinstance(approved, bool):
        raise InvalidArgument(f"approved must be True or False, not {approved!r}.")
    if approved and reopen:
        raise InvalidArgument("Only a rejection reopens tasks. Pass approved=False.")
    if not approved and not reason.strip():
        raise InvalidArgument("A rejection needs a reason. Say what has to change.")
    if as_of is not None and type(as_of) is not int:
        raise InvalidArgument(f"as_of is a version of the work, not {as_of!r}.")


@dataclass
class Seen:
    """A caller knows all up to `version`, some `tasks` up to later ones, and its `own` events.

    It is apart from the handle's state, which any command brings up to date without a word.
    """

    version: int
    tasks: dict[str, int] = field(default_factory=dict)
    own: set[int] = field(default_factory=set)

    def missed(self, versions: Iterable[int], task: str = "") -> int:
        """The last of those versions that the caller has not seen, or 0."""
        known = max(self.version, self.tasks.get(task, 0))
        return max((v for v in versions if v > known and v not in self.own), default=0)


def require_seen(work: Work, event: Event, seen: Seen, shown: WorkTask | None) -> None:
    """`shown` is the task as the caller read it, if it gave more than an id."""
    match event:
        case ev.TaskMoved() if shown != work.tasks[event.task]:
            _require_task(work, work.tasks[event.task], event, seen, shown)
        case ev.Reviewed():
            _require_whole(work, event.reviewer, seen)
        case ev.Finished() if revised := seen.missed(plan.version for plan in work.plans[1:]):
            raise broken(
                work,
                "plan_is_current",
                f"The plan was revised at version {revised}, which this handle has not seen. "
                + _LOOK_AGAIN,
            )


def _require_task(
    work: Work, task: WorkTask, event: Event, seen: Seen, shown: WorkTask | None
) -> None:
    moved = seen.missed([task.version], task.id)
    if task.state == "in_progress":
        # A task that was read while pending is also how its own claimant names it afterwards.
        names_a_claim = shown and (shown.state == "in_progress" or type(event) is ev.TaskReleased)
        if shown and names_a_claim and shown.version != task.version:
            raise claimed(work, task, "That is a newer claim than the one you read, so leave it.")
        if moved:
            raise claimed(work, task, f"This handle has not seen that claim. {_LOOK_AGAIN}")
    blocked = moved if task.state == "blocked" else 0
    revised = seen.missed(work._board.revised_at.get(task.id, ()), task.id)
    if blocked or revised:
        raise broken(
            work,
            "task_is_current",
            f"Task {task.id} was {'revised' if revised else 'blocked'} at version "
            f"{revised or blocked}, which this handle has not seen. {_LOOK_AGAIN}",
        )


def _require_whole(work: Work, reviewer: str, seen: Seen) -> None:
    rejections = (r.version for r in work.reviews if r.reviewer == reviewer and not r.approved)
    changed = max(
        seen.missed(plan.version for plan in work.plans),
        seen.missed(rejections),
        *(seen.missed([task.version], task.id) for task in work.tasks.values()),
    )
    if changed:
        raise broken(
            work,
            "review_is_current",
            f"It changed at version {changed}, which this handle has not seen. "
            f"Call refresh(), and have {reviewer} review it again.",
        )
