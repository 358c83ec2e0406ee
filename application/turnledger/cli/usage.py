"""Commands that say what a tenant's agents spent, and which tools they called."""

from typing import Annotated

import typer

from turnledger.cli import options
from turnledger.cli import output as out
from turnledger.cli.options import AsJson, open_ledger

_COUNTS = {
    "CALLS": "calls",
    "INPUT": "input_tokens",
    "OUTPUT": "output_tokens",
    "CACHE READ": "cache_read_tokens",
    "CACHE WRITE": "cache_write_tokens",
}

Before = Annotated[
    str | None, typer.Option(metavar="TIME", help="The first moment to leave out, as for --since.")
]


def usage(
    context: typer.Context,
    since: options.Since = None,
    until: Before = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD,...",
            help="Any of day, model, user, session and purpose. By default, day,model.",
        ),
    ] = None,
    user: options.User = None,
    imports: Annotated[
        bool, typer.Option("--imports", help="Also count replies that were imported.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Add up model calls and their tokens. Days are in UTC."""
    ledger = open_ledger(context)
    ledger = ledger if user is None else ledger.for_user(user)
    fields = list(dict.fromkeys(",".join(by or ["day", "model"]).split(",")))
    rows = ledger.usage(since=since, until=until, by=fields, imports=imports)
    names = [*fields, *_COUNTS.values()]
    if as_json:
        out.print_json([{name: getattr(row, name) for name in names} for row in rows])
    elif rows:
        headings = [*(field.upper() for field in fields), *_COUNTS]
        out.print_table(headings, ([getattr(row, name) for name in names] for row in rows))
    else:
        out.note("No model calls." + ("" if imports else " Imported ones need --imports."))


def tool_calls(
    context: typer.Context,
    name: Annotated[
        str | None, typer.Argument(metavar="[TOOL]", help="By default, every tool.")
    ] = None,
    since: options.Since = None,
    until: Before = None,
    user: options.User = None,
    limit: Annotated[int, typer.Option(min=1)] = 50,
    cursor: options.Cursor = None,
    as_json: AsJson = False,
) -> None:
    """List tool calls across sessions, newest first, and how each ended."""
    ledger = open_ledger(context)
    ledger = ledger if user is None else ledger.for_user(user)
    page = ledger.tool_calls(name=name, since=since, until=until, limit=limit, cursor=cursor)
    if as_json:
        out.print_json(page)
    elif page:
        rows = ((c.session_id, c.version, out.when(c.time), c.state, c.name) for c in page)
        out.print_table(["SESSION", "VERSION", "TIME", "STATE", "TOOL"], rows)
    else:
        out.note("No tool calls.")
    out.note_more(page)
