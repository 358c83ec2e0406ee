"""The slow reading of a stream's file that is not as its head file says.

A damaged line becomes a row that cannot verify, at the version where it stands, or no row if even
its header is lost. The reader above the store then names that version, just as it does for a row
that was edited or deleted in a database.
"""

from collections.abc import Iterator
from typing import BinaryIO

from turnledger_infrastructure.stores.base import Row
from turnledger_infrastructure.stores.jsonl import lines
from turnledger_infrastructure.stores.jsonl.marks import Mark

UNKNOWN_POSITION = 0


class Survey:
    """Where each version's line is. `torn_at` is where bytes begin that follow the last commit."""

    def __init__(self, file: BinaryIO, mark: Mark | None) -> None:
        self._places: dict[int, tuple[int, int]] = {}
        self._faulty: set[int] = set()
        offset = whole_to = 0
        highest: int | None = None
        has_last = False
        for stored, line in lines.decode_all(file):
            if line and (stored.endswith(b"\n") or not has_last):
                if highest is not None and line.version <= highest:
                    self._faulty.add(line.version)
                else:
                    highest = line.version
                self._places[line.version] = offset, len(stored)
                has_last |= mark is not None and line.version == mark.last
                whole_to = offset + len(stored)
            elif not stored.isspace():
                version = highest + 1 if highest is not None else mark.first if mark else 1
                self._faulty.add(version)
                if lines.salvage(stored)[1]:
                    self._places.setdefault(version, (offset, len(stored)))
            offset += len(stored)
        self.torn_at = whole_to if has_last and whole_to < offset else None
        self.versions = sorted(self._places)

    def rows(self, file: BinaryIO, versions: list[int]) -> Iterator[Row]:
        for version in versions:
            offset, size = self._places[version]
            file.seek(offset)
            stored = file.read(size)
            line = lines.decode(stored)
            row = line.row() if line else (UNKNOWN_POSITION, version, *lines.salvage(stored))
            yield _spoiled(row) if line is None or version in self._faulty else row


def _spoiled(row: Row) -> Row:
    # A trailing space fails the hash, and leaves the JSON readable for an erasure to find its way.
    position, version, topic, header, body = row
    if body is None:
        return position, version, topic, header + b" ", None
    return position, version, topic, header, body + b" "
