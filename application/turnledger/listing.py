"""Questions put to the catalog."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import get_args
from urllib.parse import quote, unquote

from turnledger.paging import Page, number_in, one_more_than
from turnledger.scope import Scope
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.values import Labels, checked_choices, checked_id, checked_labels
from turnledger_projections.catalog import CatalogQuery
from turnledger_projections.catalog_entry import SessionInfo, Status


def sessions(
    scope: Scope,
    *,
    user: str | None,
    status: str | Iterable[str] | None,
    labels: Labels | None,
    parent: str | None,
    prefix: str | None,
    idle_for: timedelta | float | None,
    limit: int | None,
    cursor: str | None,
    catch_up: bool,
) -> Page[SessionInfo]:
    user, possible = scope.user_filter(user)
    query = CatalogQuery(
        tenant=scope.tenant,
        user=user,
        statuses=checked_choices(status, "status", get_args(Status)),
        labels=checked_labels(labels),
        parent=None if parent is None else checked_id(parent, "parent"),
        id_prefix=checked_id(prefix, "prefix") if prefix else None,
        idle_since=None if idle_for is None else _ago(scope.now(), idle_for),
        before=None if cursor is None else _place(cursor),
        limit=one_more_than(limit),
    )
    if not possible:
        return Page()
    catalog = scope.parts.catalog
    found = scope.parts.runner.query(catalog, lambda db: catalog.find(db, query), catch_up=catch_up)
    page = found[:limit]
    following = f"{page[-1].position}.{quote(page[-1].id)}" if len(found) > len(page) else None
    return Page((entry.info() for entry in page), following)


def info(scope: Scope, session_id: str) -> SessionInfo:
    stream, catalog = scope.stream(session_id), scope.parts.catalog
    entry = scope.parts.runner.query(catalog, lambda db: catalog.get(db, stream))
    if entry is None or scope.user not in (None, entry.user):
        raise scope.not_found(stream, erased=entry is None and stream.generation > 1)
    return entry.info()


def _place(cursor: str) -> tuple[int, str]:
    position, _, id = str(cursor).partition(".")
    return number_in(position if id else None), checked_id(unquote(id), "cursor")


def _ago(now: datetime, span: timedelta | float) -> datetime:
    try:
        return now - (span if isinstance(span, timedelta) else timedelta(seconds=span))
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgument(f"idle_for is a timedelta or seconds, not {span!r}.") from None
