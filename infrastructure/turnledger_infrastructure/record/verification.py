"""Checks every event of the chosen streams, and the order that all streams share."""

from collections.abc import Callable

from turnledger_domain.ports import Problem
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.diagnosis import diagnose
from turnledger_infrastructure.stores.base import Store

_PAGE = 500


def verify_log(store: Store, wanted: Callable[[StreamId], bool]) -> tuple[list[Problem], int, int]:
    """Return the problems, and how many streams and events were checked."""
    counts = dict.fromkeys(store.streams(), 0)
    gaps: list[tuple[int, int]] = []
    position = 0
    while page := store.select_notifications(position + 1, _PAGE):
        for notification in page:
            if notification.id != position + 1:
                gaps.append((position + 1, notification.id - 1))
            position, name = notification.id, str(notification.originator_id)
            counts[name] = counts.get(name, 0) + 1

    known: dict[StreamId, Problem | None] = {}
    problems, others, streams, events = [], [], 0, 0
    for name in sorted(counts):
        stream = StreamId.parse(name)
        if stream is None:
            problems.append(Problem(None, None, "a stored row has a stream name that is malformed"))
        elif wanted(stream):
            streams, events = streams + 1, events + counts[name]
            if problem := diagnose(store, stream, known):
                problems.append(problem)
        else:
            others.append(stream)

    # A gap that a damaged stream accounts for is that stream's problem, and its tenant's.
    if gaps and not any(diagnose(store, stream, known) for stream in others):
        named = any("missing" in problem.reason for problem in problems)
        problems += [] if named else [Problem(None, None, _describe(*gap)) for gap in gaps]
    return problems, streams, events


def _describe(first: int, last: int) -> str:
    where = f"position {first}" if first == last else f"positions {first} to {last}"
    return f"nothing stands at {where}, so a stream was removed whole or an event was moved"
