"""Reduces messages to what a provider other than their own can be told."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Media, Opaque, Text, ToolCall, ToolResult
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats import notices
from turnledger_infrastructure.formats.call_ids import portable_name
from turnledger_infrastructure.formats.media import inlined
from turnledger_infrastructure.formats.spelling import is_blank

_B = TypeVar("_B", bound=Block)


def portable(message: Message) -> Message:
    """The message without its provider's fields, reasoning, opaque blocks or blank text.

    Its `origin` is None, which is how a writer tells it from a message of its own.
    """
    content: list[Block] = []
    for block in message.content:
        if isinstance(block, ToolCall):
            content.append(ToolCall(block.id, portable_name(block.name), block.arguments))
        elif isinstance(block, ToolResult):
            parts = tuple(_readable(block.content))
            content.append(ToolResult(block.call_id, parts, block.is_error, block.outcome))
        else:
            content += _readable([block])
    return Message(message.role, tuple(content), message.name)


def _readable(blocks: Iterable[Block]) -> Iterator[Text | Media]:
    for block in blocks:
        if isinstance(block, Text | Opaque) and not is_blank(block.text):
            yield Text(block.text)
        elif isinstance(block, Media):
            yield inlined(replace(block, extra=None, shape=None))


def as_text(block: Block) -> str:
    """What to say where only text may go."""
    if isinstance(block, Media):
        return notices.omitted(block)
    return block.text if isinstance(block, Text | Opaque) else ""


def headed(heading: str, blocks: Sequence[_B], separator: str = "\n") -> tuple[_B | Text, ...]:
    if blocks and isinstance(first := blocks[0], Text):
        return (Text(heading + separator + first.text, extra=first.extra), *blocks[1:])
    return (Text(heading), *blocks)


def stray_as_user_text(message: Message, result: ToolResult) -> Message:
    heading = notices.stray(result, message.name)
    return Message("user", headed(heading, list(_readable(result.content))))


def content_showing_errors(result: ToolResult) -> tuple[Text | Media | Opaque, ...]:
    """A result's content, for a provider that has no field to say that the tool failed."""
    if not result.is_error or (result.outcome and result.content):
        return result.content
    if not result.content:
        return (Text(notices.SILENT_ERROR),)
    if as_text(result.content[0])[:5].lower() == "error":
        return result.content
    return headed(notices.ERROR, result.content, " ")
