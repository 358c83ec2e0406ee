"""Memory's events in words."""

from turnledger_domain.captions import Caption, Link, listed, version_link, version_links
from turnledger_domain.events import Event
from turnledger_domain.memory import events as ev
from turnledger_domain.memory.knowledge import Remembered
from turnledger_domain.runs import to_runs

_TRIGGERS = {
    "request": "on request",
    "task": "as a task was finished",
    "topic": "as the topic changed",
    "compaction": "before a compaction",
    "end": "as the session ends",
}
_PASSAGES = {"summary": "summary", "reply": "last reply", "call": "call with an unknown outcome"}


def caption(data: Event | None) -> str | None:
    match data:
        case ev.Checkpointed():
            return _checkpoint(data)
        case Remembered():
            kind = Link(f"a {'shared ' * data.shared}{data.kind}", knowledge=data.id)
            olds = listed(Link(f"entry {id}", knowledge=id) for id in data.supersedes)
            said = [
                Caption("extracted " if data.extracted else "remembered ", kind, f": {data.text}"),
                data.why and f"why: {data.why}",
                data.path and f"path: {data.path}",
                Caption("rests on ", version_links(to_runs(data.cites))) if data.cites else None,
                olds and Caption("replaces ", olds),
            ]
            return listed(said, "; ")
        case ev.Bridged():
            until = data.extracted_until
            read = Caption("; an extractor read up to ", version_link(until)) if until else None
            return Caption(f"a snapshot is due, {_TRIGGERS[data.trigger]}", read)
        case ev.Extracted():
            found = f"an extractor found work {data.kind.replace('_', ' ')} in "
            return Caption(found, version_link(data.cites), f": {data.text}")
        case ev.Continued():
            # What it keeps may lie in a session where another user shared a fact, so none is named.
            briefing = Caption(", briefed at ", version_link(data.briefing))
            return Caption("continues after a handoff", briefing if data.briefing else None)
        case ev.TakenOver():
            return f"took over the predecessor's {_PASSAGES[data.kind]}: {data.text}"
    return None


def _checkpoint(data: ev.Checkpointed) -> str:
    fields = {
        "goal": data.goal,
        "state": data.state,
        "completed": data.completed or None,
        "in progress": data.in_progress,
        "blockers": data.blockers,
        "for next time": data.notes,
        "to load": data.load,
        "log": data.log,
    }
    said = (
        f"; {name}: {(value if isinstance(value, str) else ', '.join(value)) or 'none'}"
        for name, value in fields.items()
        if value is not None
    )
    return f"updated the note{''.join(said)}"
