"""The pages that span sessions: the list, search, knowledge and work."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

from starlette.responses import Response

from turnledger import AggregateNotFound, Page, SessionNotFound
from turnledger.web.visits import Visit

T = TypeVar("T")

_ROWS = 50
_HITS, _MOST_HITS = 20, 200


def sessions(visit: Visit) -> Response:
    label, _, value = (visit.text("label") or "").partition("=")
    found = visit.ledger.sessions(
        user=visit.text("user"),
        status=visit.text("status"),
        prefix=visit.text("prefix"),
        parent=visit.text("parent"),
        labels={label: value} if label else None,
        cursor=visit.text("cursor"),
        limit=_ROWS,
    )
    names = ("user", "status", "prefix", "label", "parent")
    filters = {name: text for name in names if (text := visit.text(name))}
    return visit.show("sessions", sessions=found, filters=filters)


def search(visit: Visit) -> Response:
    limit = min(visit.number("limit") or _HITS, _MOST_HITS)
    hits = visit.ledger.search(
        visit.text("q") or "", user=visit.text("user"), role=visit.text("role"), limit=limit
    )
    titles = {}
    for id in {hit.session_id for hit in hits}:
        with suppress(SessionNotFound):  # A shared fact may come from another user's session.
            titles[id] = visit.ledger.info(id).title or id
    more = limit + _HITS if len(hits) == limit < _MOST_HITS else None
    return visit.show("search", hits=hits, titles=titles, more=more)


def knowledge(visit: Visit) -> Response:
    entries = visit.ledger.knowledge(
        user=visit.text("user"), kind=visit.text("kind"), area=visit.text("area"), superseded=True
    )
    return visit.show("knowledge", entries=paged(visit, entries[::-1]))


def works(visit: Visit) -> Response:
    return visit.show("works", works=paged(visit, visit.ledger.works()))


def work(visit: Visit) -> Response:
    handle = visit.ledger.work(visit.id)
    if not handle.version:
        raise AggregateNotFound(f"Tenant {visit.ledger.tenant} has no work {visit.id}.")
    tied = visit.ledger.sessions(labels={"turnledger.work": visit.id}, limit=_ROWS)
    return visit.show("work", work=handle.state, sessions=tied)


def paged(visit: Visit, everything: Sequence[T]) -> Page[T]:
    end = (visit.number("skip") or 0) + _ROWS
    return Page(everything[end - _ROWS : end], str(end) if end < len(everything) else None)
