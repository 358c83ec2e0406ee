"""Takes out of a reply the calls that must not run, for the guard and for `parse` alike."""

import json
from collections.abc import Collection, Sequence
from typing import TypeGuard

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Opaque, Reasoning, ToolCall
from turnledger_domain.messages import Message
from turnledger_domain.values import clean_json
from turnledger_infrastructure.formats.fields import Json, is_blank, noted
from turnledger_infrastructure.formats.openai_responses import link_of
from turnledger_infrastructure.formats.server_work import type_of, without_declined
from turnledger_infrastructure.formats.vocabulary import BLOCKS, Kind, Stop

_ITEMS = BLOCKS["openai-responses"]


def without_barred_calls(messages: Sequence[Message]) -> list[Message]:
    """A call whose result follows has run already, so it stays however its reply ended."""
    judged: list[Message] = []
    ran: set[str] = set()
    for message in reversed(messages):
        if result := message.result:
            ran.add(result.call_id)
        judged.append(_judged(message, ran) if message.role == "assistant" else message)
        ran.difference_update(call.id for call in message.tool_calls)
    return judged[::-1]


def _judged(message: Message, ran: Collection[str]) -> Message:
    shape = dict(message.shape or {})
    stop, last_is_whole = shape.pop("stop", Stop.CHOSEN), shape.pop("last_is_whole", False)
    content = message.content
    if any(type_of(block) == "fallback" for block in content):
        content = without_declined(content, ran)
    waiting = [
        block
        for block in content
        if (isinstance(block, ToolCall) and block.id not in ran) or _is(block, Kind.REQUEST)
    ]
    if waiting:
        refused = not is_blank((message.extra or {}).get("refusal")) or any(
            noted(block, "type") == "refusal" for block in content
        )
        stop = heeding(refused, stop)
        statuses = {str((call.extra or {}).get("status") or "completed") for call in waiting}
        if stop is not Stop.CHOSEN or statuses != {"completed"}:
            in_doubt = stop.is_early and not last_is_whole
            content = tuple(trim(content, stop, last_in_doubt=in_doubt, ran=ran)[0])
    return replace(message, content=content, shape=shape or None)


def heeding(refused: bool, stop: Stop) -> Stop:
    """A model that refuses in so many words has ended its reply, and asks for nothing."""
    return Stop.REFUSED if refused and stop is Stop.CHOSEN else Stop.VOID if refused else stop


def json_object(text: str) -> Json | None:
    """The object that the text spells in full. No shorter part of an object is one."""
    try:
        value = clean_json(json.loads(text))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def trim(
    blocks: Sequence[Block], stop: Stop, *, last_in_doubt: bool, ran: Collection[str] = ()
) -> tuple[list[Block], list[ToolCall]]:
    """The blocks to keep and the calls to drop. Those that `ran` already are kept.

    A last call in doubt goes even if its arguments parse: servers and SDKs close a cut-off
    object for the model, which turns an amount of 1200 into one of 12.
    """
    kept: list[Block] = []
    dropped: list[ToolCall] = []
    early = stop.is_early
    answered = {link_of(b.value) for b in blocks if _is(b, Kind.RESULT)}
    for index, block in enumerate(blocks):
        in_doubt = last_in_doubt and index == len(blocks) - 1
        asks = isinstance(block, ToolCall) or (
            _is(block, Kind.REQUEST) and link_of(block.value) not in answered
        )
        is_barred = asks and (in_doubt or not stop.opens_calls)
        has_run = isinstance(block, ToolCall) and block.id in ran
        if has_run or not (is_barred or _is_unfinished(block, early=early, in_doubt=in_doubt)):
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
    return kept, dropped


def _is(block: Block, kind: Kind) -> TypeGuard[Opaque]:
    return _ITEMS.get(type_of(block)) is kind


def _is_unfinished(block: Block, *, early: bool, in_doubt: bool) -> bool:
    if isinstance(block, ToolCall):
        status = (block.extra or {}).get("status")
        if not block.name or status not in (None, "completed"):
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
