"""The parts of a Chat Completions message, read and written."""

from typing import TypeAlias

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Media, Opaque, Text
from turnledger_domain.values import clean_json
from turnledger_infrastructure.formats.fields import Fields
from turnledger_infrastructure.formats.media import is_common_image, is_inline_pdf, media_at, url_of
from turnledger_infrastructure.formats.portable import as_text
from turnledger_infrastructure.formats.readable import readable_text
from turnledger_infrastructure.formats.spelling import Json, is_blank, noted, notes, with_extra

Part: TypeAlias = Text | Media | Opaque

_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}


def read_part(part: Fields) -> Part:
    kind = part.kind()
    if kind in ("text", "refusal"):
        shape = notes(type=kind if kind == "refusal" else None)
        return Text(part.text(kind), extra=part.rest("type"), shape=shape)
    if kind not in ("image_url", "file", "input_audio"):
        value = part.whole()
        return Opaque(value, readable_text(value))
    if kind == "image_url" and isinstance(part.peek(kind), str):
        return replace(media_at("image", part.text(kind)), extra=part.rest("type"))
    inner = part.child(kind)
    if kind == "image_url":
        media = media_at("image", inner.text("url"))
    elif kind == "file":
        media = media_at("document", inner.optional_text("file_data"))
        media = replace(media, filename=inner.optional_text("filename"))
    else:
        encoding = inner.text("format")
        media_type = "audio/mpeg" if encoding == "mp3" else f"audio/{encoding}"
        media = Media("audio", media_type, inner.text("data"))
    return replace(media, extra=part.rest("type", **{kind: inner}))


def write_part(block: Block, role: str, *, native: bool) -> Json | None:
    """The block as it may stand in a message of that role, or None if nothing of it may."""
    if isinstance(block, Text):
        kind = "refusal" if role == "assistant" and noted(block, "type") == "refusal" else "text"
        return with_extra({"type": kind, kind: block.text}, block.extra)
    if isinstance(block, Media) and role == "user" and (part := write_media(block, native=native)):
        return part
    if isinstance(block, Opaque) and not is_blank(block.value.get("type")):
        value: Json = clean_json(block.value)
        return value
    text = as_text(block)
    return None if is_blank(text) else {"type": "text", "text": text}


def write_media(media: Media, *, native: bool) -> Json | None:
    """Compatible servers take more than OpenAI does, so what came in this format goes back."""
    url = url_of(media)
    if media.kind == "image" and url and (native or is_common_image(media)):
        return with_extra({"type": "image_url", "image_url": {"url": url}}, media.extra)
    if media.kind == "audio" and media.data and media.media_type:
        encoding = _AUDIO_FORMATS.get(media.media_type)
        if encoding or native:
            audio = {"data": media.data, "format": encoding or media.media_type.partition("/")[2]}
            return with_extra({"type": "input_audio", "input_audio": audio}, media.extra)
    if media.kind == "document" and ((url or media.extra) if native else is_inline_pdf(media)):
        filename = media.filename if native else media.filename or "document.pdf"
        file = {"file_data": url, "filename": filename}
        file = {key: value for key, value in file.items() if value is not None}
        return with_extra({"type": "file", "file": file}, media.extra)
    return None
