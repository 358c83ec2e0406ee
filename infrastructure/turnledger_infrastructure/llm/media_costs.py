"""What images, documents and sound cost in tokens, which has little to do with their base64.

A format does not say which model will read it, so where models differ the dearer rule is used.
"""

import re
import zlib
from base64 import b64decode
from contextlib import suppress
from itertools import islice
from math import ceil, sqrt
from struct import error as StructError
from struct import unpack

from turnledger_domain.blocks import Media
from turnledger_domain.tokens import estimate_tokens
from turnledger_infrastructure.formats.media import inlined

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


_UNSEEN_IMAGE = (1920, 1080)
_UNSEEN_DOCUMENT_PAGES = 5
_UNSEEN_AUDIO = 2000
_PER_PAGE = 3000  # A page is sent twice, as its text and as a picture.
_BYTES_PER_PAGE = 50_000
_PER_SECOND = 32  # Gemini's rate. OpenAI's is about a third of it.
_BYTES_PER_SECOND = 8000  # speech at 64 kbit/s
_PAGE = re.compile(rb"/Type\s{0,8}/Page\b")
_PACKED_OBJECTS = re.compile(rb"/ObjStm\b.{0,300}?stream\r?\n", re.DOTALL)
_MOST_PACKS, _LARGEST_PACK = 500, 1 << 18


def media_tokens(media: Media, format: str) -> int:
    """An estimate for any media at all: what cannot be read is taken to be of a usual size."""
    media = inlined(media)
    data = media.data or ""
    if media.kind == "image":
        size = image_size(data) or _UNSEEN_IMAGE
        return _anthropic_image(*size) if format == "anthropic" else _openai_image(*size)
    if media.kind == "audio":
        return _audio(data) if data else _UNSEEN_AUDIO
    return _document(data, media.media_type) if data else _UNSEEN_DOCUMENT_PAGES * _PER_PAGE


def _anthropic_image(width: int, height: int) -> int:
    """Newer models count 28-pixel squares, up to 4,784; older ones area, up to about 1,600."""
    scale = min(1, 2576 / max(width, height))
    squares = ceil(width * scale / 28) * ceil(height * scale / 28)
    return max(min(squares, 4784), min(ceil(width * height * scale**2 / 750), 1600))


def _openai_image(width: int, height: int) -> int:
    """Some models count 512-pixel tiles, and others 32-pixel patches times a factor."""
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    tiles = ceil(width * scale / 512) * ceil(height * scale / 512)
    scale = min(1, sqrt(1536 * 32 * 32 / (width * height)))
    patches = min(ceil(width * scale / 32) * ceil(height * scale / 32), 1536)
    return max(85 + 170 * tiles, ceil(patches * 1.62))


def _document(data: str, media_type: str | None) -> int:
    content = _decoded(data)
    is_text = (media_type or "").startswith("text/")
    if not content and is_text:
        return estimate_tokens(data)
    if b"%PDF-" in content[:1024] and not is_text:
        if pages := _pages(content):
            return pages * _PER_PAGE
    elif content and (is_text or b"\0" not in content[:1024]):
        return estimate_tokens(content.decode(errors="replace"))
    return ceil(len(data) * 3 / 4 / _BYTES_PER_PAGE) * _PER_PAGE


def _pages(pdf: bytes) -> int:
    """Since PDF 1.5, pages may be listed inside compressed streams of objects."""
    pages = len(_PAGE.findall(pdf))
    for pack in islice(_PACKED_OBJECTS.finditer(pdf), _MOST_PACKS):
        packed = pdf[pack.end() : pack.end() + _LARGEST_PACK]
        with suppress(zlib.error):
            pages += len(_PAGE.findall(zlib.decompressobj().decompress(packed, _LARGEST_PACK)))
    return pages


def _audio(data: str) -> int:
    head = _decoded(data[:44])
    stated = int.from_bytes(head[28:32], "little") if head[8:16] == b"WAVEfmt " else 0
    return ceil(len(data) * 3 / 4 / (stated or _BYTES_PER_SECOND) * _PER_SECOND)


def _decoded(data: str) -> bytes:
    try:
        return b64decode(data.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        return b""
