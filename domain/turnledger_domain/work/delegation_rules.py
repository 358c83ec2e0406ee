"""The rules for giving a task to a child session."""

import json
from hashlib import sha256

from turnledger_domain.events import Event
from turnledger_domain.work.aggregate import Work
from turnledger_domain.work.events import Delegated
from turnledger_domain.work.plan_rules import broken, require_plan, task_in


def delegate(work: Work, task: str, agent: str) -> list[Event]:
    first = first_id(work, task, agent)
    if first in work._delegations:
        return []
    if task not in require_plan(work).reviewers and task_in(work, task).state == "cancelled":
        raise broken(
            work,
            "done_once",
            f"Task {task} is cancelled. Only a revision or a rejection reopens it.",
        )
    return [Delegated(task, first, agent=agent)]


def succeed(work: Work, succession: Delegated) -> list[Event]:
    is_known = work._delegations[succession.session].session_id == succession.successor
    return [] if is_known or work.status == "finished" else [succession]


def first_id(work: Work, task: str, agent: str) -> str:
    """The child's id follows from the work, the task and the agent."""
    return sha256(work._board.seed + json.dumps([task, agent]).encode()).hexdigest()[:20]
