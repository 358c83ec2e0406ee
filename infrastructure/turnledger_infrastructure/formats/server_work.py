"""Honours what a server did by itself: its compactions, its fallbacks and its unfinished tools."""

import json
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Opaque, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.exchange import pair
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats.arrangement import (
    content_showing_errors,
    headed,
    portable,
    unanswered,
)


def type_of(block: Block) -> str:
    return str(block.value.get("type")) if isinstance(block, Opaque) else ""


def since_compaction(
    format: str, messages: Sequence[Message], pinned: Collection[int] = ()
) -> Sequence[Message]:
    """The messages that the server still reads after its own last compaction.

    Standing instructions stay. So does a summary of ours that is newer, which may cover more.
    The server reads nothing before its block, so pinned messages are quoted after it.
    """
    for index in range(len(messages) - 1, -1, -1):
        message = messages[index]
        if message.origin != format or (at := compaction_in(message)) is None:
            continue
        earlier = messages[:index]
        standing = {m.text: m for m in earlier if m.role == "system" and not m.turn_only}
        newer = [m for m in earlier if m.role == "summary" and m.version > message.version]
        opening = replace(message, content=message.content[at:])
        since = [opening, *messages[index + 1 :]]
        said = {m.version for m in (*standing.values(), *newer)}
        quoted = [_quoted(m) for m in _with_exchanges(earlier, pinned) if m.version not in said]
        if quoted and (place := _first_pause(since)):
            since[place:place] = quoted
        return [*standing.values(), opening, *newer, *since[1:]]
    return messages


def _with_exchanges(messages: Sequence[Message], pinned: Collection[int]) -> list[Message]:
    kept = {index for index, message in enumerate(messages) if message.version in pinned}
    for members in pair(messages).exchanges if kept else ():
        if not kept.isdisjoint(members):
            kept.update(members)
    return [messages[index] for index in sorted(kept) if not messages[index].erased]


def _quoted(message: Message) -> Message:
    parts: list[Block] = []
    for block in portable(message).content:
        if isinstance(block, ToolCall):
            parts.append(Text(f"[Tool call: {block.name}({block.arguments})]"))
        else:
            parts += content_showing_errors(block) if isinstance(block, ToolResult) else [block]
    heading = f"[A pinned {message.role} message from earlier in the conversation:]"
    return Message("context", headed(heading, parts), version=message.version)


def _first_pause(since: Sequence[Message]) -> int | None:
    """The first place where user text interrupts nothing. Later messages never move it."""
    running: set[str] = set()
    for place, message in enumerate(since, 1):
        for block in message.content:
            if isinstance(block, Opaque) and type_of(block).endswith("_tool_use"):
                running.add(str(block.value.get("id")))
            elif isinstance(block, Opaque):
                running.discard(str(block.value.get("tool_use_id")))
        following = since[place].role if place < len(since) else None
        last = type_of(message.content[-1]) if message.content else ""
        awaits_the_model = message.role == "tool" or last.endswith(("compaction", "_call_output"))
        if following in ("user", "context") or (
            awaits_the_model and following != "tool" and not running
        ):
            return place
    return None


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


def without_compactions(message: Message) -> Message | None:
    """None if the message holds nothing else."""
    if compaction_in(message) is None:
        return message
    content = tuple(block for block in message.content if type_of(block) != "compaction")
    return replace(message, content=content) if content else None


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
