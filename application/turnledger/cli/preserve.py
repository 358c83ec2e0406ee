"""Commands for preservations, which are legal holds."""

from typing import Annotated

import typer

from turnledger import InvalidArgument
from turnledger.cli import options
from turnledger.cli import output as out
from turnledger.text.describe import describe_scope
from turnledger.text.escape import one_line

Reason = Annotated[str, typer.Option(help="For the audit trail, such as a case number.")]


def preserve(
    context: typer.Context,
    reason: Reason,
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A session's whole id.")] = None,
    user: options.User = None,
    work: options.WorkName = None,
    everything: Annotated[bool, typer.Option("--everything", help="The whole tenant.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Keep a session, a work, a user or the tenant from every erasure, until it is released."""
    if [id, user, work, everything or None].count(None) != 3:
        raise typer.BadParameter("give one of an ID, --work, --user and --everything")
    ledger = options.open_ledger(context, check_tenant=False)
    if context.obj.named_tenant is None and (mistake := options.mistaken_tenant(ledger)):
        raise InvalidArgument(f"Nothing was preserved. {mistake}")
    options.warn_of_mistaken_tenant(ledger)
    id = id and options.whole_id(ledger, id)
    order = ledger.preserve(
        user=user, session_id=id, work=work, everything=everything, reason=reason
    )
    if as_json:
        out.print_json(order)
    else:
        out.say(order.id)
        out.note(one_line(f"Preserved {describe_scope(order)}, in tenant {ledger.tenant}."))
    if user is not None and not ledger.sessions(user=user, limit=1):
        out.note("Warning: That user has no sessions in this tenant yet. Check the name.")


def preservations(
    context: typer.Context,
    released: Annotated[bool, typer.Option("--released", help="Those that ended too.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """List the preservations that are in force, oldest first."""
    orders = options.open_ledger(context).preservations(released=released)
    if as_json:
        out.print_json(orders)
    elif orders:
        rows = [
            (
                o.id,
                describe_scope(o),
                out.when(o.placed_at),
                o.placed_by,
                out.when(o.released_at),
                o.reason,
            )
            for o in orders
        ]
        out.print_table(["ID", "COVERS", "PLACED", "BY", "RELEASED", "REASON"], rows)
    else:
        out.note("Nothing is preserved.")


def release(
    context: typer.Context,
    id: Annotated[str, typer.Argument(metavar="ID", help="From `turnledger preservations`.")],
    reason: Reason,
    as_json: options.AsJson = False,
) -> None:
    """End a preservation. That erases nothing."""
    order = options.open_ledger(context).release(id, reason=reason)
    if as_json:
        out.print_json(order)
    else:
        out.say(one_line(f"Released {order.id}, which covered {describe_scope(order)}."))
