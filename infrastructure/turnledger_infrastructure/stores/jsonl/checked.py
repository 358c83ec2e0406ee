"""The store's own bookkeeping, which no hash chain covers, as JSON that ends in its CRC-32."""

from typing import TypeVar
from zlib import crc32

import msgspec

T = TypeVar("T")

_ENDING = b',"check":"%08x"}'
_ENDING_SIZE = len(_ENDING % 0)


def encode(value: msgspec.Struct, width: int = 0) -> bytes:
    """One line, padded to `width` so that a later value overwrites it exactly."""
    fields = msgspec.json.encode(value)[:-1]
    return (fields + _ENDING % crc32(fields)).ljust(width - 1) + b"\n"


def decode(line: bytes | None, kind: type[T]) -> T | None:
    line = (line or b"").rstrip()
    if line[-_ENDING_SIZE:] != _ENDING % crc32(line[:-_ENDING_SIZE]):
        return None
    try:
        return msgspec.json.decode(line, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
