"""Reads a range of a stream: by bisection and with no lock, unless something is amiss.

A damaged line becomes a row that cannot verify, at the version where it stands, or no row if even
its header is lost. The reader above the store then names that version, just as it does for a row
that was edited or deleted in a database.
"""

import os
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile
from typing import BinaryIO, NamedTuple, TypeVar

from turnledger_infrastructure.stores.base import Head, Row
from turnledger_infrastructure.stores.jsonl import files, lines, marks
from turnledger_infrastructure.stores.jsonl.folder import Folder
from turnledger_infrastructure.stores.jsonl.lines import (
    KEY_SIZE,
    key_in,
    lines_between,
    lines_near,
    open_to_seek,
)
from turnledger_infrastructure.stores.jsonl.marks import Mark

Versions = TypeVar("Versions", range, list[int])

UNKNOWN_POSITION = 0

_SURVEYS_KEPT = 8
_COARSEST_CLOCK_SECONDS = 2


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


class Span(NamedTuple):
    first: int
    last: int
    limit: int | None = None
    desc: bool = False

    def of(self, versions: Versions) -> Versions:
        """Those that are asked for, in rising order."""
        low, high = bisect_left(versions, self.first), bisect_right(versions, self.last)
        if self.limit is not None and high - low > self.limit:
            low, high = (high - self.limit, high) if self.desc else (low, low + self.limit)
        return versions[low:high]


class Extent(NamedTuple):
    """A stream's head file, the size of its events' file, and the versions that either holds."""

    mark: Mark | None
    size: int
    first: int
    last: int

    @property
    def head(self) -> Head | None:
        return self.mark.head if self.mark else None


class StreamFiles:
    """The `quick` methods need no lock, and give None when in doubt. The others need it."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._surveys: dict[object, Survey] = {}

    def quick_extent(self, stream: str) -> Extent | None:
        mark = marks.read(self._folder, stream)
        size = files.size_of(self._folder.events_of(stream))
        said = mark or marks.EMPTY
        return Extent(mark, size, said.first, said.last) if size == said.size else None

    def quick_rows(self, stream: str, span: Span) -> list[Row] | None:
        extent = self.quick_extent(stream)
        if extent is None:
            return None
        mark = extent.mark
        if mark is None or not (versions := span.of(range(mark.first, mark.last + 1))):
            return []
        with suppress(FileNotFoundError), open_to_seek(self._folder.events_of(stream)) as file:
            return _exactly(file, mark, versions)
        return None

    def extent(self, stream: str) -> Extent:
        """A torn tail is set aside first."""
        if extent := self.quick_extent(stream):
            return extent
        path, mark = self._folder.events_of(stream), marks.read(self._folder, stream)
        said = mark or marks.EMPTY
        first, last = said.first, said.last
        if path.exists():
            with path.open("rb") as file:
                survey = self._survey(file, mark)
            if survey.torn_at is not None:
                self._folder.set_aside(path, survey.torn_at)
                return self.extent(stream)
            first, last = min([first, *survey.versions[:1]]), max([last, *survey.versions[-1:]])
        return Extent(mark, files.size_of(path), first, last)

    def rows(self, stream: str, span: Span) -> list[Row]:
        extent = self.extent(stream)
        if (rows := self.quick_rows(stream, span)) is not None or not extent.size:
            return rows or []
        with self._folder.events_of(stream).open("rb") as file:
            survey = self._survey(file, extent.mark)
            return list(survey.rows(file, span.of(survey.versions)))

    def _survey(self, file: BinaryIO, mark: Mark | None) -> Survey:
        status = os.fstat(file.fileno())
        key = (file.name, status.st_ino, status.st_size, status.st_ctime_ns, mark)
        if key in self._surveys:
            return self._surveys[key]
        # A file that changed within the clock's last tick could change again and look the same.
        is_at_rest = time.time() - status.st_ctime > _COARSEST_CLOCK_SECONDS
        survey = Survey(file, mark)
        if is_at_rest:
            if len(self._surveys) >= _SURVEYS_KEPT:
                del self._surveys[next(iter(self._surveys))]
            self._surveys[key] = survey
        return survey


def _exactly(file: BinaryIO, mark: Mark, versions: range) -> list[Row] | None:
    """The rows, provided that they stand one after another, and the right thing follows them."""
    if versions[0] == mark.first:
        found = lines_between(file, 0, mark.size)
    else:
        found = lines_near(file, mark.size, lines.VERSION, versions[0])
        found = dropwhile(lambda stored: key_in(stored, lines.VERSION) != versions[0], found)
    rows = []
    for version in versions:
        line = lines.decode(next(found, b""))
        if line is None or line.version != version:
            return None
        rows.append(line.row())
    if versions[-1] == mark.last:
        return rows if file.tell() == mark.size else None
    return rows if key_in(file.read(KEY_SIZE), lines.VERSION) == versions[-1] + 1 else None
