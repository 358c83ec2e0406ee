"""Writes the order file afresh from the positions on the streams' own lines."""

from array import array
from collections.abc import Iterator
from itertools import repeat
from os import PathLike
from pathlib import Path

from turnledger_infrastructure.stores.jsonl import checked, commits, files, lines, marks, order
from turnledger_infrastructure.stores.jsonl.folder import Folder, file_name
from turnledger_infrastructure.stores.jsonl.order import Entry, Run, Tip
from turnledger_infrastructure.stores.jsonl.tenants import TenantIndex


def rebuild_order(path: str | PathLike[str]) -> int:
    """Replace a JSONL store's lost or damaged order file, and return its last position.

    No stream is changed, and the old file is kept in `set-aside`. The store may be in use.
    """
    folder = Folder(Path(path).expanduser().absolute())
    with folder.failing_as("rebuilt"):
        folder.open(create=False)
        with folder.lock.held():
            tip = order.read_tip(folder)
            if folder.order.exists():
                tip = commits.settle(folder)
                folder.keep_copy(folder.order, 0)
            places = _Places()
            places.reach(tip.position if tip else 0)
            for _, mark in marks.every(folder):
                places.reach(mark.position)
            for events in files.listing(folder.streams, ".jsonl"):
                places.read(events)
            TenantIndex(folder).discard()
            files.replace(folder.order, map(checked.encode, places.entries()), like=folder.identity)
            order.write_tip(folder, Tip(len(places.streams), order.size(folder)))
    return len(places.streams)


class _Places:
    """The stream and version at each position, in sixteen bytes an event."""

    def __init__(self) -> None:
        self.streams: list[str | None] = []
        self._versions = array("q")

    def reach(self, position: int) -> None:
        more = position - len(self.streams)
        self.streams.extend(repeat(None, more))
        self._versions.extend(repeat(0, more))

    def read(self, path: Path) -> None:
        stream = None
        with path.open("rb") as file:
            for _, line in lines.decode_all(file):
                if line and file_name(line.stream) == path.name:
                    stream = stream or line.stream
                    self.reach(line.position)
                    self.streams[line.position - 1] = stream
                    self._versions[line.position - 1] = line.version

    def entries(self) -> Iterator[Entry]:
        start, run = 1, None
        for stream, version in zip(self.streams, self._versions, strict=True):
            follows = run and (stream is None or version == run.version + run.count)
            if run and follows and stream == run.stream:
                run.count += 1
                continue
            if run:
                yield Entry(start, [run])
                start += run.count
            run = Run(stream, version, 1)
        if run:
            yield Entry(start, [run])
