"""What is known of damage without reading the log: who has it, and when that was last checked."""

from collections.abc import Iterable
from datetime import datetime

import msgspec

from turnledger.core.scope import Scope
from turnledger.queries import catalog
from turnledger.queries.search import Hit
from turnledger_domain.ports import Problem
from turnledger_domain.streams import StreamId
from turnledger_domain.values import Labels
from turnledger_infrastructure.record.verification import diagnose
from turnledger_projections.search.memory_index import MemoryIndex


class Verification(msgspec.Struct, frozen=True):
    """A `verify` of the whole tenant, begun at `time`. One user is not told of its `problems`."""

    time: datetime
    problems: int | None


def last_verification(scope: Scope) -> Verification | None:
    if (found := scope.runner.last_verification(scope.tenant)) is None:
        return None
    time, problems = found
    return Verification(time, problems if scope.user is None else None)


def look_into(scope: Scope, suspected: Iterable[Problem]) -> None:
    """Mark those that are damaged in this store, as against in a copy of it."""
    found = (diagnose(scope.log.store, each.stream) for each in suspected if each.stream)
    scope.runner.mark_damaged(list(filter(None, found)))


class Hits(list[Hit]):
    """A list. `damaged` has the ids of sessions that it would have searched, were they sound."""

    def __init__(self, hits: Iterable[Hit] = (), damaged: Iterable[str] = ()) -> None:
        super().__init__(hits)
        self.damaged = list(damaged)


def unsearched(scope: Scope, user: str | None, labels: Labels | None, catch_up: bool) -> list[str]:
    """The catalog is asked only if the tenant has damage, so a search does not wait for it."""
    runner = scope.runner
    marked = map(StreamId.parse, runner.damaged(runner.view(MemoryIndex).projection))
    if not any(stream and stream.tenant == scope.tenant for stream in (*marked, *runner.unmarked)):
        return []
    found = catalog.sessions(scope, user=user, labels=labels, status="damaged", catch_up=catch_up)
    return [info.id for info in found]
