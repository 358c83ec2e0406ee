"""What each of Claude Code's hook events does. It uses the public API and holds no rules."""

import json
from dataclasses import replace
from pathlib import Path

import msgspec

from turnledger import InvalidArgument, Ledger, StoreNotFound, estimate_tokens
from turnledger.cli.hook_replies import Reply, written
from turnledger.cli.options import Target
from turnledger.cli.output import note
from turnledger.cli.tenants import warn_of_mistaken_tenant
from turnledger.printable import one_line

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
