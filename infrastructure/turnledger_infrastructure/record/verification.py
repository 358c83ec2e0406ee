"""Finds damage: in a whole log, or the first bad version of one stream.

The log is read twice on purpose. A resume finds rows by stream and a view finds them by position,
and either way can be damaged alone: an index in SQL, or the order file of a JSONL store.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from turnledger_domain.ports import Problem
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.record.erasures import ErasedVersions
from turnledger_infrastructure.record.layout import Header, hash_of, header_or_none, split
from turnledger_infrastructure.stores.base import (
    FIRST,
    LAST,
    OWNER_TOPICS,
    Head,
    Row,
    Store,
    in_log_order,
    in_tenant_order,
    pages_of,
    rows_of,
    tenant_in,
)

_PLACES_AT_ONCE = 8192

_MISSING = "the event is missing"
_OUT_OF_PLACE = "the event is out of place in the log's order"


def diagnose(store: Store, stream: StreamId) -> Problem | None:
    """Check a stream and, for a fork, what it inherits."""
    return Diagnosis(store).of(stream)


class Diagnosis:
    """Diagnoses many streams. It remembers only parents, so that their forks need not read them."""

    def __init__(self, store: Store) -> None:
        self._store, self._erased = store, ErasedVersions(store)
        self._parents: dict[StreamId, Problem | None] = {}

    @property
    def used_journal(self) -> bool:
        return self._erased.used_journal

    def of(self, stream: StreamId) -> Problem | None:
        first = self._first_problem(stream)
        if first and first.stream != stream:
            reason = f"{first.reason} (inherited from {first.session_id})"
            return replace(first, stream=stream, reason=reason)
        return first

    def _first_problem(self, stream: StreamId) -> Problem | None:
        """Climb to the root or to a known parent, and then hand the damage down."""
        climbed: dict[StreamId, tuple[Problem | None, int]] = {}
        owner: StreamId | None = stream
        while owner and owner not in climbed and owner not in self._parents:
            problem, parent, forked_at = self._own_part(owner)
            climbed[owner], owner = (problem, forked_at), parent
        first = self._parents.get(owner) if owner else None
        for owner, (problem, forked_at) in reversed(climbed.items()):
            inherited = first if first and (first.version or 0) <= forked_at else None
            first = _earliest([problem, inherited])
            if owner != stream:
                self._parents[owner] = first
        return first

    def _own_part(self, stream: StreamId) -> tuple[Problem | None, StreamId | None, int]:
        """The stream's own problem, its parent, and the version at which it was forked."""
        # The head comes first, so that a commit which lands meanwhile is not taken for a cut tail.
        head, rows = self._store.head(stream.name), rows_of(self._store, stream.name)
        start = list(islice(rows, 1))
        problem = _check(self._store, stream, head, chain(start, rows), self._erased)
        opening = header_or_none(start[0][3]) if start else None
        parent = StreamId.parse(opening.parent) if opening and opening.parent else None
        if not opening or not parent or (problem and problem.version == start[0][1]):
            return problem, None, 0
        at, reason = opening.version - 1, "the event that was forked is changed or missing"
        joint = self._store.read(parent.name, at, at)
        if not joint or hash_of(joint[0][3]) != opening.prev:
            broken = Problem(parent, at, reason, "changed" if joint else "missing")
            problem = _earliest([problem, broken])
        return problem, parent, at


def diagnose_own(store: Store, stream: StreamId) -> Problem | None:
    """Check a stream, but not what it inherits."""
    head, rows = store.head(stream.name), rows_of(store, stream.name)
    return _check(store, stream, head, rows, ErasedVersions(store))


def with_origin(store: Store, problem: Problem) -> list[Problem]:
    """The problem, and the same in the stream that holds the bad event, if a fork inherits it."""
    holder, passed = problem.stream, set[StreamId]()
    while holder and holder not in passed:
        passed.add(holder)
        opening = opening_of(store, holder)
        if not (opening and opening.parent and (problem.version or 0) < opening.version):
            break
        holder = StreamId.parse(opening.parent)
    origin = diagnose_own(store, holder) if holder and holder != problem.stream else None
    return [problem, origin] if origin else [problem]


def opening_of(store: Store, stream: StreamId) -> Header | None:
    """The header of the first row that the stream holds, unverified."""
    rows = store.read(stream.name, FIRST, LAST, 1)
    return header_or_none(rows[0][3]) if rows else None


def _earliest(problems: Iterable[Problem | None]) -> Problem | None:
    return min(filter(None, problems), key=lambda problem: problem.version or 0, default=None)


def _check(
    store: Store, stream: StreamId, head: Head | None, rows: Iterable[Row], erased: ErasedVersions
) -> Problem | None:
    last: Row | None = None
    last_hash, records = b"", ((row, header_or_none(row[3])) for row in rows)
    for this, following in pairwise(chain(records, [None])):
        assert this is not None
        row, header = this
        position, version, _, stored, _ = row
        if head is None or version > head.version:
            head = store.head(stream.name)  # A commit may have landed since it was read.
            if head and version > head.version and (last is None or version == last[1] + 1):
                reason = "the event lies beyond the stream's head"
                return Problem(stream, version, reason, "changed")
        if last and version != last[1] + 1:
            return Problem(stream, last[1] + 1, _MISSING, "missing")
        if fault := fault_in(stream, row, header, erased):
            return Problem(stream, version, fault, "changed")
        assert header is not None
        if last is None and version != 1 and not header.parent:
            return Problem(stream, version - 1, _MISSING, "missing")
        if last and header.prev != last_hash:
            # One of the two was changed. If what follows vouches for this one, it was the other.
            vouched = hash_of(stored) == _expected_hash(following and following[1], head, version)
            culprit = last[1] if vouched else version
            return Problem(stream, culprit, "the header was changed", "changed")
        # A store that gives no positions gives 0 for all.
        if position < 0 or (last and position == 0 < last[0]):
            return Problem(stream, version, _OUT_OF_PLACE, "moved")
        if last and (position < last[0] or last[0] == 0 < position):
            return Problem(stream, last[1], _OUT_OF_PLACE, "moved")
        last, last_hash = row, hash_of(stored)
    return _check_end(stream, head, last, last_hash)


def fault_in(
    stream: StreamId, row: Row, header: Header | None, erased: ErasedVersions
) -> str | None:
    """What is wrong with one record, seen alone."""
    _, version, topic, _, body = row
    if header is None:
        return "the header was changed and cannot be read"
    if header.stream != stream.name:
        return "the event belongs to another stream, or its header was changed"
    if header.version != version:
        return f"the event is out of order: its header says version {header.version}"
    if header.type != topic:
        return "the event's type was changed"
    if body is None:
        accounted_for = erased.include(stream, version)
        return None if accounted_for else "the body is missing, and no erasure accounts for it"
    if hash_of(body) != header.digest:
        return "the content was changed"
    return None


def misfiled(
    store: Store, stream: StreamId | None, row: Row, header: Header | None
) -> Problem | None:
    """Damage that `diagnose` cannot see: a row in the global order that its stream lacks."""
    position, version = row[:2]
    if stream and any(found[0] == position for found in store.read(stream.name, version, version)):
        return None
    if header and (rightful := StreamId.parse(header.stream)):
        reason = "the event is filed under another name or version"
        return Problem(rightful, header.version, reason, "changed")
    return Problem(None, None, f"the row at position {position} belongs to no stream", "changed")


def _expected_hash(following: Header | None, head: Head | None, version: int) -> bytes | None:
    if head and head.version == version:
        return head.hash
    return following.prev if following else None


def _check_end(
    stream: StreamId, head: Head | None, last: Row | None, last_hash: bytes
) -> Problem | None:
    if last is None:
        return head and Problem(stream, 1, "every event of the stream is missing", "missing")
    version = last[1]
    if head is None:
        reason = "the stream's head is missing, so its end is unproven"
        return Problem(stream, version, reason, "missing")
    if head.version > version:
        reason = f"the tail is missing, up to version {head.version}"
        return Problem(stream, version + 1, reason, "missing")
    if head.hash != last_hash:
        return Problem(stream, version, "the header, or the stream's head, was changed", "changed")
    if (header := header_or_none(last[3])) and header.more:
        return Problem(stream, version + 1, "the rest of the last commit is missing", "missing")
    return None


class Verified(NamedTuple):
    """The problems, and how many streams and events were checked."""

    problems: list[Problem]
    streams: int
    events: int


class Order(NamedTuple):
    """What a walk of the global order found: events by stream, gaps, and rows filed wrongly.

    `naming` counts, by tenant, the events that can name a user. The walk stopped at `end`.
    """

    counts: Counter[str]
    gaps: list[tuple[int, int]]
    strays: list[Problem]
    naming: Counter[str | None]
    end: int


def verify_tenant(store: Store, tenant: str, wanted: Callable[[StreamId], bool]) -> Verified:
    """It reads the tenant's own events. Only the whole log can explain a gap among them."""
    end, counts = store.max_notification_id() or 0, walk_tenant(store, tenant)
    if counts is None:
        return verify_log(store, wanted, indexed=lambda name: name == tenant)
    diagnosis = Diagnosis(store)
    streams = [s for s in map(StreamId.parse, sorted(counts)) if s and wanted(s)]
    problems = list(filter(None, map(diagnosis.of, streams)))
    # What all tenants share is checked for one that has it to itself, or whose events rest on it.
    journal = store.head(ERASURES.name)
    is_alone = counts.total() + (journal.version if journal else 0) >= end
    if is_alone or diagnosis.used_journal:
        problems[:0] = filter(None, [diagnosis.of(ERASURES)])
    for first in range(1, end + 1, _PLACES_AT_ONCE) if is_alone else ():
        store.placed_at(first, min(first + _PLACES_AT_ONCE - 1, end))  # It raises at damage.
    return Verified(problems, len(streams), sum(counts[stream.name] for stream in streams))


def walk_tenant(store: Store, tenant: str) -> Counter[str] | None:
    """Events by stream. None if there is no index, or any event seems lost, misfiled or moved."""
    if not store._has_tenant_index() or store._has_lost(tenant):
        return None
    # The heads come first, so that a commit which lands meanwhile is not taken for a lost one.
    heads = {name: store.head(name) for name in store.streams_of(tenant)}
    counts, reached = Counter[str](), dict[str, int]()
    for page in pages_of(store, tenant):
        if page.lost:
            return None
        for found in page.events:
            name, version = str(found.originator_id), found.originator_version
            header = header_or_none(split(found.state)[0])
            if header is None or (header.stream, header.version) != (name, version):
                return None
            if version - 1 != reached.get(name, version - 1 if header.parent else 0):
                return None
            counts[name], reached[name] = counts[name] + 1, version
    if any(head is None or reached.get(name, 0) < head.version for name, head in heads.items()):
        return None
    return counts if all(map(StreamId.parse, counts)) else None


def verify_log(
    store: Store,
    wanted: Callable[[StreamId], bool],
    *,
    indexed: Callable[[str], bool] | None = None,
) -> Verified:
    """The index of tenants is checked too, for those that `indexed` picks."""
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
    if indexed and store._has_tenant_index():
        problems += islice(_unindexed(store, order, indexed), 1)
    return Verified(problems, streams, events)


def _unindexed(store: Store, order: Order, wanted: Callable[[str], bool]) -> Iterator[Problem]:
    held = Counter[str | None]()
    for name, count in order.counts.items():
        held[tenant_in(name)] += count
    for tenant in filter(wanted, filter(None, held)):
        for topics, count in (((), held[tenant]), (OWNER_TOPICS, order.naming[tenant])):
            listed = in_tenant_order(store, tenant, topics=topics)
            if sum(found.id <= order.end for found in listed) < count:
                reason = "its index of tenants lacks events, which `turnledger rebuild` puts back"
                yield Problem(None, None, reason, "missing")


def walk_order(store: Store) -> Order:
    end, position = store.max_notification_id() or 0, 0
    counts, gaps, strays = Counter(dict.fromkeys(store.streams(), 0)), [], list[Problem]()
    naming = Counter[str | None]()
    for found in in_log_order(store):
        if found.id != position + 1:
            gaps.append((position + 1, found.id - 1))
        position, name, version = found.id, str(found.originator_id), found.originator_version
        counts[name] += 1
        if found.topic in OWNER_TOPICS:
            naming[tenant_in(name)] += 1
        stored, body = split(found.state)
        header = header_or_none(stored)
        if header is None or header.stream != name or header.version != version:
            row = (position, version, found.topic, stored, body)
            strays += filter(None, [misfiled(store, StreamId.parse(name), row, header)])
    if position < end:
        gaps.append((position + 1, end))
    return Order(counts, gaps, strays, naming, position)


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
