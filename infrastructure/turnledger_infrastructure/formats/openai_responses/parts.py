"""The parts of a Responses message or tool output, read and written."""

from typing import TypeAlias

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Media, Opaque, Text
from turnledger_domain.values import clean_json
from turnledger_infrastructure.formats.fields import Fields
from turnledger_infrastructure.formats.media import (
    is_common_image,
    is_inline_pdf,
    is_on_the_web,
    media_at,
    url_of,
)
from turnledger_infrastructure.formats.portable import as_text
from turnledger_infrastructure.formats.readable import readable_text
from turnledger_infrastructure.formats.spelling import Json, is_blank, noted, notes, with_extra

Part: TypeAlias = Text | Media | Opaque

_ONLY_IN_OUTPUT = ("annotations", "logprobs")


def read_part(part: Fields) -> Part:
    match part.kind():
        case "input_text" | "output_text" | "text":
            return Text(part.text("text"), extra=part.rest("type"))
        case "refusal":
            return Text(part.text("refusal"), extra=part.rest("type"), shape=notes(type="refusal"))
        case "input_image":
            image = media_at("image", part.optional_text("image_url"))
            return replace(image, extra=part.rest("type"))
        case "input_file":
            file = media_at("document", part.optional_text("file_data") or _file_url(part))
            return replace(file, filename=part.optional_text("filename"), extra=part.rest("type"))
    value = part.whole()
    return Opaque(value, readable_text(value))


def _file_url(part: Fields) -> str | None:
    url = part.peek("file_url")
    is_address = isinstance(url, str) and is_on_the_web(Media("document", url=url))
    return part.text("file_url") if is_address else None


def write_part(block: Block, role: str, *, native: bool) -> Json | None:
    """The block as it may stand in a message of that role, or None if nothing of it may."""
    if isinstance(block, Text):
        return _text(block, role)
    if isinstance(block, Media) and role != "assistant" and (part := _media(block, native=native)):
        return part
    if isinstance(block, Opaque) and not is_blank(block.value.get("type")):
        value: Json = clean_json(block.value)
        return value
    text = as_text(block)
    return None if is_blank(text) else _text(Text(text), role)


def _text(block: Text, role: str) -> Json:
    if role != "assistant":
        text = {"type": "input_text", "text": block.text}
        return with_extra(text, block.extra, unsent=_ONLY_IN_OUTPUT)
    if noted(block, "type") == "refusal":
        return with_extra({"type": "refusal", "refusal": block.text}, block.extra)
    written = with_extra({"type": "output_text", "text": block.text}, block.extra)
    if written.get("logprobs", ()) is None:
        del written["logprobs"]
    return written


def _media(media: Media, *, native: bool) -> Json | None:
    url = url_of(media)
    is_own = native and bool(url or media.extra)
    part: Json
    if media.kind == "image" and (is_own or is_common_image(media)):
        part = {"type": "input_image", "image_url": url, "detail": None if native else "auto"}
    elif media.kind == "document" and not media.data and is_on_the_web(media):
        part = {"type": "input_file", "file_url": url, "filename": native and media.filename}
    elif media.kind == "document" and (is_own or is_inline_pdf(media)):
        filename = media.filename if native else media.filename or "document.pdf"
        part = {"type": "input_file", "file_data": url, "filename": filename}
    else:
        return None
    return with_extra({key: value for key, value in part.items() if value}, media.extra)
