"""OpenAI's Chat Completions API, which most other servers copy."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Media, Opaque, Text, ToolCall, ToolResult
from turnledger_domain.messages import Message
from turnledger_domain.values import clean_json, clean_text
from turnledger_infrastructure.formats import arrangement
from turnledger_infrastructure.formats.arrangement import (
    Answer,
    CallIds,
    Round,
    arrange,
    as_text,
    content_showing_errors,
    portable_name,
    stray_as_user_text,
)
from turnledger_infrastructure.formats.dialect import Dialect
from turnledger_infrastructure.formats.fields import (
    Fields,
    Json,
    bare_text,
    envelope,
    is_blank,
    noted,
    notes,
    read_usage,
    readable_text,
    with_extra,
)
from turnledger_infrastructure.formats.media import is_common_image, is_inline_pdf, media_at, url_of
from turnledger_infrastructure.formats.roles import Written, in_order
from turnledger_infrastructure.formats.vocabulary import stop_of, unusual

Part: TypeAlias = Text | Media | Opaque

_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}

FORMAT = "openai-chat"

_CALL_ID = re.compile(r".{1,40}", re.DOTALL)
_SWE_AGENT_KEYS = frozenset({"agent", "thought", "action", "message_type", "tool_call_ids"})
_UNSENT = _SWE_AGENT_KEYS | {"annotations", "tool_calls", "name"}


def read_part(part: Fields) -> Part:
    kind = part.kind()
    if kind in ("text", "refusal"):
        shape = notes(type=kind if kind == "refusal" else None)
        return Text(part.text(kind), extra=part.rest("type"), shape=shape)
    if kind not in ("image_url", "file", "input_audio"):
        value = part.whole()
        return Opaque(value, readable_text(value))
    if kind == "image_url" and isinstance(part.peek(kind), str):
        return replace(media_at("image", part.text(kind)), extra=part.rest("type"))
    inner = part.child(kind)
    if kind == "image_url":
        media = media_at("image", inner.text("url"))
    elif kind == "file":
        media = media_at("document", inner.optional_text("file_data"))
        media = replace(media, filename=inner.optional_text("filename"))
    else:
        encoding = inner.text("format")
        media_type = "audio/mpeg" if encoding == "mp3" else f"audio/{encoding}"
        media = Media("audio", media_type, inner.text("data"))
    return replace(media, extra=part.rest("type", **{kind: inner}))


def write_part(block: Block, role: str, *, native: bool) -> Json | None:
    """The block as it may stand in a message of that role, or None if nothing of it may."""
    if isinstance(block, Text):
        kind = "refusal" if role == "assistant" and noted(block, "type") == "refusal" else "text"
        return with_extra({"type": kind, kind: block.text}, block.extra)
    if isinstance(block, Media) and role == "user" and (part := write_media(block, native=native)):
        return part
    if isinstance(block, Opaque) and not is_blank(block.value.get("type")):
        value: Json = clean_json(block.value)
        return value
    text = as_text(block)
    return None if is_blank(text) else {"type": "text", "text": text}


def write_media(media: Media, *, native: bool) -> Json | None:
    """Compatible servers take more than OpenAI does, so what came in this format goes back."""
    url = url_of(media)
    if media.kind == "image" and url and (native or is_common_image(media)):
        return with_extra({"type": "image_url", "image_url": {"url": url}}, media.extra)
    if media.kind == "audio" and media.data and media.media_type:
        encoding = _AUDIO_FORMATS.get(media.media_type)
        if encoding or native:
            audio = {"data": media.data, "format": encoding or media.media_type.partition("/")[2]}
            return with_extra({"type": "input_audio", "input_audio": audio}, media.extra)
    if media.kind == "document" and ((url or media.extra) if native else is_inline_pdf(media)):
        filename = media.filename if native else media.filename or "document.pdf"
        file = {"file_data": url, "filename": filename}
        file = {key: value for key, value in file.items() if value is not None}
        return with_extra({"type": "file", "file": file}, media.extra)
    return None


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
    if stop := unusual(stop_of(choice.peek("finish_reason"))):
        message = replace(message, shape=(message.shape or {}) | {"stop": stop})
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
    for key in ("function_call", "audio"):
        if is_padding(message.peek(key)):
            message.drop(key)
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


def is_padding(value: object) -> bool:
    """Some servers fill each field that a reply does not use with an object of blanks."""
    if isinstance(value, Mapping):
        return all(key in ("type", "index") or not v or is_padding(v) for key, v in value.items())
    return value == ""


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


def write(messages: Sequence[Message], dialect: Dialect) -> Json:
    written: list[Written] = []
    ids = CallIds(_CALL_ID, dialect, reusable=True)
    for step in arrange(FORMAT, messages, ids, lambda _: False, dialect):
        if isinstance(step, Round):
            written += (Written(each, joins_next=each["role"] == "user") for each in _round(step))
            continue
        step = stray_as_user_text(step, step.result) if step.result else step
        message = _write_message(step)
        if message.get("content") is not None or message.get("audio"):
            written.append(Written.of(message, step))
    if messages and not written:
        written.append(Written({"role": "user", "content": arrangement.OPENING}))
    return {"messages": in_order(FORMAT, written, dialect)}


def _write_message(message: Message) -> Json:
    is_developer = message.role == "system" and noted(message, "role") == "developer"
    written: Json = {"role": "developer" if is_developer else message.role}
    content = _write_content(message.content, message, noted(message, "content"))
    if content is not None or noted(message, "content") != "absent":
        written["content"] = content
    if message.name:
        written["name"] = message.name if message.origin else portable_name(message.name)
    with_extra(written, message.extra, unsent=_UNSENT)
    if isinstance(audio := written.get("audio"), dict):
        # A request refers to a spoken reply by its id alone.
        written["audio"] = {"id": audio.get("id")}
    return written


def _write_content(
    blocks: Sequence[Block], message: Message, form: object
) -> str | list[Json] | None:
    native = message.origin is not None
    parts = [part for block in blocks if (part := write_part(block, message.role, native=native))]
    if not parts:
        return None
    if form == "list":
        return parts
    texts = [text for part in parts if (text := bare_text([part])) is not None]
    # Many servers take parts only from the user.
    if len(texts) == len(parts) and (len(parts) == 1 or message.role != "user"):
        return "\n".join(texts)
    return parts


def write_reply(messages: list[Message]) -> Json:
    """The one message that says all that a response does, with its calls."""
    response = _merged(messages)
    written = _write_message(response)
    calls = response.tool_calls
    if _is_deprecated(calls):
        function = {"name": calls[0].name, "arguments": calls[0].arguments}
        written["function_call"] = with_extra(function, calls[0].extra)
    elif calls:
        written["tool_calls"] = [_write_call(call) for call in calls]
    return written


def _is_deprecated(calls: list[ToolCall]) -> bool:
    return len(calls) == 1 and noted(calls[0], "type") == "function_call"


def _round(step: Round) -> Iterator[Json]:
    yield write_reply(step.response)
    is_deprecated = _is_deprecated(_merged(step.response).tool_calls)

    attached: list[Json] = []
    for answer in step.answers:
        yield _write_result(answer, attached, is_deprecated=is_deprecated)
    if attached:
        yield {"role": "user", "content": attached}


def _merged(response: list[Message]) -> Message:
    """Nothing may stand between a call and its result, so a response is one message."""
    if len(response) == 1:
        return response[0]
    content = tuple(block for message in response for block in message.content)
    return replace(response[0], content=content)


def _write_call(call: ToolCall) -> Json:
    is_custom = noted(call, "type") == "custom"
    kind, key = ("custom", "input") if is_custom else ("function", "arguments")
    written = {"id": call.id, "type": kind, kind: {"name": call.name, key: call.arguments}}
    return with_extra(written, call.extra)


def _write_result(answer: Answer, attached: list[Json], *, is_deprecated: bool) -> Json:
    """A result holds only text: its media is added to `attached`, to follow all the results."""
    call, result, message = answer
    texts: list[Text] = []
    for block in content_showing_errors(result):
        if isinstance(block, Media) and (media := write_media(block, native=bool(message.origin))):
            attached += [{"type": "text", "text": arrangement.media_of(call)}, media]
            texts.append(Text(arrangement.MEDIA_FOLLOWS))
        else:
            texts.append(block if isinstance(block, Text) else Text(as_text(block)))
    content = _write_content(texts, message, noted(result, "content"))
    written: Json
    if is_deprecated:
        written = {"role": "function", "name": call.name, "content": content}
    else:
        written = {"role": "tool", "tool_call_id": call.id, "content": content or ""}
        if message.name and message.origin:
            written["name"] = message.name
    return with_extra(written, message.extra, unsent=_UNSENT)
