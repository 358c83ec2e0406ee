"""Questions put to the views of usage and of tool calls."""

from collections.abc import Iterable
from datetime import date, datetime, time
from typing import cast, get_args

from turnledger.core.scope import Scope
from turnledger.queries.page import Page, number_in, one_more_than
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.values import checked_choices, checked_text, checked_time
from turnledger_projections.owners import Period
from turnledger_projections.tool_calls import Place, ToolCallInfo, ToolCallView
from turnledger_projections.usage import Grouping, UsageRow, UsageView

Moment = datetime | date | str | None


def usage(
    scope: Scope,
    since: Moment,
    until: Moment,
    by: str | Iterable[str],
    imports: bool,
    catch_up: bool,
) -> list[UsageRow]:
    chosen = checked_choices(by, "field to group by", get_args(Grouping))
    groups = cast(list[Grouping], list(dict.fromkeys(chosen)))
    period, view = _period(scope, since, until), scope.runner.view(UsageView)
    asked = period, groups, imports
    return view.query(lambda db: view.projection.totals(db, *asked), catch_up=catch_up)


def tool_calls(
    scope: Scope,
    *,
    name: str | None,
    since: Moment,
    until: Moment,
    limit: int | None,
    cursor: str | None,
    catch_up: bool,
) -> Page[ToolCallInfo]:
    name = None if name is None else checked_text(name, "tool's name")
    asked = _period(scope, since, until), name, _place(cursor), one_more_than(limit)
    view = scope.runner.view(ToolCallView)
    found = view.query(lambda db: view.projection.find(db, *asked), catch_up=catch_up)
    page = found[:limit]
    following = ".".join(map(str, page[-1][0])) if len(found) > len(page) else None
    return Page((call for _, call in page), following)


def _period(scope: Scope, since: Moment, until: Moment) -> Period:
    start, end = _moment(since, "since"), _moment(until, "until")
    if start and end and end < start:
        raise InvalidArgument(f"until ({end.isoformat()}) is before since ({start.isoformat()}).")
    return Period(scope.tenant, scope.user, start, end)


def _moment(value: Moment, what: str) -> datetime | None:
    if isinstance(value, date) and not isinstance(value, datetime):
        value = datetime.combine(value, time())
    return None if value is None else checked_time(value, what)


def _place(cursor: str | None) -> Place | None:
    if cursor is None:
        return None
    parts = str(cursor).split(".")
    time, position, index = map(number_in, parts if len(parts) == 3 else [None] * 3)
    return time, position, index
