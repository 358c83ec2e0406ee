"""What a summarizer is given, and what it gives back."""

import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Self, TypeAlias

import msgspec

from turnledger_domain.blocks import Block, Media, Opaque, Text, ToolResult
from turnledger_domain.messages import Message, Usage

_SPEAKER = re.compile(r"\n(?=(?:system|user|context|assistant|tool|summary|call)(?: \(\w+\))?:)")


class SummaryRequest(msgspec.Struct, frozen=True):
    """The `messages` that will leave the context, and a `budget` in tokens for what replaces them.

    The new summary replaces `previous_summary` too, so carry forward what still matters in it.
    `window` is the most that the summarizer's model is taken to hold, if that is known.
    `cut_offs` counts the answers to this request that ran into their output limit.
    """

    session_id: str
    messages: tuple[Message, ...]
    previous_summary: str | None
    budget: int
    window: int | None = None
    cut_offs: int = 0

    @property
    def text(self) -> str:
        """The previous summary and the messages as one plain transcript, ready for a prompt.

        Media is noted in words, and reasoning is left out.
        """
        return transcript(self.messages, self.previous_summary)


class Summary(str):
    """Text that also says which `model` wrote it and at what `usage`, for the session's record.

    One that was `cut_off` at its output limit is never committed, and is asked for again.
    `provider` is the name for telemetry.
    """

    usage: Usage | None
    model: str | None
    provider: str | None
    cut_off: bool

    def __new__(
        cls,
        text: str,
        *,
        usage: Usage | None = None,
        model: str | None = None,
        cut_off: bool = False,
        provider: str | None = None,
    ) -> Self:
        summary = super().__new__(cls, text)
        summary.usage = usage
        summary.model = model
        summary.provider = provider
        summary.cut_off = cut_off
        return summary


Summarizer: TypeAlias = Callable[[SummaryRequest], str | Awaitable[str]]


def transcript(messages: Iterable[Message], previous_summary: str | None = None) -> str:
    entries = [f"summary: {previous_summary}"] if previous_summary else []
    for message in messages:
        said = in_words(message)
        if result := message.result:
            mark = result.outcome or ("error" if result.is_error else None)
            entries.append(f"tool ({mark}): {said}" if mark else f"tool: {said}")
        elif said:
            entries.append(f"{message.role}: {said}")
        entries += [f"call: {call.name}({call.arguments})" for call in message.tool_calls]
    # Otherwise a line in a fetched page could pass for the user's next message.
    return "\n\n".join(_SPEAKER.sub("\n> ", entry) for entry in entries)


def in_words(message: Message) -> str:
    """All that can be read in a message, apart from its calls and reasoning."""
    return "\n".join(filter(None, _words(message.content)))


def _words(blocks: Iterable[Block]) -> Iterator[str]:
    for block in blocks:
        if isinstance(block, ToolResult):
            yield from _words(block.content)
        elif isinstance(block, Text | Opaque):
            yield block.text
        elif isinstance(block, Media):
            address = block.url if block.url and block.url[:5].lower() != "data:" else None
            name = block.filename or address or block.media_type
            yield f"[{block.kind}: {name[:200]}]" if name else f"[{block.kind}]"
