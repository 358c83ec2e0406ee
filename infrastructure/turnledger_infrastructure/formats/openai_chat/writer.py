"""Ledger messages, as the `messages` of a Chat Completions request."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Media, Text, ToolCall
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats import notices
from turnledger_infrastructure.formats.arrangement import Answer, Round, arrange
from turnledger_infrastructure.formats.call_ids import CallIds, portable_name
from turnledger_infrastructure.formats.openai_chat.parts import write_media, write_part
from turnledger_infrastructure.formats.openai_chat.reader import FORMAT
from turnledger_infrastructure.formats.portable import (
    as_text,
    content_showing_errors,
    stray_as_user_text,
)
from turnledger_infrastructure.formats.spelling import Json, bare_text, noted, with_extra

_CALL_ID = re.compile(r".{1,40}", re.DOTALL)
_SWE_AGENT_KEYS = frozenset({"agent", "thought", "action", "message_type", "tool_call_ids"})
_UNSENT = _SWE_AGENT_KEYS | {"annotations", "tool_calls", "name"}


def write(messages: Sequence[Message]) -> Json:
    written: list[Json] = []
    for step in arrange(FORMAT, messages, CallIds(_CALL_ID, reusable=True), lambda _: False):
        if isinstance(step, Round):
            written += _round(step)
            continue
        message = _message(stray_as_user_text(step, step.result) if step.result else step)
        if message.get("content") is not None or message.get("audio"):
            written.append(message)
    if messages and not written:
        written.append({"role": "user", "content": notices.OPENING})
    return {"messages": written}


def _message(message: Message) -> Json:
    is_developer = message.role == "system" and noted(message, "role") == "developer"
    written: Json = {"role": "developer" if is_developer else message.role}
    content = _content(message.content, message, noted(message, "content"))
    if content is not None or noted(message, "content") != "absent":
        written["content"] = content
    if message.name:
        written["name"] = message.name if message.origin else portable_name(message.name)
    with_extra(written, message.extra, unsent=_UNSENT)
    if isinstance(audio := written.get("audio"), dict):
        # A request refers to a spoken reply by its id alone.
        written["audio"] = {"id": audio.get("id")}
    return written


def _content(blocks: Sequence[Block], message: Message, form: object) -> str | list[Json] | None:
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


def _round(step: Round) -> Iterator[Json]:
    response = _merged(step.response)
    written = _message(response)
    calls = response.tool_calls
    is_deprecated = len(calls) == 1 and noted(calls[0], "type") == "function_call"
    if is_deprecated:
        function = {"name": calls[0].name, "arguments": calls[0].arguments}
        written["function_call"] = with_extra(function, calls[0].extra)
    else:
        written["tool_calls"] = [_call(call) for call in calls]
    yield written

    attached: list[Json] = []
    for answer in step.answers:
        yield _result(answer, attached, is_deprecated=is_deprecated)
    if attached:
        yield {"role": "user", "content": attached}


def _merged(response: list[Message]) -> Message:
    """Nothing may stand between a call and its result, so a response is one message."""
    if len(response) == 1:
        return response[0]
    content = tuple(block for message in response for block in message.content)
    return replace(response[0], content=content)


def _call(call: ToolCall) -> Json:
    is_custom = noted(call, "type") == "custom"
    kind, key = ("custom", "input") if is_custom else ("function", "arguments")
    written = {"id": call.id, "type": kind, kind: {"name": call.name, key: call.arguments}}
    return with_extra(written, call.extra)


def _result(answer: Answer, attached: list[Json], *, is_deprecated: bool) -> Json:
    """A result holds only text: its media is added to `attached`, to follow all the results."""
    call, result, message = answer
    texts: list[Text] = []
    for block in content_showing_errors(result):
        if isinstance(block, Media) and (media := write_media(block, native=bool(message.origin))):
            attached += [{"type": "text", "text": notices.media_of(call)}, media]
            texts.append(Text(notices.MEDIA_FOLLOWS))
        else:
            texts.append(block if isinstance(block, Text) else Text(as_text(block)))
    content = _content(texts, message, noted(result, "content"))
    written: Json
    if is_deprecated:
        written = {"role": "function", "name": call.name, "content": content}
    else:
        written = {"role": "tool", "tool_call_id": call.id, "content": content or ""}
        if message.name and message.origin:
            written["name"] = message.name
    return with_extra(written, message.extra, unsent=_UNSENT)
