"""The command that writes the list of erasures, and applies one."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from turnledger import InvalidArgument
from turnledger.cli import options
from turnledger.cli import output as out
from turnledger.cli.erase import confirm, describe
from turnledger.cli.transfer import write_file


def erasures(
    context: typer.Context,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the list here.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    apply: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Erase again what this list names.")
    ] = None,
    reason: Annotated[str, typer.Option(help="Kept for good, so give no personal data.")] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """List all that has been erased, with no content, or apply such a list after a restore."""
    if (output or force) if apply else (reason or dry_run or yes):
        raise typer.BadParameter("-o and --force write a list, and the rest go with --apply")
    ledger = options.open_ledger(context, check_tenant=False)
    # A backup holds every tenant, so a list that quietly left some out would be a trap.
    all_tenants = context.obj.named_tenant is None
    if apply is None:
        if not all_tenants and (mistake := options.mistaken_tenant(ledger)):
            raise InvalidArgument(mistake)
        listed = ledger.export_erasures(all_tenants=all_tenants)
        if output:
            write_file([listed], output, force)
        else:
            sys.stdout.buffer.write(listed)
        return
    run = partial(ledger.apply_erasures, apply, all_tenants=all_tenants, reason=reason)
    if not (dry_run or yes):
        confirm(run(dry_run=True))
    receipt = run(dry_run=dry_run)
    if as_json:
        out.print_json(receipt)
    else:
        for line in describe(receipt, "Would erase" if dry_run else "Erased"):
            out.say(line)
