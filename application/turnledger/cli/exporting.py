"""The export command."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from turnledger import InvalidArgument
from turnledger.cli import options
from turnledger.cli import output as out
from turnledger.cli.ids import whole_id
from turnledger_infrastructure.private_files import replacing


def export(
    context: typer.Context,
    id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A whole id. Or --user or --work.")
    ] = None,
    record: Annotated[
        bool, typer.Option("--record", help="Events with their hashes, which `import` restores.")
    ] = False,
    html: Annotated[
        bool, typer.Option("--html", help="One self-contained page. It needs the web extra.")
    ] = False,
    user: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The record of all that erasing them removes."),
    ] = None,
    work: options.WorkName = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A new file. .jsonl implies --record, .html --html.",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Write a session's history as Markdown or HTML, or a session, work or user as a record."""
    record = record or id is None or bool(output and output.suffix == ".jsonl")
    html = html or bool(output and output.suffix == ".html" and not (record or as_json))
    if [id, user, work].count(None) != 2 or record + html + as_json > 1:
        raise typer.BadParameter(
            "give an ID, --user or --work, and at most one of --record, --html and --json"
        )
    ledger = options.open_ledger(context, id=id)
    id = id and whole_id(ledger, id)
    if user is not None and not ledger.sessions(user=user, limit=1):
        out.note("Warning: That user has no sessions.")
    if record or id is None:
        chunks: Iterable[bytes] = ledger.export(session_id=id, user=user, work=work)
    elif html:
        chunks = [ledger.html(id).encode()]
    elif as_json:
        chunks = [out.to_json(list(map(out.entry_json, ledger.transcript(id)))).encode() + b"\n"]
    else:
        chunks = [ledger.markdown(id).encode()]
    if output is None:
        if record and sys.stdout.isatty():
            raise InvalidArgument("A record is exact bytes, not for a terminal. Add -o FILE.")
        sys.stdout.buffer.writelines(chunks)
        return
    _write(chunks, output, force)


def _write(chunks: Iterable[bytes], output: Path, force: bool) -> None:
    """The file appears whole or not at all."""
    if output.exists() and not force:
        raise InvalidArgument(f"{output} exists. Name another file, or add --force.")
    try:
        if output.exists() and (not output.is_file() or _is_database(output)):
            raise InvalidArgument(
                f"{output} is a database, a folder or a device. Name a plain file."
            )
        with replacing(output) as file:
            file.writelines(chunks)
    except OSError as error:
        raise InvalidArgument(f"{output} cannot be written: {error.strerror}.") from None


def _is_database(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"
