"""A work as Markdown pages, in which no stored text can become a heading, a link or a checkbox."""

from collections.abc import Iterable, Iterator
from typing import get_args

from turnledger.text.escape import page_name
from turnledger.text.markdown import markdown_line as line
from turnledger.text.markdown import markdown_quote as quote
from turnledger_domain.work.aggregate import Work
from turnledger_domain.work.events import Pad, Section
from turnledger_domain.work.values import WorkPlan, WorkTask


def pages(work: Work) -> dict[str, str]:
    """Markdown by relative POSIX path. The same events always give the same bytes."""
    stem, found = page_name(work.name), {}
    if work.draft:
        found[f"drafts/{stem}.md"] = _draft(work)
    if work.plan:
        found[f"plans/{stem}.md"] = _plan(work, work.plan)
    for pad in get_args(Pad):
        if any(note.pad == pad for note in work.notes):
            found[f"notepads/{stem}/{pad}.md"] = _notepad(work, pad)
    return {path: "\n\n".join(blocks) + "\n" for path, blocks in found.items()}


def _draft(work: Work) -> Iterator[str]:
    yield f"# Draft: {line(work.name)}"
    for section in get_args(Section):
        entries = [entry for entry in work.draft if entry.section == section]
        if entries:
            yield f"## {section.capitalize()}"
        for entry in entries:
            if section == "questions":
                yield f"### Question {entry.version}" + (" (open)" if entry.answer is None else "")
            yield quote(entry.text)
            if entry.answer is not None:
                yield from ("Answer:", quote(entry.answer))


def _plan(work: Work, plan: WorkPlan) -> Iterator[str]:
    done = len(work.tasks) - len(work.open_tasks)
    yield f"# Plan: {line(work.name)}"
    facts = [f"Status: {work.status}", f"{done} of {len(work.tasks)} tasks done"]
    yield " · ".join([*facts, f"Agent: {line(work.agent)}"] if work.agent else facts)
    yield from ("## Goal", quote(plan.goal), "## Tasks")
    yield "\n".join(row for task in work.tasks.values() for row in _task(work, task))
    if plan.reviewers or work.reviews:
        yield "## Final review"
    if plan.reviewers:
        yield "\n".join(
            row
            for id, verdict in work.verdicts.items()
            for row in (
                f"{_box(verdict == 'approved')} {line(id)}: {verdict}",
                *_children(work, id),
            )
        )
    for review in work.reviews:
        verdict = "Approved" if review.approved else "Rejected"
        remark = f", reopening {_ids(review.reopened)}" if review.reopened else ""
        remark += ", and void since a later change" if review.void else ""
        yield f"{verdict} by {line(review.reviewer)} at version {review.version}{remark}."
        if review.reason.strip():
            yield quote(review.reason)
    if plan.number > 1:
        yield "## Revisions"
    for revised in work.plans[1:]:
        yield from (
            f"Revision {revised.number}, at version {revised.version}:",
            quote(revised.reason),
        )


def _task(work: Work, task: WorkTask) -> Iterator[str]:
    state = "" if task.state in ("pending", "completed") else f" ({task.state.replace('_', ' ')})"
    yield f"{_box(task.state == 'completed')} {line(task.id)}{state}: {line(task.text)}"
    details = {
        "Depends on": _ids(task.dependencies),
        "Acceptance": line(task.acceptance),
        "Agent": line(task.agent or ""),
        "Evidence": line(task.evidence),
        "Reason": line(task.reason),
    }
    yield from (f"  - {name}: {value}" for name, value in details.items() if value)
    yield from _children(work, task.id)


def _children(work: Work, id: str) -> Iterator[str]:
    for given in work.delegations:
        if given.task == id:
            yield f"  - Delegated to {line(given.agent)}: session {line(given.session_id)}"


def _notepad(work: Work, pad: Pad) -> Iterator[str]:
    yield f"# {pad.capitalize()}: {line(work.name)}"
    for note in work.notes:
        if note.pad == pad:
            by = f", by {line(note.actor)}" if note.actor else ""
            yield from (
                f"## {note.version}. {note.time:%Y-%m-%d %H:%M:%S} UTC{by}",
                quote(note.text),
            )


def _box(ticked: bool) -> str:
    return "- [x]" if ticked else "- [ ]"


def _ids(ids: Iterable[str]) -> str:
    return ", ".join(map(line, ids))
