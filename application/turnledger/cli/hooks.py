"""The hook command. Whatever goes wrong, Claude Code gets a warning, in time, and carries on."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread
from typing import Annotated

import typer

from turnledger import InvalidArgument, LedgerError
from turnledger.cli import hook_events, hook_settings, options
from turnledger.cli.hook_replies import Reply, send, warn

app = typer.Typer()
app.command("config")(hook_settings.config)


@app.callback(invoke_without_command=True)
def hook(
    context: typer.Context,
    user: options.User = None,
    budget: hook_settings.Budget = hook_events.BUDGET,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, max=3600, help="When to give up.")
    ] = 20,
) -> None:
    """Save and brief Claude Code sessions. It reads a hook's JSON from standard input."""
    if context.invoked_subcommand:
        return

    def respond() -> Reply:
        if sys.stdin.isatty():
            raise InvalidArgument("Claude Code runs it. To set that up:  turnledger hook config")
        return hook_events.respond(sys.stdin.buffer.read(), context.obj, user, budget)

    outcome = _in_background(respond)
    try:
        if not wait([outcome], timeout).done:
            raise TimeoutError(f"It gave up after {timeout:g} s. Its next run will catch up.")
        send(outcome.result())
    except (LedgerError, OSError) as error:
        warn(str(error))
    except Exception as error:
        warn(f"It failed with {type(error).__name__}: {error}")
    if not outcome.done():
        # A normal exit could wait on what the thread holds. A commit is whole or absent anyway.
        os._exit(0)


def _in_background(work: Callable[[], Reply]) -> Future[Reply]:
    """Nothing interrupts a wait for a lock or for input, so another thread keeps the time."""
    outcome: Future[Reply] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    return outcome
