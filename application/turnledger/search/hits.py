"""Reads what an index points at from the log, with the messages around it."""

from collections.abc import Sequence
from datetime import datetime

import msgspec
from msgspec.structs import replace

from turnledger.pointers import follow
from turnledger.scope import Scope
from turnledger_domain.errors import LogRewound
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.stores.base import LAST
from turnledger_projections.search.analyzer import snippet
from turnledger_projections.search.passages import FACT
from turnledger_projections.search.query import Pointer, SearchQuery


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


def read_hit(scope: Scope, query: SearchQuery, pointer: Pointer, score: float) -> Hit | None:
    """None for an event of a type that another process indexed and this one does not know."""
    stream = _stream_of(scope, pointer)
    [event] = follow(scope, stream, {pointer.version: pointer.hash})
    if (passage := scope.parts.memory.coverage.passage_of(event)) is None:
        return None
    text, role, time = passage.text, passage.role, passage.time
    if role == FACT and not scope.sees(stream):  # Sharing a fact does not share its source.
        return Hit("", 0, score, text, snippet(text, query.text), role, time)
    return Hit(stream.id, event.version, score, text, snippet(text, query.text), role, time)


def widened(scope: Scope, query: SearchQuery, pointer: Pointer, hit: Hit, count: int) -> Hit:
    """Only the user filter carries over: sharing a fact does not share its conversation."""
    lineage = query.lineage
    if lineage is None:
        inherited = scope.lineage(_stream_of(scope, pointer), pointer.version)
        lineage = [*inherited, (pointer.stream, LAST)]
    near = SearchQuery(
        text="", tenant=query.tenant, limit=count, user=query.user, shared=False, lineage=lineage
    )
    index = scope.parts.memory
    before, after = scope.parts.runner.query(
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
