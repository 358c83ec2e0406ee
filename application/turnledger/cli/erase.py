"""The erase command."""

import re
import sys
from datetime import timedelta
from typing import Annotated, Any

import typer

from turnledger import (
    AggregateNotFound,
    Erasure,
    InvalidArgument,
    Ledger,
    Preserved,
    ProjectionFailed,
    SessionNotFound,
    SessionQuarantined,
    StoreError,
)
from turnledger.cli import options
from turnledger.cli import output as out
from turnledger.cli.options import mistaken_tenant, was_erased, whole_id
from turnledger.text.describe import describe_erased
from turnledger.text.escape import counted, one_line


def erase(
    context: typer.Context,
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A session's whole id.")] = None,
    versions: Annotated[
        list[int] | None,
        typer.Option("--version", min=1, help="Only this message. May be repeated."),
    ] = None,
    user: options.User = None,
    work: options.WorkName = None,
    before: Annotated[
        str | None, typer.Option(metavar="TIME", help="All that was recorded before then.")
    ] = None,
    idle_for: Annotated[
        str | None,
        typer.Option(metavar="SPAN", help="Sessions and works idle that long: 90d, 12h or 30m."),
    ] = None,
    whole_tenant: Annotated[
        bool, typer.Option("--whole-tenant", help="All of the tenant that --tenant names.")
    ] = False,
    reason: Annotated[str, typer.Option(help="Kept for good, so give no personal data.")] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Remove messages, a session, a work, a user, a tenant or what is old, for good."""
    given = {"session_id": id, "versions": versions or None, "user": user, "before": before}
    if whole_tenant and context.obj.named_tenant is None:
        raise typer.BadParameter("name it: turnledger --tenant NAME erase --whole-tenant")
    given |= {"work": work, "tenant": context.obj.tenant if whole_tenant else None}
    selectors: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if idle_for is not None:
        selectors["idle_for"] = _span(idle_for)
    if not selectors:
        raise typer.BadParameter("say what to erase: an ID, --work, --user, --before or --idle-for")
    ledger = options.open_ledger(context, check_tenant=False)
    # A tenant that has lost its heads looks empty, and still has text to erase.
    if (mistake := mistaken_tenant(ledger)) and not _finds_anything(ledger, selectors):
        raise InvalidArgument(f"Nothing was erased. {mistake}")
    if user is not None and context.obj.named_tenant is None:
        _require_here(ledger, user, selectors)
    if id is not None and was_erased(ledger, id):
        out.note(one_line(f"Session {id} was erased already."))
    elif id is not None:
        whole_id(ledger, id)
    if not (dry_run or yes):
        confirm(ledger.erase(**selectors, dry_run=True))
    with out.progress("Erasing") as report:
        receipt = ledger.erase(**selectors, reason=reason, dry_run=dry_run, progress=report)
    if as_json:
        out.print_json(receipt)
    else:
        for line in describe(receipt, "Would erase" if dry_run else "Erased"):
            out.say(line)
    if not (receipt.parts or receipt.preserved or receipt.in_use) and id is None and work is None:
        _note_other_tenants(ledger)
    if receipt.unreadable:
        out.note(
            f"Damage hid the user, or a chosen version, of: "
            f"{one_line(', '.join(receipt.unreadable))}. Erase them whole, by id."
        )
        raise typer.Exit(4)


def _span(text: str) -> timedelta:
    """A bare number is refused: 90 meant as days, and read as seconds, would take everything."""
    if not (found := re.fullmatch("([0-9]{1,5})([dhm])", text)):
        raise typer.BadParameter("--idle-for takes days, hours or minutes, as in 90d, 12h or 30m")
    return timedelta(minutes=int(found[1]) * {"d": 1440, "h": 60, "m": 1}[found[2]])


def _finds_anything(ledger: Ledger, selectors: dict[str, Any]) -> bool:
    try:
        plan = ledger.erase(**selectors, dry_run=True)
    except (SessionNotFound, AggregateNotFound):
        return False
    except Preserved:
        return True
    return bool(plan.parts or plan.unreadable or plan.preserved or plan.in_use)


def _require_here(ledger: Ledger, user: str, selectors: dict[str, Any]) -> None:
    """A user who is nowhere is no mistake: it is what a repeated erasure finds."""
    others = [tenant for tenant in ledger.tenants() if tenant != ledger.tenant]
    if not others or _finds_anything(ledger, selectors) or _has(ledger, user):
        return
    if homes := [tenant for tenant in others if _has(ledger.for_tenant(tenant), user)]:
        raise InvalidArgument(
            one_line(
                f"Nothing was erased. Tenant {ledger.tenant} has no user {user}, but these "
                f"tenants do: {out.listed(homes)}. Choose one with --tenant."
            )
        )


def _has(ledger: Ledger, user: str) -> bool:
    """An erasure's plan would walk the whole log for each tenant, so it is the last resort."""
    try:
        return bool(ledger.sessions(user=user, limit=1) or ledger.works(user=user))
    except (ProjectionFailed, SessionQuarantined, StoreError):
        return _finds_anything(ledger, {"user": user})


def _note_other_tenants(ledger: Ledger) -> None:
    if others := [tenant for tenant in ledger.tenants() if tenant != ledger.tenant]:
        out.note(
            f"Nothing matched in tenant {one_line(ledger.tenant)}. "
            f"These tenants were not searched: {out.listed(others)}."
        )


def confirm(plan: Erasure) -> None:
    if not plan.parts:
        return
    for line in describe(plan, "This will erase"):
        out.note(line)
    print("It cannot be undone. Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if answer.strip().lower() not in ("y", "yes"):
        raise InvalidArgument(
            ("" if answer else "\n") + "Nothing was erased. To skip the question, add --yes."
        )


def describe(receipt: Erasure, verb: str) -> list[str]:
    lines = [one_line(describe_erased(part)) for part in receipt.parts]
    lines += (one_line(f"Kept, as it is preserved: {id}") for id in receipt.preserved)
    lines += (one_line(f"Kept, as it is in use: {id}") for id in receipt.in_use)
    return [*lines, f"{verb} {counted(receipt.events, 'event')}."]
