"""Finishes or undoes the commit of a writer that died.

A commit is undone only if neither the tip nor a head vouches for it, so damage to any one file
never makes an acknowledged commit look torn.
"""

from turnledger_infrastructure.stores.jsonl import files, marks, order
from turnledger_infrastructure.stores.jsonl.committing import mark_after
from turnledger_infrastructure.stores.jsonl.folder import Folder
from turnledger_infrastructure.stores.jsonl.order import Entry, Tip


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
