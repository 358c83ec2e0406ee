"""Ledger messages, as the `input` of a Responses request."""

import re
from collections.abc import Iterator, Sequence

from turnledger_domain.blocks import Block, Opaque, Reasoning, ToolCall, ToolResult
from turnledger_domain.messages import Message
from turnledger_domain.values import clean_json
from turnledger_infrastructure.formats.arrangement import Round, arrange
from turnledger_infrastructure.formats.call_ids import CallIds
from turnledger_infrastructure.formats.openai_responses.links import Item, linked
from turnledger_infrastructure.formats.openai_responses.parts import write_part
from turnledger_infrastructure.formats.openai_responses.reader import FORMAT, summary_of
from turnledger_infrastructure.formats.portable import content_showing_errors, stray_as_user_text
from turnledger_infrastructure.formats.spelling import Json, bare_text, is_blank, noted, with_extra

_CALL_ID = re.compile(r".{1,64}", re.DOTALL)
# `model_dump()` writes these as null where the server sent nothing, and the server refuses that.
_NEVER_NULL = ("id", "status", "namespace", "async", "async_")


def write(messages: Sequence[Message]) -> Json:
    items: list[Item] = []
    shell_calls: set[str] = set()
    for step in arrange(FORMAT, messages, CallIds(_CALL_ID, reusable=True), _is_encrypted):
        written = list(_step(step, shell_calls))
        for item in written:
            if item.value.get("type") == "local_shell_call":
                shell_calls.add(str(item.value.get("call_id")))
        items += written
    return {"input": [_as_input(item) for item in linked(items)]}


def _is_encrypted(block: Block) -> bool:
    return isinstance(block, Reasoning) and not is_blank(block.encrypted)


def _step(step: Message | Round, shell_calls: set[str]) -> Iterator[Item]:
    if isinstance(step, Round):
        for message in step.response:
            yield from _response(message)
        for call, result, message in step.answers:
            yield Item(_output(_call_type(call), call.id, result, message))
    elif step.role == "assistant":
        yield from _response(step)
    elif not step.result:
        yield from map(Item, _prompt(step))
    elif step.result.call_id in shell_calls and step.result.outcome != "late":
        # A local shell call is opaque to the ledger, yet an ordinary output answers it.
        shell_calls.remove(step.result.call_id)
        yield Item(_output("function_call", step.result.call_id, step.result, step))
    else:
        yield from map(Item, _prompt(stray_as_user_text(step, step.result)))


def _prompt(message: Message) -> Iterator[Json]:
    parts = []
    for part in _parts(message.content, message):
        if part["type"] == "compaction":
            yield part
        else:
            parts.append(part)
    if parts:
        is_developer = message.role == "system" and noted(message, "role") == "developer"
        role = "developer" if is_developer or noted(message, "instructs") else message.role
        content = _content(parts, noted(message, "content"))
        yield with_extra({"role": role, "content": content}, message.extra)


def _response(message: Message) -> Iterator[Item]:
    runs: list[list[Block]] = []
    for block in message.content:
        if noted(block, "joined") and _is_part(block) and runs and _is_part(runs[-1][0]):
            runs[-1].append(block)
        else:
            runs.append([block])
    is_whole_reply = message.model is not None or message.usage is not None
    for index, value in enumerate(filter(None, (_model_item(run, message) for run in runs))):
        yield Item(value, continues=bool(message.origin) and not (is_whole_reply and index == 0))


def _is_part(block: Block) -> bool:
    if isinstance(block, Opaque):
        return bool(block.shape) or is_blank(block.value.get("type"))
    return not isinstance(block, ToolCall | Reasoning)


def _model_item(blocks: list[Block], message: Message) -> Json | None:
    first = blocks[0]
    if isinstance(first, ToolCall):
        kind = _call_type(first)
        key = "arguments" if kind == "function_call" else "input"
        call = {"type": kind, "call_id": first.id, "name": first.name, key: first.arguments}
        return with_extra(call, first.extra)
    if isinstance(first, Reasoning):
        reasoning = {"type": "reasoning", "encrypted_content": first.encrypted}
        return {"summary": summary_of(first.text)} | with_extra(reasoning, first.extra)
    if isinstance(first, Opaque) and not _is_part(first):
        value: Json = clean_json(first.value)
        return value
    if not (parts := _parts(blocks, message)):
        return None
    form, fields = noted(first, "content"), noted(first, "item")
    content = [] if form == "empty" and bare_text(parts) == "" else _content(parts, form)
    written = {"role": "assistant", "content": content}
    return with_extra(written, fields if isinstance(fields, dict) else None)


def _call_type(call: ToolCall) -> str:
    return "custom_tool_call" if noted(call, "type") == "custom" else "function_call"


def _output(call_type: str, call_id: str, result: ToolResult, message: Message) -> Json:
    output = _content(_parts(content_showing_errors(result), message), noted(result, "content"))
    written = {"type": f"{call_type}_output", "call_id": call_id, "output": output}
    return with_extra(written, result.extra)


def _parts(blocks: Sequence[Block], message: Message) -> list[Json]:
    native = message.origin is not None
    return [part for block in blocks if (part := write_part(block, message.role, native=native))]


def _content(parts: list[Json], form: object) -> str | list[Json]:
    if form == "list":
        return parts
    text = bare_text(parts) if parts else ""
    return parts if text is None else text


def _as_input(item: Json) -> Json:
    item.pop("created_by", None)
    for key in _NEVER_NULL:
        if key in item and item[key] is None:
            del item[key]
    return item
