"""The import command."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from turnledger import Imported, InvalidArgument
from turnledger.cli import options
from turnledger.cli import output as out
from turnledger.printable import one_line

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj")


def import_files(
    context: typer.Context,
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Files or folders.", readable=False)
    ],
    user: options.User = None,
    as_json: options.AsJson = False,
) -> None:
    """Import Chat, Anthropic or event-line conversations, or an export, once."""
    ledger = options.open_ledger(context, create=any(path.exists() for path in paths))
    sessions: list[Imported] = []
    failed: list[dict[str, str]] = []
    console = Console(stderr=True)
    files = [file for path in paths for file in _files(path)]
    for file in track(
        files, "Importing", console=console, transient=True, disable=not console.is_terminal
    ):
        try:
            if file.is_dir():
                raise InvalidArgument(f"{file}: The folder holds no {', '.join(_SUFFIXES)} file.")
            found = ledger.import_file(file, user=user)
        except InvalidArgument as error:
            failed.append({"path": str(file), "error": str(error)})
            out.note(one_line(str(error)))
            continue
        sessions += found
        for session in found:
            for warning in session.warnings:
                out.note(one_line(f"Warning: {file}, {session.id}: {warning}"))
    if as_json:
        out.print_json({"sessions": sessions, "failed": failed})
    elif sessions:
        rows = [(s.id, s.format, s.messages, "new" if s.new else "already there") for s in sessions]
        out.print_table(["ID", "FORMAT", "MESSAGES", "OUTCOME"], rows)
    if failed:
        raise typer.Exit(1)


def _files(path: Path) -> Iterator[Path]:
    """A folder with nothing to import stands for itself, so that it is reported."""
    found = sorted(path.rglob("*")) if path.is_dir() else []
    yield from [f for f in found if f.suffix.lower() in _SUFFIXES and f.is_file()] or [path]
