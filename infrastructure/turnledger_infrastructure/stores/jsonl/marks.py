"""A stream's head file, which says how much of the stream was acknowledged.

It lives apart from the events, so that it still speaks for them when they are cut or removed.
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from turnledger_infrastructure.stores.base import FIRST, LAST, Head
from turnledger_infrastructure.stores.jsonl import checked, files
from turnledger_infrastructure.stores.jsonl.folder import Folder, file_name, words_of

# All that changes is on the first line, which stays within one disk sector.
_WIDTH = 256


class Mark(msgspec.Struct, frozen=True):
    """The first and last versions, where the last commit ended, and the size of the file."""

    first: int
    last: int
    position: int = 0
    size: int = 0
    head: Head | None = None


EMPTY = Mark(first=LAST, last=FIRST)


class _Owner(msgspec.Struct):
    stream: str


def read(folder: Folder, stream: str) -> Mark | None:
    found = read_file(folder.head_of(stream))
    return found[1] if found else None


def write(folder: Folder, stream: str, mark: Mark) -> None:
    content = checked.encode(mark, _WIDTH) + checked.encode(_Owner(stream))
    files.overwrite(folder.head_of(stream), content, like=folder.identity)


def every(folder: Folder) -> Iterator[tuple[str, Mark]]:
    """The caller holds the lock."""
    return filter(None, map(read_file, files.listing(folder.heads, ".jsonl")))


def glance(folder: Folder, prefix: str) -> tuple[list[tuple[str, Mark]], list[Path]]:
    """With no lock: the marks, and the files that are damaged or were caught being written.

    Only files that could be of a stream with this prefix are read.
    """
    start = words_of(f"{prefix}x")[:-1]  # With the dash that follows the prefix's last word.
    found = {path: read_file(path) for path in files.listing(folder.heads, ".jsonl", prefix=start)}
    return list(filter(None, found.values())), [path for path in found if not found[path]]


def read_file(path: Path) -> tuple[str, Mark] | None:
    first, _, second = (files.bytes_of(path) or b"").partition(b"\n")
    mark, owner = checked.decode(first, Mark), checked.decode(second, _Owner)
    return (owner.stream, mark) if mark and owner and file_name(owner.stream) == path.name else None
