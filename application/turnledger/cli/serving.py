"""The serve command."""

import os
from contextlib import suppress
from typing import Annotated

import typer

from turnledger import InvalidArgument, create_viewer
from turnledger.cli import options
from turnledger.cli import output as out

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
    from turnledger.web import access, server

    token = os.environ.get(_TOKEN) or None
    if token is None and not access.is_loopback(host):
        raise InvalidArgument(
            f"Other machines can reach {host or 'every address'}, so the viewer needs a token. "
            f"Set {_TOKEN} to a secret of {access.SHORTEST_TOKEN} characters or more."
        )
    ledger = options.open_ledger(context)
    viewer = create_viewer(ledger, token=token)
    with server.listen(host, port) as listener, suppress(KeyboardInterrupt):
        out.note(f"Showing tenant {ledger.tenant} at {server.url_of(listener)}  (Ctrl+C stops it)")
        server.Server(viewer).run([listener])
