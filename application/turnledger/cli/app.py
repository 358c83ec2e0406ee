"""Registers the commands, and turns errors into one message and an exit status."""

import io
import logging
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from turnledger import LedgerError, SessionHeld, SessionQuarantined
from turnledger.cli import (
    auditing,
    browsing,
    changing,
    chat,
    demo,
    erasing,
    exporting,
    hooks,
    importing,
    migrating,
    operating,
    remembering,
    serving,
    serving_mcp,
    work,
)
from turnledger.cli.options import DEFAULT_STORE, Target
from turnledger.cli.output import note

app = typer.Typer(
    help="An event-sourced ledger of AI agent sessions.",
    epilog="Exit status: 0 done, 1 failed, 2 usage, 3 held, 4 damaged.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_PANELS: dict[str, dict[str, Callable[..., None]]] = {
    "Get started": {"demo": demo.demo, "chat": chat.chat, "import": importing.import_files},
    "Find and read": {
        "list": browsing.list_sessions,
        "search": browsing.search,
        "show": browsing.show,
        "status": browsing.status,
        "export": exporting.export,
        "serve": serving.serve,
    },
    "Change a session": {
        "new": changing.new,
        "append": changing.append,
        "resolve": changing.resolve,
        "compact": changing.compact,
        "fork": changing.fork,
        "archive": changing.archive,
    },
    "Keep what matters": {
        "remember": remembering.remember,
        "knowledge": remembering.knowledge,
        "brief": remembering.brief,
        "handoff": remembering.handoff,
        "end": remembering.end,
        "notes": remembering.notes,
    },
    "Audit": {
        "events": auditing.events,
        "calls": auditing.calls,
        "diff": auditing.diff,
        "verify": auditing.verify,
        "recover": operating.recover,
    },
    "Look after a store": {
        "erase": erasing.erase,
        "copy": operating.copy,
        "health": operating.health,
        "project": operating.project,
        "migrate": migrating.migrate,
        "rebuild": auditing.rebuild,
    },
}
for panel, commands in _PANELS.items():
    for name, command in commands.items():
        app.command(name, rich_help_panel=panel)(command)
app.add_typer(work.app, name="work", rich_help_panel="Find and read")
app.command("mcp", rich_help_panel="Connect an agent")(serving_mcp.mcp)
app.add_typer(hooks.app, name="hook", rich_help_panel="Connect an agent")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"turnledger {version('turnledger')}")
        raise typer.Exit


@app.callback()
def choose_store(
    context: typer.Context,
    store: Annotated[
        str, typer.Option(metavar="URL", envvar="TURNLEDGER_STORE", help="Where the log is.")
    ] = DEFAULT_STORE,
    tenant: Annotated[
        str, typer.Option(metavar="NAME", envvar="TURNLEDGER_TENANT", help="Whose sessions.")
    ] = "default",
    views: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="TURNLEDGER_VIEWS", help="If not beside the log."),
    ] = None,
    actor: Annotated[
        str | None,
        typer.Option(metavar="NAME", envvar="TURNLEDGER_ACTOR", help="Who new events will name."),
    ] = None,
    embedder: Annotated[
        str | None,
        typer.Option(
            metavar="minilm|FOLDER", envvar="TURNLEDGER_EMBEDDER", help="Search by meaning too."
        ),
    ] = None,
    search_tool_output: Annotated[
        bool,
        typer.Option(
            "--search-tool-output", envvar="TURNLEDGER_SEARCH_TOOL_OUTPUT", help="Index it too."
        ),
    ] = False,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it.")
    ] = False,
) -> None:
    context.obj = Target(store, tenant, views, actor, embedder, search_tool_output)


class _Warnings(logging.Handler):
    """Shows each warning that is meant for people once. An error speaks for itself."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        detail = getattr(record, "detail", None)
        if detail and detail not in self._shown:
            self._shown.add(detail)
            note(f"Warning: {detail}")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logger, warnings = logging.getLogger("turnledger"), _Warnings()
    logger.addHandler(warnings)
    try:
        try:
            with hooks.never_blocking(app):
                app(prog_name="turnledger")
        finally:
            logger.removeHandler(warnings)
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would fail again flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (LedgerError, OSError) as error:
        note(str(error))
        held, damaged = isinstance(error, SessionHeld), isinstance(error, SessionQuarantined)
        sys.exit(3 if held else 4 if damaged else 1)
