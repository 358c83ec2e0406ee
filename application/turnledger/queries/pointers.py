"""Views point into the log. What they point at is read from the log, and checked."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from turnledger.core.scope import Scope
from turnledger_domain.errors import LogRewound
from turnledger_domain.events import Recorded
from turnledger_domain.runs import to_runs
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.logs import log
from turnledger_projections.projection import Projection

T = TypeVar("T")


def follow(
    scope: Scope, stream: StreamId, hashes: Mapping[int, bytes], *, holder: StreamId | None = None
) -> list[Recorded]:
    """`holder` is the stream in the lineage that has the last of them, if that is known."""
    reader = scope.log.reader
    events = reader.pick(stream, to_runs(sorted(hashes)), holder)
    if any(event.hash != hashes[event.version] for event in events):
        raise reader.damage(stream)
    return events


def rebuilding_once(scope: Scope, projection: Projection, answer: Callable[[], T]) -> T:
    try:
        return answer()
    except LogRewound:  # The log is whole, so it is the view that is wrong.
        log.warning(
            "view_disagrees_with_log", view=projection.name, detail="Rebuilding a bad view."
        )
        scope.runner.forget(projection)
        return answer()
