"""A work's events in words."""

from turnledger_domain.captions import Caption, Link, listed, saying
from turnledger_domain.events import Recorded
from turnledger_domain.work import events as ev


def caption(event: Recorded) -> str | None:
    match data := event.data:
        case ev.Drafted():
            return f"drafted under {data.section}{saying(data.text)}"
        case ev.Answered():
            return f"answered the question of version {data.question}{saying(data.text)}"
        case ev.Planned():
            tasks = (f"{id}: {text}" for id, text in data.tasks.items())
            plan = Caption(Link("planned", work=event.session_id), saying(data.goal))
            return listed([plan, *tasks, _reopening(data.reopens), data.reason], "; ")
        case ev.TaskStarted():
            return Caption(_task(event, data.task), " started", data.agent and f" by {data.agent}")
        case ev.TaskCompleted():
            return Caption(_task(event, data.task), " completed", saying(data.evidence))
        case ev.TaskBlocked():
            return Caption(_task(event, data.task), " blocked", saying(data.reason))
        case ev.TaskReleased():
            return Caption(_task(event, data.task), " is pending again", saying(data.reason))
        case ev.TaskCancelled():
            return Caption(_task(event, data.task), " cancelled", saying(data.reason))
        case ev.Noted():
            return f"noted under {data.pad}{saying(data.text)}"
        case ev.Assigned():
            return f"assigned to {data.agent}"
        case ev.Delegated():
            id, agent = data.successor or data.session, data.agent and f" to {data.agent}"
            return Caption(_task(event, data.task), " delegated", agent, " in ", Link(id, id))
        case ev.Reviewed():
            verdict = f"{'approved' if data.approved else 'rejected'} by {data.reviewer}"
            return listed([verdict + saying(data.reason), _reopening(data.reopens)], "; ")
        case ev.Finished():
            return "the work is finished"
    return None


def _task(event: Recorded, id: str) -> Link:
    return Link(f"task {id}", work=event.session_id)


def _reopening(tasks: tuple[str, ...]) -> str:
    return f"reopens {', '.join(tasks)}" if tasks else ""
