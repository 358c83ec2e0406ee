"""How large a session's live context was, from one change to the next."""

from datetime import datetime
from typing import Literal, TypeAlias

import msgspec

from turnledger.guard.meter import Meter
from turnledger.moments import load_at
from turnledger.paging import versions_between
from turnledger.scope import Scope
from turnledger_domain.events import Recorded
from turnledger_domain.session.events import (
    Appended,
    Clipped,
    Compacted,
    Placed,
    Retracted,
    Rewritten,
)
from turnledger_domain.tokens import estimate_tokens

Change: TypeAlias = Literal["message", "clip", "compaction", "rewrite", "retraction"]

_CHANGES: dict[type, Change] = {
    Appended: "message",
    Clipped: "clip",
    Compacted: "compaction",
    Rewritten: "rewrite",
    Placed: "rewrite",
    Retracted: "retraction",
}


class ContextPoint(msgspec.Struct, frozen=True):
    """The live context at `version`. `change` is None if that event left it as it was.

    `tokens` is an estimate for the messages alone, without tools or other parameters.
    """

    version: int
    time: datetime
    change: Change | None
    messages: int
    tokens: int


def sizes_between(
    scope: Scope, session_id: str, start: int | None, before: int | None
) -> list[ContextPoint]:
    stream, head = scope.find(session_id)
    if not (span := versions_between(start, before, head.version)):
        return []
    reader, meter = scope.parts.reader, Meter(estimate_tokens)
    moment = load_at(scope, session_id, span[0])
    state = moment.state

    def size(version: int) -> int:
        message = state.live[version]
        format = message.origin or "anthropic"
        return meter.message(message, state.salts[version], format, reasoning=True).tokens

    def point(event: Recorded, tokens: int) -> ContextPoint:
        only_adds = isinstance(event.data, Placed) and not event.data.replaced
        change = "message" if only_adds else _CHANGES.get(type(event.data))
        return ContextPoint(event.version, event.time, change, len(state.live), tokens)

    first = reader.at(stream, span[0])
    points = [point(first, sum(map(size, state.live)))]
    for event in reader.forward(stream, span[0] + 1, reader.tip(stream, span[-1]), first.hash):
        moment._take([event])
        if isinstance(event.data, Appended):
            if event.version in state.live:  # One that is staged waits for its rewrite.
                points.append(point(event, points[-1].tokens + size(event.version)))
        elif type(event.data) in _CHANGES:
            points.append(point(event, sum(map(size, state.live))))
    return points
