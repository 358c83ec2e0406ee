"""Reads a file's JSON objects by line, and again by place, with remarks on any faults."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple
from zlib import crc32

import msgspec

from turnledger_domain.values import clean_text
from turnledger_infrastructure.formats.fields import Json
from turnledger_infrastructure.importers.conversation import BadLine, at_line
from turnledger_infrastructure.importers.encoding import open_utf8

_MOST_ALIKE = 20

_decode = msgspec.json.Decoder(dict[str, Any]).decode
_LENIENT = json.JSONDecoder(strict=False)
_PADDING = re.compile(r"[\s\ufeff\0]*")
_OPENING = re.compile(r'\{\s*"')
_MARKS_A_RECORD = frozenset({"parentUuid", "payload", "sessionId", "leafUuid", "snapshot"})
_MOST_FALSE_STARTS = 1000
_LINES_OF_A_HEAD = 100


class Remarks:
    def __init__(self) -> None:
        self._lines: dict[str, dict[int, None]] = {}
        self._counts = Counter[str]()
        self._first: dict[str, int] = {}

    def add(self, line: int, text: str) -> None:
        self._lines.setdefault(text, {})[line] = None

    def skipped(self, line: int, what: str) -> None:
        """Count a line that is left out. `what` follows the words `Skipped 3 lines`."""
        self._first.setdefault(what, line)
        self._counts[what] += 1

    def unknown(self, line: int, kind: object) -> None:
        named = isinstance(kind, str) and (len(self._counts) < 100)
        self.skipped(line, f"of unknown type {str(kind)[:60]!r}" if named else "of no known type")

    def listed(self) -> list[str]:
        found = []
        for text, lines in self._lines.items():
            ordered = sorted(lines)
            found += [(line, text) for line in ordered[:_MOST_ALIKE]]
            if rest := ordered[_MOST_ALIKE:]:
                found.append((rest[0], f"{text} The same goes for {len(rest) - 1} later lines."))
        for what, count in self._counts.items():
            lines_of = "1 line" if count == 1 else f"{count} lines"
            found.append((self._first[what], f"Skipped {lines_of} {what}."))
        return [clean_text(at_line(line, text)) for line, text in sorted(found)]


class Place(NamedTuple):
    """Where an object is: the `nth` on its line. `check` is the line's CRC."""

    file: "LineFile"
    line: int
    offset: int
    size: int
    check: int
    nth: int

    def read(self) -> Json:
        return self.file.read(self)

    def remark(self, text: str) -> None:
        self.file.remarks.add(self.line, text)


class LineFile:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path, self._file = path, file
        self.remarks = Remarks()
        self.records = 0
        self._last_read: tuple[int, list[Json]] = -1, []

    def __iter__(self) -> Iterator[tuple[Place, Json]]:
        self._file.seek(0)
        offset = self.records = 0
        for number, line in enumerate(self._file, 1):
            found, faults = _objects(line)
            for fault in faults:
                self.remarks.add(number, fault)
            for nth, value in enumerate(found):
                self.records += 1
                yield Place(self, number, offset, len(line), crc32(line), nth), value
            offset += len(line)

    def head(self) -> Iterator[Json]:
        """The objects on the first lines, with no remarks: the file may be of any kind."""
        self._file.seek(0)
        for line in islice(self._file, _LINES_OF_A_HEAD):
            yield from _objects(line)[0]

    def read(self, place: Place) -> Json:
        # One line may hold many messages, and they are asked for one after another.
        if self._last_read[0] != place.offset:
            self._file.seek(place.offset)
            line = self._file.read(place.size)
            if crc32(line) != place.check:
                raise BadLine(place.line, "The line changed while being read. Import it again.")
            self._last_read = place.offset, _objects(line)[0]
        return self._last_read[1][place.nth]


@contextmanager
def open_lines(path: Path) -> Iterator[LineFile]:
    with open_utf8(path) as file:
        yield LineFile(path, file)


def _objects(line: bytes) -> tuple[list[Json], list[str]]:
    try:
        return [_decode(line)], []
    except (ValueError, RecursionError):
        pass
    text = line.decode(errors="replace")
    found, torn = _salvage(text)
    faults = []
    if torn:
        kept = "The whole record on it was kept." if found else "It was skipped."
        faults.append(f"The line is torn or is not a JSON object. {kept}")
    if len(found) > 1:
        faults.append("The line is doubled: it holds several records. Each was read.")
    if found and text.encode() != line:
        faults.append("The line is not valid UTF-8. Its bad bytes became U+FFFD.")
    return found, faults


def _salvage(text: str) -> tuple[list[Json], bool]:
    """The whole records on a line, and whether anything else is on it."""
    found, at, false_starts, torn, adrift = [], _past_padding(text, 0), 0, False, False
    while at < len(text) and false_starts < _MOST_FALSE_STARTS:
        try:
            value, end = _LENIENT.raw_decode(text, at)
        except (ValueError, RecursionError):
            value, end, false_starts = None, at + 1, false_starts + 1
        end = _past_padding(text, end)
        # Within a torn record, an object that decodes may be just a part of it.
        if isinstance(value, dict) and (not adrift or _is_record(value, text[end : end + 1])):
            found.append(value)
            at, adrift = end, False
        else:
            opening = _OPENING.search(text, end)
            at, torn, adrift = opening.start() if opening else len(text), True, True
    return found, torn


def _is_record(value: Json, following: str) -> bool:
    return following in ("", "{") and "type" in value and not _MARKS_A_RECORD.isdisjoint(value)


def _past_padding(text: str, at: int) -> int:
    padding = _PADDING.match(text, at)
    return padding.end() if padding else at
