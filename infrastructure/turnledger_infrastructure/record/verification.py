"""Checks every event of the chosen streams, and the order that all streams share.

The log is read twice on purpose. A resume finds rows by stream and a view finds them by position,
and either way can be damaged alone: an index in SQL, or the order file of a JSONL store.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

from turnledger_domain.ports import Problem
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.record.diagnosis import Diagnosis, diagnose_own, misfiled, opening_of
from turnledger_infrastructure.record.layout import header_or_none, split
from turnledger_infrastructure.record.scanning import in_log_order
from turnledger_infrastructure.stores.base import FIRST, LAST, Store


class Verified(NamedTuple):
    """The problems, and how many streams and events were checked."""

    problems: list[Problem]
    streams: int
    events: int


class Order(NamedTuple):
    """What a walk of the global order found: events by stream, gaps, and rows filed wrongly."""

    counts: Counter[str]
    gaps: list[tuple[int, int]]
    strays: list[Problem]


def verify_log(store: Store, wanted: Callable[[StreamId], bool]) -> Verified:
    order, diagnosis = walk_order(store), Diagnosis(store)
    problems, others, streams, events = list[Problem](), [], 0, 0
    for name in sorted(order.counts):
        stream = StreamId.parse(name)
        if stream is None:
            reason = "a stored row has a stream name that is malformed"
            problems.append(Problem(None, None, reason, "changed"))
        elif stream == ERASURES or wanted(stream):
            problems += filter(None, [diagnosis.of(stream)])
            if stream != ERASURES:
                streams, events = streams + 1, events + order.counts[name]
        elif order.gaps:
            others.append(stream)

    lost, gaps = _name_the_lost(store, order.gaps)
    named = {problem.stream for problem in problems}
    for stray in order.strays + lost:
        if stray.stream not in named and (stray.stream is None or wanted(stray.stream)):
            problems.append(stray)
            named.add(stray.stream)

    # A gap that damaged streams account for is their problem, and their tenants'.
    elsewhere = filter(None, (diagnose_own(store, stream) for stream in others))
    if gaps and not _account_for(store, order, gaps, chain(problems, elsewhere)):
        problems += [Problem(None, None, _describe(*gap), "missing") for gap in gaps]
    return Verified(problems, streams, events)


def walk_order(store: Store) -> Order:
    end, position = store.max_notification_id() or 0, 0
    counts, gaps, strays = Counter(dict.fromkeys(store.streams(), 0)), [], list[Problem]()
    for found in in_log_order(store):
        if found.id != position + 1:
            gaps.append((position + 1, found.id - 1))
        position, name, version = found.id, str(found.originator_id), found.originator_version
        counts[name] += 1
        stored, body = split(found.state)
        header = header_or_none(stored)
        if header is None or header.stream != name or header.version != version:
            row = (position, version, found.topic, stored, body)
            strays += filter(None, [misfiled(store, StreamId.parse(name), row, header)])
    if position < end:
        gaps.append((position + 1, end))
    return Order(counts, gaps, strays)


def _name_the_lost(
    store: Store, gaps: Iterable[tuple[int, int]]
) -> tuple[list[Problem], list[tuple[int, int]]]:
    """The first event that each stream lost to a gap, and the gaps that the store cannot name."""
    lost, unnamed = dict[str, int](), []
    for gap in gaps:
        places = store.placed_at(*gap)
        unnamed += [] if places else [gap]
        for name, version in places:
            lost.setdefault(name, version)
    reason = "the event is missing, or has been replaced by another"
    return [Problem(StreamId.parse(s), v, reason, "missing") for s, v in lost.items()], unnamed


def _account_for(
    store: Store, order: Order, gaps: Iterable[tuple[int, int]], damage: Iterable[Problem]
) -> bool:
    """Whether the damaged streams lack as many events as the gaps have room for."""
    room = sum(last - first + 1 for first, last in gaps)
    for problem in damage:
        if problem.stream is None:
            continue
        if problem.cause == "moved":  # One event, put far enough, leaves a gap of any size.
            return True
        room -= max(_length(store, problem.stream) - order.counts[problem.stream.name], 0)
        if room <= 0:
            return True
    return False


def _length(store: Store, stream: StreamId) -> int:
    """How many events the stream should hold. A fork that has lost its first counts from 1."""
    head = store.head(stream.name)
    last = [row[1] for row in store.read(stream.name, FIRST, LAST, 1, desc=True)]
    opening = opening_of(store, stream)
    inherited = opening.version - 1 if opening and opening.parent else 0
    return max([head.version if head else 0, *last]) - inherited


def _describe(first: int, last: int) -> str:
    where = f"position {first}" if first == last else f"positions {first} to {last}"
    return f"nothing stands at {where}, so a stream was removed or set back, or an event moved"
