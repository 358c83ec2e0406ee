"""Questions put to the memory index."""

from collections.abc import Iterable
from datetime import datetime

import msgspec

from turnledger import listing
from turnledger.pointers import follow, rebuilding_once
from turnledger.scope import Scope
from turnledger_domain import values
from turnledger_domain.errors import LogRewound, SessionQuarantined
from turnledger_domain.streams import StreamId
from turnledger_projections.analyzer import snippet
from turnledger_projections.memory_index import Match, SearchQuery
from turnledger_projections.passages import FACT, passage_of


class Hit(msgspec.Struct, frozen=True):
    """A message or a fact that matched. A higher `score` is a better match, within one search."""

    session_id: str
    version: int
    score: float
    text: str
    snippet: str
    role: str
    time: datetime


def search(
    scope: Scope,
    text: str,
    *,
    user: str | None,
    session_id: str | None,
    labels: values.Labels | None,
    role: str | Iterable[str] | None,
    since: datetime | str | None,
    until: datetime | str | None,
    limit: int,
    catch_up: bool,
) -> list[Hit]:
    user, possible = scope.user_filter(user)
    lineage, wanted = None, values.checked_labels(labels)
    if session_id is not None:
        stream, head = scope.find(session_id)
        lineage = scope.lineage(stream, head.version)
        info = listing.info(scope, session_id)
        if info.status == "damaged":
            raise scope.parts.reader.damage(stream)
        # What a fork inherits goes by the fork's labels, not its parent's.
        has = (k in info.labels and v in ("", info.labels[k]) for k, v in wanted.items())
        possible, wanted = possible and all(has), {}
    query = SearchQuery(
        text=values.checked_text(text, "query"),
        tenant=scope.tenant,
        limit=values.checked_count(limit, "limit", least=1),
        user=user,
        # A label filter would tell one user how another's session is labelled.
        shared=not (scope.user and wanted),
        lineage=lineage,
        labels=wanted,
        roles=values.checked_choices(role, "searchable role", ("user", "assistant", FACT)),
        since=None if since is None else values.checked_time(since, "since"),
        until=None if until is None else values.checked_time(until, "until"),
    )
    if not possible:
        return []
    return rebuilding_once(scope, scope.parts.memory, lambda: _hits(scope, query, catch_up))


def _hits(scope: Scope, query: SearchQuery, catch_up: bool) -> list[Hit]:
    index, damaged = scope.parts.memory, set[str]()
    while True:
        matches = scope.parts.runner.query(
            index, lambda db: index.search(db, query), catch_up=catch_up
        )
        hits, known = [], len(damaged)
        for match in matches:
            try:
                hits += [] if match.stream in damaged else _hit(scope, match, query.text)
            except SessionQuarantined:
                damaged.add(match.stream)
        # Damage that was just met is now marked, so asking again fills the places that it took.
        if len(damaged) == known:
            return hits


def _hit(scope: Scope, match: Match, query: str) -> list[Hit]:
    stream = StreamId.parse(match.stream)
    if stream is None or stream.tenant != scope.tenant:
        raise LogRewound("The memory index points outside this tenant. Rebuild it.")
    [event] = follow(scope, stream, {match.version: match.hash})
    if (passage := passage_of(event)) is None:  # Another process indexed a type unknown here.
        return []
    text, role, time = passage.text, passage.role, passage.time
    return [Hit(stream.id, event.version, match.score, text, snippet(text, query), role, time)]
