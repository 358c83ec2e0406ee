"""Responses requests, replies and items, as ledger messages.

A run of the model's items is one assistant message, and each item is a block of it. A message
item gives a block for each of its parts: the first notes the item's own fields, and the others
note that they are `joined` to it.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Opaque, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats.fields import Fields, envelope
from turnledger_infrastructure.formats.openai_responses.parts import Part, read_part
from turnledger_infrastructure.formats.openai_usage import read_usage
from turnledger_infrastructure.formats.readable import readable_text
from turnledger_infrastructure.formats.spelling import Json, notes

FORMAT = "openai-responses"


def read(value: object) -> list[Message]:
    request = envelope(value, "input")
    # Some items have an `input` or an `output` of their own.
    if any(key in request for key in ("type", "role")):
        return _messages(envelope([value], "input").children("input"))
    if "output" in request:
        return _reply(request)
    if "input" not in request and "instructions" not in request:
        request.refuse("has no input, output, type or role, so it is no Responses request or reply")
    messages = []
    if instructions := request.optional_text("instructions"):
        messages.append(Message("system", (Text(instructions),), origin=FORMAT))
    if isinstance(request.peek("input"), str):
        messages.append(Message("user", (Text(request.text("input")),), origin=FORMAT))
    elif "input" in request:
        messages += _messages(request.children("input", "text or a list of items"))
    return messages


def _reply(reply: Fields) -> list[Message]:
    """A reply repeats its request's `instructions`, which are not read a second time."""
    reply.replied = True
    messages = _messages(reply.children("output"))
    if not any(message.role == "assistant" for message in messages):
        messages.append(Message("assistant", origin=FORMAT))
    last = max(index for index, message in enumerate(messages) if message.role == "assistant")
    usage = read_usage(reply, "input_tokens", "output_tokens")
    messages[last] = replace(messages[last], model=reply.optional_text("model"), usage=usage)
    return messages


def _messages(items: Iterable[Fields]) -> list[Message]:
    runs: list[Message | list[Block]] = []
    for item in items:
        read = read_item(item)
        if isinstance(read, list) and runs and isinstance(runs[-1], list):
            runs[-1] += read
        else:
            runs.append(read)
    return [
        Message("assistant", tuple(run), origin=FORMAT) if isinstance(run, list) else run
        for run in runs
    ]


def read_item(item: Fields) -> Message | list[Block]:
    """A message of its own, or blocks of the model's response."""
    if item.peek("type") is None and "role" not in item and "id" in item:
        return [Opaque(item.whole() | {"type": "item_reference"})]
    match item.kind("message"):
        case "message":
            return _message(item)
        case "reasoning":
            return [_reasoning(item)]
        case "function_call":
            call = item.text("call_id"), item.text("name"), item.text("arguments")
            return [ToolCall(*call, extra=item.rest("type"))]
        case "custom_tool_call":
            call = item.text("call_id"), item.text("name"), item.text("input")
            return [ToolCall(*call, extra=item.rest("type"), shape=notes(type="custom"))]
        case "function_call_output" | "custom_tool_call_output":
            call_id = item.text("call_id")
            content, form = _content(item, "output")
            result = ToolResult(
                call_id, content, extra=item.rest("type"), shape=notes(content=form)
            )
            return Message("tool", (result,), origin=FORMAT)
    value = item.whole()
    return [Opaque(value, readable_text(value))]


def _content(item: Fields, key: str) -> tuple[tuple[Part, ...], str | None]:
    if isinstance(item.peek(key), str):
        return (Text(item.text(key)),), None
    return tuple(map(read_part, item.children(key, "text or a list of parts"))), "list"


def _message(item: Fields) -> Message | list[Block]:
    role = item.role("system", "developer", "user", "assistant")
    content, form = _content(item, "content")
    if role != "assistant":
        shape = notes(content=form, role=role if role == "developer" else None)
        own_role: Literal["user", "system"] = "user" if role == "user" else "system"
        return Message(own_role, content, origin=FORMAT, extra=item.rest(), shape=shape)
    first, *others = content or (Text(""),)
    opening = notes(item=item.rest(), content=form if content else "empty")
    return [_noting(first, opening), *(_noting(part, {"joined": True}) for part in others)]


def _noting(part: Part, shape: Json | None) -> Part:
    return replace(part, shape=(part.shape or {}) | shape) if shape else part


def _reasoning(item: Fields) -> Reasoning:
    encrypted = item.optional_text("encrypted_content")
    extra = item.rest("type") or {}
    text = ""
    if item.peek("summary") is not None:
        text = "\n\n".join(part.text("text") for part in item.children("summary"))
    if extra.get("summary") in (None, summary_of(text)):
        extra.pop("summary", None)
    return Reasoning(text, encrypted=encrypted, extra=extra or None)


def summary_of(text: str) -> list[Json]:
    """The usual `summary` of a reasoning item. Any other is kept in `extra`."""
    return [{"type": "summary_text", "text": text}] if text else []
