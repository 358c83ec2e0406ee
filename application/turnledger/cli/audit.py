"""Commands that examine the log."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from turnledger import ExportReport, InvalidArgument, ModelCall, Recorded, Report, verify_export
from turnledger.cli import options
from turnledger.cli import output as out
from turnledger.cli.options import AsJson, Id, full_id, mistaken_tenant, open_ledger, replay_at
from turnledger.text.escape import counted, one_line, printable

OptionalId = Annotated[str | None, typer.Argument(metavar="[ID]", help="By default, all sessions.")]


def events(
    context: typer.Context,
    id: OptionalId = None,
    type: Annotated[list[str] | None, typer.Option(help="Such as appended or compacted.")] = None,
    actor: Annotated[str | None, typer.Option(metavar="NAME", help="Who caused them.")] = None,
    since: options.Since = None,
    until: options.Until = None,
    limit: Annotated[int | None, typer.Option(min=1)] = None,
    cursor: options.Cursor = None,
    as_json: AsJson = False,
) -> None:
    """List events: who did what, and when."""
    ledger = open_ledger(context, id=id)
    page = ledger.events(
        session_id=None if id is None else full_id(ledger, id),
        type=type,
        actor=actor,
        since=since,
        until=until,
        limit=limit,
        cursor=cursor,
    )
    if as_json:
        out.print_json([_event_json(event) for event in page])
    elif page:
        rows = [
            (
                e.session_id,
                e.version,
                out.when(e.time, exact=True),
                e.actor,
                e.type,
                one_line(ledger.caption(e), 100),
            )
            for e in page
        ]
        out.print_table(["SESSION", "VERSION", "TIME", "ACTOR", "TYPE", "WHAT"], rows)
    else:
        out.note("No events.")
    out.note_more(page)


def _event_json(event: Recorded) -> dict[str, object]:
    names = ("session_id", "version", "position", "type", "time", "actor", "hash", "key", "sources")
    fields = {name: getattr(event, name) for name in (*names, "traceparent")}
    return {"kind": event.stream.kind, **fields, "data": event.data}


def calls(context: typer.Context, id: Id, as_json: AsJson = False) -> None:
    """List a session's model calls, with their outcomes and tokens."""
    ledger = open_ledger(context, id=id)
    made = ledger.calls(full_id(ledger, id))
    if as_json:
        out.print_json(made)
    elif made:
        headings = ["CALL", "TIME", "OUTCOME", "INPUT", "CACHED", "OUTPUT", "MODEL"]
        rows = list(map(_call_row, made))
        out.print_table([*headings, "NOTES" if any(row[-1] for row in rows) else ""], rows)
    else:
        out.note("No model calls.")


def _call_row(call: ModelCall) -> Sequence[object]:
    usage, failure = call.usage, call.failure
    outcome = failure.kind if failure and failure.kind != "other" else call.outcome
    tokens: Sequence[int | None] = [None] * 3
    if usage:
        tokens = usage.total - usage.output_tokens, usage.cache_read_tokens, usage.output_tokens
    notes = [
        f"about {call.tokens} expected" if call.tokens and call.outcome == "overflow" else "",
        "after an overflow" if call.after_overflow else "",
        f"sent clipped: {', '.join(map(str, call.clipped))}" if call.clipped else "",
    ]
    said = "; ".join(filter(None, notes))
    return call.number or call.purpose, out.when(call.time), outcome, *tokens, call.model, said


def diff(
    context: typer.Context,
    id: Id,
    other: Annotated[
        str | None, typer.Argument(metavar="[OTHER]", help="By default, the same session.")
    ] = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="VERSION|TIME", help="The moment of ID.")
    ] = None,
    end: Annotated[
        str | None, typer.Option("--to", metavar="VERSION|TIME", help="The moment of OTHER.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare the live context at two versions, or of two sessions."""
    if other is None and start is None:
        raise typer.BadParameter("name a second session, or an earlier moment with --from")
    ledger = open_ledger(context, id=id)
    before = replay_at(ledger, full_id(ledger, id), start)
    after = replay_at(ledger, before.id if other is None else full_id(ledger, other), end)
    found = ledger.diff(before, after)
    if as_json:
        sides = {"removed": found.removed, "added": found.added}
        messages = {name: list(map(out.message_json, side)) for name, side in sides.items()}
        clipped = [
            {
                "before": out.message_json(c.before),
                "after": out.message_json(c.after),
                "cuts": c.cuts,
            }
            for c in found.clipped
        ]
        out.print_json(msgspec.structs.asdict(found) | messages | {"clipped": clipped})
        return
    for sign, side in (("---", before), ("+++", after)):
        out.say(one_line(f"{sign} {side.id} at version {side.version}"), "bold")
    for name, (old, new) in found.changed.items():
        out.say(one_line(f"{name}: {old!r} -> {new!r}"))
    for sign, changed in (("- ", found.removed), ("+ ", found.added)):
        for message in changed:
            out.print_message(message, sign=sign)
    for clip in found.clipped:
        out.say(f"~ [{clip.before.version}] {clip.before.role}  ·  clipped", "bold")
        for cut in clip.cuts:
            for sign, text in zip("-+", cut, strict=True):
                if text:
                    out.say("\n".join(f"{sign}   {line}" for line in printable(text).split("\n")))
    clips = f"{len(found.clipped)} clipped, " if found.clipped else ""
    out.say(f"{len(found.removed)} removed, {len(found.added)} added, {clips}{found.kept} kept")


def verify(
    context: typer.Context,
    id: OptionalId = None,
    anchor: Annotated[
        str | None, typer.Option(metavar="FILE|-", help="Also check against heads saved earlier.")
    ] = None,
    save_anchor: Annotated[
        str | None, typer.Option(metavar="FILE|-", help="Save every head, if all is well.")
    ] = None,
    sign: Annotated[
        str | None, typer.Option(metavar="FILE", help="An Ed25519 key to sign the new anchor with.")
    ] = None,
    public_key: Annotated[
        str | None, typer.Option(metavar="FILE", help="The anchor or export must be signed by it.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check this export, with no store.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check every hash, and name any event that is changed, missing or out of order.

    With no tenant and no ID, it checks every tenant, and an anchor covers them all.
    """
    if export is not None:
        if {id, anchor, save_anchor, sign} != {None}:
            raise typer.BadParameter("--export goes only with --public-key and --json")
        _verify_export(export, public_key, as_json)
        return
    ledger = open_ledger(context, id=id, check_tenant=id is not None)
    everyone = id is None and context.obj.named_tenant is None
    mistake = mistaken_tenant(ledger) if id is None and not everyone else None
    # An empty tenant is checked all the same, because it may be empty through damage.
    report = ledger.verify(
        session_id=id and full_id(ledger, id),
        anchor=sys.stdin.buffer.read() if anchor == "-" else anchor,
        save_anchor=None if mistake else save_anchor == "-" or save_anchor,
        sign=None if mistake else sign,
        public_key=public_key,
        all_tenants=everyone,
    )
    if mistake and report.ok:
        raise InvalidArgument(mistake)
    tenants = ledger.tenants() if everyone else [ledger.tenant]
    for warning in (*report.warnings, *filter(None, [mistake])):
        out.note(f"Warning: {warning}")
    value = report.anchor if save_anchor == "-" else None
    if as_json:
        details = {"tenants": tenants, "anchor": value and msgspec.json.decode(value)}
        out.print_json(_report_json(report) | details)
    else:
        _print_report(report, tenants, ledger.tenant, aside=save_anchor == "-")
        sys.stdout.buffer.write(value or b"")
    if not report.ok:
        if save_anchor:
            out.note("No anchor was saved.")
        raise typer.Exit(4)


def _report_json(report: Report | ExportReport) -> dict[str, object]:
    fields = msgspec.structs.asdict(report)
    for name in fields.keys() & {"problems", "doubts"}:
        fields[name] = list(map(out.problem_json, fields[name]))
    return {"ok": report.ok, **fields}


def _print_report(report: Report, tenants: list[str], own: str, *, aside: bool) -> None:
    """It names tenants only if it went beyond the one that other commands would act on."""
    beyond = any(tenant != own for tenant in tenants)
    for problem in report.problems:
        tenant = problem.stream.tenant if problem.stream else None
        whose = f"Tenant {tenant}: " if tenant and (beyond or tenant != own) else ""
        line = one_line(f"{whose}{problem}")
        out.note(line) if aside else out.say(line, "red")
    checked = f"{counted(report.events, 'event')} in {counted(report.streams, 'stream')}"
    checked += f" of {counted(len(tenants), 'tenant')}" if beyond else ""
    verdict = "no damage" if report.ok else counted(len(report.problems), "problem")
    (out.note if aside else out.say)(f"Checked {checked}: {verdict}.")


def _verify_export(file: Path, public_key: str | None, as_json: bool) -> None:
    report = verify_export(file, public_key=public_key)
    if public_key is None:
        out.note("Warning: With no --public-key, this shows only that the file agrees with itself.")
    if as_json:
        out.print_json(_report_json(report))
    elif report.ok:
        out.print_table(["STREAM", "LAST VERSION"], report.heads.items())
        blank = f", of which {report.blank} erased or withheld" if report.blank else ""
        signed = f" Signed by this key at {out.when(report.signed_at)}." if report.signed_at else ""
        out.say(f"Checked {counted(report.events, 'event')}{blank}: no damage.{signed}")
    else:
        for problem in report.problems:
            out.say(one_line(str(problem)), "red")
        out.say(f"The export failed: {counted(len(report.problems), 'problem')}.")
    if not report.ok:
        raise typer.Exit(4)
