"""Copies records byte for byte, so hashes survive and no event type need be known."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from eventsourcing.persistence import IntegrityError, Notification

from turnledger_domain.ports import Problem
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.layout import decode_header, hash_of, header_or_none, split
from turnledger_infrastructure.stores.base import Advance, Head, Store, in_log_order

_MOST_EVENTS, _MOST_BYTES = 500, 8 * 2**20
_DIVERGED = "the destination has another history from here"


class Copier:
    """Copies what the target lacks, whole commits at a time, so it can stop and go on anywhere."""

    def __init__(self, source: Store, target: Store) -> None:
        self._source, self._target = source, target
        self.events = 0
        self.refused: dict[StreamId, Problem] = {}

    def run(
        self,
        wanted: Callable[[StreamId], bool],
        keeps_back: Callable[[StreamId, int], bool],
        progress: Callable[[int], None],
    ) -> None:
        """An event that is kept back is copied without its body."""
        for stream, records in _commits(self._source, wanted):
            if stream not in self.refused and (new := self._lacking(stream, records)):
                self._insert(
                    stream,
                    [_blank(r) if keeps_back(stream, r.originator_version) else r for r in new],
                )
            progress(records[-1].id)

    def _lacking(self, stream: StreamId, records: list[Notification]) -> list[Notification]:
        first, last = records[0].originator_version, records[-1].originator_version
        there = self._target.read(stream.name, first, last)
        for row, record in zip(there, records, strict=False):
            if row[3] != split(record.state)[0]:
                self._refuse(stream, record, _DIVERGED)
                return []
        return records[len(there) :]

    def _insert(self, stream: StreamId, records: Sequence[Notification]) -> None:
        first = decode_header(split(records[0].state)[0])
        if first.parent:
            joint = self._target.read(first.parent, first.version - 1, first.version - 1)
            if not joint or hash_of(joint[0][3]) != first.prev:
                return self._refuse(
                    stream, records[0], "the destination lacks what it was forked from"
                )
        expected = (
            None if first.version == 1 or first.parent else Head(first.version - 1, first.prev)
        )
        head = Head(records[-1].originator_version, hash_of(split(records[-1].state)[0]))
        try:
            self._target.insert_events(records, advance=Advance(stream.name, expected, head))
        except IntegrityError:
            return self._refuse(stream, records[0], _DIVERGED)
        self.events += len(records)
        return None

    def _refuse(self, stream: StreamId, record: Notification, reason: str) -> None:
        self.refused[stream] = Problem(stream, record.originator_version, reason, "diverged")


def _blank(record: Notification) -> Notification:
    return dataclasses.replace(record, state=split(record.state)[0])


def _commits(
    store: Store, wanted: Callable[[StreamId], bool]
) -> Iterator[tuple[StreamId, list[Notification]]]:
    """Runs of whole commits of one stream. Joining them saves a sync for each."""
    run: list[Notification] = []
    current, size, ended = None, 0, True
    for record in in_log_order(store):
        stream = StreamId.parse(str(record.originator_id))
        if stream is None or not wanted(stream):
            continue
        full = ended and (len(run) >= _MOST_EVENTS or size >= _MOST_BYTES)
        if current and (stream != current or full):
            yield current, run
            run, size = [], 0
        header = header_or_none(split(record.state)[0])
        run.append(record)
        current, size, ended = stream, size + len(record.state), not (header and header.more)
    if current:
        yield current, run
