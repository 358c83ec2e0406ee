"""The mcp command."""

from pathlib import Path
from typing import Annotated

import typer

from turnledger.cli import options


def mcp(
    context: typer.Context,
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose data. By default, what has no owner.")
    ] = None,
    project: Annotated[
        Path,
        typer.Option(
            metavar="DIR", envvar="CLAUDE_PROJECT_DIR", help="Whose briefings and notes these are."
        ),
    ] = Path(),
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Leave out the tools that write.")
    ] = False,
) -> None:
    """Serve memory, sessions and work to an MCP client over stdio."""
    # --help loads every command, and must work without the extra.
    from turnledger.mcp_server.server import build_server

    context.obj = context.obj.for_agent()
    ledger = options.open_ledger(context, create=not read_only, user=user, actor="mcp")
    build_server(ledger, user=user, project=str(project.resolve()), read_only=read_only).run()
