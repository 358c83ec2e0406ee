"""Checks a search's arguments, gathers its candidates and returns the best."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import partial

from turnledger.pointers import rebuilding_once
from turnledger.scope import Scope
from turnledger.search.hits import Hit, read_hit, widened
from turnledger.search.meaning import by_meaning
from turnledger_domain import values
from turnledger_domain.errors import InvalidArgument, SessionQuarantined
from turnledger_domain.streams import StreamId
from turnledger_projections.search.passages import FACT
from turnledger_projections.search.query import SearchQuery
from turnledger_projections.search.ranking import rank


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
    neighbours: int,
    catch_up: bool,
) -> list[Hit]:
    user, possible = scope.user_filter(user)
    lineage, wanted = None, values.checked_labels(labels)
    if session_id is not None:
        stream, head = scope.find(session_id)
        lineage = scope.lineage(stream, head.version)
        # What a fork inherits goes by the fork's labels, not its parent's.
        held = _labels_of(scope, stream, catch_up)
        has = (name in held and value in ("", held[name]) for name, value in wanted.items())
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
        roles=_roles(scope, role),
        since=None if since is None else values.checked_time(since, "since"),
        until=None if until is None else values.checked_time(until, "until"),
    )
    neighbours = values.checked_count(neighbours, "neighbours")
    if not possible:
        return []
    answer = partial(_hits, scope, query, neighbours, catch_up)
    # Either index may be the one that is wrong, and vectors cost far more to make again.
    by_words = partial(rebuilding_once, scope, scope.parts.memory, answer)
    vectors = scope.parts.vectors
    return rebuilding_once(scope, vectors, by_words) if vectors else by_words()


def _labels_of(scope: Scope, stream: StreamId, catch_up: bool) -> Mapping[str, str]:
    """Raises if the session is known to be damaged. One that the catalog has not met has none."""
    catalog = scope.parts.catalog
    entry = scope.parts.runner.query(catalog, lambda db: catalog.get(db, stream), catch_up=catch_up)
    if entry and entry.info().status == "damaged":
        raise scope.parts.reader.damage(stream)
    return entry.labels if entry else {}


def _roles(scope: Scope, role: str | Iterable[str] | None) -> list[str]:
    roles = values.checked_choices(role, "searchable role", ("user", "assistant", FACT, "tool"))
    if "tool" in roles and not scope.parts.memory.coverage.tool_output:
        raise InvalidArgument(
            "Tool output is not searched here. "
            "Switch it on with Ledger(search_tool_output=True), or --search-tool-output."
        )
    return roles


def _hits(scope: Scope, query: SearchQuery, neighbours: int, catch_up: bool) -> list[Hit]:
    index, runner = scope.parts.memory, scope.parts.runner
    damaged = set[str]()
    while True:
        by_words = runner.query(index, lambda db: index.search(db, query), catch_up=catch_up)
        ranked = rank(query.text, by_words, by_meaning(scope, query, by_words, catch_up))
        hits: list[Hit] = []
        known = len(damaged)
        for pointer, score in ranked:
            if len(hits) == query.limit:
                break
            try:
                hit = None if pointer.stream in damaged else read_hit(scope, query, pointer, score)
                if hit and neighbours:
                    hit = widened(scope, query, pointer, hit, neighbours)
                hits += [hit] if hit else []
            except SessionQuarantined:
                damaged.add(pointer.stream)
        # Damage that was just met is now marked, so asking again leaves out all of that session.
        if len(damaged) == known:
            return hits
