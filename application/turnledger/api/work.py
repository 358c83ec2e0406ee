"""The handle through which agents drive one work, and the list of works."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, Literal

import msgspec

from turnledger.api.delegation import Children
from turnledger.api.session import SessionHandle
from turnledger.core import aggregates
from turnledger.core.aggregates import AggregateHandle
from turnledger.core.features import Features
from turnledger.core.scope import Scope
from turnledger.features.work.briefing import brief
from turnledger.features.work.markdown import pages
from turnledger_domain.briefing import Briefing
from turnledger_domain.errors import AggregateNotFound, Erased, SessionQuarantined
from turnledger_domain.events import Event
from turnledger_domain.folds import Receipt
from turnledger_domain.tokens import estimate_tokens
from turnledger_domain.values import checked_id
from turnledger_domain.work import plan_rules, task_rules
from turnledger_domain.work.aggregate import Work
from turnledger_domain.work.events import Pad, Section, TaskMoved
from turnledger_domain.work.plan_rules import checked_ids, id_of
from turnledger_domain.work.values import DraftEntry, Status, WorkTask

_STORED_NAMES: dict[Callable[..., list[Event]], str] = {
    plan_rules.draft: "draft",
    plan_rules.note: "note",
    task_rules.start: "start",
    task_rules.complete: "complete",
    task_rules.review: "review",
}
"""The commands that take a key. These names are in stored fingerprints, and never change."""


class WorkHandle:
    """It has one caller at a time. Each command is one commit, judged on the latest state.

    A command that breaks a rule raises `WorkRuleBroken` and writes nothing. One that repeats a
    `key` returns its first receipt, so it is safe to retry after a crash.

    No command approves or undoes a change that this handle has not seen. It sees the work when it
    is opened, and through `refresh`, `briefing`, `pages` and `replay`.
    """

    def __init__(self, scope: Scope, features: Features, name: str, user: str | None) -> None:
        self._children = Children(scope, features)
        self._handle = AggregateHandle(scope, Work, checked_id(name, "work's name"), user)
        self._seen = task_rules.Seen(self.version)

    def __repr__(self) -> str:
        return f"<WorkHandle {self.name!r} at version {self.version}>"

    @property
    def name(self) -> str:
        return self._handle.id

    @property
    def version(self) -> int:
        """0 until the first command."""
        return self._handle.version

    @property
    def state(self) -> Work:
        """As this handle last loaded it. `refresh` first to see what others have done since."""
        return self._handle.state

    def refresh(self) -> None:
        """Take in what other writers have committed."""
        self._handle.refresh()
        self._seen = task_rules.Seen(self.version)

    def replay(self, *, version: int | None = None, at: datetime | str | None = None) -> Work:
        """The work as it stood at a version or a time, or else as it stands now."""
        work = self._handle.replay(version=version, at=at)
        self._seen.version = max(self._seen.version, work.version)
        return work

    def next(self) -> list[WorkTask]:
        """The tasks that can be started now, in the plan's order."""
        self._handle.refresh()
        ready = list(self.state.ready)
        self._seen.tasks.update((task.id, self.version) for task in ready)
        return ready

    def briefing(self, *, budget: int = 1000) -> Briefing:
        """What an agent needs to carry on, within an estimated `budget` of tokens."""
        self.refresh()
        return Briefing(*brief(self.state, budget, estimate_tokens))

    def pages(self) -> dict[str, str]:
        """The draft, the plan and the notepads as Markdown, by relative path."""
        self.refresh()
        return pages(self.state)

    def draft(self, section: Section, text: str, *, key: str | None = None) -> Receipt:
        """Record a point of the discussion. One under `questions` is open until answered."""
        return self._run(plan_rules.draft, section, text, key=key)

    def answer(self, question: DraftEntry | Receipt | int | str, text: str) -> Receipt:
        """Settle a question, named by its entry, its receipt, its version or its exact words."""
        return self._run(plan_rules.answer, question, text)

    def plan(
        self,
        goal: str,
        *,
        tasks: Mapping[str, str],
        reviewers: Iterable[str] = (),
        dependencies: Mapping[str, Iterable[str]] | None = None,
        acceptance: Mapping[str, str] | None = None,
    ) -> Receipt:
        """Fix the one plan. Task and reviewer ids are permanent, so give no personal data."""
        proposed = plan_rules.proposal(goal, tasks, reviewers, dependencies, acceptance)
        return self._run(plan_rules.plan, proposed)

    def revise(
        self,
        *,
        reason: str,
        goal: str | None = None,
        tasks: Mapping[str, str] | None = None,
        reviewers: Iterable[str] | None = None,
        dependencies: Mapping[str, Iterable[str]] | None = None,
        acceptance: Mapping[str, str] | None = None,
        reopen: Iterable[str] = (),
    ) -> Receipt:
        """Change what is given, and keep the rest: a task that is left out stays in the plan.

        A done task that changes, or is named in `reopen`, is pending again.
        """
        proposed = plan_rules.proposal(goal, tasks, reviewers, dependencies, acceptance)
        return self._run(plan_rules.revise, proposed, reason, checked_ids(reopen, "task id"))

    def assign(self, agent: str) -> Receipt:
        """Say which agent is now in charge of the work."""
        return self._run(plan_rules.assign, agent)

    def start(
        self, task: str | WorkTask, *, agent: str | None = None, key: str | None = None
    ) -> Receipt:
        """Claim a task for `agent`, or for this ledger's actor. Of two that try, one wins.

        A claim has no lease, and is not a lock: any handle that has seen it can complete the task.
        """
        return self._move(task_rules.start, task, agent, key=key)

    def complete(
        self, task: str | WorkTask, *, evidence: str = "", key: str | None = None
    ) -> Receipt:
        """It is refused without `evidence`: what shows that the task is done."""
        receipt = self._move(task_rules.complete, task, evidence, key=key)
        self._children.bridge(self.state, id_of(task))
        return receipt

    def block(self, task: str | WorkTask, *, reason: str) -> Receipt:
        """Set a task aside, with any claim on it, until `unblock`."""
        return self._move(task_rules.block, task, reason)

    def unblock(self, task: str | WorkTask, *, reason: str = "") -> Receipt:
        """Make a blocked task pending again."""
        return self._move(task_rules.unblock, task, reason)

    def release(self, task: str | WorkTask, *, reason: str = "") -> Receipt:
        """Give up the claim that this handle has seen, or that the `WorkTask` shows."""
        return self._move(task_rules.release, task, reason)

    def cancel(self, task: str | WorkTask, *, reason: str) -> Receipt:
        """Drop a task. It stays in the plan, and what depends on it still cannot start."""
        return self._move(task_rules.cancel, task, reason)

    def note(self, pad: Pad, text: str, *, key: str | None = None) -> Receipt:
        """Add to a notepad. Notes are never edited."""
        return self._run(plan_rules.note, pad, text, key=key)

    def delegate(self, task: str | WorkTask, *, agent: str) -> SessionHandle:
        """The child session in which `agent` does a task, or a review. It claims nothing.

        Asking again gives the same session, even if it is held, or the one that took over from it.

        The child has the labels `turnledger.work`, `turnledger.task` and `turnledger.agent`. If it
        has been archived, you get its successor, or else a fork made since, or else the archived
        child.
        """
        return self._children.delegate(self._handle, id_of(task), agent)

    def review(
        self,
        reviewer: str,
        *,
        approved: bool,
        reason: str = "",
        reopen: Iterable[str] = (),
        as_of: int | None = None,
        key: str | None = None,
    ) -> Receipt:
        """Give a verdict once every task is done. A rejection may `reopen` tasks.

        It is refused if the work has changed since this handle saw it. If the reviewer read the
        work some other way, give that version as `as_of`.
        """
        reopened = checked_ids(reopen, "task id")
        verdict = reviewer, approved, reason, reopened, as_of
        return self._run(task_rules.review, *verdict, key=key, vouched=as_of is not None)

    def finish(self) -> Receipt:
        """Close the work for good, once every reviewer has approved it as it stands."""
        return self._run(task_rules.finish)

    def _move(
        self,
        command: Callable[..., list[Event]],
        task: str | WorkTask,
        detail: str | None,
        key: str | None = None,
    ) -> Receipt:
        shown = task if isinstance(task, WorkTask) else None
        return self._run(command, id_of(task), detail, key=key, shown=shown)

    def _run(
        self,
        command: Callable[..., list[Event]],
        *arguments: Any,
        key: str | None = None,
        shown: WorkTask | None = None,
        vouched: bool = False,
    ) -> Receipt:
        """`vouched` says that the arguments themselves tell the command what its caller saw."""
        events: list[Event] = []

        def decide(work: Work) -> list[Event]:
            events[:] = command(work, *arguments)
            for event in () if vouched else events:
                task_rules.require_seen(work, event, self._seen, shown)
            return events

        # Stored keys are matched against this, so it holds nothing that differs between handles.
        content = None if key is None else [_STORED_NAMES[command], *arguments]
        receipt = self._handle.execute(decide, key=key, content=content)
        # With nothing to write, the receipt names the latest version, which may be another's.
        if events or receipt.duplicate:
            self._seen.own.add(receipt.version)
        if events and isinstance(events[0], TaskMoved) and not receipt.duplicate:
            self._seen.tasks[events[0].task] = receipt.version
        return receipt


class WorkInfo(msgspec.Struct, frozen=True):
    """`done` of `tasks` are completed or cancelled, and `approvals` of `reviewers` now stand.

    Of a `damaged` work, only the name is given.
    """

    name: str
    status: Status | Literal["damaged"]
    goal: str = ""
    user: str | None = None
    tasks: int = 0
    done: int = 0
    reviewers: int = 0
    approvals: int = 0
    version: int = 0
    updated_at: datetime | None = None


def works(scope: Scope, user: str | None) -> list[WorkInfo]:
    found = []
    for name in aggregates.ids(scope, Work, user):
        try:
            work = AggregateHandle(scope, Work, name, user).state
        except SessionQuarantined:
            found.append(WorkInfo(name, "damaged"))
        except (Erased, AggregateNotFound):
            continue  # It was erased after it was listed.
        else:
            found += [_info(work)] if work.version else []
    return found


def _info(work: Work) -> WorkInfo:
    verdicts = list(work.verdicts.values())
    return WorkInfo(
        work.name,
        work.status,
        work.plan.goal if work.plan else "",
        work.user,
        len(work.tasks),
        len(work.tasks) - len(work.open_tasks),
        len(verdicts),
        verdicts.count("approved"),
        work.version,
        work.time,
    )
