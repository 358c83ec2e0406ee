"""What images, documents and sound cost in tokens, which has little to do with their base64.

A format does not say which model will read it, so where models differ the dearer rule is used.
"""

from base64 import b64decode
from contextlib import suppress
from io import BytesIO
from math import ceil, sqrt

from turnledger_domain.blocks import Media
from turnledger_domain.tokens import estimate_tokens
from turnledger_infrastructure.formats.media import inlined

_UNSEEN_IMAGE = (1920, 1080)
_UNSEEN_DOCUMENT_PAGES = 5
_UNSEEN_AUDIO = 2000
_PER_PAGE = 3000  # A page is sent twice, as its text and as a picture.
_BYTES_PER_PAGE = 50_000
_PER_SECOND = 32  # Gemini's rate. OpenAI's is about a third of it.
_BYTES_PER_SECOND = 8000  # speech at 64 kbit/s
_WAV_BYTES_PER_SECOND = 32_000  # speech at 16 kHz, uncompressed


def media_tokens(media: Media, format: str) -> int:
    """An estimate for any media at all: what cannot be read is taken to be of a usual size."""
    media = inlined(media)
    data = media.data or ""
    if media.kind == "image":
        size = image_size(data) or _UNSEEN_IMAGE
        return _anthropic_image(*size) if format == "anthropic" else _openai_image(*size)
    if media.kind == "audio":
        return _audio(data, media.media_type) if data else _UNSEEN_AUDIO
    return _document(data, media.media_type) if data else _UNSEEN_DOCUMENT_PAGES * _PER_PAGE


def image_size(data: str) -> tuple[int, int] | None:
    """Width and height of an image in base64, if its header can be read."""
    import imagesize  # It loads urllib, which would slow every start.

    width, height = imagesize.get(BytesIO(_decoded(data)), exif_rotation=False)
    return (width, height) if 0 < width < 2**32 and 0 < height < 2**32 else None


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
    if (media_type or "").startswith("text/"):
        return estimate_tokens(content.decode(errors="replace") or data)
    if content and media_type != "application/pdf":
        with suppress(UnicodeDecodeError):
            return estimate_tokens(content.decode())
    return ceil(len(data) * 3 / 4 / _BYTES_PER_PAGE) * _PER_PAGE


def _audio(data: str, media_type: str | None) -> int:
    rate = _WAV_BYTES_PER_SECOND if media_type == "audio/wav" else _BYTES_PER_SECOND
    return ceil(len(data) * 3 / 4 / rate * _PER_SECOND)


def _decoded(data: str) -> bytes:
    try:
        return b64decode(data.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        return b""
