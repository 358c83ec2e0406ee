"""The pages that span sessions: the list, search, knowledge and work."""

from contextlib import suppress
from functools import partial

from starlette.responses import Response

from turnledger import SessionNotFound
from turnledger.api.existing_work import existing_work
from turnledger.text.describe import describe_verification
from turnledger.web.knowledge_model import Related
from turnledger.web.request import ROWS, Visit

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
        limit=ROWS,
    )
    verified = describe_verification(visit.ledger.last_verification())
    names = ("user", "status", "prefix", "label", "parent")
    filters = {name: text for name in names if (text := visit.text(name))}
    return visit.show("sessions", sessions=found, filters=filters, verified=verified)


def search(visit: Visit) -> Response:
    limit = min(visit.number("limit") or _HITS, _MOST_HITS)
    hits = visit.ledger.search(
        visit.text("q") or "", user=visit.text("user"), role=visit.text("role"), limit=limit
    )
    titles = _titles(visit, {hit.session_id for hit in hits if hit.session_id})
    more = limit + _HITS if len(hits) == limit < _MOST_HITS else None
    return visit.show("search", hits=hits, titles=titles, more=more)


def knowledge(visit: Visit) -> Response:
    kind, area = visit.text("kind"), visit.text("area")
    ask = partial(visit.ledger.knowledge, user=visit.text("user"), superseded=True)
    known = ask()
    wanted = ask(kind=kind, area=area) if kind or area else known
    wanted = [entry for entry in reversed(wanted) if visit.text("id") in (None, entry.id)]
    return visit.show("knowledge", entries=visit.page_of(wanted), related=Related(known))


def works(visit: Visit) -> Response:
    return visit.show("works", works=visit.page_of(visit.ledger.works()))


def work(visit: Visit) -> Response:
    handle = existing_work(visit.ledger, visit.id, "The page Work lists them all.")
    tied = visit.ledger.sessions(labels={"turnledger.work": visit.id}, limit=ROWS)
    return visit.show("work", work=handle.state, sessions=tied)


def _titles(visit: Visit, ids: set[str]) -> dict[str, str]:
    titles = {}
    for id in ids:
        with suppress(SessionNotFound):  # It may have been erased since the search.
            titles[id] = visit.ledger.info(id).title or id
    return titles
