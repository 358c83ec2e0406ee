"""Lays out images, JSON, tool arguments and search hits."""

import json
import re
from base64 import b64decode
from contextlib import suppress
from textwrap import indent

import msgspec
from markupsafe import Markup, escape

from turnledger import Media
from turnledger.printable import UNPRINTABLE, printable

_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")
_RASTERS = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}


def image_source(media: Media) -> str | None:
    """A data URL, if the bytes are a raster image. The type that was claimed counts for nothing."""
    inline = _DATA_URL.match(media.url or "")
    data = media.data or (inline.string[inline.end() :] if inline else "")
    with suppress(ValueError):
        start = b64decode(data[:16], validate=True)
        for media_type, signature in _RASTERS.items():
            if media.kind == "image" and re.match(signature, start, re.DOTALL):
                return f"data:{media_type};base64,{data}"
    return None


def as_json(value: object) -> str:
    """What a page would spell out is escaped in JSON's own way, so a copy of it still parses."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    return UNPRINTABLE.sub(lambda found: json.dumps(found[0])[1:-1], text)


def arguments(text: str) -> str:
    """A tool's arguments, one to a line and with their line breaks. Odd ones stay as they are."""
    with suppress(ValueError, RecursionError):
        json.loads(text, object_pairs_hook=_refuse_repeats)
        lines = []
        for name, raw in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items():
            value = msgspec.json.decode(raw)
            if isinstance(value, str) and "\n" in value:
                lines.append(f"{name}:\n{indent(value, '  ')}")
            else:
                lines.append(f"{name}: {msgspec.json.format(bytes(raw)).decode()}")
        return "\n".join(lines) or text
    return text


def _refuse_repeats(pairs: list[tuple[str, object]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("Only one of a repeated key's values would be shown.")


def marked(text: str, query: str) -> Markup:
    """The text, with the query's words picked out."""
    words = sorted(set(re.findall(r"\w{2,}", query)[:32]), key=len, reverse=True)
    if not words:
        return escape(printable(text))
    pieces = re.split(rf"\b((?:{'|'.join(words)})\w*)", printable(text), flags=re.IGNORECASE)
    mark = Markup("<mark>{}</mark>")
    return Markup().join(mark.format(p) if odd % 2 else p for odd, p in enumerate(pieces))
