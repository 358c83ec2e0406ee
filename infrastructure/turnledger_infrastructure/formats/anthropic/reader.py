"""Anthropic requests, replies and messages, as ledger messages."""

from collections.abc import Sequence
from typing import Literal, cast

from turnledger_domain.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.messages import Message, Role, Usage
from turnledger_infrastructure.formats.fields import Fields, envelope
from turnledger_infrastructure.formats.readable import readable_text
from turnledger_infrastructure.formats.spelling import notes

FORMAT = "anthropic"
ROLE_OF_BLOCK = {
    "tool_use": "assistant",
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_result": "user",
}
_CONTENT = "text or a list of blocks"
_ONLY_IN_A_REPLY = ("usage", "stop_reason", "model")


def read(value: object) -> list[Message]:
    request = envelope(value, "messages")
    if "messages" not in request:
        if "role" not in request:
            request.refuse("has no messages and no role, so it is no Anthropic request or reply")
        request = envelope([value], "messages")
    messages = []
    if request.peek("system") is not None:
        content, form = _content(request, "system", "system")
        messages.append(Message("system", content, origin=FORMAT, shape=notes(content=form)))
    for message in request.children("messages"):
        messages += _message(message, follows_result=bool(messages and messages[-1].result))
    return messages


def _message(message: Fields, *, follows_result: bool) -> list[Message]:
    role = cast(Role, message.role("user", "assistant", "system"))
    if role == "assistant" and any(key in message for key in _ONLY_IN_A_REPLY):
        return [_reply(message)]
    if role == "system" and "output_config" in message and "content" not in message:
        return [Message(role, origin=FORMAT, extra=message.rest(), shape=notes(content="absent"))]
    content, form = _content(message, "content", role)
    extra = message.rest("type")
    results = [block for block in content if isinstance(block, ToolResult)]
    if not results:
        return [Message(role, content, origin=FORMAT, extra=extra, shape=notes(content=form))]

    # Results come first wherever they stood, as the user's words would abandon their calls.
    apart = notes(apart=follows_result)
    messages = [Message("tool", (results[0],), origin=FORMAT, extra=extra, shape=apart)]
    messages += [Message("tool", (result,), origin=FORMAT) for result in results[1:]]
    if said := tuple(block for block in content if not isinstance(block, ToolResult)):
        messages.append(Message("user", said, origin=FORMAT, shape=notes(joined=True)))
    return messages


def _reply(reply: Fields) -> Message:
    reply.replied = True
    content, form = _content(reply, "content", "assistant")
    usage = None
    if counts := reply.optional_child("usage"):
        usage = Usage(
            counts.count("input_tokens"),
            counts.count("output_tokens"),
            counts.count("cache_read_input_tokens"),
            counts.count("cache_creation_input_tokens"),
        )
    model = reply.optional_text("model")
    shape = notes(content=form)
    return Message("assistant", content, model=model, usage=usage, origin=FORMAT, shape=shape)


def _content(owner: Fields, key: str, role: str) -> tuple[tuple[Block, ...], str | None]:
    """The blocks, and their form if it is not the usual one: a list from the model, else text."""
    if isinstance(owner.peek(key), str):
        return (Text(owner.text(key)),), "text" if role == "assistant" else None
    blocks = tuple(read_block(block, role) for block in owner.children(key, _CONTENT))
    return blocks, "list" if role != "assistant" and _could_be_text(blocks) else None


def _could_be_text(blocks: Sequence[Block]) -> bool:
    return all(isinstance(block, Text) for block in blocks)


def read_block(block: Fields, role: str) -> Block:
    kind = block.kind()
    if ROLE_OF_BLOCK.get(kind, role) != role:
        block.refuse(f"is a {kind} block, which belongs in a message of the {ROLE_OF_BLOCK[kind]}")
    match kind:
        case "tool_use":
            call = block.text("id"), block.text("name"), block.json_text("input")
            return ToolCall(*call, extra=block.rest("type"))
        case "tool_result":
            return _result(block)
        case "thinking":
            text, signature = block.text("thinking"), block.optional_text("signature")
            return Reasoning(text, signature, extra=block.rest("type"))
        case "redacted_thinking":
            return Reasoning(encrypted=block.text("data"), extra=block.rest("type"))
    return _part(block)


def _result(block: Fields) -> ToolResult:
    call_id = block.text("tool_use_id")
    if not isinstance(block.peek("is_error"), bool | None):
        block.expected("is_error", "true or false")
    if is_error := bool(block.peek("is_error")):
        block.drop("is_error")
    content: tuple[Text | Media | Opaque, ...] = ()
    form = None
    if isinstance(block.peek("content"), str):
        content = (Text(block.text("content")),)
    elif block.peek("content") is not None:
        content = tuple(_part(part) for part in block.children("content", _CONTENT))
        form = "list" if _could_be_text(content) else None
    extra = block.rest("type", "content")
    return ToolResult(call_id, content, is_error, extra=extra, shape=notes(content=form))


def _part(block: Fields) -> Text | Media | Opaque:
    kind = block.kind()
    if kind == "text":
        return Text(block.text("text"), extra=block.rest("type"))
    if kind in ("image", "document"):
        return _media(block, cast(Literal["image", "document"], kind))
    value = block.whole()
    return Opaque(value, readable_text(value))


def _media(block: Fields, kind: Literal["image", "document"]) -> Media | Opaque:
    source = block.child("source")
    media_type = data = url = None
    match source.kind():
        case "base64":
            media_type, data = source.text("media_type"), source.text("data")
            source.drop("type")
        case "url":
            url = source.text("url")
            source.drop("type")
        case "text" | "content":
            value = block.whole() | {"source": source.whole()}
            return Opaque(value, readable_text(value))
    return Media(kind, media_type, data, url, extra=block.rest("type", source=source))
