"""Commands for memory that outlives a session."""

from pathlib import Path
from typing import Annotated, Any

import typer

from turnledger import Knowledge
from turnledger.cli import options
from turnledger.cli import output as out
from turnledger.cli.options import (
    AsJson,
    NewId,
    WholeId,
    labels_from,
    open_ledger,
    open_session,
    text_from,
)
from turnledger.text.escape import one_line

_KINDS = "decision, fact, lesson, artifact or feedback."

Area = Annotated[str | None, typer.Option(help="Its subject, such as billing.")]
Budget = Annotated[int, typer.Option(metavar="TOKENS", min=20, help="The briefing's size at most.")]


def remember(
    context: typer.Context,
    id: WholeId,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="Or - to read standard input.")],
    kind: Annotated[str, typer.Option(help=_KINDS)] = "fact",
    area: Area = None,
    why: Annotated[str | None, typer.Option(metavar="TEXT", help="The reason for it.")] = None,
    key: Annotated[str | None, typer.Option(help="What it answers. Rivals are flagged.")] = None,
    path: Annotated[str | None, typer.Option(help="An artifact's full path.")] = None,
    shared: Annotated[bool, typer.Option("--shared", help="For the whole tenant.")] = False,
    supersedes: Annotated[
        list[str] | None, typer.Option(metavar="ENTRY", help="May be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Record knowledge for later sessions, and print the entry's id."""
    details: dict[str, Any] = {"kind": kind, "area": area, "why": why, "key": key, "path": path}
    text, session = text_from(text), open_session(context, id)
    entry = session.remember(text, **details, shared=shared, supersedes=supersedes or ())
    if as_json:
        out.print_json(entry)
    else:
        out.say(entry.id)
    if entry.count > 1:
        out.note(f"That was known already, and has now been recorded {entry.count} times.")
    if entry.conflicts:
        out.note(f"It conflicts with {', '.join(entry.conflicts)}. Settle that with --supersedes.")


def knowledge(
    context: typer.Context,
    user: options.User = None,
    kind: Annotated[list[str] | None, typer.Option(help=_KINDS)] = None,
    area: Area = None,
    everything: Annotated[bool, typer.Option("--all", help="Superseded entries too.")] = False,
    as_json: AsJson = False,
) -> None:
    """List recorded knowledge, oldest first."""
    entries = open_ledger(context).knowledge(user=user, kind=kind, area=area, superseded=everything)
    if as_json:
        out.print_json(entries)
    elif entries:
        rows = [(e.id, e.kind, e.area, e.user, _remarks(e), e.text) for e in entries]
        out.print_table(["ID", "KIND", "AREA", "USER", "REMARKS", "TEXT"], rows)
    else:
        out.note("No knowledge.")


def _remarks(entry: Knowledge) -> str:
    marks = {
        "shared": entry.shared,
        f"x{entry.count}": entry.count > 1,
        "conflict": entry.conflicts,
        "superseded": entry.superseded_by,
    }
    return ", ".join(mark for mark, applies in marks.items() if applies)


def brief(
    context: typer.Context,
    query: Annotated[
        list[str] | None, typer.Argument(metavar="[QUERY]", help="What the session is to be about.")
    ] = None,
    user: options.User = None,
    routine: Annotated[str | None, typer.Option(metavar="NAME", help="A recurring task.")] = None,
    label: options.LabelList = None,
    work: options.WorkName = None,
    budget: Budget = 1000,
    as_json: AsJson = False,
) -> None:
    """Print what a new session should know."""
    text = open_ledger(context).briefing(
        user=user,
        routine=routine,
        query=" ".join(query) if query else None,
        budget=budget,
        labels=labels_from(label),
        work=work,
    )
    if as_json:
        out.print_json({"text": str(text)})
    elif text:
        out.say(text)
    else:
        out.note("There is nothing to tell.")


def handoff(
    context: typer.Context, id: WholeId, new_id: NewId = None, budget: Budget = 4000
) -> None:
    """Archive a session, start one that is briefed on it, and print the new id."""
    out.say(open_session(context, id).handoff(new_id, budget=budget).id)


def end(
    context: typer.Context,
    id: WholeId,
    no_writeback: Annotated[
        str | None, typer.Option(metavar="REASON", help="Why nothing is worth remembering.")
    ] = None,
) -> None:
    """Bridge and archive a session, if it has recorded what it learned."""
    session = open_session(context, id)
    session.end(no_writeback=no_writeback)
    out.note(f"Session {session.id} has ended.")


def notes(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It may hold other files.")],
    user: options.User = None,
    force: Annotated[bool, typer.Option("--force", help="Give up edits made to pages.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write session notes, daily logs, knowledge and plans as Markdown."""
    report = open_ledger(context).notes(folder, user=user, force=force)
    if as_json:
        out.print_json(report)
    else:
        counts = len(report.written), len(report.unchanged), len(report.removed)
        out.note("{} written, {} unchanged, {} removed.".format(*counts))
    for name in report.edited:
        out.note(
            f"{one_line(name)} has been edited, so it was left alone and may hold old or erased "
            "text. Move it away, or use --force."
        )
    for name in report.foreign:
        out.note(f"{one_line(name)} was not written: something else is in its place. Move that.")
    for name in report.damaged:
        out.note(f"{one_line(name)} is damaged, and was left out. See `turnledger verify`.")
    if not report.ok:
        raise typer.Exit(4 if report.damaged else 1)
