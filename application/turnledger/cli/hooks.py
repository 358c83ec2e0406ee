"""The hook command. Whatever goes wrong, Claude Code gets a warning, in time, and carries on."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from threading import Thread
from typing import Annotated

import typer

from turnledger import InvalidArgument, LedgerError
from turnledger.cli import hook_events, hook_settings, options
from turnledger.cli.hook_events import Reply
from turnledger.cli.output import note
from turnledger.printable import one_line

_BLOCKS_THE_HOST = 2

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
        _send(outcome.result())
    except (LedgerError, OSError) as error:
        _warn(str(error))
    except Exception as error:
        _warn(f"It failed with {type(error).__name__}: {error}")
    if not outcome.done():
        # A normal exit could wait on what the thread holds. A commit is whole or absent anyway.
        os._exit(0)


@contextmanager
def never_blocking(root: typer.Typer) -> Iterator[None]:
    """Wrong usage exits with 2, at which Claude Code would refuse to compact."""
    try:
        yield
    except SystemExit as exit:
        if exit.code != _BLOCKS_THE_HOST or not _is_meant(root, sys.argv[1:]):
            raise
        if "config" in sys.argv[sys.argv.index("hook") :]:
            sys.exit(1)
        _warn("Its command line is wrong. Replace it with one from `turnledger hook config`.")
        sys.exit(0)


def _is_meant(root: typer.Typer, words: list[str]) -> bool:
    """The words did not parse. `--store $UNSET hook` even takes the command for a value."""
    group = typer.main.get_group(root)
    valued = {name for p in group.params if not getattr(p, "is_flag", False) for name in p.opts}
    free = (word for before, word in zip(["", *words], words, strict=False) if before not in valued)
    return "hook" in words and next((w for w in free if w in group.commands), "hook") == "hook"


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


def _warn(cause: str) -> None:
    """After exit status 0, the host shows the user `systemMessage` and only logs stderr."""
    warning = f"Turnledger's hook did not finish. {one_line(cause, 1000)}"
    note(f"Warning: {warning}")
    _send({"systemMessage": warning})


def _send(reply: Reply) -> None:
    if reply:
        sys.stdout.buffer.write(hook_events.written(reply).encode())
        sys.stdout.buffer.flush()
