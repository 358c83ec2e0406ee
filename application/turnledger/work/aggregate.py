"""The state of a work, folded from its events. The rules that decide on it are in `rules/`."""

from collections.abc import Mapping
from datetime import datetime
from types import MappingProxyType

from msgspec.structs import replace

from turnledger.extend import Aggregate, ContentErased, Owned, Recorded, Source, StreamId
from turnledger.work import events as ev
from turnledger.work.board import Board, text_of
from turnledger.work.values import (
    Delegation,
    DraftEntry,
    Status,
    Verdict,
    WorkNote,
    WorkPlan,
    WorkReview,
    WorkTask,
)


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
