"""The hook command. Whatever goes wrong, Claude Code gets a warning, in time, and carries on."""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from math import isnan
from pathlib import Path
from threading import Thread
from typing import Annotated

import msgspec
import typer

from turnledger import InvalidArgument, Ledger, LedgerError, StoreNotFound, estimate_tokens
from turnledger.cli import options
from turnledger.cli import output as out
from turnledger.cli.hook_replies import Reply, send, warn, written
from turnledger.cli.options import DEFAULT_STORE, PER_USER, Target, warn_of_mistaken_tenant
from turnledger.cli.output import note
from turnledger.extend import absolute_url, checked_id
from turnledger.text.escape import one_line

BUDGET = 2000

_ACTOR = "claude-code"
_CAP = 10_000


class _Event(msgspec.Struct):
    """The host sends more fields, and adds to them from one release to the next."""

    hook_event_name: str
    session_id: str | None = None
    transcript_path: str | None = None
    cwd: str | None = None
    source: str | None = None


def respond(given: bytes, target: Target, user: str | None, budget: int) -> Reply:
    try:
        # Unlike msgspec, json takes the lone surrogate that JavaScript leaves when it cuts a text.
        event = msgspec.convert(json.loads(given), _Event)
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidArgument(f"Standard input is not a hook's JSON: {error}.") from None
    # No hook searches, and an embedder is slow to load.
    target = replace(target.for_agent(), embedder=None)
    if event.hook_event_name == "SessionStart":
        try:
            with target.open(create=False) as ledger:
                warn_of_mistaken_tenant(ledger, user=user)
                return _brief(target.scoped(ledger, user=user, actor=_ACTOR), user, event, budget)
        except StoreNotFound as error:
            # That is how every first session starts, so it is only logged.
            note(f"Warning: There is no briefing. {error}")
    elif event.hook_event_name in ("PreCompact", "SessionEnd"):
        _save(event, target, user)
    return {}


def _save(event: _Event, target: Target, user: str | None) -> None:
    """It never archives, because Claude Code can resume any session."""
    if not event.transcript_path:
        raise InvalidArgument(f"The {event.hook_event_name} event names no transcript_path.")
    path = Path(event.transcript_path).expanduser()
    if not (path.exists() and path.stat().st_size):
        # That is how a session ends in which nothing was said, so it is only logged.
        note(one_line(f"Warning: Nothing was saved, as there is no transcript at {path}."))
        return
    with target.open(create=True) as opened:
        warn_of_mistaken_tenant(opened, user=user)
        ledger = target.scoped(opened, user=user, actor=_ACTOR)
        for imported in ledger.import_file(path):
            for warning in imported.warnings:
                note(one_line(f"Warning: {imported.id}: {warning}"))
            if ledger.exists(imported.id):  # One that was erased stays erased.
                ledger.session(imported.id).bridge()


def _brief(ledger: Ledger, user: str | None, event: _Event, budget: int) -> Reply:
    project, own = event.cwd or str(Path.cwd()), None
    id = event.session_id
    saved = ledger.info(id) if id and ledger.exists(id) else None
    if saved and saved.user == user:
        # The event's cwd follows the agent from folder to folder.
        project = saved.labels.get("cwd", project)
        own = saved.id if event.source == "compact" else None
    while text := ledger.briefing(labels={"cwd": project}, session_id=own, budget=budget):
        reply: Reply = {
            "hookSpecificOutput": {"hookEventName": "SessionStart", "additionalContext": text}
        }
        # The host counts in UTF-16, as JavaScript does, so an emoji is two characters.
        length = len(written(reply).encode("utf-16-le")) // 2
        if length <= _CAP:
            return reply
        # A smaller budget drops what matters least, where a cut would drop the last heading.
        budget = int(min(budget, estimate_tokens(text)) * _CAP / length * 0.95)
    return {}


# Seconds until the hook gives up. A person is waiting at the start and at the end.
_PATIENCE = {"SessionStart": 10, "PreCompact": 50, "SessionEnd": 25}
_TO_START_PYTHON = 10

Budget = Annotated[
    int, typer.Option(metavar="TOKENS", min=20, help="A briefing's size, if the host allows it.")
]


def config(context: typer.Context, user: options.User = None, budget: Budget = BUDGET) -> None:
    """Print the hooks to paste into Claude Code's settings. It changes no file."""
    target: options.Target = context.obj
    is_default = target.named_store is None
    target = replace(target, named_store=PER_USER) if is_default else target
    assert context.parent is not None
    if user is None:  # It may stand on either side of `config`.
        user = context.parent.params["user"]
    budget = context.parent.params["budget"] if budget == BUDGET else budget
    if target.store.startswith("memory:"):
        raise InvalidArgument("A memory:// store is lost when the hook ends. Give --store a file.")
    chosen = {
        "--store": absolute_url(target.store),
        "--tenant": checked_id(target.tenant, "tenant"),
        "--views": target.views and absolute_url(target.views),
        "--keyring": target.keyring_url and absolute_url(target.keyring_url),
        "--actor": target.actor,
    }
    target.features()  # A bad name is refused now, and not in each of the host's sessions.
    # Without -P, a module in the project's folder would be imported in place of ours.
    command = [sys.executable, "-P", "-m", "turnledger", *_words(chosen)]
    command += [*target.feature_options(), "hook"]
    command += [] if user is None else ["--user", checked_id(user, "user")]
    command += [] if budget == BUDGET else ["--budget", str(budget)]
    hooks = {event: [{"hooks": [_hook(command, wait)]}] for event, wait in _PATIENCE.items()}
    out.print_json({"hooks": hooks})
    out.note("Merge this into ~/.claude/settings.json, or a project's .claude/settings.local.json.")
    out.note("It needs Claude Code 2.1.139 or later.")
    if is_default:
        _note_per_user_store(target)
    if target.keyring_url:
        out.note(f"Start Claude Code with {options.MASTER_KEY} set. The settings do not hold it.")
    if re.search(
        r"://[^/@]*:[^/@]*@|[?&]password=", f"{target.store} {target.views} {target.keyring_url}"
    ):
        out.note("Warning: The settings hold a password. Keep them out of version control.")


def _note_per_user_store(target: options.Target) -> None:
    chosen = {"--store": PER_USER, "--tenant": target.named_tenant}
    out.note(f"Sessions will be saved in {target.store}. To read them:")
    out.note(f"  {shlex.join(['turnledger', *_words(chosen), 'list'])}")
    if options.exists(DEFAULT_STORE):
        out.note("This folder has a store too. To bring its sessions along:")
        out.note(f"  turnledger copy {DEFAULT_STORE} {PER_USER}")


def _words(chosen: dict[str, str | None]) -> list[str]:
    return [word for name, value in chosen.items() if value for word in (name, value)]


def _hook(command: list[str], wait: int) -> dict[str, object]:
    """Given `args`, the host starts the program with no shell, so no path needs quoting."""
    program, *args = *command, "--timeout", str(wait)
    return {"type": "command", "command": program, "args": args, "timeout": wait + _TO_START_PYTHON}


app = typer.Typer()
app.command("config")(config)


@app.callback(invoke_without_command=True)
def hook(
    context: typer.Context,
    user: options.User = None,
    budget: Budget = BUDGET,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, max=3600, help="When to give up.")
    ] = 20,
) -> None:
    """Save and brief Claude Code sessions. It reads a hook's JSON from standard input."""
    if context.invoked_subcommand:
        return
    if isnan(timeout):
        raise typer.BadParameter("it must be a number of seconds.", param_hint="--timeout")

    def answer() -> Reply:
        if sys.stdin.isatty():
            raise InvalidArgument("Claude Code runs it. To set that up:  turnledger hook config")
        return respond(sys.stdin.buffer.read(), context.obj, user, budget)

    outcome = _in_background(answer)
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
