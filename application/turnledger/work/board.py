"""The part of a work's state that the plan governs: its revisions, tasks and reviews."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from turnledger.extend import Recorded
from turnledger.work import events as ev
from turnledger.work.values import ERASED, TaskState, WorkPlan, WorkReview, WorkTask


def text_of(event: Recorded, text: str) -> str:
    return ERASED if event.erased else text


class Board:
    """`changed_at` is the last change to the plan or a task, which voids approvals before it.

    `goal_at`, `worded_at` and `acceptance_at` are the versions that hold those texts. `seed` is the
    hash of the first plan: it is unique to this work, and outlives copying and erasure.
    `revised_at` has the versions that changed what a task asks, after the one that added it.
    """

    def __init__(self) -> None:
        self.plans: list[WorkPlan] = []
        self.tasks: dict[str, WorkTask] = {}
        self.reviews: list[WorkReview] = []
        self.changed_at = self.goal_at = 0
        self.worded_at: dict[str, int] = {}
        self.acceptance_at: dict[str, int] = {}
        self.revised_at: dict[str, list[int]] = {}
        self.seed = b""

    def apply(self, event: Recorded) -> None:
        match data := event.data:
            case ev.Planned():
                self._plan(event, data)
            case ev.TaskStarted():
                self._move(event, [data.task], "in_progress", agent=data.agent or event.actor)
            case ev.TaskCompleted() if data.task in self.tasks:
                agent, evidence = self.tasks[data.task].agent, text_of(event, data.evidence)
                self._move(event, [data.task], "completed", agent=agent, evidence=evidence)
            case ev.TaskBlocked():
                self._move(event, [data.task], "blocked", reason=text_of(event, data.reason))
            case ev.TaskReleased():
                self._move(event, [data.task], "pending", reason=text_of(event, data.reason))
            case ev.TaskCancelled():
                self._move(event, [data.task], "cancelled", reason=text_of(event, data.reason))
            case ev.Reviewed(reviewer=reviewer, approved=approved, reopens=reopens):
                reason = text_of(event, data.reason)
                self.reviews.append(WorkReview(reviewer, approved, reason, reopens, event.version))
                self._move(event, reopens, "pending", reason=reason)

    def _plan(self, event: Recorded, plan: ev.Planned) -> None:
        version, tasks = event.version, self.tasks
        self.seed, self.changed_at = self.seed or event.hash, version
        for id in tasks.keys() & {*plan.worded, *plan.has_acceptance, *plan.dependencies}:
            self.revised_at.setdefault(id, []).append(version)
        for id in plan.worded:
            task = tasks.get(id) or WorkTask(id, "", version=version)
            tasks[id], self.worded_at[id] = replace(task, text=plan.tasks.get(id, ERASED)), version
        for id in filter(tasks.__contains__, plan.has_acceptance):
            tasks[id] = replace(tasks[id], acceptance=plan.acceptance.get(id, ERASED))
            self.acceptance_at[id] = version
        for id in filter(tasks.__contains__, plan.dependencies):
            tasks[id] = replace(tasks[id], dependencies=plan.dependencies[id])
        reason = text_of(event, plan.reason) if self.plans else ""
        self._move(event, plan.reopens, "pending", reason=reason)
        if plan.has_goal or not self.plans:
            goal, self.goal_at = text_of(event, plan.goal), version
        else:
            goal = self.plans[-1].goal
        self.plans.append(
            WorkPlan(
                len(self.plans) + 1,
                goal,
                {id: task.text for id, task in tasks.items()},
                {id: task.dependencies for id, task in tasks.items() if task.dependencies},
                {id: task.acceptance for id, task in tasks.items() if task.acceptance},
                plan.reviewers,
                reason,
                version,
            )
        )

    def _move(self, event: Recorded, ids: Iterable[str], state: TaskState, **details: Any) -> None:
        details = {"agent": None, "evidence": "", "reason": ""} | details
        for id in filter(self.tasks.__contains__, ids):
            self.tasks[id] = replace(self.tasks[id], state=state, version=event.version, **details)
            self.changed_at = event.version
