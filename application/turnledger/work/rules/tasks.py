"""A task goes from pending to in progress to completed, or is blocked or cancelled."""

from turnledger.extend import Event, checked_id, checked_text
from turnledger.work import events as ev
from turnledger.work.aggregate import Work
from turnledger.work.rules.checks import broken, checked_words, claimed, listed, task_in
from turnledger.work.values import WorkTask


def start(work: Work, which: str | WorkTask, agent: str | None) -> list[Event]:
    agent = None if agent is None else checked_id(agent, "agent")
    task = _undone(work, which)
    if task.state == "in_progress":
        raise claimed(work, task, "Take another from next(), or release() it if its agent is gone.")
    if task.state == "blocked":
        raise broken(work, "unblock_first", f"Task {task.id} is blocked. Call unblock() first.")
    if awaited := work.awaited(task.id):
        states = listed(f"{id} is {_words(work.tasks[id])}" for id in awaited)
        raise broken(
            work,
            "dependencies_first",
            f"Task {task.id} needs its dependencies completed, and {states}. "
            "Complete them, or revise() the dependencies.",
        )
    return [ev.TaskStarted(task.id, agent)]


def complete(work: Work, which: str | WorkTask, evidence: str) -> list[Event]:
    evidence, task = checked_text(evidence, "evidence"), _undone(work, which)
    if task.state != "in_progress":
        raise broken(
            work, "start_first", f"Task {task.id} is {_words(task)}. Claim it with start() first."
        )
    if not evidence.strip():
        raise broken(
            work,
            "evidence_given",
            f"Task {task.id} cannot be completed without evidence. Say what shows that it is done.",
        )
    return [ev.TaskCompleted(task.id, evidence)]


def block(work: Work, which: str | WorkTask, reason: str) -> list[Event]:
    reason, task = checked_words(reason, "reason"), _undone(work, which)
    if (task.state, task.reason) == ("blocked", reason):
        return []
    return [ev.TaskBlocked(task.id, reason)]


def unblock(work: Work, which: str | WorkTask, reason: str) -> list[Event]:
    reason, task = checked_text(reason, "reason"), _undone(work, which)
    return [ev.TaskReleased(task.id, reason)] if task.state == "blocked" else []


def release(work: Work, which: str | WorkTask, reason: str) -> list[Event]:
    reason, task = checked_text(reason, "reason"), _undone(work, which)
    return [ev.TaskReleased(task.id, reason)] if task.state == "in_progress" else []


def cancel(work: Work, which: str | WorkTask, reason: str) -> list[Event]:
    reason = checked_words(reason, "reason")
    if task_in(work, which).state == "cancelled":
        return []
    return [ev.TaskCancelled(_undone(work, which).id, reason)]


def _undone(work: Work, which: str | WorkTask) -> WorkTask:
    task = task_in(work, which)
    if task.done:
        raise broken(
            work,
            "done_once",
            f"Task {task.id} is already {task.state}. Only a rejection or a revision reopens it.",
        )
    return task


def _words(task: WorkTask) -> str:
    return task.state.replace("_", " ")
