"""An image's size in pixels, read from its header without decoding the rest."""

from base64 import b64decode
from struct import error as StructError
from struct import unpack

_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_SEGMENTS = 1000


def image_size(data: str) -> tuple[int, int] | None:
    """Width and height of a PNG, JPEG, GIF or WebP in base64. None for anything else."""
    if "\n" in data[:100]:  # Wrapped lines would throw every offset out.
        data = "".join(data.split())
    try:
        size = _size(data)
    except (ValueError, StructError):
        return None
    return (size[0], size[1]) if size and all(size) else None


def _size(data: str) -> tuple[int, ...] | None:
    head = _read(data, 0, 30)
    if head.startswith(b"\x89PNG"):
        return unpack(">II", head[16:24])
    if head.startswith(b"GIF8"):
        return unpack("<HH", head[6:10])
    if head.startswith(b"\xff\xd8"):
        return _jpeg_size(data)
    if head[8:16] == b"WEBPVP8 ":
        return tuple(side & 0x3FFF for side in unpack("<HH", head[26:30]))
    if head[8:16] == b"WEBPVP8L":
        (bits,) = unpack("<I", head[21:25])
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    if head[8:16] == b"WEBPVP8X":
        return tuple(int.from_bytes(side, "little") + 1 for side in unpack("3s3s", head[24:30]))
    return None


def _jpeg_size(data: str) -> tuple[int, int] | None:
    """Step from segment to segment: a search would find the thumbnail in the metadata first."""
    offset = 2
    for _ in range(_MOST_SEGMENTS):
        lead, marker, length, height, width = unpack(">BBHxHH", _read(data, offset, 9))
        if lead != 0xFF:
            break
        if marker in _FRAME_MARKERS:
            return width, height
        offset += 1 if marker == 0xFF else 2 + length
    return None


def _read(data: str, offset: int, length: int) -> bytes:
    group, skip = divmod(offset, 3)
    encoded = data[4 * group : 4 * (group + (skip + length + 2) // 3)]
    return b64decode(encoded + "==")[skip : skip + length]
