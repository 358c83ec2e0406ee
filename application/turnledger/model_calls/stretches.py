"""Reads the model calls of one stretch of a history, and none of the rest."""

from contextlib import suppress

from turnledger.model_calls.listing import ModelCall, ModelCalls
from turnledger.model_calls.replaying import find
from turnledger.paging import versions_between
from turnledger.scope import Scope
from turnledger_domain.errors import SessionQuarantined
from turnledger_domain.streams import StreamId
from turnledger_domain.values import checked_count
from turnledger_infrastructure.record.reader import Reader

# An attempt whose process died has no ending, and the search for one has to stop somewhere.
_LOOK_AHEAD = 1000
_STEP = 32


def calls(scope: Scope, session_id: str, start: int | None, before: int | None) -> list[ModelCall]:
    stream, head = scope.find(session_id)
    span = versions_between(start, before, head.version)
    return _read(scope.parts.reader, stream, span, min(span.stop + _LOOK_AHEAD, head.version))


def call(scope: Scope, session_id: str, number: int) -> ModelCall:
    number, reader = checked_count(number, "An attempt's number", least=1), scope.parts.reader
    stream, head = scope.find(session_id)
    version = find(reader, stream, head, number)[0].version
    return _read(reader, stream, range(version, version + 1), head.version)[0]


def _read(reader: Reader, stream: StreamId, span: range, furthest: int) -> list[ModelCall]:
    """The calls that begin in `span`. Their endings and replies may lie beyond it."""
    if not span:
        return []
    fold = ModelCalls()

    def take(first: int, last: int) -> bool:
        for event in reader.forward(stream, first, reader.tip(stream, last)):
            fold._offer(event)
        return event.ends_commit

    at, whole = span[-1], take(span[0], span[-1])
    count = len(fold.calls)
    with suppress(SessionQuarantined):  # The history before any damage is still good.
        while at < furthest and count and not (whole and _all_ended(fold.calls[:count])):
            first, at = at + 1, min(at + _STEP, furthest)
            whole = take(first, at)
    return fold.calls[:count]


def _all_ended(found: list[ModelCall]) -> bool:
    return all(call.outcome != "unknown" for call in found)
