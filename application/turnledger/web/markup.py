"""Turns stored text and images into HTML in which nothing is live but a plain web link."""

import json
import re
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from textwrap import indent
from typing import Any

import msgspec
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import Markup, escape

from turnledger import Media
from turnledger.printable import printable

_LONGEST_PARSED = 100_000
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")
_RASTERS = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}


class _Renderer(RendererHTML):
    def image(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        said = Markup('<span class="unloaded">Image not loaded: {} {}</span>')
        return str(said.format(tokens[idx].content, tokens[idx].attrs["src"]))

    def renderToken(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        token = tokens[idx]
        if token.type == "link_open":
            token.attrs["rel"] = "noopener noreferrer nofollow"
        elif token.type.startswith("heading_"):  # A message's headings stay below the page's own.
            token.tag = f"h{min(int(token.tag[1]) + 3, 6)}"
        elif style := token.attrs.pop("style", None):  # The content policy allows no inline style.
            token.attrs["class"] = str(style).replace("text-align:", "align-")
        return super().renderToken(tokens, idx, options, env)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))


_parser = _Parser("js-default", {"html": False, "breaks": True}, renderer_cls=_Renderer)
# A reference's definition is never shown, and an entity can spell a character that hides text.
_parser.disable(["reference", "entity"])


def markdown(text: str) -> Markup:
    if len(text) > _LONGEST_PARSED:
        return Markup("<pre>{}</pre>").format(printable(text))
    return Markup(_parser.render(printable(text)))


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
    return json.dumps(value, indent=2, ensure_ascii=False)


def arguments(text: str) -> str:
    """A tool's arguments, one to a line and with their line breaks. Odd ones stay as they are."""
    with suppress(ValueError, RecursionError):
        lines = []
        for name, raw in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items():
            value = msgspec.json.decode(raw)
            if isinstance(value, str) and "\n" in value:
                lines.append(f"{name}:\n{indent(value, '  ')}")
            else:
                lines.append(f"{name}: {msgspec.json.format(bytes(raw)).decode()}")
        return "\n".join(lines) or text
    return text


def marked(text: str, query: str) -> Markup:
    """The text, with the query's words picked out."""
    words = sorted(set(re.findall(r"\w{2,}", query)[:32]), key=len, reverse=True)
    if not words:
        return escape(printable(text))
    pieces = re.split(rf"\b((?:{'|'.join(words)})\w*)", printable(text), flags=re.IGNORECASE)
    mark = Markup("<mark>{}</mark>")
    return Markup().join(mark.format(p) if odd % 2 else p for odd, p in enumerate(pieces))
