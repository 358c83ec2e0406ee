"""An event's line: its place in the log, then its header and body byte for byte."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from zlib import crc32

import msgspec
from msgspec import Raw

from turnledger_infrastructure.record.layout import UNREADABLE, header_or_none
from turnledger_infrastructure.stores.base import Row

VERSION = re.compile(rb'\{"position":\d{1,19},"version":(-?\d{1,19}),')

_encode = msgspec.json.Encoder().encode

_decode_raw = msgspec.json.Decoder(Raw).decode

_WORTH_HALVING = 4096
_BLOCK = 65536
KEY_SIZE = 64


class Line(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """`check` covers the fields before it, and the hash chain covers the rest.

    A header or body that is not one line of JSON is held in base64 instead.
    """

    position: int
    version: int
    stream: str
    topic: str
    check: str
    header: Raw = Raw()
    body: Raw = Raw()
    header_base64: bytes = b""
    body_base64: bytes | None = None

    def row(self) -> Row:
        header = bytes(self.header) or self.header_base64
        return self.position, self.version, self.topic, header, bytes(self.body) or self.body_base64


_decode = msgspec.json.Decoder(Line).decode


def encode(stream: str, row: Row) -> bytes:
    position, version, topic, header, body = row
    line = Line(position, version, stream, topic, "")
    line.check = _check(line)
    if _embeds(header):
        line.header = Raw(header)
    else:
        line.header_base64 = header
    if body is not None and _embeds(body):
        line.body = Raw(body)
    else:
        line.body_base64 = body
    return _encode(line) + b"\n"


def decode(stored: bytes) -> Line | None:
    try:
        line = _decode(stored)
    except UNREADABLE:
        return None
    return line if line.check == _check(line) else None


def decode_all(stored_lines: Iterable[bytes]) -> Iterator[tuple[bytes, Line | None]]:
    """A sound line is parted from a damaged one that ran into it by losing its newline."""
    for stored in stored_lines:
        line = decode(stored)
        joint = -1 if line else stored.rfind(b'{"position":', 1)
        if joint > 0 and (line := decode(stored[joint:])):
            yield stored[:joint], None
            stored = stored[joint:]
        yield stored, line


def salvage(stored: bytes) -> tuple[str, bytes, bytes | None]:
    """The topic, header and body of a line that `decode` refuses, as far as they can be told."""
    rest = stored.partition(b',"header":')[2].rstrip().removesuffix(b"}")
    stored_header, has_body, body = rest.partition(b',"body":')
    if not has_body:
        stored_header, has_body, encoded = rest.partition(b',"body_base64":')
        with suppress(*UNREADABLE):
            body = msgspec.json.decode(encoded, type=bytes)
    header = header_or_none(stored_header)
    if header is None:
        return "", b"", None
    return header.type, stored_header, body if has_body else None


def without_text(damaged: bytes) -> bytes:
    """What stands in for a line that `decode` refuses, once it is erased. It is still damaged."""
    return b'{"damaged":true,"header":%b}\n' % (salvage(damaged)[1] or b"null")


def _check(line: Line) -> str:
    return f"{crc32(_encode((line.position, line.version, line.stream, line.topic))):08x}"


def _embeds(part: bytes) -> bool:
    if b"\n" in part or b"\r" in part:
        return False
    try:
        part.decode()
        return len(_decode_raw(part)) == len(part)
    except UNREADABLE:
        return False


def key_in(line: bytes, key: re.Pattern[bytes]) -> int | None:
    found = key.match(line)
    return int(found[1]) if found else None


def open_to_seek(path: Path) -> BinaryIO:
    """Python 3.14's default buffer would read 128 KB at each step of a search."""
    return path.open("rb", buffering=_WORTH_HALVING)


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
