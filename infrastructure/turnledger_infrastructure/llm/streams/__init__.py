"""Puts a streamed reply together, from the raw events or those of an SDK's `.stream` manager."""

from turnledger_domain.values import checked_choices
from turnledger_infrastructure.formats import FORMATS
from turnledger_infrastructure.llm.streams.anthropic import AnthropicAssembler
from turnledger_infrastructure.llm.streams.base import Assembler
from turnledger_infrastructure.llm.streams.openai_chat import ChatAssembler
from turnledger_infrastructure.llm.streams.openai_responses import ResponsesAssembler

__all__ = ["Assembler", "assembler"]

_ASSEMBLERS: dict[str, type[Assembler]] = {
    kind.format: kind for kind in (AnthropicAssembler, ChatAssembler, ResponsesAssembler)
}


def assembler(format: str) -> Assembler:
    """A new assembler, good for one stream."""
    checked_choices([format], "format", FORMATS)
    return _ASSEMBLERS[format]()
