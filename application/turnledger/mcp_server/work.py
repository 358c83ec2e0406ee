"""Tools that read, plan and advance work that spans sessions."""

from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from turnledger import InvalidArgument, WorkHandle, WorkInfo
from turnledger.mcp_server.paging import (
    Cursor,
    Document,
    Limit,
    Name,
    Prose,
    Results,
    document,
    page_of,
    place_of,
)
from turnledger.mcp_server.reach import Reach
from turnledger.text.escape import one_line


class Summary(BaseModel):
    work: str
    status: str
    goal: str
    tasks: int
    done: int


@dataclass(frozen=True)
class ReadingWork:
    reach: Reach

    def list_works(self, limit: Limit = 20, cursor: Cursor = None) -> Results[Summary]:
        """List works. A work is a plan of tasks that several sessions or agents share."""
        start = place_of(cursor)
        works = (info for info in self.reach.ledger.works() if self.reach.includes(info.user))
        numbered = islice(enumerate(map(_summary, works)), start.number, None)
        return page_of(numbered, start, limit)

    def read_work(
        self,
        work: Name,
        full: Annotated[bool, Field(description="The whole draft, plan and notes.")] = False,
        cursor: Cursor = None,
    ) -> Document:
        """Read a work's version, goal, open tasks and reviews. Do so before you take a task."""
        with self.reach.work(work) as handle:
            sections = list(handle.pages().values()) if full else [handle.briefing(budget=3000)]
            heading = f"Status: {handle.state.status}. Version: {handle.version}."
            return document("\n\n".join([heading, *sections]), cursor)


def _summary(info: WorkInfo) -> Summary:
    goal = one_line(info.goal, 200)
    return Summary(work=info.name, status=info.status, goal=goal, tasks=info.tasks, done=info.done)


_MOST_READY = 10

Names = Annotated[list[Name], Field(max_length=100)]
RetryKey = Annotated[
    Name | None, Field(description="Any unique text. Repeating the call with it does nothing more.")
]


class Task(BaseModel, extra="forbid"):
    id: Annotated[Name, Field(description="Short and permanent, such as T1.")]
    text: Prose
    dependencies: Names | None = None
    acceptance: Annotated[Prose | None, Field(description="What shows that it is done.")] = None


class Progress(BaseModel):
    status: str
    version: int
    open_tasks: int
    ready: list[str] = Field(description="The first tasks that can be started now.")


@dataclass(frozen=True)
class AdvancingWork:
    reach: Reach

    def plan_work(
        self,
        work: Annotated[Name, Field(description="A permanent name, such as rate-limits.")],
        goal: Prose | None = None,
        tasks: Annotated[list[Task] | None, Field(max_length=100)] = None,
        reviewers: Annotated[Names | None, Field(description="Ids of who must approve.")] = None,
        reason: Annotated[Prose | None, Field(description="Why the plan is revised.")] = None,
    ) -> Progress:
        """Start a work with a goal and tasks or, given a reason, revise its plan.

        A revision adds or changes tasks by id, and keeps those that it leaves out.
        """
        listed = tasks or []
        if len(texts := {task.id: task.text for task in listed}) < len(listed):
            raise InvalidArgument("Two tasks have the same id. Give each its own.")
        needs = {task.id: task.dependencies for task in listed if task.dependencies is not None}
        shows = {task.id: task.acceptance for task in listed if task.acceptance is not None}
        with self.reach.work(work, may_be_new=not reason) as handle:
            if reason:
                handle.revise(
                    reason=reason,
                    goal=goal,
                    tasks=texts,
                    reviewers=reviewers,
                    dependencies=needs,
                    acceptance=shows,
                )
            else:
                handle.plan(
                    goal or "",
                    tasks=texts,
                    reviewers=reviewers or (),
                    dependencies=needs,
                    acceptance=shows,
                )
            return _progress(handle)

    def advance_task(
        self,
        work: Name,
        task: Name,
        action: Literal["start", "complete", "release", "block", "unblock", "cancel"],
        evidence: Annotated[Prose, Field(description="To complete: what shows it is done.")] = "",
        reason: Annotated[Prose, Field(description="Needed to block or cancel.")] = "",
        agent: Annotated[Name | None, Field(description="To start: who takes it on.")] = None,
        retry_key: RetryKey = None,
    ) -> Progress:
        """Move a task on. Start it to claim it, then complete it, or release it for another agent.

        A task starts only when those that it depends on are completed and nobody has claimed it.
        """
        with self.reach.work(work) as handle:
            if action == "start":
                handle.start(task, agent=agent, key=retry_key)
            elif action == "complete":
                handle.complete(task, evidence=evidence, key=retry_key)
            else:
                getattr(handle, action)(task, reason=reason)
            return _progress(handle)

    def note_work(
        self,
        work: Name,
        pad: Literal["learnings", "issues", "decisions", "problems"],
        text: Prose,
        retry_key: RetryKey = None,
    ) -> Progress:
        """Add a note for the other sessions and agents that share a work."""
        with self.reach.work(work) as handle:
            handle.note(pad, text, key=retry_key)
            return _progress(handle)

    def review_work(
        self,
        work: Name,
        reviewer: Name,
        approved: bool,
        reason: Prose = "",
        reopen: Annotated[Names | None, Field(description="Tasks to be done again.")] = None,
        as_of: Annotated[int | None, Field(description="The version that you reviewed.")] = None,
    ) -> Progress:
        """Give the verdict of one of the plan's reviewers, once every task is done."""
        with self.reach.work(work) as handle:
            handle.review(
                reviewer, approved=approved, reason=reason, reopen=reopen or (), as_of=as_of
            )
            return _progress(handle)

    def finish_work(self, work: Name) -> Progress:
        """Close a work for good, once every task is done and every reviewer has approved."""
        with self.reach.work(work) as handle:
            handle.finish()
            return _progress(handle)


def _progress(handle: WorkHandle) -> Progress:
    state = handle.state
    ready = [task.id for task in state.ready][:_MOST_READY]
    return Progress(
        status=state.status, version=handle.version, open_tasks=len(state.open_tasks), ready=ready
    )
