"""Puts a streamed reply together, from the raw events or those of an SDK's `.stream` manager."""

from turnledger_domain.values import checked_choices
from turnledger_infrastructure.formats import FORMATS
from turnledger_infrastructure.llm.replies import at, list_at, text_at
from turnledger_infrastructure.llm.streams.anthropic import AnthropicAssembler
from turnledger_infrastructure.llm.streams.base import Assembler
from turnledger_infrastructure.llm.streams.openai_chat import ChatAssembler
from turnledger_infrastructure.llm.streams.openai_responses import ResponsesAssembler

__all__ = ["Assembler", "assembler", "text_delta"]

_ASSEMBLERS: dict[str, type[Assembler]] = {
    kind.format: kind for kind in (AnthropicAssembler, ChatAssembler, ResponsesAssembler)
}


def assembler(format: str) -> Assembler:
    """A new assembler, good for one stream."""
    checked_choices([format], "format", FORMATS)
    return _ASSEMBLERS[format]()


def text_delta(event: object) -> str:
    """What one event of a stream, in any format, adds to the reply's words. Often it is nothing.

    Reasoning and tools' arguments are left out, and so is what a `.stream` manager says twice.
    """
    match at(event, "type"):
        case "content_block_delta":
            return text_at(event, "delta", "text")
        case "response.output_text.delta" | "response.refusal.delta":
            return text_at(event, "delta")
        case "chunk":
            event = at(event, "chunk")
    first = next((choice for choice in list_at(event, "choices") if not at(choice, "index")), None)
    return text_at(first, "delta", "content") or text_at(first, "delta", "refusal")
