"""The options that every command takes, and the message and exit status that an error gets."""

import io
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from turnledger import LedgerError, SessionHeld, SessionQuarantined
from turnledger.cli import features
from turnledger.cli.hook_replies import never_blocking
from turnledger.cli.options import PER_USER, Target
from turnledger.cli.output import note

_PANELS = {
    "Get started": {
        "demo": "demo.tour:demo",
        "chat": "chat.command:chat",
        "import": "transfer:import_files",
    },
    "Find and read": {
        "list": "read:list_sessions",
        "search": "read:search",
        "show": "read:show",
        "status": "read:status",
        "export": "transfer:export",
        "serve": "serve:serve",
        "work": "work:app",
    },
    "Change a session": {
        "new": "write:new",
        "append": "write:append",
        "resolve": "write:resolve",
        "decide": "write:decide",
        "compact": "write:compact",
        "fork": "write:fork",
        "archive": "write:archive",
    },
    "Keep what matters": {
        "remember": "memory:remember",
        "knowledge": "memory:knowledge",
        "brief": "memory:brief",
        "handoff": "memory:handoff",
        "end": "memory:end",
        "notes": "memory:notes",
    },
    "Audit": {
        "events": "audit:events",
        "calls": "audit:calls",
        "usage": "usage:usage",
        "tool-calls": "usage:tool_calls",
        "diff": "audit:diff",
        "rerun": "rerun:rerun_call",
        "verify": "audit:verify",
        "recover": "store:recover",
    },
    "Erase and preserve": {
        "erase": "erase:erase",
        "erasures": "erasures:erasures",
        "preserve": "preserve:preserve",
        "preservations": "preserve:preservations",
        "release": "preserve:release",
    },
    "Look after a store": {
        "copy": "store:copy",
        "health": "store:health",
        "project": "store:project",
        "migrate": "store:migrate",
        "rebuild": "store:rebuild",
        "keys": "keys:app",
    },
    "Connect an agent": {"mcp": "serve:mcp", "hook": "claude_code:app"},
}
_PANEL_OF = {name: panel for panel, commands in _PANELS.items() for name in commands}


class _Commands(Mapping[str, Any]):
    def __iter__(self) -> Iterator[str]:
        return iter(_PANEL_OF)

    def __len__(self) -> int:
        return len(_PANEL_OF)

    def __getitem__(self, name: str) -> Any:
        panel = _PANEL_OF[name]
        module, attribute = _PANELS[panel][name].split(":")
        found, holder = getattr(import_module(f"{__package__}.{module}"), attribute), typer.Typer()
        if isinstance(found, typer.Typer):
            holder.add_typer(found, name=name, rich_help_panel=panel)
        else:
            holder.command(name, rich_help_panel=panel)(found)
        return typer.main.get_group(holder).commands[name]


class LazyGroup(TyperGroup):
    def __init__(self, **options: Any) -> None:
        options["commands"] = _Commands()
        super().__init__(**options)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:  # Typer does not export its parser's NoSuchOption.
            name = getattr(error, "option_name", None)
            if any(name in option.opts for option in self.params):
                ctx.fail(f"Put {name} before the command, {ctx.invoked_subcommand}.")
            raise


app = typer.Typer(
    cls=LazyGroup,
    help="An event-sourced ledger of AI agent sessions.",
    epilog="Exit status: 0 done, 1 failed, 2 usage, 3 held, 4 damaged.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"turnledger {version('turnledger')}")
        raise typer.Exit


@app.callback()
def choose_store(
    context: typer.Context,
    store: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="TURNLEDGER_STORE",
            help=f"Where the log is, or {PER_USER}. By default, in ./.turnledger.",
        ),
    ] = None,
    tenant: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            envvar="TURNLEDGER_TENANT",
            help="Whose sessions. The tenant default, if left out.",
        ),
    ] = None,
    views: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="TURNLEDGER_VIEWS", help="If not beside the log."),
    ] = None,
    keyring: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="TURNLEDGER_KEYRING",
            help="An encrypted store's keys. Also set TURNLEDGER_MASTER_KEY.",
        ),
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
    feature: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODULE:NAME",
            envvar=features.VARIABLE,
            help="A feature or a projection of your own. May be repeated.",
        ),
    ] = None,
    feature_dir: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            envvar="TURNLEDGER_FEATURE_DIR",
            help="Where its module is, if not installed. By default, here.",
        ),
    ] = None,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it.")
    ] = False,
) -> None:
    names = features.names_from(feature or ())
    context.obj = Target(
        store, tenant, views, actor, embedder, search_tool_output, names, feature_dir, keyring
    )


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


def run() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logger, warnings = logging.getLogger("turnledger"), _Warnings()
    logger.addHandler(warnings)
    try:
        try:
            with never_blocking(app):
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
