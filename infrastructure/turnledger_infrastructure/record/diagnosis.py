"""The slow, careful read that names the first bad event of a stream."""

from itertools import chain, pairwise

from turnledger_domain.ports import Problem
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.erasures import ErasedVersions
from turnledger_infrastructure.record.layout import Header, hash_of, header_or_none
from turnledger_infrastructure.stores.base import FIRST, LAST, Head, Row, Store, every_row

MISSING = "the event is missing"
_OUT_OF_PLACE = "the event is out of place in the log's order"


def diagnose(
    store: Store, stream: StreamId, known: dict[StreamId, Problem | None] | None = None
) -> Problem | None:
    """Check a stream and, for a fork, what it inherits. `known` saves reading a parent twice."""
    known = {} if known is None else known
    problems: list[Problem] = []
    owner, upto, visited = stream, LAST, set()
    while owner not in visited:
        visited.add(owner)
        if owner not in known:
            known[owner] = diagnose_own(store, owner)
        problem = known[owner]
        if problem and (problem.version or 0) <= upto:
            problems.append(problem)
        rows = store.read(owner.name, FIRST, LAST, limit=1)
        opening = header_or_none(rows[0][3]) if rows else None
        parent = StreamId.parse(opening.parent) if opening and opening.parent else None
        if not opening or not parent or (problem and problem.version == rows[0][1]):
            break
        at = opening.version - 1
        joint = store.read(parent.name, at, at)
        if at <= upto and not (joint and hash_of(joint[0][3]) == opening.prev):
            problems.append(Problem(parent, at, "the event that was forked is changed or missing"))
        owner, upto = parent, min(upto, at)
    first = min(problems, key=lambda problem: problem.version or 0, default=None)
    if first and first.stream != stream:
        return Problem(stream, first.version, f"{first.reason} (inherited from {first.session_id})")
    return first


def diagnose_own(store: Store, stream: StreamId) -> Problem | None:
    head = store.head(stream.name)
    last: Row | None = None
    last_hash, erased = b"", ErasedVersions(store)
    rows = ((row, header_or_none(row[3])) for row in every_row(store, stream.name))
    for this, following in pairwise(chain(rows, [None])):
        assert this is not None
        row, header = this
        position, version, _, stored, _ = row
        if head is None or version > head.version:
            head = store.head(stream.name)  # A commit may have landed since it was read.
            if head and version > head.version and (last is None or version == last[1] + 1):
                return Problem(stream, version, "the event lies beyond the stream's head")
        if last and version != last[1] + 1:
            return Problem(stream, last[1] + 1, MISSING)
        if reason := fault_in(stream, row, header, erased):
            return Problem(stream, version, reason)
        assert header is not None
        if last is None and version != 1 and not header.parent:
            return Problem(stream, version - 1, MISSING)
        if last and header.prev != last_hash:
            # One of the two was changed. If what follows vouches for this one, it was the other.
            vouched = hash_of(stored) == _expected_hash(following and following[1], head, version)
            return Problem(stream, last[1] if vouched else version, "the header was changed")
        # A store that gives no positions gives 0 for all.
        if position < 0 or (last and position == 0 < last[0]):
            return Problem(stream, version, _OUT_OF_PLACE)
        if last and (position < last[0] or last[0] == 0 < position):
            return Problem(stream, last[1], _OUT_OF_PLACE)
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
        return Problem(rightful, header.version, "the event is filed under another name or version")
    return Problem(None, None, f"the row at position {position} belongs to no stream")


def _expected_hash(following: Header | None, head: Head | None, version: int) -> bytes | None:
    if head and head.version == version:
        return head.hash
    return following.prev if following else None


def _check_end(
    stream: StreamId, head: Head | None, last: Row | None, last_hash: bytes
) -> Problem | None:
    if last is None:
        return head and Problem(stream, 1, "every event of the stream is missing")
    version = last[1]
    if head is None:
        return Problem(stream, version, "the stream's head is missing, so its end is unproven")
    if head.version > version:
        return Problem(stream, version + 1, f"the tail is missing, up to version {head.version}")
    if head.hash != last_hash:
        return Problem(stream, version, "the header, or the stream's head, was changed")
    if (header := header_or_none(last[3])) and header.more:
        return Problem(stream, version + 1, "the rest of the last commit is missing")
    return None
