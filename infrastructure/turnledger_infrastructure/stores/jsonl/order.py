"""The order file: a line for each commit, saying which events stand at its positions."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import msgspec

from turnledger_infrastructure.stores.jsonl import checked, files
from turnledger_infrastructure.stores.jsonl.folder import Folder
from turnledger_infrastructure.stores.jsonl.lines import lines_backward, lines_near, open_to_seek

POSITION = re.compile(rb'\{"position":(\d{1,19}),')
_TIP_WIDTH = 96

Place: TypeAlias = tuple[int, str, int]
"""A position, and the stream and version that stand there."""


class Run(msgspec.Struct, omit_defaults=True):
    """`count` events of a stream, from `version` on. With no stream, a rebuild found none.

    `offset` is where the stream's file ended before, and serves only to undo a torn commit.
    """

    stream: str | None
    version: int
    count: int
    offset: int | None = None


class Entry(msgspec.Struct):
    position: int
    runs: list[Run]

    @property
    def last(self) -> int:
        return self.position + sum(run.count for run in self.runs) - 1


class Tip(msgspec.Struct, frozen=True):
    """The last acknowledged position, and the size that the order file had then."""

    position: int
    size: int


class Ending(NamedTuple):
    """The last readable entry, and the offsets between which its line lies."""

    entry: Entry | None
    start: int
    end: int


def size(folder: Folder) -> int:
    try:
        return folder.order.stat().st_size
    except FileNotFoundError:
        raise folder.broken_order("is missing") from None


def read_tip(folder: Folder) -> Tip | None:
    return checked.decode(files.bytes_of(folder.tip), Tip)


def write_tip(folder: Folder, tip: Tip) -> None:
    # The heads can supply a tip that is old or lost, so it is worth neither a sync nor an error.
    with suppress(OSError):
        files.overwrite(
            folder.tip, checked.encode(tip, _TIP_WIDTH), like=folder.identity, durable=False
        )


def ending(folder: Folder) -> Ending:
    with folder.order.open("rb") as file:
        for offset, line in lines_backward(file, size(folder)):
            if entry := checked.decode(line, Entry):
                return Ending(entry, offset, offset + len(line))
    return Ending(None, 0, 0)


def places(folder: Folder, first: int, last: int) -> Iterator[Place]:
    """The position, stream and version of each event in a range that was acknowledged."""
    with open_to_seek(folder.order) as file:
        for line in lines_near(file, file.seek(0, os.SEEK_END), POSITION, first):
            entry = checked.decode(line, Entry)
            if entry is None or entry.last < first:
                continue
            if entry.position > first:
                break
            start = entry.position
            for run in entry.runs:
                if run.stream is not None:
                    for position in range(max(start, first), min(start + run.count, last + 1)):
                        yield position, run.stream, run.version + position - start
                start += run.count
            if start > last:
                return
            first = start
    raise folder.broken_order(f"is damaged at position {first}")
