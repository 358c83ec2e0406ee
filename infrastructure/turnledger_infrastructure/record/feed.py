"""The log in its global order, or one tenant's part of it, verified a batch at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from eventsourcing.persistence import Notification

from turnledger_domain.erasure import ErasureBegun, Target
from turnledger_domain.errors import SessionQuarantined, StoreError
from turnledger_domain.events import Recorded
from turnledger_domain.ports import Batch, Cursor, Problem
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.record import layout
from turnledger_infrastructure.record.erasures import ErasedVersions
from turnledger_infrastructure.record.inference import with_charges
from turnledger_infrastructure.record.layout import Header, hash_of, header_or_none
from turnledger_infrastructure.record.mapper import RecordMapper
from turnledger_infrastructure.record.reader import Reader, is_vouched_for
from turnledger_infrastructure.record.verification import diagnose_own, fault_in, misfiled
from turnledger_infrastructure.stores.base import (
    FIRST,
    LAST,
    Head,
    Row,
    Store,
    in_log_order,
    pages_of,
)

_Record = tuple[Row, Header | None, bytes]

_MOST_BYTES = 8 * 2**20


class _Search(NamedTuple):
    """What was found when the log ended at `log_end`, and where its reader has since got to."""

    tenant: str | None
    log_end: int
    problems: list[Problem]
    reader_at: int


class LogFeed:
    """Implements the `Feed` port, and the projections' `StreamFeed`."""

    def __init__(self, store: Store, mapper: RecordMapper) -> None:
        self._store = store
        self._mapper = mapper
        self._reader = Reader(store, mapper)
        self._erased = ErasedVersions(store)
        self._search: _Search | None = None

    @property
    def log_id(self) -> str:
        return self._store.log_id

    def last_position(self, tenant: str | None = None) -> int:
        if tenant is not None:
            return self._store.last_position_of(tenant)
        return self._store.max_notification_id() or 0

    def tenants(self) -> list[str]:
        return sorted(self._store.tenants())

    def erasures(self) -> int:
        head = self._store.head(ERASURES.name)
        return head.version if head else 0

    def targets_since(self, mark: int) -> list[Target] | None:
        head = self._store.head(ERASURES.name)
        if head is None or head.version < mark:
            return None
        try:
            events = [event.data for event in self._reader.forward(ERASURES, max(mark, 1), head)]
        except SessionQuarantined:
            return None
        return [each for data in events if isinstance(data, ErasureBegun) for each in data.targets]

    def cursor_at(self, position: int) -> Cursor | None:
        if position == 0:
            return Cursor()
        found = self._store._headers().select_notifications(position, 1, stop=position)
        return Cursor(found[0].id, hash_of(layout.split(found[0].state)[0])) if found else None

    def ends_at(self, cursor: Cursor, tenant: str) -> bool:
        found = self._store._headers().events_of(tenant, max(cursor.position - 1, 0), 2).events
        ends = [Cursor(each.id, hash_of(layout.split(each.state)[0])) for each in found]
        return ends == ([cursor] if cursor.position else [])

    def read(self, after: int, limit: int, tenant: str | None = None) -> Batch | None:
        by_stream: dict[str, list[_Record]] = defaultdict(list)
        cursor, size, gap = None, 0, False
        for found, follows_gap in self._in_order(after, limit, tenant):
            stored, body = layout.split(found.state)
            row = (found.id, found.originator_version, found.topic, stored, body)
            cursor = Cursor(found.id, hash_of(stored))
            by_stream[str(found.originator_id)].append((row, header_or_none(stored), cursor.hash))
            size, gap = size + len(found.state), gap or follows_gap
            if size >= _MOST_BYTES:
                break
        if cursor is None:
            return None

        events: list[Recorded] = []
        damage: list[Problem] = []
        left_out: list[tuple[str, Cursor]] = []
        for name, records in by_stream.items():
            stream = StreamId.parse(name)
            if stream is None or not self._is_whole(
                stream, records, LAST if tenant is None else after
            ):
                unsound = {row[0]: hash for row, _, hash in records}
                records, problems = self._sound_part(stream, records)
                for row, _, _ in records:
                    unsound.pop(row[0], None)
                left_out += [(stream.tenant, Cursor(*at)) for at in unsound.items() if stream]
                if tenant is not None and stream and not problems:
                    self._require_none_skipped(stream, records, after)
                damage += problems
            opened = [
                self._mapper.open(stream, header, hash, row[4], row[0])
                for row, header, hash in records
                if stream and header
            ]
            events += with_charges(self._reader, opened)
        damage += self._fallen_out(tenant, after, cursor, gap=gap)
        if tenant is not None:
            damage = [each for each in damage if each.stream and each.stream.tenant == tenant]
        events.sort(key=attrgetter("position"))
        return Batch(events, damage, cursor, left_out)

    def events_of(self, stream: StreamId, first: int, last: int) -> Iterator[Recorded]:
        events = self._reader.forward(stream, first, self._reader.tip(stream, last))
        return with_charges(self._reader, events)

    def _in_order(
        self, after: int, limit: int, tenant: str | None
    ) -> Iterator[tuple[Notification, bool]]:
        """Each event, and whether one may have been lost near it."""
        if tenant is None:
            for due, found in enumerate(in_log_order(self._store, after, count=limit), after + 1):
                yield found, found.id != due
        else:
            for page in pages_of(self._store, tenant, after, count=limit):
                yield from ((found, page.lost) for found in page.events)

    def _sound_part(
        self, stream: StreamId | None, records: list[_Record]
    ) -> tuple[list[_Record], list[Problem]]:
        problem = stream and diagnose_own(self._store, stream)
        sound, problems = [], [problem] if problem else []
        for record in records:
            row, header, _ = record
            if stray := misfiled(self._store, stream, row, header):
                problems += [stray] if stray.stream else []
            elif stream and not fault_in(stream, row, header, self._erased):
                sound += [] if problem and row[1] >= (problem.version or 0) else [record]
        return sound, problems

    def _require_none_skipped(self, stream: StreamId, records: list[_Record], after: int) -> None:
        given = {row[1] for row, _, _ in records}
        for version in {version - 1 for version in given} - given:
            if any(row[0] > after for row in self._store.read(stream.name, version, version)):
                raise StoreError(
                    "The store's index of tenants lacks events. The log is unharmed: run "
                    "`turnledger rebuild` to make the index again."
                )

    def _fallen_out(
        self, tenant: str | None, after: int, reached: Cursor, *, gap: bool
    ) -> Sequence[Problem]:
        """A stream that has lost its first or last events from the order shows only as a gap.

        Finding those takes a look at every stream, so one look serves a reader for all its gaps.
        """
        search = self._search
        if search and not (
            (search.tenant, search.reader_at) == (tenant, after)
            and reached.position <= search.log_end
        ):
            search = None
        if gap and not search:
            search = _Search(tenant, self.last_position(), list(self._without_ends(tenant)), after)
        if search:
            self._search = search._replace(reader_at=reached.position)
        return search.problems if search and gap else ()

    def _without_ends(self, tenant: str | None) -> Iterator[Problem]:
        for name in self._store.streams() if tenant is None else self._store.streams_of(tenant):
            ends = [
                *self._store.read(name, FIRST, LAST, 1),
                *self._store.read(name, FIRST, LAST, 1, desc=True),
            ]
            stream = None if ends and all(row[0] > 0 for row in ends) else StreamId.parse(name)
            if stream and (problem := diagnose_own(self._store, stream)):
                yield problem

    def _is_whole(self, stream: StreamId, records: Sequence[_Record], read_to: int) -> bool:
        """Whether the records follow on from what precedes them, and what follows agrees."""
        (position, version, *_), first, _ = records[0]
        if first is None:
            return False
        previous = Head(version - 1, first.prev)
        if version != 1 and not first.parent:
            before = self._store.read(stream.name, version - 1, version - 1)
            if not before or before[0][0] > min(position, read_to):
                return False
            previous = Head(version - 1, hash_of(before[0][3]))
        for row, header, hash in records:
            if (
                not header
                or fault_in(stream, row, header, self._erased)
                or (row[1] - 1, header.prev) != previous
            ):
                return False
            previous = Head(row[1], hash)
        return is_vouched_for(self._store, stream, previous)
