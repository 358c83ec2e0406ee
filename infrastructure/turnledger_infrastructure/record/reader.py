"""The one way that a stream is read: verified, upcast and decoded.

Reads go backwards from a trusted hash, so each event is vouched for by the one after it before it
is decoded. Anything amiss is handed to `diagnose`, which names the version.
"""

import shlex
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from hashlib import sha256
from typing import NamedTuple

from turnledger_domain.errors import LedgerError, LogRewound, SessionQuarantined
from turnledger_domain.events import Recorded
from turnledger_domain.ports import Problem
from turnledger_domain.runs import Runs, merged, versions_in
from turnledger_domain.streams import SESSION, StreamId
from turnledger_infrastructure.record import layout
from turnledger_infrastructure.record.erasures import ErasedVersions
from turnledger_infrastructure.record.layout import Header, hash_of, header_or_none
from turnledger_infrastructure.record.mapper import RecordMapper
from turnledger_infrastructure.record.verification import diagnose, fault_in, opening_of
from turnledger_infrastructure.stores.base import FIRST, LAST, Head, Row, Store

_FIRST_PAGE, _LARGEST_PAGE = 128, 512
_MOST_DEPTHS = 4096
_GAP_WORTH_READING = 8  # A few extra rows cost less than another query.


class Loaded(NamedTuple):
    """The events from the last resume point on, and the earlier ones that it carries."""

    carried: list[Recorded]
    events: list[Recorded]
    resumed: Head | None = None
    """The last event that was skipped, if any was."""


class Segment(NamedTuple):
    """The part of a history that one stream holds. A fork's history has several."""

    stream: StreamId
    first: int
    last: int


class Reader:
    """`found` is told of damage before it is raised, whoever was reading."""

    def __init__(
        self,
        store: Store,
        mapper: RecordMapper,
        found: Callable[[Sequence[Problem]], None] = lambda _: None,
    ) -> None:
        self.found = found
        self._store = store
        self._mapper = mapper
        self._erased = ErasedVersions(store)
        self._depths: dict[StreamId, int] = {}

    def head(self, stream: StreamId) -> Head | None:
        """None if there is no such stream."""
        head = self._store.head(stream.name)
        if beyond := self._store.read(stream.name, head.version + 1 if head else FIRST, LAST, 1):
            # Either a commit landed between the two reads, or the head has been set back.
            head = self._store.head(stream.name)
            if head is None or head.version < beyond[0][1]:
                raise self.damage(stream)
        return head

    def load(self, stream: StreamId, end: Head) -> Loaded:
        """Read what the state at `end` needs, which costs what its live context costs."""
        events = []
        for header, event in self.backward(stream, end):
            events.append(event)
            if header.carry:
                carried = self.pick(stream, header.carry.versions)
                if layout.carry_digest(e.hash for e in carried) != header.carry.digest:
                    raise self.damage(stream)
                return Loaded(carried, events[::-1], Head(header.version - 1, header.prev))
        return Loaded([], events[::-1])

    def forward(
        self, stream: StreamId, first: int, end: Head, previous: bytes | None = None
    ) -> Iterator[Recorded]:
        """Every event from version `first` to `end`, a page in memory at a time.

        `previous` is the hash that the caller holds for the version before `first`, if any.
        """
        while first <= end.version:
            last = min(first + _LARGEST_PAGE - 1, end.version)
            tip = end if last == end.version else self.tip(stream, last)
            page = list(self.backward(stream, tip, first, _LARGEST_PAGE))
            if previous is not None and page[-1][0].prev != previous:
                raise self.damage(stream)
            yield from (event for _, event in reversed(page))
            first, previous = last + 1, tip.hash

    def backward(
        self, stream: StreamId, end: Head, first: int = 1, page: int = _FIRST_PAGE
    ) -> Iterator[tuple[Header, Recorded]]:
        version, expected = end
        decode_header, open_record = layout.decode_header, self._mapper.open
        while version >= first:
            low = max(first, version - page + 1)
            for owner, rows in self._rows(stream, low, version):
                name = owner.name
                for position, _, _, stored, body in reversed(rows):
                    if sha256(stored).digest() != expected:
                        raise self.damage(stream)
                    try:
                        header = decode_header(stored)
                    except layout.UNREADABLE:
                        raise self.damage(stream) from None
                    if body is None:
                        sound = self._erased.include(owner, version)
                    else:
                        sound = sha256(body).digest() == header.digest
                    if not sound or header.version != version or header.stream != name:
                        raise self.damage(stream)
                    yield header, open_record(owner, header, expected, body, position)
                    version, expected = version - 1, header.prev
            if version >= low:
                raise self.damage(stream)
            page = min(page * 2, _LARGEST_PAGE)

    def pick(
        self, stream: StreamId, versions: Runs, holder: StreamId | None = None
    ) -> list[Recorded]:
        """Read scattered events. The caller must compare their hashes with ones that it trusts.

        To name the `holder` of the last of them saves the climb to it.
        """
        wanted = set(versions_in(versions))
        events: dict[int, Recorded] = {}
        for first, last in merged(versions, gap=_GAP_WORTH_READING):
            for owner, rows in self._rows(stream, first, last, holder):
                for row in rows:
                    position, version, _, stored, body = row
                    if version not in wanted:
                        continue
                    header = header_or_none(stored)
                    if header is None or fault_in(owner, row, header, self._erased):
                        raise self.damage(stream)
                    hash = hash_of(stored)
                    events[version] = self._mapper.open(owner, header, hash, body, position)
        if len(events) < len(wanted):
            raise self.damage(stream)
        return [events[version] for version in sorted(events)]

    def tip(self, stream: StreamId, version: int) -> Head:
        """A trusted hash for a version in the history, from which to read backwards."""
        for owner, rows in self._rows(stream, version, version):
            if rows:
                return self._vouch(stream, owner, rows[0])
        raise self.damage(stream)

    def at(self, stream: StreamId, version: int) -> Recorded:
        return next(self.backward(stream, self.tip(stream, version), version))[1]

    def version_at(self, stream: StreamId, time: datetime, last: int) -> int:
        """The last version recorded by `time`, or 0. Times never run backwards in a stream."""
        low = 0
        while low < last:
            middle = (low + last + 1) // 2
            low, last = (
                (middle, last) if self.at(stream, middle).time <= time else (low, middle - 1)
            )
        return low

    def lineage(self, stream: StreamId, last: int) -> list[Segment]:
        """The streams that hold versions 1 to `last` of this history, newest first."""
        return list(self.segments(stream, last))

    def holder(self, stream: StreamId, version: int) -> Segment:
        """The first of the `lineage`, without the cost of the rest."""
        return next(self.segments(stream, version))

    def depth(self, stream: StreamId) -> int:
        """How many forks lie between a stream and its root. It is unverified, and remembered."""
        climbed, owner, depths = dict[StreamId, None](), stream, self._depths
        while (depth := depths.get(owner)) is None:
            opening = None if owner in climbed else opening_of(self._store, owner)
            parent = StreamId.parse(opening.parent) if opening and opening.parent else None
            if parent is None:
                break
            climbed[owner], owner = None, parent
        if len(depths) >= _MOST_DEPTHS:
            depths.clear()
        depths[stream] = found = (depth or 0) + len(climbed)
        return found

    def segments(self, stream: StreamId, last: int) -> Iterator[Segment]:
        """The `lineage`, read only as far as it is taken."""
        owner: StreamId | None = stream
        while owner:
            first, parent = self._opening(stream, owner)
            if first <= last:
                yield Segment(owner, first, last)
            owner, last = parent, min(last, first - 1)

    def damage(self, stream: StreamId) -> LedgerError:
        if problem := diagnose(self._store, stream):
            self.found([problem])
            return quarantine(problem)
        return LogRewound(
            f"{stream} no longer has the history that was read from it. The store may have been "
            "restored from a backup. Open it again."
        )

    def _rows(
        self, stream: StreamId, first: int, last: int, holder: StreamId | None = None
    ) -> Iterator[tuple[StreamId, Sequence[Row]]]:
        """Unverified rows by the stream that holds them, newest stream first."""
        owner: StreamId | None = holder or stream
        while owner and first <= last:
            rows = self._store.read(owner.name, first, last)
            yield owner, rows
            if rows and rows[0][1] == first:
                return
            start, owner = self._opening(stream, owner)
            last = min(last, start - 1)

    def _opening(self, stream: StreamId, owner: StreamId) -> tuple[int, StreamId | None]:
        """Where `owner` starts, and the stream that it was forked from."""
        rows = self._store.read(owner.name, FIRST, LAST, 1)
        header = header_or_none(rows[0][3]) if rows else None
        if header is None or (header.version != 1) != bool(header.parent):
            raise self.damage(stream)
        self._vouch(stream, owner, rows[0])
        return header.version, StreamId.parse(header.parent) if header.parent else None

    def _vouch(self, stream: StreamId, owner: StreamId, row: Row) -> Head:
        found = Head(row[1], hash_of(row[3]))
        if not is_vouched_for(self._store, owner, found):
            # The fault may lie in what follows, and the history before a fault is still good.
            problem = diagnose(self._store, stream)
            if problem and (problem.version or 0) <= found.version:
                self.found([problem])
                raise quarantine(problem)
        return found


def is_vouched_for(store: Store, stream: StreamId, event: Head) -> bool:
    """Whether the stream's head, or else its next event, has this hash for the event."""
    if store.head(stream.name) == event:
        return True
    following = store.read(stream.name, event.version + 1, event.version + 1)
    header = header_or_none(following[0][3]) if following else None
    return header is not None and header.prev == event.hash


def quarantine(problem: Problem) -> SessionQuarantined:
    version = problem.version or 0
    command = shlex.join(["turnledger", "recover", problem.session_id or ""])
    way_out = f"See what can be salvaged:  {command}"
    if problem.stream and problem.stream.kind != SESSION:
        way_out = "Restore a backup, or erase it whole to use its id again."
    return SessionQuarantined(
        f"{problem.stream} is quarantined at version {version}: {problem.reason}. Its data is "
        f"untouched.\n{way_out}",
        session_id=problem.session_id or "",
        version=version,
        reason=problem.reason,
    )
