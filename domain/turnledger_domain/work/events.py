"""What happens to a work. Ids and states are permanent, so the rules outlive erasure."""

from typing import Literal, TypeAlias

from turnledger_domain.events import Event

Section: TypeAlias = Literal["requirements", "decisions", "research", "questions", "scope"]
Pad: TypeAlias = Literal["learnings", "issues", "decisions", "problems"]


class Drafted(Event, frozen=True):
    event_type = "turnledger.work.drafted"
    permanent = ("section",)

    section: Section
    text: str = ""


class Answered(Event, frozen=True):
    """`question` is the version at which it was drafted."""

    event_type = "turnledger.work.answered"
    permanent = ("question",)

    question: int
    text: str = ""


class Planned(Event, frozen=True):
    """The plan, or a revision of it. A revision holds only what changes, and so copies no text.

    `has_goal`, `worded` and `has_acceptance` say which texts it holds, for when they are erased.
    """

    event_type = "turnledger.work.planned"
    permanent = ("reviewers", "dependencies", "reopens", "has_goal", "worded", "has_acceptance")

    reviewers: tuple[str, ...] = ()
    dependencies: dict[str, tuple[str, ...]] = {}
    reopens: tuple[str, ...] = ()
    has_goal: bool = False
    worded: tuple[str, ...] = ()
    has_acceptance: tuple[str, ...] = ()
    goal: str = ""
    tasks: dict[str, str] = {}
    acceptance: dict[str, str] = {}
    reason: str = ""


class TaskMoved(Event, frozen=True):
    """What the events of one task share."""

    permanent = ("task",)

    task: str


class TaskStarted(TaskMoved, frozen=True):
    event_type = "turnledger.work.task_started"

    agent: str | None = None


class TaskCompleted(TaskMoved, frozen=True):
    event_type = "turnledger.work.task_completed"

    evidence: str = ""


class TaskBlocked(TaskMoved, frozen=True):
    event_type = "turnledger.work.task_blocked"

    reason: str = ""


class TaskReleased(TaskMoved, frozen=True):
    """The task is pending again, after a block or a claim."""

    event_type = "turnledger.work.task_released"

    reason: str = ""


class TaskCancelled(TaskMoved, frozen=True):
    event_type = "turnledger.work.task_cancelled"

    reason: str = ""


class Noted(Event, frozen=True):
    event_type = "turnledger.work.noted"
    permanent = ("pad",)

    pad: Pad
    text: str = ""


class Assigned(Event, frozen=True):
    event_type = "turnledger.work.assigned"

    agent: str


class Delegated(Event, frozen=True):
    """`session` is the child's first id, and `successor` the one that has since taken over."""

    event_type = "turnledger.work.delegated"
    permanent = ("task", "session", "successor")

    task: str
    session: str
    successor: str | None = None
    agent: str = ""


class Reviewed(Event, frozen=True):
    event_type = "turnledger.work.reviewed"
    permanent = ("reviewer", "approved", "reopens")

    reviewer: str
    approved: bool
    reopens: tuple[str, ...] = ()
    reason: str = ""


class Finished(Event, frozen=True):
    event_type = "turnledger.work.finished"


WORK_EVENTS = (
    Drafted,
    Answered,
    Planned,
    TaskStarted,
    TaskCompleted,
    TaskBlocked,
    TaskReleased,
    TaskCancelled,
    Noted,
    Assigned,
    Delegated,
    Reviewed,
    Finished,
)
