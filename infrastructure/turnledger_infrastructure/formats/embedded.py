"""Finds the base64 media inside a provider's own block, such as a screenshot or a fetched PDF."""

import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from typing import Any, Literal

from turnledger_domain.blocks import Media
from turnledger_infrastructure.formats.fields import Json

# Anything shorter costs little as text, and what stands in for removed media must not count.
_SHORTEST = 1024
_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)(?:;[\w.=-]+)*;base64,")
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]+=*\s*")
_TYPE_KEYS = ("media_type", "mime_type", "mimeType")
_SIGNATURES = {
    "iVBORw0KGg": "image/png",
    "/9j/": "image/jpeg",
    "R0lGOD": "image/gif",
    "UklGR": "image/webp",
    "JVBERi0": "application/pdf",
}
# The model reads these as characters, whatever they spell.
_WORDS = ("text", "stdout", "stderr", "logs", "code", "arguments", "input", "output")
_BLANK_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "YPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)


def embedded_media(value: Any) -> Iterator[Media]:
    """Each piece's `url`, or else its `data`, is the very string that `value` holds."""
    if isinstance(value, list):
        for item in value:
            yield from embedded_media(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if media := _media_at(value, key):
                yield media
            elif key != "input":
                yield from embedded_media(item)


def without_embedded(value: Any, goes: Callable[[Media], bool], notice: str) -> Any:
    """A copy that its provider still takes: a blank pixel for an image, and else the notice."""
    if isinstance(value, list):
        return [without_embedded(item, goes, notice) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {k: v if k == "input" else without_embedded(v, goes, notice) for k, v in value.items()}
    for key in value:
        if (media := _media_at(value, key)) and goes(media):
            copy |= _stand_in(value, key, media, notice)
    return copy


def _stand_in(owner: Json, key: str, media: Media, notice: str) -> Json:
    if media.kind == "image":
        media_type, data = "image/png", _BLANK_PNG
    elif owner.get("type") == "base64":
        return {"type": "text", "media_type": "text/plain", key: notice}
    else:
        media_type, data = "text/plain", b64encode(notice.encode()).decode()
    fields = {name: media_type for name in _TYPE_KEYS if name in owner}
    return fields | {key: f"data:{media_type};base64,{data}" if media.url else data}


def _media_at(owner: Json, key: str) -> Media | None:
    text = owner[key]
    if not isinstance(text, str) or len(text) < _SHORTEST or key in _WORDS:
        return None
    if match := _DATA_URL.match(text):
        return Media(_kind(match[1]), match[1], text[match.end() :], text)
    media_type = _declared(owner, key) or next(
        (known for start, known in _SIGNATURES.items() if text.startswith(start)), None
    )
    if not media_type or not _BASE64.fullmatch(text):
        return None
    return Media(_kind(media_type), media_type, text)


def _declared(owner: Json, key: str) -> str | None:
    if (owner.get("type"), key) == ("image_generation_call", "result"):
        return "image/png"
    if key not in ("data", "blob") or owner.get("type") == "text":
        return None
    return next((owner[name] for name in _TYPE_KEYS if isinstance(owner.get(name), str)), None)


def _kind(media_type: str) -> Literal["image", "document", "audio"]:
    if media_type.startswith("image/"):
        return "image"
    return "audio" if media_type.startswith("audio/") else "document"
