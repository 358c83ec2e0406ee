"""Commands that bring files in, and write them out."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from turnledger import Imported, InvalidArgument, Ledger, SessionQuarantined
from turnledger.cli import options
from turnledger.cli import output as out
from turnledger.cli.options import whole_id
from turnledger.text.escape import one_line
from turnledger_infrastructure.importers.sqlite_session import holds_sessions
from turnledger_infrastructure.private_files import replacing
from turnledger_infrastructure.record.signatures import public_pem

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj")
_DATABASES = (".db", ".sqlite", ".sqlite3")
_SESSION_FILE = "????????-????-????-????-????????????.jsonl"
# What coding agents keep beside their transcripts.
_NO_TRANSCRIPTS = (
    "agent-*.meta.json",
    "sessions-index.json",
    "session_index.jsonl",
    "tool-results/*",
)


def import_files(
    context: typer.Context,
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Files or folders.", readable=False)
    ],
    user: options.User = None,
    public_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take only exports that are signed by it.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Import Claude Code, Codex, Chat or Anthropic history, event lines or an export, once."""
    # A folder may hold the store, and looking into that once it is open would drop SQLite's locks.
    files = [file for path in paths for file in _files(path)]
    key = None if public_key is None else public_pem(public_key)
    ledger = options.open_ledger(context, create=any(path.exists() for path in paths))
    sessions: list[Imported] = []
    failed: list[dict[str, str]] = []
    with_subagents: set[Path] = set()
    for file in _tracked(files):
        if file.match("agent-*.jsonl") and not with_subagents.isdisjoint(file.parents):
            continue
        try:
            found = _import(ledger, file, user, key)
        except (InvalidArgument, SessionQuarantined) as error:
            failed.append({"path": str(file), "error": str(error)})
            out.note(one_line(str(error)))
            continue
        sessions += found
        if found and found[0].format == "claude-code":
            with_subagents.add(file.parent / file.stem / "subagents")
    if as_json:
        out.print_json({"sessions": sessions, "failed": failed})
    elif sessions:
        rows = [(s.id, s.format, s.messages, "new" if s.new else "already there") for s in sessions]
        out.print_table(["ID", "FORMAT", "MESSAGES", "OUTCOME"], rows)
    if failed:
        raise typer.Exit(1)


def _import(ledger: Ledger, file: Path, user: str | None, key: bytes | None) -> list[Imported]:
    if file.is_dir():
        raise InvalidArgument(f"{file}: The folder holds no {', '.join(_SUFFIXES)} file.")
    found = ledger.import_file(file, user=user, public_key=key)
    if not found:
        out.note(one_line(f"Warning: {file} holds no messages, and was skipped."))
    for session in found:
        for warning in session.warnings:
            out.note(one_line(f"Warning: {file}, {session.id}: {warning}"))
    return found


def _files(path: Path) -> list[Path]:
    """A folder with nothing to import stands for itself, so that it is reported."""
    found = filter(_is_transcript, path.rglob("*")) if path.is_dir() else []
    # A session's file comes before the folder of the same name, which has its sub-agents.
    return sorted(found, key=lambda file: (*file.parent.parts, file.stem, "", file.name)) or [path]


def _is_transcript(file: Path) -> bool:
    """A compressed rollout counts, so that it is reported and not passed over."""
    if file.suffix.lower() in _DATABASES:
        return holds_sessions(file)
    named = file.suffix.lower() in _SUFFIXES or file.name.endswith(".jsonl.zst")
    is_unused_session = file.match(_SESSION_FILE) and not _size(file)
    is_other = is_unused_session or any(map(file.match, _NO_TRANSCRIPTS))
    return named and not is_other and file.is_file()


def _tracked(files: list[Path]) -> Iterator[Path]:
    sizes = list(map(_size, files))
    done, total = 0, sum(sizes)
    with out.progress("Importing", in_bytes=True) as report:
        for file, size in zip(files, sizes, strict=True):
            report(done, total)
            yield file
            done += size


def _size(file: Path) -> int:
    with suppress(OSError):
        return file.stat().st_size
    return 0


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
    sign: Annotated[
        str | None, typer.Option(metavar="FILE", help="An Ed25519 key to sign the record with.")
    ] = None,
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
    """Write a session's history as Markdown or HTML, or a session, work or user as a record.

    With --user, --json writes their data in a form that they can read.
    """
    readable = user is not None and as_json
    record = record or sign is not None
    record = record or (id is None and not readable) or bool(output and output.suffix == ".jsonl")
    html = html or bool(output and output.suffix == ".html" and not (record or as_json))
    if [id, user, work].count(None) != 2 or record + html + as_json > 1:
        raise typer.BadParameter(
            "give an ID, --user or --work, and at most one of --record (or --sign), --html "
            "and --json"
        )
    ledger = options.open_ledger(context, id=id)
    id = id and whole_id(ledger, id)
    if user is not None and not ledger.sessions(user=user, limit=1):
        out.note("Warning: That user has no sessions.")
    if record or id is None:
        chunks: Iterable[bytes] = ledger.export(
            session_id=id, user=user, work=work, readable=readable, sign=sign
        )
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
    write_file(chunks, output, force)


def write_file(chunks: Iterable[bytes], output: Path, force: bool) -> None:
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
