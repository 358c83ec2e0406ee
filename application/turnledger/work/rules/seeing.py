"""A command may not approve, finish or undo a change that its caller has not seen."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from turnledger.extend import Event
from turnledger.work import events as ev
from turnledger.work.aggregate import Work
from turnledger.work.rules.checks import broken, claimed
from turnledger.work.values import WorkTask

_LOOK_AGAIN = "Call refresh(), read what changed, and decide again."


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
