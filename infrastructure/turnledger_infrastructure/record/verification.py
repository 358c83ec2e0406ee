"""Checks every event of the chosen streams, and the order that all streams share."""

from collections.abc import Callable

from turnledger_domain.ports import Problem
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.record.diagnosis import diagnose, misfiled
from turnledger_infrastructure.record.layout import header_or_none, split
from turnledger_infrastructure.stores.base import Store, every_notification


def verify_log(
    store: Store,
    wanted: Callable[[StreamId], bool],
) -> tuple[list[Problem], int, int]:
    """Return the problems, and how many streams and events were checked."""
    counts, gaps, strays = _scan(store)
    known: dict[StreamId, Problem | None] = {}
    problems, others, streams, events = [], [], 0, 0
    for name in sorted(counts):
        stream = StreamId.parse(name)
        if stream is None:
            problems.append(Problem(None, None, "a stored row has a stream name that is malformed"))
        elif stream == ERASURES or wanted(stream):
            problems += filter(None, [diagnose(store, stream, known)])
            if stream != ERASURES:
                streams, events = streams + 1, events + counts[name]
        else:
            others.append(stream)
    named = {problem.stream for problem in problems}
    for gap in list(gaps):
        if lost := store.placed_at(*gap):
            gaps.remove(gap)
            reason = "the event is missing, or has been replaced by another"
            strays += [Problem(StreamId.parse(name), version, reason) for name, version in lost]
    for stray in strays:
        if stray.stream not in named and (stray.stream is None or wanted(stray.stream)):
            problems.append(stray)
            named.add(stray.stream)

    # A gap that a damaged stream accounts for is that stream's problem, and its tenant's.
    explained = any("missing" in problem.reason for problem in problems)
    if gaps and not explained and not any(diagnose(store, stream, known) for stream in others):
        problems += [Problem(None, None, _describe(*gap)) for gap in gaps]
    return problems, streams, events


def has_gaps(store: Store) -> bool:
    return bool(_scan(store)[1])


def _scan(store: Store) -> tuple[dict[str, int], list[tuple[int, int]], list[Problem]]:
    """Walk the global order: events per stream, gaps in it, and rows that are filed wrongly."""
    end = store.max_notification_id() or 0
    counts = dict.fromkeys(store.streams(), 0)
    gaps, strays, position = [], list[Problem](), 0
    for found in every_notification(store):
        if found.id != position + 1:
            gaps.append((position + 1, found.id - 1))
        position, name, version = found.id, str(found.originator_id), found.originator_version
        counts[name] = counts.get(name, 0) + 1
        stored, body = split(found.state)
        header = header_or_none(stored)
        if header is None or (header.stream, header.version) != (name, version):
            row = (position, version, found.topic, stored, body)
            strays += filter(None, [misfiled(store, StreamId.parse(name), row, header)])
    if position < end:
        gaps.append((position + 1, end))
    return counts, gaps, strays


def _describe(first: int, last: int) -> str:
    where = f"position {first}" if first == last else f"positions {first} to {last}"
    return f"nothing stands at {where}, so a stream was removed or set back, or an event moved"
