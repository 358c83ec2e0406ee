"""Search: asks the indexes, ranks what they nominate, and reads each hit back from the log."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, cast

import msgspec
from msgspec.structs import replace

from turnledger.core.scope import Scope
from turnledger.queries.pointers import follow, rebuilding_once
from turnledger_domain import values
from turnledger_domain.errors import (
    InvalidArgument,
    LedgerError,
    LogRewound,
    ProjectionFailed,
    SessionQuarantined,
)
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.stores.base import LAST
from turnledger_projections.catalog import Catalog
from turnledger_projections.search.memory_index import MemoryIndex
from turnledger_projections.search.passage_index import PassageIndex
from turnledger_projections.search.passages import FACT
from turnledger_projections.search.query import Near, Pointer, SearchQuery
from turnledger_projections.search.ranking import rank
from turnledger_projections.search.snippets import snippet

if TYPE_CHECKING:
    from turnledger_projections.search.vector_index import VectorIndex

_LONGEST_QUERY = 250_000


class Hit(msgspec.Struct, frozen=True):
    """A message or a fact that matched. A higher `score` is a better match, within one search.

    `before` and `after` are the neighbours that were asked for, in order, with a score of 0.
    Under `for_user`, a fact that another user shared has an empty `session_id` and `version` 0.
    """

    session_id: str
    version: int
    score: float
    text: str
    snippet: str
    role: str
    time: datetime
    before: tuple["Hit", ...] = ()
    after: tuple["Hit", ...] = ()


def read_hit(
    scope: Scope, query: SearchQuery, pointer: Pointer, score: float, excerpt: int = 0
) -> Hit | None:
    """None for an event of a type that another process indexed and this one does not know."""
    stream = _stream_of(scope, pointer)
    [event] = follow(scope, stream, {pointer.version: pointer.hash})
    if (passage := _words(scope).coverage.passage_of(event)) is None:
        return None
    text, role, time = passage.text, passage.role, passage.time
    shown = snippet(text, query.matcher, excerpt)
    if role == FACT and not scope.sees(stream):  # Sharing a fact does not share its source.
        return Hit("", 0, score, text, shown, role, time)
    return Hit(stream.id, event.version, score, text, shown, role, time)


def widened(scope: Scope, query: SearchQuery, pointer: Pointer, hit: Hit, count: int) -> Hit:
    """Only the user filter carries over: sharing a fact does not share its conversation."""
    lineage = query.lineage
    if lineage is None:
        inherited = scope.lineage(_stream_of(scope, pointer), pointer.version)
        lineage = [*inherited, (pointer.stream, LAST)]
    near = SearchQuery(
        text="", tenant=query.tenant, limit=count, user=query.user, shared=False, lineage=lineage
    )
    index = _words(scope)
    before, after = scope.runner.query(
        index, lambda db: index.around(db, near, pointer.version), catch_up=False
    )

    def read(pointers: Sequence[Pointer]) -> tuple[Hit, ...]:
        return tuple(filter(None, (read_hit(scope, query, each, 0.0) for each in pointers)))

    return replace(hit, before=read(before), after=read(after))


def _stream_of(scope: Scope, pointer: Pointer) -> StreamId:
    stream = StreamId.parse(pointer.stream)
    if stream is None or stream.tenant != scope.tenant:
        raise LogRewound("A search index points outside this tenant. Rebuild it.")
    return stream


_WORD = re.compile(r"(\w+)(?:['\u2019]s\b)?")


def by_meaning(
    scope: Scope, query: SearchQuery, by_words: Iterable[Pointer], catch_up: bool
) -> dict[Pointer, Near]:
    index, runner = _vectors(scope), scope.runner
    if index is None or not query.text.strip():
        return {}
    try:
        # Finishing a first build could take hours, which the caller asked not to wait for.
        if not catch_up and not runner.is_built(index):
            return {}
        vector = index.embed(_without_speakers(query, by_words))
        return runner.query(index, lambda db: index.search(db, query, vector), catch_up=catch_up)
    except Exception as error:  # A team's embedder may raise anything.
        cause = error.__cause__ if isinstance(error, ProjectionFailed) else None
        log.warning(
            "embedding_failed",
            view=index.name,
            detail=f"Searching by words alone. {_said(cause or error)}",
        )
        return {}


def _without_speakers(query: SearchQuery, candidates: Iterable[Pointer]) -> str:
    """A name draws a model to those who greet that person, and away from the topic."""
    names = {name for pointer in candidates for name in pointer.speaker.split()}
    rest = _WORD.sub(lambda w: "" if w[1].casefold() in names else w[0], query.text)
    return rest if _WORD.search(rest) else query.text


def _said(error: BaseException) -> str:
    """Another library's message may quote the text that it was given."""
    ours = isinstance(error, LedgerError)
    return str(error) if ours else f"The embedder raised {type(error).__name__}."


def search(
    scope: Scope,
    text: str,
    *,
    user: str | None = None,
    session_id: str | None = None,
    labels: values.Labels | None = None,
    role: str | Iterable[str] | None = None,
    since: datetime | str | None = None,
    until: datetime | str | None = None,
    limit: int,
    neighbours: int = 0,
    catch_up: bool = True,
) -> list[Hit]:
    if isinstance(text, str) and len(text) > _LONGEST_QUERY:
        raise InvalidArgument(
            f"A query has up to {_LONGEST_QUERY:,} characters, not {len(text):,}. "
            "Search for a part of it."
        )
    text = values.checked_text(text, "query")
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
        text=text,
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
    by_words = partial(rebuilding_once, scope, _words(scope), answer)
    vectors = _vectors(scope)
    return rebuilding_once(scope, vectors, by_words) if vectors else by_words()


def _labels_of(scope: Scope, stream: StreamId, catch_up: bool) -> Mapping[str, str]:
    """Raises if the session is known to be damaged. One that the catalog has not met has none."""
    view = scope.runner.view(Catalog)
    entry = view.query(lambda db: view.projection.get(db, stream), catch_up=catch_up)
    if entry and entry.status == "damaged":
        raise scope.log.reader.damage(stream)
    return entry.labels if entry else {}


def _roles(scope: Scope, role: str | Iterable[str] | None) -> list[str]:
    roles = values.checked_choices(role, "searchable role", ("user", "assistant", FACT, "tool"))
    if "tool" in roles and not _words(scope).coverage.tool_output:
        raise InvalidArgument(
            "Tool output is not searched here. "
            "Switch it on with Ledger(search_tool_output=True), or --search-tool-output."
        )
    return roles


def _hits(scope: Scope, query: SearchQuery, neighbours: int, catch_up: bool) -> list[Hit]:
    index, runner = _words(scope), scope.runner
    damaged = set[str]()
    speakers = set(query.phrases)
    while True:
        by_words = runner.query(index, lambda db: index.search(db, query), catch_up=catch_up)
        near = by_meaning(scope, query, by_words, catch_up)
        ranked = rank(query, speakers, by_words, near)
        hits: list[Hit] = []
        known = len(damaged)
        for pointer, score in ranked:
            if len(hits) == query.limit:
                break
            if pointer.stream in damaged:
                continue
            try:
                excerpt = near[pointer].excerpt if pointer in near else 0
                hit = read_hit(scope, query, pointer, score, excerpt)
                if hit and neighbours:
                    hit = widened(scope, query, pointer, hit, neighbours)
                hits += [hit] if hit else []
            except SessionQuarantined:
                damaged.add(pointer.stream)
        # Damage that was just met is now marked, so asking again leaves out all of that session.
        if len(damaged) == known:
            return hits


def _words(scope: Scope) -> MemoryIndex:
    return scope.runner.view(MemoryIndex).projection


def _vectors(scope: Scope) -> "VectorIndex | None":
    """Its class needs the `semantic` extra, so it is known as the other index of passages."""
    indexes = (p for p in scope.runner.projections.values() if isinstance(p, PassageIndex))
    return cast("VectorIndex | None", next((i for i in indexes if i is not _words(scope)), None))
