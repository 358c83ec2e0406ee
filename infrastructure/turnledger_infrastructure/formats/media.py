"""Media as the two OpenAI formats carry it: in a URL, which may hold the data itself."""

import re
from typing import Literal

from msgspec.structs import replace

from turnledger_domain.blocks import Media

PDF = "application/pdf"
IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+);base64,(?=.)")


def media_at(kind: Literal["image", "document"], url: str | None) -> Media:
    if url and (match := _DATA_URL.match(url)):
        return Media(kind, match[1], url[match.end() :])
    return Media(kind, url=url)


def url_of(media: Media) -> str | None:
    if media.data and media.media_type:
        return f"data:{media.media_type};base64,{media.data}"
    return media.url or None


def inlined(media: Media) -> Media:
    """The same media, with the contents of a data URL moved to `data`."""
    if media.data or not media.url or not (match := _DATA_URL.match(media.url)):
        return media
    return replace(media, media_type=match[1], data=media.url[match.end() :], url=None)


def is_on_the_web(media: Media) -> bool:
    return media.url is not None and media.url.startswith(("https://", "http://"))


def is_common_image(media: Media) -> bool:
    """Whether this is an image that every provider takes."""
    if media.kind != "image":
        return False
    return media.media_type in IMAGE_TYPES if media.data else is_on_the_web(media)


def is_inline_pdf(media: Media) -> bool:
    return media.kind == "document" and media.media_type == PDF and bool(media.data)
