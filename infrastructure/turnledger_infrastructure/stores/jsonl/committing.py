"""A commit is three synced steps under the lock, and the last one decides it.

1. A line in the order file claims the positions, and says which files are about to grow.
2. The events go on the end of their stream's file.
3. The stream's head file moves.

Only the last line of the order file can therefore be undecided, and `recovery` settles it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from eventsourcing.persistence import IntegrityError, StoredEvent
from msgspec.structs import replace

from turnledger_domain.errors import StoreError
from turnledger_infrastructure.record.layout import split
from turnledger_infrastructure.stores.base import Advance
from turnledger_infrastructure.stores.jsonl import checked, files, lines, marks, order
from turnledger_infrastructure.stores.jsonl.folder import Folder
from turnledger_infrastructure.stores.jsonl.marks import Mark
from turnledger_infrastructure.stores.jsonl.order import Entry, Run, Tip
from turnledger_infrastructure.stores.jsonl.reading import Extent


def commit(
    folder: Folder,
    tip: Tip,
    extents: Mapping[str, Extent],
    events: Sequence[StoredEvent],
    advance: Advance | None,
) -> range:
    """`extents` has every stream that is touched, and that of `advance` comes first."""
    if advance and extents[advance.stream].head != advance.expected:
        raise IntegrityError("The head has moved.")
    entry = Entry(tip.position + 1, _runs(events, extents))
    written: dict[str, list[bytes]] = {stream: [] for stream in extents}
    for position, event in enumerate(events, entry.position):
        stream = str(event.originator_id)
        row = (position, event.originator_version, event.topic, *split(event.state))
        written[stream].append(lines.encode(stream, row))

    old_heads: dict[str, bytes | None] = {}
    try:
        line = checked.encode(entry)
        size = files.append(folder.order, line, like=folder.identity) if events else tip.size
        for stream, new in written.items():
            files.append(folder.events_of(stream), b"".join(new), like=folder.identity)
        for stream, extent in extents.items():
            mark = mark_after(
                folder, entry, stream, Mark(extent.first, extent.last, head=extent.head)
            )
            if advance and advance.stream == stream:
                mark = replace(mark, head=advance.head)
            old_heads[stream] = files.bytes_of(folder.head_of(stream))
            marks.write(folder, stream, mark)
    except BaseException:
        _restore_heads(folder, old_heads)
        # With no head moved the commit is void, and whatever is left here, recovery removes.
        with suppress(OSError):
            for stream, extent in extents.items():
                _restore_events(folder, stream, extent.size)
            files.cut(folder.order, tip.size)
        raise
    order.write_tip(folder, Tip(entry.last, size))
    return range(entry.position, entry.last + 1)


def mark_after(folder: Folder, entry: Entry, stream: str, old: Mark) -> Mark:
    runs = [run for run in entry.runs if run.stream == stream and run.count]
    size = files.size_of(folder.events_of(stream))
    mark = replace(old, position=entry.last, size=size)
    if not runs:
        return mark
    first = min(mark.first, runs[0].version)
    return replace(mark, first=first, last=runs[-1].version + runs[-1].count - 1)


def _runs(events: Sequence[StoredEvent], extents: Mapping[str, Extent]) -> list[Run]:
    runs: list[Run] = []
    last = {stream: extent.last for stream, extent in extents.items()}
    for event in events:
        stream, version = str(event.originator_id), event.originator_version
        if version <= last[stream]:
            raise IntegrityError("The version is taken, or lies before one that is.")
        if runs and runs[-1].stream == stream and version == last[stream] + 1:
            runs[-1].count += 1
        else:
            runs.append(Run(stream, version, 1, extents[stream].size))
        last[stream] = version
    # Recovery must know of a head that moves even if its stream gains nothing.
    idle = extents.keys() - {run.stream for run in runs}
    return runs + [Run(stream, 0, 0, extents[stream].size) for stream in idle]


def _restore_heads(folder: Folder, old_heads: Mapping[str, bytes | None]) -> None:
    try:
        for stream, old in reversed(list(old_heads.items())):
            if old is None:
                files.remove(folder.head_of(stream))
            elif files.bytes_of(folder.head_of(stream)) != old:
                files.overwrite(folder.head_of(stream), old, like=folder.identity)
    except OSError as error:
        raise StoreError(
            f"A write to the store at {folder.path} failed and could not be undone: "
            f"{error.strerror}. The commit is whole or absent. Check the disk, then read to see."
        ) from None


def _restore_events(folder: Folder, stream: str, size: int) -> None:
    if size:
        files.cut(folder.events_of(stream), size)
    else:
        files.remove(folder.events_of(stream))
