"""A commit is three synced steps under the lock, and the last one decides it.

1. A line in the order file claims the positions, and says which files are about to grow.
2. The events go on the end of their stream's file.
3. The stream's head file moves.

Only the last line of the order file can therefore be undecided, and `recovery` settles it.

A commit is undone only if neither the tip nor a head vouches for it, so damage to any one file
never makes an acknowledged commit look torn.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from eventsourcing.persistence import IntegrityError, StoredEvent
from msgspec.structs import replace

from turnledger_domain.errors import StoreError
from turnledger_domain.runs import Runs, includes, merged, overlaps
from turnledger_infrastructure.record.layout import split
from turnledger_infrastructure.stores.base import FIRST, LAST, Advance
from turnledger_infrastructure.stores.jsonl import checked, files, lines, marks, order
from turnledger_infrastructure.stores.jsonl.folder import Folder
from turnledger_infrastructure.stores.jsonl.lines import key_in
from turnledger_infrastructure.stores.jsonl.marks import Mark
from turnledger_infrastructure.stores.jsonl.order import Entry, Run, Tip
from turnledger_infrastructure.stores.jsonl.streams import Extent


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


def settled_tip(folder: Folder) -> Tip | None:
    """None while a commit is under way, or after one was abandoned. It needs no lock."""
    tip = order.read_tip(folder)
    return tip if tip and tip.size == order.size(folder) else None


def settle(folder: Folder) -> Tip:
    """The caller holds the lock."""
    if tip := settled_tip(folder):
        return tip
    tip = order.read_tip(folder)
    entry, start, end = order.ending(folder)
    position = tip.position if tip else 0
    if entry and entry.last > position:
        if _finish(folder, entry):
            position = entry.last
        else:
            _undo(folder, entry)
            files.cut(folder.order, start)
            position, end = entry.position - 1, start
    unreadable_end = end < order.size(folder)
    if tip is None or unreadable_end:
        position = max([position, *(mark.position for _, mark in marks.every(folder))])
    if unreadable_end and position == (entry.last if entry else 0):
        folder.set_aside(folder.order, end)
    tip = Tip(position, order.size(folder))
    order.write_tip(folder, tip)
    return tip


def _finish(folder: Folder, entry: Entry) -> bool:
    """If one of the commit's heads has moved, all its events are on disk, so move the others."""
    if any(run.offset is None for run in entry.runs):
        return True  # A rebuild wrote this line.
    found = {r.stream: marks.read(folder, r.stream) for r in entry.runs if r.stream is not None}
    behind = {s: mark for s, mark in found.items() if not mark or mark.position < entry.last}
    if len(behind) == len(found):
        return False
    for stream, mark in behind.items():
        marks.write(folder, stream, mark_after(folder, entry, stream, mark or marks.EMPTY))
    for stream in found:
        files.sync_file(folder.head_of(stream))  # The writer may have died before it could.
    return True


def _undo(folder: Folder, entry: Entry) -> None:
    for run in entry.runs:
        assert run.stream is not None and run.offset is not None
        folder.set_aside(folder.events_of(run.stream), run.offset)
        if run.offset == 0:
            files.remove(folder.events_of(run.stream))
            if not files.size_of(folder.head_of(run.stream)):
                files.remove(folder.head_of(run.stream))


def blank(folder: Folder, stream: str, extent: Extent, versions: Runs) -> None:
    """The caller holds the lock."""
    if not extent.size or not versions:
        return
    path = folder.events_of(stream)
    with path.open("rb") as file:
        files.replace(path, _blanked(file, merged(versions)), like=folder.identity)
    # After a crash just here the size is out of date, which only makes reads take the slow way.
    if extent.mark:
        marks.write(folder, stream, replace(extent.mark, size=files.size_of(path)))


def _blanked(stored_lines: Iterable[bytes], runs: Runs) -> Iterator[bytes]:
    before, damaged = FIRST, list[bytes]()
    for stored, line in lines.decode_all(stored_lines):
        if line is None:
            damaged.append(stored)
            continue
        yield from _between(before, damaged, line.version, runs)
        before, damaged = line.version, []
        if includes(runs, line.version):
            stored = lines.encode(line.stream, (*line.row()[:4], None))
        yield stored
    yield from _between(before, damaged, LAST, runs)


def _between(before: int, damaged: list[bytes], after: int, runs: Runs) -> Iterator[bytes]:
    """Damaged lines may hold any version that belongs here or, if none does, a neighbour's."""
    low, high = (before + 1, after - 1) if after - before > 1 else sorted((before, after))
    for stored in damaged:
        claimed = key_in(stored, lines.VERSION)
        suspect = overlaps(runs, low, high) or (claimed is not None and includes(runs, claimed))
        yield lines.without_text(stored) if suspect and not stored.isspace() else stored
