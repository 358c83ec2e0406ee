"""Questions put to the memory index."""

from collections.abc import Iterable
from datetime import datetime

import msgspec

from turnledger import listing
from turnledger.pointers import follow, rebuilding_once
from turnledger.scope import Scope
from turnledger_domain import values
from turnledger_domain.errors import LogRewound, SessionQuarantined
from turnledger_domain.session.events import message_of
from turnledger_domain.streams import StreamId
from turnledger_projections.analyzer import searchable_text, snippet
from turnledger_projections.memory_index import Match, SearchQuery


class Hit(msgspec.Struct, frozen=True):
    """A message that matched. A higher `score` is a better match, within one search."""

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
        lineage=lineage,
        labels=wanted,
        roles=values.checked_choices(role, "searchable role", ("user", "assistant")),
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
                hits += [] if match.stream in damaged else [_hit(scope, match, query.text)]
            except SessionQuarantined:
                damaged.add(match.stream)
        # Damage that was just met is now marked, so asking again fills the places that it took.
        if len(damaged) == known:
            return hits


def _hit(scope: Scope, match: Match, query: str) -> Hit:
    stream = StreamId.parse(match.stream)
    if stream is None or stream.tenant != scope.tenant:
        raise LogRewound("The memory index points outside this tenant. Rebuild it.")
    [event] = follow(scope, stream, {match.version: match.hash})
    message = message_of(event)
    assert message is not None
    text, time = searchable_text(message), message.sent_at or event.time
    return Hit(
        stream.id, event.version, match.score, text, snippet(text, query), message.role, time
    )
