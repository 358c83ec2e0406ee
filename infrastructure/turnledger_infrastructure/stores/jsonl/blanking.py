"""Rewrites a stream's file without some of its bodies."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from turnledger_domain.runs import Runs, includes, merged, overlaps
from turnledger_infrastructure.stores.base import FIRST, LAST
from turnledger_infrastructure.stores.jsonl import files, lines, marks
from turnledger_infrastructure.stores.jsonl.folder import Folder
from turnledger_infrastructure.stores.jsonl.reading import Extent
from turnledger_infrastructure.stores.jsonl.searching import key_in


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
