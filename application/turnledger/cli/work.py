"""Commands that show work which spans sessions."""

from collections.abc import Iterator
from typing import Annotated

import typer

from turnledger import Work
from turnledger.api.existing_work import existing_work
from turnledger.cli import options
from turnledger.cli import output as out
from turnledger.text.escape import one_line

app = typer.Typer(help="Show plans, tasks and reviews that span sessions.", no_args_is_help=True)

_IN_JSON = (
    *("name", "status", "user", "version", "agent", "plan", "plans"),
    *("verdicts", "reviews", "delegations", "draft", "notes"),
)


@app.command("list")
def list_works(
    context: typer.Context,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """List works, with their progress."""
    works = options.open_ledger(context).works(user=user)
    if as_json:
        out.print_json(works)
    elif works:
        rows = [
            (
                *(w.name, w.status, w.user),
                *(f"{w.done}/{w.tasks}", f"{w.approvals}/{w.reviewers}"),
                *(out.when(w.updated_at), one_line(w.goal, 200)),
            )
            for w in works
        ]
        out.print_table(["NAME", "STATUS", "USER", "TASKS", "APPROVALS", "UPDATED", "GOAL"], rows)
    else:
        out.note("No works.")


@app.command()
def show(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A work's whole name.")],
    at: options.At = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a work's goal, tasks, reviews and delegated sessions."""
    ledger = options.open_ledger(context)
    handle = existing_work(ledger, name, "See `turnledger work list`.")
    work = handle.replay(**options.moment_from(at))
    if as_json:
        facts = {field: getattr(work, field) for field in _IN_JSON}
        tasks = {"tasks": list(work.tasks.values()), "ready": [task.id for task in work.ready]}
        out.print_json(facts | tasks | {"updated_at": work.time})
        return
    for heading, lines in _sections(work).items():
        if lines:
            out.say(heading, "bold")
        # Every stored line is indented, so none can pass for a heading.
        for line in lines:
            out.say(f"  {one_line(line)}")


def _sections(work: Work) -> dict[str, list[str]]:
    done, verdicts = len(work.tasks) - len(work.open_tasks), work.verdicts
    approvals = list(verdicts.values()).count("approved")
    facts = {"Status": work.status, "Version": work.version, "User": work.user, "Agent": work.agent}
    return {
        one_line(f"Work {work.name}"): [f"{k}: {v}" for k, v in facts.items() if v],
        "Goal": [work.plan.goal] if work.plan else [],
        "Open questions": [f"[{asked.version}] {asked.text}" for asked in work.open_questions],
        f"Tasks, {done} of {len(work.tasks)} done": list(_tasks(work)),
        f"Reviewers, {approvals} of {len(verdicts)} approving": [
            f"{id}: {verdict}" for id, verdict in verdicts.items()
        ],
        "Rejections": [
            f"[{r.version}] {r.reviewer}: {r.reason}" for r in work.reviews if not r.approved
        ],
        "Delegated sessions": [f"{d.session_id}: {d.task}, {d.agent}" for d in work.delegations],
        "Revisions": [f"[{plan.version}] {plan.reason}" for plan in work.plans[1:]],
        "Draft": [
            f"[{e.version}] {e.section}: {e.text}" + (f" Answer: {e.answer}" if e.answer else "")
            for e in work.draft
            if e.section != "questions" or e.answer
        ],
        "Notes": [f"[{note.version}] {note.pad}: {note.text}" for note in work.notes],
    }


def _tasks(work: Work) -> Iterator[str]:
    for task in work.tasks.values():
        state = task.state.replace("_", " ") + (f", {task.agent}" if task.agent else "")
        if task.state == "pending":
            awaited = ", ".join(work.awaited(task.id))
            state = f"waits for {awaited}" if awaited else "ready"
        box = "[x]" if task.state == "completed" else "[ ]"
        why = f" Reason: {task.reason}" if task.reason else ""
        yield f"{box} {task.id} ({state}): {task.text}{why}"
