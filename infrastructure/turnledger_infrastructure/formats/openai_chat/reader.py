"""Chat Completions requests, replies and messages, as ledger messages."""

from typing import Literal

from msgspec.structs import replace

from turnledger_domain.blocks import Text, ToolCall, ToolResult
from turnledger_domain.messages import Message
from turnledger_domain.values import clean_text
from turnledger_infrastructure.formats.fields import Fields, envelope
from turnledger_infrastructure.formats.openai_chat.parts import Part, read_part
from turnledger_infrastructure.formats.openai_usage import read_usage
from turnledger_infrastructure.formats.spelling import notes

FORMAT = "openai-chat"


def read(value: object) -> list[Message]:
    request = envelope(value, "messages")
    if "choices" in request:
        return [_reply(request)]
    if "messages" not in request:
        if "role" not in request:
            request.refuse("has no messages, choices or role, so it is no Chat request or reply")
        request = envelope([value], "messages")
    return [_reply(m) if "choices" in m else _message(m) for m in request.children("messages")]


def _reply(reply: Fields) -> Message:
    reply.replied = True
    choice = next(reply.children("choices"), None)
    if choice is None:
        reply.refuse("is empty, so the reply holds no message", "choices")
    message = _message(choice.child("message"))
    usage = read_usage(reply, "prompt_tokens", "completion_tokens")
    return replace(message, model=reply.optional_text("model"), usage=usage)


def _message(message: Fields) -> Message:
    role = message.role("system", "developer", "user", "assistant", "tool", "function")
    if role == "assistant":
        return _assistant(message)
    if role in ("tool", "function"):
        return _result(message, role)
    name = message.optional_text("name")
    content, form = _content(message, required=True)
    shape = notes(content=form, role=role if role == "developer" else None)
    own_role: Literal["user", "system"] = "user" if role == "user" else "system"
    return Message(own_role, content, name, origin=FORMAT, extra=message.rest(), shape=shape)


def _content(message: Fields, *, required: bool) -> tuple[tuple[Part, ...], str | None]:
    """The parts, and their form if it is not the usual one: text, or null for none."""
    if isinstance(message.peek("content"), str):
        return (Text(message.text("content")),), None
    if message.peek("content") is None and not required:
        form = None if "content" in message or message.replied else "absent"
        message.drop("content")
        return (), form
    return tuple(map(read_part, message.children("content", "text or a list of parts"))), "list"


def _assistant(message: Fields) -> Message:
    name = message.optional_text("name")
    content, form = _content(message, required=False)
    calls = []
    if message.peek("tool_calls") is not None:
        calls = [_call(call) for call in message.children("tool_calls")]
    if function := message.optional_child("function_call"):
        # The deprecated form has no id: its result names the function.
        called, arguments = function.text("name"), _arguments(function, "arguments")
        extra, shape = function.rest(), notes(type="function_call")
        calls.append(ToolCall(called, called, arguments, extra=extra, shape=shape))
    if message.peek("annotations") == []:
        message.drop("annotations")
    extra = message.rest("tool_calls")
    if extra and not content:
        audio = extra.get("audio")
        said = extra.get("refusal") or (isinstance(audio, dict) and audio.get("transcript"))
        content = (Text(said),) if isinstance(said, str) and said else ()
    shape = notes(content=form)
    return Message("assistant", (*content, *calls), name, origin=FORMAT, extra=extra, shape=shape)


def _call(call: Fields) -> ToolCall:
    call_id, kind = call.text("id"), call.kind("function")
    if kind not in ("function", "custom"):
        call.refuse(f"must be function or custom, not {kind[:40]!r}", "type")
    if call.replied:
        # The SDK leaves this behind when it assembles a stream.
        call.drop("index")
    tool = call.child(kind)
    name = tool.text("name")
    arguments = _arguments(tool, "input" if kind == "custom" else "arguments")
    shape = notes(type=kind if kind == "custom" else None)
    return ToolCall(call_id, name, arguments, extra=call.rest("type", **{kind: tool}), shape=shape)


def _arguments(tool: Fields, key: str) -> str:
    """Some compatible servers send an object where OpenAI sends its text."""
    return tool.text(key) if isinstance(tool.peek(key), str) else tool.json_text(key)


def _result(message: Fields, role: str) -> Message:
    name = message.text("name") if role == "function" else message.optional_text("name")
    call_id = name if role == "function" and name is not None else _call_id(message)
    content, form = _content(message, required=False)
    result = ToolResult(call_id, content, shape=notes(content=form))
    return Message("tool", (result,), name, origin=FORMAT, extra=message.rest())


def _call_id(message: Fields) -> str:
    # SWE-agent writes a list of one.
    match message.peek("tool_call_id"), message.peek("tool_call_ids"):
        case None, [str(call_id), *_]:
            message.drop("tool_call_id")
            return clean_text(call_id)
    return message.text("tool_call_id")
