"""Ledger blocks, as Anthropic content blocks."""

import json

from turnledger_domain.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall
from turnledger_domain.values import clean_json
from turnledger_infrastructure.formats import notices
from turnledger_infrastructure.formats.anthropic.reader import ROLE_OF_BLOCK
from turnledger_infrastructure.formats.anthropic.thinking import is_signed
from turnledger_infrastructure.formats.arrangement import Answer
from turnledger_infrastructure.formats.media import (
    PDF,
    is_common_image,
    is_inline_pdf,
    is_on_the_web,
)
from turnledger_infrastructure.formats.portable import as_text
from turnledger_infrastructure.formats.spelling import Json, bare_text, is_blank, noted, with_extra


def write_block(block: Block, role: str) -> Json | None:
    """The block as it may stand in a message of that role, or None if nothing of it may."""
    if isinstance(block, Text):
        return None if is_blank(block.text) else _text(block)
    if isinstance(block, ToolCall):
        call = {"type": "tool_use", "id": block.id, "name": block.name}
        return with_extra(call, block.extra) | {"input": _input(block.arguments)}
    if isinstance(block, Reasoning):
        return _thinking(block) if is_signed(block) else None
    if isinstance(block, Media) and role == "user" and (source := _source(block)):
        return with_extra({"type": block.kind, "source": source}, block.extra)
    if isinstance(block, Opaque) and _belongs(block.value, role):
        value: Json = clean_json(block.value)
        return value
    text = as_text(block)
    return None if is_blank(text) else {"type": "text", "text": text}


def write_result(answer: Answer) -> Json:
    result = answer.result
    parts = [part for block in result.content if (part := write_block(block, "user"))]
    written: Json = {"type": "tool_result", "tool_use_id": answer.call.id}
    if noted(result, "content") == "list":
        written["content"] = parts
    elif parts:
        written["content"] = bare_text(parts) or parts
    elif result.content:
        written["content"] = result.text
    if result.is_error or result.outcome:
        written["is_error"] = True
        if not parts:
            written["content"] = notices.SILENT_ERROR
    return with_extra(written, result.extra)


def _text(block: Text) -> Json:
    written = with_extra({"type": "text", "text": block.text}, block.extra)
    if isinstance(citations := written.get("citations"), list):
        for citation in citations:
            # Replies name the cited file, and requests have no such field.
            if isinstance(citation, dict):
                citation.pop("file_id", None)
    return written


def _input(arguments: str) -> Json:
    if is_blank(arguments):
        return {}
    try:
        value = clean_json(json.loads(arguments))
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"input": arguments}


def _thinking(block: Reasoning) -> Json:
    if block.encrypted:
        return with_extra({"type": "redacted_thinking", "data": block.encrypted}, block.extra)
    thinking = {"type": "thinking", "thinking": block.text, "signature": block.signature}
    return with_extra(thinking, block.extra)


def _source(media: Media) -> Json | None:
    if media.data:
        takes = is_common_image(media) or is_inline_pdf(media)
        inline = {"type": "base64", "media_type": media.media_type, "data": media.data}
        return inline if takes else None
    if is_on_the_web(media):
        takes = media.kind == "image" or (
            media.kind == "document" and media.media_type in (PDF, None)
        )
        return {"type": "url", "url": media.url} if takes else None
    uploaded = (media.extra or {}).get("source")
    if isinstance(uploaded, dict) and "type" in uploaded:
        return {"type": uploaded["type"]}
    return None


def _belongs(value: Json, role: str) -> bool:
    kind = value.get("type")
    if not isinstance(kind, str) or is_blank(kind) or kind == "text" or kind in ROLE_OF_BLOCK:
        return False
    if kind == "compaction":
        return role == "assistant" and value.get("content") not in ("", [])
    if kind.endswith(("_tool_use", "_tool_result")):
        return role == "assistant"
    return role == "user" or kind not in ("image", "document")
