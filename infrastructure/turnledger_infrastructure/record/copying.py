"""Copies records byte for byte, so hashes survive and no event type need be known."""

from collections.abc import Callable, Iterator, Sequence

from eventsourcing.persistence import IntegrityError, Notification

from turnledger_domain.erasure import Target
from turnledger_domain.ports import Problem
from turnledger_domain.runs import to_runs
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.erasures import erasure_in
from turnledger_infrastructure.record.layout import decode_header, hash_of, header_or_none, split
from turnledger_infrastructure.stores.base import Advance, Head, Store, every_notification

_MOST_EVENTS, _MOST_BYTES = 500, 8 * 2**20


class Copier:
    """Copies what the target lacks, whole commits at a time, so it can stop and go on anywhere.

    `to_erase` collects what the source has erased and the target still holds, and `erased_there`
    what the target has erased and the source still holds.
    """

    def __init__(self, source: Store, target: Store) -> None:
        self._source, self._target = source, target
        self.events = 0
        self.refused: dict[StreamId, Problem] = {}
        self.to_erase: list[Target] = []
        self.erased_there: list[Target] = []

    def run(self, wanted: Callable[[StreamId], bool], progress: Callable[[int], None]) -> None:
        for stream, records in _commits(self._source, wanted):
            if stream not in self.refused:
                self._copy(stream, records)
            progress(records[-1].id)

    def _copy(self, stream: StreamId, records: Sequence[Notification]) -> None:
        name = stream.name
        there = self._target.read(
            name, records[0].originator_version, records[-1].originator_version
        )
        blank = []
        for row, record in zip(there, records, strict=False):
            stored, body = split(record.state)
            if row[3] != stored:
                return self._refuse(stream, record, "the destination has another history from here")
            blank += [row[1]] if row[4] is None and body is not None else []
        self.erased_there += [Target(name, to_runs(blank))] if blank else []
        if new := records[len(there) :]:
            self._insert(stream, new)
        for record in records if stream not in self.refused else ():
            if record.topic == ContentErased.event_type:
                self._note_erasure(name, record)
        return None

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
            return self._refuse(stream, records[0], "the destination has another history from here")
        self.events += len(records)
        return None

    def _note_erasure(self, name: str, record: Notification) -> None:
        erasure = erasure_in(split(record.state)[0])
        for first, last in erasure.versions if erasure else ():
            pages = range(first, last + 1, _MOST_EVENTS)
            rows = (
                r
                for v in pages
                for r in self._target.read(name, v, min(v + _MOST_EVENTS - 1, last))
            )
            if erasure and any(row[4] is not None for row in rows):
                self.to_erase.append(Target(name, erasure.versions, erasure.whole))
                return

    def _refuse(self, stream: StreamId, record: Notification, reason: str) -> None:
        self.refused[stream] = Problem(stream, record.originator_version, reason)


def _commits(
    store: Store, wanted: Callable[[StreamId], bool]
) -> Iterator[tuple[StreamId, list[Notification]]]:
    """Runs of whole commits of one stream. Joining them saves a sync for each."""
    run: list[Notification] = []
    current, size, ended = None, 0, True
    for record in every_notification(store):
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
