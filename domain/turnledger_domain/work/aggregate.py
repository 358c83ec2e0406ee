"""The state of a work, folded from its events. The `*_rules` modules decide on it."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from turnledger_domain.events import Recorded, Source
from turnledger_domain.folds import Aggregate, Owned
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import StreamId
from turnledger_domain.work import events as ev
from turnledger_domain.work.values import (
    ERASED,
    Delegation,
    DraftEntry,
    Status,
    TaskState,
    Verdict,
    WorkNote,
    WorkPlan,
    WorkReview,
    WorkTask,
)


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


class Work(Aggregate):
    """A work at one version. It is read here, and changed through a `WorkHandle`.

    `name` is empty until the first event. Text that has been erased reads `[erased]`.
    """

    kind = "turnledger.work"
    ownable = True
    events = (*ev.WORK_EVENTS, Owned, ContentErased)

    def __init__(self) -> None:
        self.name = ""
        self.user: str | None = None
        self.version = 0
        self.time: datetime | None = None
        self._stream: StreamId | None = None
        self._board = Board()
        self._draft: dict[int, DraftEntry] = {}
        self._notes: list[WorkNote] = []
        self._delegations: dict[str, Delegation] = {}
        self._agent: tuple[str | None, int] = (None, 0)
        self._assigned = self._finished = False
        self._erased: set[int] = set()

    @property
    def status(self) -> Status:
        if self._finished:
            return "finished"
        if self.plan is None:
            return "drafting"
        return "working" if self.open_tasks else "reviewing"

    @property
    def draft(self) -> tuple[DraftEntry, ...]:
        return tuple(self._draft.values())

    @property
    def open_questions(self) -> tuple[DraftEntry, ...]:
        return tuple(e for e in self.draft if e.section == "questions" and e.answer is None)

    @property
    def plan(self) -> WorkPlan | None:
        return self._board.plans[-1] if self._board.plans else None

    @property
    def plans(self) -> tuple[WorkPlan, ...]:
        """The plan and each revision of it, oldest first."""
        return tuple(self._board.plans)

    @property
    def tasks(self) -> Mapping[str, WorkTask]:
        """By id, in the plan's order."""
        return MappingProxyType(self._board.tasks)

    @property
    def open_tasks(self) -> tuple[WorkTask, ...]:
        return tuple(task for task in self.tasks.values() if not task.done)

    @property
    def ready(self) -> tuple[WorkTask, ...]:
        """The pending tasks whose dependencies are all completed."""
        return tuple(t for t in self.open_tasks if t.state == "pending" and not self.awaited(t.id))

    def awaited(self, task: str) -> tuple[str, ...]:
        """The ids of the task's dependencies that are not completed."""
        tasks = self._board.tasks
        return tuple(id for id in tasks[task].dependencies if tasks[id].state != "completed")

    @property
    def notes(self) -> tuple[WorkNote, ...]:
        return tuple(self._notes)

    @property
    def agent(self) -> str | None:
        """The one last assigned. Until one is, the one that last claimed or was given a task."""
        return self._agent[0]

    @property
    def delegations(self) -> tuple[Delegation, ...]:
        return tuple(self._delegations.values())

    @property
    def reviews(self) -> tuple[WorkReview, ...]:
        """Every review ever given, oldest first."""
        changed = self._board.changed_at
        return tuple(
            replace(review, void=review.approved and review.version < changed)
            for review in self._board.reviews
        )

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """Where each of the plan's reviewers stands. A rejection stands until they review again."""
        verdicts: dict[str, Verdict] = {}
        for review in self.reviews:
            approval: Verdict = "pending" if review.void else "approved"
            verdicts[review.reviewer] = approval if review.approved else "rejected"
        return {
            id: verdicts.get(id, "pending") for id in (self.plan.reviewers if self.plan else ())
        }

    def apply(self, event: Recorded) -> None:
        self._stream, self.name = event.stream, event.stream.id
        self.version, self.time = event.version, event.time
        if event.erased:
            self._erased.add(event.version)
        self._board.apply(event)
        match event.data:
            case Owned(user=user) | ContentErased(user=user):
                self.user = user or self.user
            case ev.Drafted(section=section, text=text):
                self._draft[event.version] = DraftEntry(
                    section, text_of(event, text), event.version
                )
            case ev.Answered(question=asked, text=text) if asked in self._draft:
                self._draft[asked] = replace(self._draft[asked], answer=text_of(event, text))
            case ev.Noted(pad=pad, text=text):
                note = WorkNote(pad, text_of(event, text), event.version, event.time, event.actor)
                self._notes.append(note)
            case ev.Delegated(task=task, session=first, successor=successor, agent=agent):
                given = Delegation(task, text_of(event, agent), successor or first, event.version)
                self._delegations[first] = given
                self._take_agent(agent, event)
            case ev.TaskStarted(agent=agent):
                self._take_agent(agent or event.actor, event)
            case ev.Assigned(agent=agent):
                self._agent, self._assigned = (agent, event.version), True
            # These two have no permanent field, so erasure leaves only their type.
            case _ if event.type == ev.Assigned.event_type:
                self._agent, self._assigned = (None, 0), False
            case _ if event.type == ev.Finished.event_type:
                self._finished = True

    def _take_agent(self, agent: str | None, event: Recorded) -> None:
        if agent and not self._assigned:
            self._agent = (agent, event.version)

    def _sources(self, versions: set[int]) -> tuple[Source, ...]:
        """For text made from these events. Those already erased gave it none."""
        quoted = versions - self._erased
        return (Source.of(*quoted, stream=self._stream),) if quoted else ()
