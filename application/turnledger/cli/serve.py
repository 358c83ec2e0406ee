"""Commands that serve a store: to a browser, or to an MCP client."""

import os
from contextlib import suppress
from pathlib import Path
from secrets import token_urlsafe
from typing import Annotated

import typer

from turnledger import InvalidArgument, create_viewer
from turnledger.cli import options
from turnledger.cli import output as out
from turnledger.text.escape import one_line

# Not an option, because arguments show in `ps` and in a shell's history.
_TOKEN = "TURNLEDGER_VIEWER_TOKEN"


def serve(
    context: typer.Context,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help=f"Any but loopback needs {_TOKEN} to be set.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8470,
) -> None:
    """Show this tenant's sessions in a browser, read-only. It needs the web extra."""
    from turnledger.web import access, app

    configured = os.environ.get(_TOKEN)
    if not configured and not access.is_loopback(host):
        raise InvalidArgument(
            f"Other machines can reach {host or 'every address'}, so choose the token yourself. "
            f"Set {_TOKEN} to a secret of {access.SHORTEST_TOKEN} characters or more."
        )
    ledger, token = options.open_ledger(context), configured or token_urlsafe()
    viewer = create_viewer(ledger, token=token)
    with app.listen(host, port) as listener, suppress(KeyboardInterrupt):
        # A configured token outlives this run, so it is kept out of whatever logs the output.
        address = app.url_of(listener) + ("" if configured else f"?token={token}")
        out.note(f"Showing tenant {one_line(ledger.tenant)} at {address}  (Ctrl+C stops it)")
        app.Server(viewer).run([listener])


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
