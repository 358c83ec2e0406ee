"""Finds a line in a sorted file by bisection, so there is no index to keep, or to go stale."""

import re
from collections.abc import Iterator
from typing import BinaryIO

_WORTH_HALVING = 4096
_BLOCK = 65536
KEY_SIZE = 64


def key_in(line: bytes, key: re.Pattern[bytes]) -> int | None:
    found = key.match(line)
    return int(found[1]) if found else None


def lines_near(file: BinaryIO, end: int, key: re.Pattern[bytes], wanted: int) -> Iterator[bytes]:
    """The lines up to offset `end`, from the last whose key is at most `wanted`, or just before."""
    low, high = 0, end
    while high - low > _WORTH_HALVING:
        middle = (low + high) // 2
        file.seek(middle)
        start = middle + len(file.readline(high - middle))
        found = key_in(file.read(KEY_SIZE), key) if start < high else None
        if found is None or found > wanted:
            high = middle
        elif found < wanted:
            low = start
        else:
            low = high = start
    return lines_between(file, low, end)


def lines_between(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    while line := file.readline(end - start):
        start += len(line)
        yield line


def lines_backward(file: BinaryIO, end: int) -> Iterator[tuple[int, bytes]]:
    """Each line before offset `end`, with its own offset."""
    start, held = end, b""
    while held or start:
        cut = held.rfind(b"\n", 0, len(held) - 1) + 1
        if cut or not start:
            yield start + cut, held[cut:]
            held = held[:cut]
        else:
            step = min(start, max(_BLOCK, len(held)))
            start = file.seek(start - step)
            held = file.read(step) + held
