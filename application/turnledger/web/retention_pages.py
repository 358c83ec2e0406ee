"""The page of preservations, and of what a sweep would take."""

from contextlib import suppress
from datetime import timedelta

from starlette.responses import Response

from turnledger import InvalidArgument
from turnledger.text.describe import describe_scope
from turnledger.web.request import ROWS, Visit

_MOST_DAYS = 36_500


def retention(visit: Visit) -> Response:
    days, orders, plan = visit.number("days"), None, None
    with suppress(InvalidArgument):  # One user's viewer is told of none.
        found = visit.ledger.preservations(released=True)[::-1]
        orders = visit.page_of(sorted(found, key=lambda order: order.released_at is not None))
    if days is not None:
        if not 0 < days <= _MOST_DAYS:
            raise InvalidArgument(f"days is from 1 to {_MOST_DAYS}, not {days}.")
        plan = visit.ledger.erase(idle_for=timedelta(days=days), dry_run=True)
    return visit.show(
        "retention", orders=orders, scope_of=describe_scope, days=days, plan=plan, most=ROWS
    )
