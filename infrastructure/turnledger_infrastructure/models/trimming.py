"""Takes out of a reply what the model did not finish, and leaves the rest fit to send back."""

import json
from collections.abc import Sequence

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Opaque, Reasoning, Text, ToolCall
from turnledger_domain.messages import Message
from turnledger_domain.values import MAX_ID_LENGTH, clean_json
from turnledger_infrastructure.formats.spelling import Json, is_blank, noted


def json_object(text: str) -> Json | None:
    """The object that the text spells in full. No shorter part of an object is one."""
    try:
        value = clean_json(json.loads(text))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def trim(
    blocks: Sequence[Block], *, early: bool, last_in_doubt: bool
) -> tuple[tuple[Block, ...], list[ToolCall]]:
    """The blocks to keep and the calls to drop.

    A last call in doubt goes even if its arguments parse: servers and SDKs close a cut-off
    object for the model, which turns an amount of 1200 into one of 12.
    """
    kept: list[Block] = []
    dropped: list[ToolCall] = []
    for index, block in enumerate(blocks):
        in_doubt = last_in_doubt and index == len(blocks) - 1
        if not _is_unfinished(block, early=early, in_doubt=in_doubt):
            kept.append(block)
            continue
        if isinstance(block, ToolCall):
            dropped.append(block)
        if kept and isinstance(led := kept[-1], Reasoning) and "id" in (led.extra or {}):
            # Responses ties reasoning to the next item. With no proof it is not sent, and the
            # renderer unlinks the items after it.
            kept[-1] = replace(led, encrypted=None)
    while (early or dropped) and kept and isinstance(kept[-1], Reasoning):
        # No provider takes back reasoning that led to nothing.
        kept.pop()
    return _with_distinct_ids(kept), dropped


def says_something(message: Message) -> bool:
    return bool((message.extra or {}).get("audio")) or any(
        not is_blank(block.text) if isinstance(block, Text) else not isinstance(block, Reasoning)
        for block in message.content
    )


def _is_unfinished(block: Block, *, early: bool, in_doubt: bool) -> bool:
    if isinstance(block, ToolCall):
        status = (block.extra or {}).get("status")
        if in_doubt or not block.name or status not in (None, "completed"):
            return True
        # Parallel calls may be written side by side, so the last is not the only one at risk.
        is_json = noted(block, "type") != "custom"
        return early and status is None and is_json and json_object(block.arguments) is None
    if isinstance(block, Opaque) and early:
        kind = str(block.value.get("type"))
        if kind == "compaction":
            return not (block.value.get("content") or block.value.get("encrypted_content"))
        is_running = block.value.get("status") not in (None, "completed", "failed")
        return is_running or (in_doubt and kind.endswith("_tool_use"))
    return False


def _with_distinct_ids(blocks: list[Block]) -> tuple[Block, ...]:
    """Some compatible servers leave ids empty or repeat one, and a session refuses both."""
    taken = {block.id for block in blocks if isinstance(block, ToolCall)}
    seen: set[str] = set()
    number = 0
    for index, block in enumerate(blocks):
        if not isinstance(block, ToolCall):
            continue
        if block.id in seen or not 0 < len(block.id) <= MAX_ID_LENGTH:
            number += 1
            while f"call_{number}" in taken:
                number += 1
            blocks[index] = replace(block, id=f"call_{number}")
        seen.add(block.id)
    return tuple(blocks)
