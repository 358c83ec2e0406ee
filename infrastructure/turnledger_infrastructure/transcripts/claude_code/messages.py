"""Reads indexed lines again, and makes messages of them."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import astuple

from turnledger_domain.blocks import Block, ToolResult
from turnledger_domain.messages import Message, Usage
from turnledger_infrastructure.formats.anthropic.reader import FORMAT, read_block
from turnledger_infrastructure.formats.fields import Fields
from turnledger_infrastructure.formats.spelling import Json
from turnledger_infrastructure.transcripts.agents.content import (
    admitted,
    count_of,
    object_of,
    or_kept,
    text_of,
    time_of,
)
from turnledger_infrastructure.transcripts.agents.recording import Entry, key_of
from turnledger_infrastructure.transcripts.claude_code.nodes import Node, Piece
from turnledger_infrastructure.transcripts.claude_code.voices import blocks_of, voiced

_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)


def entry_of(node: Node, piece: Piece | None) -> Entry:
    if lines := node.response:
        keys = tuple(key_of(line.uuid) for line in lines)
        size = sum(line.place.size for line in lines)
        return Entry(keys, "assistant", size, partial(_response, lines))
    if piece is None:
        return Entry((key_of(node.uuid),), "summary", 0, lambda _: Message("summary"), True)
    key, derived = key_of(node.uuid, piece.start), piece.role == "summary"
    return Entry((key,), piece.role, node.place.size, lambda _: _piece(node, piece), derived)


def _response(lines: list[Node], wanted: Sequence[int]) -> Message:
    records = [line.place.read() for line in lines]
    content = [
        block
        for index in wanted
        for value in blocks_of(records[index])
        for block in _blocks(lines[index], value, "assistant")
    ]
    usage = _usage(records)
    if usage and (counted := _usage([r for at, r in enumerate(records) if at not in wanted])):
        grown = zip(astuple(usage), astuple(counted), strict=True)
        usage = Usage(*(max(now - before, 0) for now, before in grown))
    model = text_of(object_of(records[0].get("message")).get("model")) or None
    sent_at = time_of(records[wanted[0]])
    message = Message("assistant", tuple(content), None, sent_at, model, usage, FORMAT)
    return admitted(lines[wanted[0]].place, message)


def _usage(records: list[Json]) -> Usage | None:
    """Each line of a response repeats its usage so far."""
    for record in reversed(records):
        if counts := object_of(object_of(record.get("message")).get("usage")):
            return Usage(*(count_of(counts.get(name)) for name in _COUNTS))
    return None


def _piece(node: Node, piece: Piece) -> Message:
    record = node.place.read()
    values = [value for _, value in voiced(record)[piece.start : piece.stop]]
    content = tuple(block for value in values for block in _blocks(node, value, "user"))
    if piece.role == "tool" and not (content and isinstance(content[0], ToolResult)):
        content = (ToolResult(piece.answers, content),)  # type: ignore[arg-type]
    message = Message(piece.role, content, sent_at=time_of(record), origin=FORMAT)
    return admitted(node.place, message)


def _blocks(node: Node, value: object, role: str) -> list[Block]:
    if isinstance(value, dict):
        value.pop("cache_control", None)  # A hint for one request, and no part of the history.
    return or_kept(node.place, value, lambda: [read_block(Fields(value, "content"), role)])
