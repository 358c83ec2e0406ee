"""Commands that find sessions and read them."""

from typing import Annotated

import msgspec
import typer

from turnledger import Ledger
from turnledger.cli import options
from turnledger.cli import output as out
from turnledger.cli.options import AsJson, Id, full_id, labels_from, open_ledger, replay_at
from turnledger.text.describe import describe_verification
from turnledger.text.escape import counted, one_line

_TABLE_ROWS = 50
_PAGE = 500


def list_sessions(
    context: typer.Context,
    user: options.User = None,
    status: Annotated[
        list[str] | None,
        typer.Option(help="active, running, interrupted, waiting, held, archived or damaged."),
    ] = None,
    label: options.LabelList = None,
    parent: Annotated[str | None, typer.Option(metavar="ID", help="Only its forks.")] = None,
    idle_for: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Unchanged for at least this long.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"By default {_TABLE_ROWS}, or all with --json.")
    ] = None,
    cursor: options.Cursor = None,
    as_json: AsJson = False,
) -> None:
    """List sessions, most recently changed first."""
    ledger = open_ledger(context)
    page = ledger.sessions(
        user=user,
        status=status,
        labels=labels_from(label),
        parent=parent and full_id(ledger, parent),
        idle_for=idle_for,
        limit=limit or (None if as_json else _TABLE_ROWS),
        cursor=cursor,
    )
    if as_json:
        out.print_json(list(page))
    elif page:
        rows = [(s.id, s.status, s.user, s.messages, out.when(s.updated_at), s.title) for s in page]
        out.print_table(["ID", "STATUS", "USER", "MESSAGES", "UPDATED", "TITLE"], rows)
    else:
        out.note("No sessions.")
    if page and not as_json and (last := ledger.last_verification()):
        out.note(describe_verification(last))
    out.note_more(page)


def search(
    context: typer.Context,
    query: Annotated[list[str], typer.Argument(metavar="QUERY", help="Any text.")],
    user: options.User = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Only its history.")] = None,
    label: options.LabelList = None,
    role: Annotated[
        list[str] | None, typer.Option(help="user, assistant, fact or tool. May be repeated.")
    ] = None,
    since: options.Since = None,
    until: options.Until = None,
    limit: Annotated[int, typer.Option(min=1)] = 10,
    neighbours: Annotated[int, typer.Option(min=0, help="Messages to show on each side.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Search what was said and recorded, live or compacted."""
    ledger = open_ledger(context)
    hits = ledger.search(
        " ".join(query),
        user=user,
        session_id=session and full_id(ledger, session),
        labels=labels_from(label),
        role=role,
        since=since,
        until=until,
        limit=limit,
        neighbours=neighbours,
    )
    if hits.damaged:
        named = one_line(", ".join(hits.damaged), 200)
        out.note(f"Warning: {counted(len(hits.damaged), 'damaged session')} left out: {named}")
    if as_json:
        out.print_json(list(hits))
        return
    for hit in hits:
        out.say(one_line(f"{hit.session_id} [{hit.version}] {hit.role}"), "bold")
        for shown in (*hit.before, hit, *hit.after):
            if shown is hit:
                out.say(f"  {one_line(hit.snippet)}")
            else:
                out.say(f"    [{shown.version}] {shown.role}: {one_line(shown.snippet)}", "dim")
    if not hits:
        out.note("Nothing matches.")


def show(
    context: typer.Context,
    id: Id,
    at: options.At = None,
    whole: Annotated[
        bool, typer.Option("--all", help="The whole history, not just the live context.")
    ] = False,
    format: Annotated[
        str | None,
        typer.Option(help="Print a request body: anthropic, openai-chat or openai-responses."),
    ] = None,
    call: Annotated[
        int | None, typer.Option(metavar="N", help="Print what the Nth model call was sent.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a session's live context, now or at any past moment."""
    if call is not None and (whole or at is not None or format is not None):
        raise typer.BadParameter("a call has its own moment and format, so give --call alone")
    if whole and format is not None:
        raise typer.BadParameter("a request holds the live context only, so leave out --all")
    ledger = open_ledger(context, id=id)
    if call is not None:
        out.print_json(ledger.request(full_id(ledger, id), call))
        return
    session = replay_at(ledger, full_id(ledger, id), at)
    if format is not None:
        # A request that may be sent needs any erased summary restored, which a replay never does.
        out.print_json((ledger.session(session.id) if at is None else session).render(format))
        return
    if whole:
        _show_history(ledger, session.id, session.version, as_json)
    elif as_json:
        out.print_json([out.message_json(message) for message in session.context()])
    else:
        for message in session.context():
            pinned = "pinned" if message.version in session.pinned else None
            clipped = "clipped" if message.clipped else None
            out.print_message(message, remarked=filter(None, [message.misfit, pinned, clipped]))
    for open_call in session.open_calls:
        out.note(f"Open: {one_line(str(open_call))}.")


def _show_history(ledger: Ledger, id: str, version: int, as_json: bool) -> None:
    if as_json:
        out.print_json([out.entry_json(entry) for entry in ledger.transcript(id, version=version)])
        return
    cursor = None
    while True:
        page = ledger.transcript(id, version=version, limit=_PAGE, cursor=cursor)
        for entry in page:
            out.print_entry(entry)
        if not (cursor := page.cursor):
            return


def status(
    context: typer.Context,
    id: Id,
    as_json: AsJson = False,
) -> None:
    """Say whether a session can resume, and if not, why."""
    ledger = open_ledger(context, id=id)
    session = ledger.session(full_id(ledger, id))
    facts = msgspec.structs.asdict(ledger.info(session.id))
    facts |= {"status": session.status, "live_messages": len(ledger.replay(session.id).context())}
    if as_json:
        out.print_json(facts | {"open_calls": session.open_calls})
    else:
        facts |= {name: out.when(facts[name]) for name in ("created_at", "updated_at")}
        facts["labels"] = ", ".join(f"{k}={v}" if v else k for k, v in session.labels.items())
        for name, value in facts.items():
            if value:
                out.say(f"{name.replace('_', ' '):<14} {one_line(str(value))}")
    if session.open_calls:
        ledger.resume(session.id)
