"""Questions put to the catalog."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import partial
from typing import get_args
from urllib.parse import quote, unquote

from msgspec.structs import replace

from turnledger.core.scope import Scope
from turnledger.queries.page import Page, number_in, one_more_than
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.streams import SESSION, StreamId
from turnledger_domain.values import Labels, checked_choices, checked_id, checked_labels
from turnledger_infrastructure.record.verification import diagnose
from turnledger_projections.catalog import Catalog, CatalogQuery, Entry, SessionInfo, Status

_BRIEFLY = 0.05


def sessions(
    scope: Scope,
    *,
    user: str | None = None,
    status: str | Iterable[str] | None = None,
    labels: Labels | None = None,
    parent: str | None = None,
    prefix: str | None = None,
    idle_for: timedelta | float | None = None,
    limit: int | None = None,
    cursor: str | None = None,
    catch_up: bool = True,
) -> Page[SessionInfo]:
    user, possible = scope.user_filter(user)
    unmarked = _unmarked(scope)
    query = CatalogQuery(
        tenant=scope.tenant,
        user=user,
        statuses=checked_choices(status, "status", get_args(Status)),
        now=scope.now() if status else None,
        unmarked=unmarked,
        labels=checked_labels(labels),
        parent=None if parent is None else checked_id(parent, "parent"),
        id_prefix=checked_id(prefix, "prefix") if prefix else None,
        idle_since=None if idle_for is None else _ago(scope.now(), idle_for),
        before=None if cursor is None else _place(cursor),
        limit=one_more_than(limit),
    )
    if not possible:
        return Page()
    view = scope.runner.view(Catalog)
    found = view.projection.at_a_glance(query, partial(view.runner.glance, view.projection))
    if found is None:
        found = view.query(lambda db: view.projection.find(db, query), catch_up=catch_up)
    page = found[:limit]
    following = f"{page[-1].position}.{quote(page[-1].id)}" if len(found) > len(page) else None
    return Page((_info(scope, entry, unmarked) for entry in page), following)


def info(scope: Scope, session_id: str) -> SessionInfo:
    stream, view = scope.stream(session_id), scope.runner.view(Catalog)
    entry = view.query(lambda db: view.projection.get(db, stream))
    if entry and entry.is_hidden:  # The event that says what became of it is in the log by now.
        entry = view.query(lambda db: view.projection.get(db, stream))
    if entry is None or scope.user not in (None, entry.user):
        raise scope.not_found(stream, erased=entry is None and stream.generation > 1)
    if entry.is_hidden:
        raise scope.not_found(stream, erased=entry.erased)
    return _info(scope, entry, _unmarked(scope))


def _unmarked(scope: Scope) -> set[str]:
    """Damage that the views would not take is offered again, unless it has since been repaired."""
    runner = scope.runner
    ours = [stream for stream in list(runner.unmarked) if stream.tenant == scope.tenant]
    found = {stream: diagnose(scope.log.store, stream) for stream in ours}
    for stream in (stream for stream in ours if not found[stream]):
        runner.unmarked.pop(stream, None)
    runner.mark_damaged(list(filter(None, found.values())), wait=_BRIEFLY)
    return {stream.name for stream in ours if found[stream]}


def _info(scope: Scope, entry: Entry, unmarked: set[str]) -> SessionInfo:
    found = entry.info(scope.now)
    if unmarked and StreamId(scope.tenant, SESSION, entry.id, entry.generation).name in unmarked:
        return replace(found, status="damaged")
    return found


def _place(cursor: str) -> tuple[int, str]:
    position, _, id = str(cursor).partition(".")
    return number_in(position if id else None), checked_id(unquote(id), "cursor")


def _ago(now: datetime, span: timedelta | float) -> datetime:
    try:
        return now - (span if isinstance(span, timedelta) else timedelta(seconds=span))
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgument(f"idle_for is a timedelta or seconds, not {span!r}.") from None
