"""Which thinking Anthropic will take back."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Reasoning
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats.spelling import is_blank


def is_signed(block: Block) -> bool:
    return isinstance(block, Reasoning) and not is_blank(block.encrypted or block.signature)


def without_stale_thinking(messages: Sequence[Message], stale: Collection[int]) -> list[Message]:
    versions = stale if isinstance(stale, range | set | frozenset) else frozenset(stale)
    return [
        replace(message, content=tuple(b for b in message.content if not isinstance(b, Reasoning)))
        if message.role == "assistant" and message.version in versions
        else message
        for message in messages
    ]
