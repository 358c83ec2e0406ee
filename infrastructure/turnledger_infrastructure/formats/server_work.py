"""Honours what a server did by itself: its compactions, its fallbacks and its unfinished tools."""

import json
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Opaque, Reasoning, Text, ToolCall
from turnledger_domain.exchange import pair
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats.arrangement import unanswered


def type_of(block: Block) -> str:
    return str(block.value.get("type")) if isinstance(block, Opaque) else ""


def since_compaction(format: str, messages: Sequence[Message]) -> Sequence[Message]:
    """The messages that the server still reads after its own last compaction.

    Standing instructions stay. So does a summary of ours that is newer, which may cover more.
    """
    for index in range(len(messages) - 1, -1, -1):
        message = messages[index]
        if message.origin != format or (at := compaction_in(message)) is None:
            continue
        earlier = messages[:index]
        standing = {m.text: m for m in earlier if m.role == "system" and not m.turn_only}
        newer = [m for m in earlier if m.role == "summary" and m.version > message.version]
        opening = replace(message, content=message.content[at:])
        return [*standing.values(), opening, *newer, *messages[index + 1 :]]
    return messages


def compaction_in(message: Message) -> int | None:
    """The place of the last block that stands for everything before it."""
    if message.role != "assistant":
        return None
    for at in range(len(message.content) - 1, -1, -1):
        block = message.content[at]
        if not isinstance(block, Opaque) or block.value.get("type") != "compaction":
            continue
        if message.origin == "anthropic":
            if block.value.get("content"):  # With none, the compaction failed.
                return at
        # The compact endpoint gives a lone item, after the messages that it means to keep.
        elif block.value.get("encrypted_content") and (message.model or len(message.content) > 1):
            return at
    return None


def without_declined(blocks: Sequence[Block], answered: Collection[str]) -> tuple[Block, ...]:
    """Leave out what a model asked for and thought before it declined and another took over.

    A call that was `answered` did run, so it stays.
    """
    last = max((at for at, block in enumerate(blocks) if type_of(block) == "fallback"), default=0)
    results = {str(b.value.get("tool_use_id")) for b in blocks if isinstance(b, Opaque)}

    def stays(block: Block) -> bool:
        if isinstance(block, ToolCall):
            return block.id in answered
        if isinstance(block, Opaque) and type_of(block).endswith("_tool_use"):
            return str(block.value.get("id")) in results
        return not isinstance(block, Reasoning) and type_of(block) != "connector_text"

    return (*filter(stays, blocks[:last]), *blocks[last:])


def without_abandoned_tools(messages: Sequence[Message]) -> list[Message]:
    """Anthropic resumes its own tool only if nothing but results follows, and else refuses it."""
    kept, pending = list(messages), dict[str, int]()
    strays: Collection[int] | None = None
    for index, message in enumerate(messages):
        if message.role == "assistant":
            for block in message.content if message.origin == "anthropic" else ():
                if isinstance(block, Opaque) and type_of(block).endswith("_tool_use"):
                    pending[str(block.value.get("id"))] = index
                elif isinstance(block, Opaque):
                    pending.pop(str(block.value.get("tool_use_id")), None)
        elif pending:
            strays = set(pair(messages).strays) if strays is None else strays
            if message.role != "tool" or index in strays:
                for since in range(min(pending.values()), index):
                    kept[since] = _abandoning(kept[since], pending)
                pending = {}
    return kept


def _abandoning(message: Message, ids: Collection[str]) -> Message:
    content: list[Block] = []
    for block in message.content:
        if isinstance(block, Opaque) and str(block.value.get("id")) in ids:
            arguments = json.dumps(block.value.get("input", {}), ensure_ascii=False)
            content.append(Text(unanswered(ToolCall("", str(block.value.get("name")), arguments))))
        elif isinstance(block, ToolCall) and block.extra:
            # A call that was made from the server's code names that code as its caller.
            extra = {key: value for key, value in block.extra.items() if key != "caller"}
            content.append(replace(block, extra=extra))
        elif not isinstance(block, Reasoning):  # Thinking is bound to the blocks as they were.
            content.append(block)
    return replace(message, content=tuple(content))
