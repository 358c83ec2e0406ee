"""The pages of what the models were paid, and of the tools that they called."""

from starlette.responses import Response

from turnledger.web.request import ROWS, Visit

GROUPINGS = ("day, model", "day", "model", "user", "session", "purpose", "day, user")


def usage(visit: Visit) -> Response:
    filters = _filters(visit, "by")
    by = [name.strip() for name in filters.get("by", GROUPINGS[0]).split(",")]
    rows = visit.ledger.usage(since=visit.text("since"), until=visit.text("until"), by=by)
    rows.sort(key=lambda row: (row.day or 0, row.total), reverse=True)
    return visit.show(
        "usage", rows=rows, shown=visit.page_of(rows), by=by, groupings=GROUPINGS, filters=filters
    )


def tool_calls(visit: Visit) -> Response:
    found = visit.ledger.tool_calls(
        name=visit.text("name"),
        since=visit.text("since"),
        until=visit.text("until"),
        cursor=visit.text("cursor"),
        limit=ROWS,
    )
    return visit.show("tool_calls", calls=found, filters=_filters(visit, "name"))


def _filters(visit: Visit, other: str) -> dict[str, str]:
    return {name: text for name in ("since", "until", other) if (text := visit.text(name))}
