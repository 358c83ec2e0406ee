"""What an erasure will reach. It reads raw rows, so that damage hides nothing from it."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

from turnledger_domain.erasure import Target
from turnledger_domain.events import Source
from turnledger_domain.runs import Runs, merged, overlaps
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.layout import header_or_none, split
from turnledger_infrastructure.record.scanning import in_log_order
from turnledger_infrastructure.stores.base import FIRST, LAST, Store


class Targets:
    def __init__(self, store: Store, targets: Iterable[Target] = ()) -> None:
        self._store = store
        self._versions: dict[StreamId, Runs] = {}
        self._whole: set[StreamId] = set()
        self._openings: dict[StreamId, tuple[int, StreamId | None]] = {}
        for target in targets:
            if stream := StreamId.parse(target.stream):
                self.add(stream, target.versions, whole=target.whole)

    def __iter__(self) -> Iterator[tuple[StreamId, Runs, bool]]:
        return ((stream, runs, stream in self._whole) for stream, runs in self._versions.items())

    def __bool__(self) -> bool:
        return bool(self._versions)

    def listed(self) -> tuple[Target, ...]:
        return tuple(Target(stream.name, runs, whole) for stream, runs, whole in self)

    def add(self, stream: StreamId, versions: Runs, *, whole: bool = False) -> None:
        if versions or whole:
            # `spread` adds at the end, one version at a time, and must not sort all for each.
            held = self._versions.get(stream, ())
            settled = max(bisect_left(held, min(versions, default=(LAST, LAST))) - 1, 0)
            self._versions[stream] = held[:settled] + merged(held[settled:] + versions)
        if whole:
            self._whole.add(stream)

    def first_position(self) -> int:
        firsts = (
            self._store.read(stream.name, FIRST if whole else runs[0][0], LAST, 1)
            for stream, runs, whole in self
        )
        return min((rows[0][0] if rows else 1 for rows in firsts), default=1)

    def spread(self, after: int) -> tuple[int, bool]:
        """Add what was made from the targets, past a position.

        Return the position reached, and whether anything was added. One pass is enough, because
        an event always comes after its sources.
        """
        tenants, grew = {stream.tenant for stream in self._versions}, False
        for found in in_log_order(self._store, after):
            after, version = found.id, found.originator_version
            stored, body = split(found.state)
            header = header_or_none(stored)
            # An unreadable header may have named anything before it.
            sources = header.sources if header else (Source(((1, version - 1),)),)
            if not sources or body is None:
                continue
            stream = StreamId.parse(str(found.originator_id))
            if not stream or stream.tenant not in tenants or self.has(stream, version, version):
                continue
            if any(self._reaches(stream, source) for source in sources):
                self.add(stream, ((version, version),))
                grew = True
        return after, grew

    def holders(
        self, stream: StreamId, first: int, last: int
    ) -> Iterator[tuple[StreamId, int, int]]:
        """Split a range of a history among the streams that hold it."""
        holder: StreamId | None = stream
        seen = set()
        while holder and holder not in seen and first <= last:
            seen.add(holder)
            start, parent = self._opening(holder)
            if start <= last:
                yield holder, max(first, start), last
            holder, last = parent, min(last, start - 1)

    def has(self, stream: StreamId, first: int, last: int) -> bool:
        return stream in self._whole or overlaps(self._versions.get(stream, ()), first, last)

    def _reaches(self, stream: StreamId, source: Source) -> bool:
        named = StreamId.parse(source.stream) if source.stream else stream
        return named is not None and any(
            self.has(*part) for run in source.versions for part in self.holders(named, *run)
        )

    def _opening(self, stream: StreamId) -> tuple[int, StreamId | None]:
        if stream not in self._openings:
            rows = self._store.read(stream.name, FIRST, LAST, 1)
            header = header_or_none(rows[0][3]) if rows else None
            parent = StreamId.parse(header.parent) if header and header.parent else None
            same_tenant = parent is not None and parent.tenant == stream.tenant
            self._openings[stream] = (rows[0][1], parent) if same_tenant else (FIRST, None)
        return self._openings[stream]
