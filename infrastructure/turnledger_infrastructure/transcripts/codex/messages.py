"""Reads indexed items again, and makes messages of them."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Opaque, Reasoning, Text, ToolResult
from turnledger_domain.messages import Message, Role
from turnledger_infrastructure.formats.fields import Fields
from turnledger_infrastructure.formats.openai_responses.parts import read_part
from turnledger_infrastructure.formats.openai_responses.reader import FORMAT, read_item
from turnledger_infrastructure.formats.spelling import Json, is_blank, notes
from turnledger_infrastructure.transcripts.agents.content import (
    B,
    admitted,
    is_redacted,
    object_of,
    or_kept,
    text_of,
    time_of,
)
from turnledger_infrastructure.transcripts.agents.recording import Entry, key_of
from turnledger_infrastructure.transcripts.codex import items
from turnledger_infrastructure.transcripts.codex.units import Item, Unit

# Codex keeps these for itself, and the API has no such fields.
_PRIVATE = ("internal_chat_message_metadata_passthrough", "metadata")


def entries_of(unit: Unit) -> Iterator[Entry]:
    first = unit.items[0]
    derived = first.within is not None
    size = 0 if derived else sum(item.place.size for item in unit.items)
    if unit.kind == "summary":
        yield Entry((first.key,), "summary", size, partial(_summary, first), True)
    elif unit.kind == "response":
        keys = tuple(item.key for item in unit.items)
        yield Entry(keys, "assistant", size, partial(_response, unit), derived)
    seen: list[Role] = []
    for role, start, stop in unit.runs:
        key = key_of(first.key, role, seen.count(role))
        seen.append(role)
        yield Entry((key,), role, size, partial(_prompt, first, role, start, stop), derived)
    for item in unit.items if unit.kind == "stray" else unit.outputs:
        yield Entry((item.key,), "tool", item.place.size, partial(_output, item), derived)


def _prompt(item: Item, role: Role, start: int, stop: int, _: Sequence[int]) -> Message:
    record, value = item.read()
    parts = islice(items.voiced(value), start, stop)
    content = [block for _, part in parts for block in _part(item, part)]
    shape = notes(content="list", instructs=value.get("role") in ("developer", "system"))
    message = Message(role, tuple(content), sent_at=time_of(record), origin=FORMAT, shape=shape)
    return admitted(item.place, message)


def _part(item: Item, part: object) -> list[Block]:
    if items.is_image_tag(text_of(object_of(part).get("text"))):
        return [Opaque(object_of(part))]  # As text, it would be taken for the user's words.
    return or_kept(item.place, part, lambda: [_screened(read_part(Fields(part, "content")))])


def _response(unit: Unit, wanted: Sequence[int]) -> Message:
    read = [item.read() for item in unit.items]
    content = [block for at in wanted for block in _blocks(unit.items[at], read[at][1])]
    # A message with a model is rendered as a new reply, which earlier reasoning cannot lead to.
    follows_reasoning = wanted[0] and items.kind_of(read[wanted[0] - 1][1]) == "reasoning"
    model, usage = (None, None) if follows_reasoning else (unit.model, unit.usage_of(wanted))
    sent_at = time_of(read[wanted[0]][0])
    message = Message("assistant", tuple(content), None, sent_at, model, usage, FORMAT)
    return admitted(unit.items[wanted[0]].place, message)


def _output(item: Item, _: Sequence[int]) -> Message:
    record, value = item.read()
    output = value.get("output")
    if isinstance(output, dict):
        output = [output] if "type" in output else output.get("content", output)
    content = tuple(_blocks(item, value | {"output": _text_or_list(output)}))
    if not (content and isinstance(content[0], ToolResult)):
        content = (ToolResult(text_of(value.get("call_id")), content),)  # type: ignore[arg-type]
    return admitted(item.place, Message("tool", content, sent_at=time_of(record), origin=FORMAT))


def _blocks(item: Item, value: Json) -> list[Block]:
    def read() -> Sequence[Block]:
        sent = _public(value)
        if sent.get("type") == "function_call" and not isinstance(sent.get("arguments"), str):
            sent["arguments"] = json.dumps(sent.get("arguments") or {})
        found = read_item(Fields(sent, "payload"))
        return list(map(_screened, found.content if isinstance(found, Message) else found))

    return or_kept(item.place, value, read)


def _summary(item: Item, _: Sequence[int]) -> Message:
    """It is empty if the file has none, and has no readable text if it is encrypted."""
    record, value = item.read()
    content: tuple[Block, ...] = ()
    if items.kind_of(value) in items.COMPACTIONS:
        if items.is_sendable(value):
            content = (Opaque(_public(value) | {"type": "compaction"}),)
    elif item.within is not None:
        content = (Text(items.words_of(value)),)
    if not content and not is_blank(text := object_of(record.get("payload")).get("message")):
        content = (Text(text_of(text)),)
    return admitted(item.place, Message("summary", content, sent_at=time_of(record), origin=FORMAT))


def _screened(block: B) -> B | Opaque:
    """Codex does not send what it does not know either. With no `type`, a value is only kept."""
    if isinstance(block, ToolResult):
        return replace(block, content=tuple(map(_screened, block.content)))
    if isinstance(block, Reasoning) and is_redacted(block.encrypted or ""):
        # OpenAI would refuse every request that held it.
        return replace(block, encrypted=None)
    if isinstance(block, Opaque) and not items.is_sendable(block.value):
        return Opaque({"unknown": block.value}, block.text)
    return block


def _public(value: Json) -> Json:
    return {name: field for name, field in value.items() if name not in _PRIVATE}


def _text_or_list(output: object) -> object:
    if isinstance(output, str | list):
        return output
    return "" if output is None else json.dumps(output, ensure_ascii=False)
