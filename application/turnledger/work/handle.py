"""The handle through which agents drive one work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from turnledger import Briefing, Receipt, SessionHandle, estimate_tokens
from turnledger.extend import Event, checked_id
from turnledger.work import delegation
from turnledger.work.aggregate import Work
from turnledger.work.brief import brief
from turnledger.work.events import Pad, Section, TaskMoved
from turnledger.work.pages import pages
from turnledger.work.rules import planning, reviewing, seeing, tasks, writing
from turnledger.work.rules.checks import checked_ids, id_of
from turnledger.work.values import DraftEntry, WorkTask

if TYPE_CHECKING:
    from turnledger import Ledger


class WorkHandle:
    """It has one caller at a time. Each command is one commit, judged on the latest state.

    A command that breaks a rule raises `WorkRuleBroken` and writes nothing. One that repeats a
    `key` returns its first receipt, so it is safe to retry after a crash.

    No command approves or undoes a change that this handle has not seen. It sees the work when it
    is opened, and through `refresh`, `briefing`, `pages` and `replay`.
    """

    def __init__(self, ledger: Ledger, name: str, user: str | None = None) -> None:
        self._ledger = ledger
        self._handle = ledger.aggregate(Work, checked_id(name, "work's name"), user=user)
        self._seen = seeing.Seen(self.version)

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
        self._seen = seeing.Seen(self.version)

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
        return self._run(writing.draft, section, text, key=key)

    def answer(self, question: DraftEntry | Receipt | int | str, text: str) -> Receipt:
        """Settle a question, named by its entry, its receipt, its version or its exact words."""
        return self._run(writing.answer, question, text)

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
        proposed = planning.proposal(goal, tasks, reviewers, dependencies, acceptance)
        return self._run(planning.plan, proposed)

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
        proposed = planning.proposal(goal, tasks, reviewers, dependencies, acceptance)
        return self._run(planning.revise, proposed, reason, checked_ids(reopen, "task id"))

    def assign(self, agent: str) -> Receipt:
        """Say which agent is now in charge of the work."""
        return self._run(writing.assign, agent)

    def start(
        self, task: str | WorkTask, *, agent: str | None = None, key: str | None = None
    ) -> Receipt:
        """Claim a task for `agent`, or for this ledger's actor. Of two that try, one wins."""
        return self._move(tasks.start, task, agent, key=key)

    def complete(
        self, task: str | WorkTask, *, evidence: str = "", key: str | None = None
    ) -> Receipt:
        """It is refused without `evidence`: what shows that the task is done."""
        receipt = self._move(tasks.complete, task, evidence, key=key)
        delegation.bridge_children(self._ledger, self.state, id_of(task))
        return receipt

    def block(self, task: str | WorkTask, *, reason: str) -> Receipt:
        """Set a task aside, with any claim on it, until `unblock`."""
        return self._move(tasks.block, task, reason)

    def unblock(self, task: str | WorkTask, *, reason: str = "") -> Receipt:
        """Make a blocked task pending again."""
        return self._move(tasks.unblock, task, reason)

    def release(self, task: str | WorkTask, *, reason: str = "") -> Receipt:
        """Give up the claim that this handle has seen, or that the `WorkTask` shows."""
        return self._move(tasks.release, task, reason)

    def cancel(self, task: str | WorkTask, *, reason: str) -> Receipt:
        """Drop a task. It stays in the plan, and what depends on it still cannot start."""
        return self._move(tasks.cancel, task, reason)

    def note(self, pad: Pad, text: str, *, key: str | None = None) -> Receipt:
        """Add to a notepad. Notes are never edited."""
        return self._run(writing.note, pad, text, key=key)

    def delegate(self, task: str | WorkTask, *, agent: str) -> SessionHandle:
        """The child session in which `agent` does a task, or a review. It claims nothing.

        Asking again gives the same session, even if it is held, or the one that took over from it.
        """
        return delegation.delegate(self._ledger, self._handle, task, agent)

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
        return self._run(reviewing.review, *verdict, key=key, vouched=as_of is not None)

    def finish(self) -> Receipt:
        """Close the work for good, once every reviewer has approved it as it stands."""
        return self._run(reviewing.finish)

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
                seeing.require_seen(work, event, self._seen, shown)
            return events

        # Stored keys are matched against this, so it holds nothing that differs between handles,
        # and a command that takes a key can never be renamed.
        content = [command.__name__, *arguments]
        receipt = self._handle.execute(decide, key=key, content=content)
        # With nothing to write, the receipt names the latest version, which may be another's.
        if events or receipt.duplicate:
            self._seen.own.add(receipt.version)
        if events and isinstance(events[0], TaskMoved) and not receipt.duplicate:
            self._seen.tasks[events[0].task] = receipt.version
        return receipt
