"""The read-only parts of a work. Each `version` is that of an event in the work's stream."""

from datetime import datetime
from typing import Literal, TypeAlias

import msgspec

from turnledger_domain.values import checked_id
from turnledger_domain.work.events import Pad, Section

ERASED = "[erased]"

TaskState: TypeAlias = Literal["pending", "in_progress", "completed", "blocked", "cancelled"]
Verdict: TypeAlias = Literal["pending", "approved", "rejected"]
Status: TypeAlias = Literal["drafting", "working", "reviewing", "finished"]

WORK = "turnledger.work"
TASK = "turnledger.task"
AGENT = "turnledger.agent"


class DraftEntry(msgspec.Struct, frozen=True):
    """Only a question has an `answer`, and it is open until it does."""

    section: Section
    text: str
    version: int
    answer: str | None = None


class WorkPlan(msgspec.Struct, frozen=True):
    """The whole plan as it stood after one revision. The first has `number` 1 and no `reason`."""

    number: int
    goal: str
    tasks: dict[str, str]
    dependencies: dict[str, tuple[str, ...]]
    acceptance: dict[str, str]
    reviewers: tuple[str, ...]
    reason: str
    version: int


class WorkTask(msgspec.Struct, frozen=True):
    """`agent` claimed it, `reason` says why it is in its state, and `version` put it there."""

    id: str
    text: str
    state: TaskState = "pending"
    dependencies: tuple[str, ...] = ()
    acceptance: str = ""
    agent: str | None = None
    evidence: str = ""
    reason: str = ""
    version: int = 0

    @property
    def done(self) -> bool:
        """Completed or cancelled: nothing more is expected of it."""
        return self.state in ("completed", "cancelled")


class WorkNote(msgspec.Struct, frozen=True):
    """One entry of a notepad. `version` is where the work recorded it."""

    pad: Pad
    text: str
    version: int
    time: datetime
    actor: str | None


class WorkReview(msgspec.Struct, frozen=True):
    """An approval is `void` once the plan or a task has changed after it."""

    reviewer: str
    approved: bool
    reason: str
    reopened: tuple[str, ...]
    version: int
    void: bool = False


class Delegation(msgspec.Struct, frozen=True):
    """`session_id` is the child as `delegate` last found it, which may have handed off since."""

    task: str
    agent: str
    session_id: str
    version: int


def labels_for(work: str | None) -> dict[str, str]:
    return {} if work is None else {WORK: checked_id(work, "work's name")}
