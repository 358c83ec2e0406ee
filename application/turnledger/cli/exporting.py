"""The export command."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from turnledger import InvalidArgument
from turnledger.cli import options
from turnledger.cli import output as out


def export(
    context: typer.Context,
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Or give --user.")] = None,
    record: Annotated[
        bool, typer.Option("--record", help="Events with their hashes, which `import` restores.")
    ] = False,
    user: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The record of all that erasing them removes."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="A new file. .jsonl implies --record."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Write a session's history as Markdown, or a session or a user as a record."""
    record = record or user is not None or bool(output and output.suffix == ".jsonl")
    if (id is None) == (user is None) or (record and as_json):
        raise typer.BadParameter("give an ID or --user, and at most one of --record and --json")
    ledger = options.open_ledger(context)
    id = id and options.full_id(ledger, id)
    if record or id is None:
        chunks: Iterable[bytes] = ledger.export(session_id=id, user=user)
    elif as_json:
        chunks = [out.to_json(list(map(out.entry_json, ledger.transcript(id)))).encode() + b"\n"]
    else:
        chunks = [ledger.markdown(id).encode()]
    if output is None:
        if record and sys.stdout.isatty():
            raise InvalidArgument("A record is exact bytes, not for a terminal. Add -o FILE.")
        sys.stdout.buffer.writelines(chunks)
        return
    try:
        with output.open("wb" if force else "xb") as file:
            file.writelines(chunks)
    except FileExistsError:
        raise InvalidArgument(f"{output} exists. Name another file, or add --force.") from None
