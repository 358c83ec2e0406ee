"""The settings that make Claude Code run the hook."""

import re
import shlex
import sys
from dataclasses import replace
from typing import Annotated

import typer

from turnledger import InvalidArgument
from turnledger.cli import default_stores, options
from turnledger.cli import output as out
from turnledger.cli.default_stores import DEFAULT_STORE, PER_USER
from turnledger.cli.hook_events import BUDGET
from turnledger.extend import absolute_url, checked_id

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
        "--actor": target.actor,
    }
    # Without -P, a module in the project's folder would be imported in place of ours.
    command = [sys.executable, "-P", "-m", "turnledger", *_words(chosen), "hook"]
    command += [] if user is None else ["--user", checked_id(user, "user")]
    command += [] if budget == BUDGET else ["--budget", str(budget)]
    hooks = {event: [{"hooks": [_hook(command, wait)]}] for event, wait in _PATIENCE.items()}
    out.print_json({"hooks": hooks})
    out.note("Merge this into ~/.claude/settings.json, or a project's .claude/settings.local.json.")
    if is_default:
        _note_per_user_store(target)
    if re.search(r"://[^/@]*:[^/@]*@|[?&]password=", f"{target.store} {target.views}"):
        out.note("Warning: The settings hold a password. Keep them out of version control.")


def _note_per_user_store(target: options.Target) -> None:
    chosen = {"--store": PER_USER, "--tenant": target.named_tenant}
    out.note(f"Sessions will be saved in {target.store}. To read them:")
    out.note(f"  {shlex.join(['turnledger', *_words(chosen), 'list'])}")
    if default_stores.exists(DEFAULT_STORE):
        out.note("This folder has a store too. To bring its sessions along:")
        out.note(f"  turnledger copy {DEFAULT_STORE} {PER_USER}")


def _words(chosen: dict[str, str | None]) -> list[str]:
    return [word for name, value in chosen.items() if value for word in (name, value)]


def _hook(command: list[str], wait: int) -> dict[str, object]:
    line = shlex.join([*command, "--timeout", str(wait)])
    return {"type": "command", "command": line, "timeout": wait + _TO_START_PYTHON}
