"""A provider's reply, as messages that are safe to append and the facts of how it ended.

`Fields` dumps a whole object, and an SDK's stream event may carry a snapshot of all that came
before it, so dumping every event would make a stream quadratic.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from turnledger_domain.blocks import Block, Reasoning, Text, ToolCall, with_short_id
from turnledger_domain.errors import InvalidMessage
from turnledger_domain.messages import Message, Usage
from turnledger_domain.values import checked_choices, clean_text
from turnledger_infrastructure.formats import FORMATS, read
from turnledger_infrastructure.formats.arrangement import needs_its_maker
from turnledger_infrastructure.formats.dialect import is_same_model
from turnledger_infrastructure.formats.endings import heeding, trim
from turnledger_infrastructure.formats.fields import Fields, Json, is_blank
from turnledger_infrastructure.formats.openai_chat import is_padding
from turnledger_infrastructure.formats.server_work import type_of, without_declined
from turnledger_infrastructure.formats.vocabulary import (
    OUT_OF_WINDOW,
    Stop,
    stop_of,
    stop_of_response,
)

_BETWEEN_PASSES = ("_tool_use", "_call", "compaction", "fallback")


def at(value: object, *path: str) -> Any:
    """What lies at the end of the path, or None if any step is missing."""
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else getattr(value, key, None)
    return value


def text_at(value: object, *path: str) -> str:
    found = at(value, *path)
    return found if isinstance(found, str) else ""


def list_at(value: object, *path: str) -> Sequence[Any]:
    found = at(value, *path)
    return found if isinstance(found, list | tuple) else ()


def is_object(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(type(value), "model_dump")


def fields_at(value: object, *path: str) -> Json:
    """A shallow copy of the object there, which is empty if there is none."""
    found = at(value, *path)
    return Fields(found, ".".join(path)).left if is_object(found) else {}


class Ending(NamedTuple):
    """`said` is the reply's content, in the form that `read` takes.

    `left_out` holds the calls that the provider kept out of `said` as unfinished, and is None if
    it kept nothing out. `declined` holds those of a model that then gave way to another.
    """

    said: Json
    reason: str | None = None
    stop: Stop = Stop.CHOSEN
    error: Json | None = None
    left_out: tuple[ToolCall, ...] | None = None
    declined: tuple[ToolCall, ...] = ()

    @property
    def early(self) -> bool:
        """Whether the model was stopped before it chose to stop."""
        return self.stop.is_early


def error_in(body: object) -> Json | None:
    """The error that a body or an event holds or is, whether nested, flat or bare text."""
    error = at(body, "error")
    if not error and "error" in (at(body, "type"), at(body, "object")):
        error = body
    if not error:
        return None
    return Fields(error, "error").whole() if is_object(error) else {"message": str(error)}


def unexplained() -> Json:
    return {"message": "The reply failed, and the provider gave no cause."}


def _anthropic(body: Json) -> Ending:
    reason = text_at(body, "stop_reason") or None
    left_out = None
    if incomplete := list_at(body, "incomplete_content"):
        left_out = tuple(
            ToolCall(*(clean_text(text_at(b, k)) for k in ("tool_use_id", "name", "partial_json")))
            for b in incomplete
            if at(b, "type") == "incomplete_tool_use"
        )
    said = {"role": "assistant", "content": body.get("content") or []}
    return Ending(said, reason, stop_of(reason), error_in(body), left_out, _declined(body))


def _declined(body: Json) -> tuple[ToolCall, ...]:
    blocks = list_at(body, "content")
    last = max((i for i, block in enumerate(blocks) if at(block, "type") == "fallback"), default=0)
    calls = [block for block in blocks[:last] if at(block, "type") == "tool_use"]
    return tuple(read("anthropic", {"role": "assistant", "content": calls})[0].tool_calls)


def _chat(body: Json) -> Ending:
    choices = body.get("choices") or [{"message": {"role": "assistant"}}]
    choice = choices[0] if isinstance(choices, list | tuple) else None
    reason = text_at(choice, "finish_reason") or None
    error = error_in(body) or error_in(choice)
    if reason == "error":
        error = error or unexplained()
    if is_object(at(choice, "message")) or (error and choice):
        choices = [{"message": {"role": "assistant"} | _unpadded(fields_at(choice, "message"))}]
    refused = not is_blank(at(choice, "message", "refusal"))
    return Ending({"choices": choices}, reason, heeding(refused, stop_of(reason)), error)


def _unpadded(message: Json) -> Json:
    """A stream opens with blanks for fields that its reply may never have, so a blank means none.

    The exception is `reasoning_content`, which DeepSeek demands back even when it is empty.
    """
    if calls := list_at(message, "tool_calls"):
        message["tool_calls"] = [call for call in calls if not is_padding(call)]
    return {k: v for k, v in message.items() if v not in ("", []) or k == "reasoning_content"}


def _responses(body: Json) -> Ending:
    status = text_at(body, "status") or None
    error = error_in(body)
    if status == "failed":
        error = error or unexplained()
    reason = text_at(body, "incomplete_details", "reason") or status
    said = {"output": body.get("output") or []}
    stop = stop_of_response(status, reason)
    parts = (part for item in list_at(body, "output") for part in list_at(item, "content"))
    refused = any(not is_blank(at(part, "refusal")) for part in parts)
    return Ending(said, reason, heeding(refused, stop), error)


class Shape(NamedTuple):
    """`field` is the one that every reply in the format has."""

    field: str
    ending: Callable[[Json], Ending]


SHAPES = {
    "anthropic": Shape("content", _anthropic),
    "openai-chat": Shape("choices", _chat),
    "openai-responses": Shape("output", _responses),
}


def says_something(message: Message) -> bool:
    return bool((message.extra or {}).get("audio")) or any(
        not is_blank(block.text) if isinstance(block, Text) else not isinstance(block, Reasoning)
        for block in message.content
    )


def _with_distinct_ids(blocks: list[Block]) -> tuple[Block, ...]:
    """Some compatible servers leave ids empty or repeat one, and a session refuses both."""
    taken = {block.id for block in blocks if isinstance(block, ToolCall)}
    seen: set[str] = set()
    number = 0
    for index, block in enumerate(blocks):
        if not isinstance(block, ToolCall):
            continue
        if block.id in seen or not block.id:
            number += 1
            while f"call_{number}" in taken:
                number += 1
            blocks[index] = replace(block, id=f"call_{number}")
        else:
            blocks[index] = with_short_id(block)
        seen.add(block.id)
    return tuple(blocks)


class Reply(msgspec.Struct, frozen=True):
    """What one model call gave.

    `messages` is empty if the model said nothing, or only reasoned. Otherwise its last assistant
    message alone carries the model and the usage. `dropped` holds the calls that must not be
    run: they may be cut off, or were refused or declined. `cut_off` says that the model did not get
    to finish, and `out_of_window` that the context window was the cause. `error` is set when a 200
    was really a failure.
    """

    messages: tuple[Message, ...]
    dropped: tuple[ToolCall, ...] = ()
    id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    usage: Usage | None = None
    cut_off: bool = False
    out_of_window: bool = False
    error: dict[str, Any] | None = None

    @property
    def several_passes(self) -> bool:
        """Whether the server ran tools, compacted or changed model while it wrote this."""
        blocks = (block for message in self.messages for block in message.content)
        return any(type_of(block).endswith(_BETWEEN_PASSES) for block in blocks)

    def answering(self, asked: object) -> "Reply":
        """Note the model that was `asked` for, if the reply gives it another name."""
        if not isinstance(asked, str) or is_same_model(self.model or "", asked):
            return self
        messages = (
            replace(m, shape=(m.shape or {}) | {"asked": asked}) if needs_its_maker(m) else m
            for m in self.messages
        )
        return replace(self, messages=tuple(messages))


def read_reply(format: str, value: object) -> Reply:
    """Read a whole reply, as a dict or an SDK's object. Of several choices, the first is read.

    Anything that is not a reply in that format raises `InvalidMessage`.
    """
    checked_choices([format], "format", FORMATS)
    if not is_object(value):
        raise InvalidMessage(
            f"Expected a reply in the {format} format, not {type(value).__name__}. "
            "Return the SDK's own response or its JSON as a dict, not a stream or a coroutine."
        )
    body, shape = fields_at(value), SHAPES[format]
    ending = shape.ending(body)
    if ending.error is None:
        if shape.field not in body:
            raise InvalidMessage(
                f"The reply has no {shape.field}, so it is not in the {format} format. "
                "Check that the format matches the client."
            )
        if (role := body.get("role") or "assistant") != "assistant":
            raise InvalidMessage(f"A reply comes from the assistant, not from {role!r:.40}.")
    return _reply(format, body, ending, last_in_doubt=ending.early)


def read_fragment(format: str, body: Json) -> Reply:
    """Read what had arrived of a reply whose stream has not ended."""
    ending = SHAPES[format].ending(body)
    last_in_doubt = ending.early or ending.reason is None
    stop = Stop.CUT if ending.stop.opens_calls else Stop.VOID
    return _reply(format, body, ending._replace(stop=stop), last_in_doubt=last_in_doubt)


def _reply(format: str, body: Json, ending: Ending, *, last_in_doubt: bool) -> Reply:
    said = ending.said | {"model": body.get("model")}
    try:
        parsed = read(format, said | {"usage": body.get("usage")})
    except InvalidMessage:
        # Usage that cannot be read is no reason to lose the reply that it came with.
        parsed = read(format, said | {"usage": _in_whole_numbers(body)})
    last = _last_assistant(parsed)
    model, usage = parsed[last].model, parsed[last].usage
    # When the provider names the block that it stopped in, the ones before it are whole.
    last_in_doubt = last_in_doubt and ending.left_out is None

    messages: list[Message] = []
    dropped: list[ToolCall] = []
    for index, message in enumerate(parsed):
        if message.role == "assistant":
            content, unfinished = trim(
                without_declined(message.content, ()),
                ending.stop,
                last_in_doubt=last_in_doubt and index == last,
            )
            dropped += unfinished
            message = replace(message, content=_with_distinct_ids(content), model=None, usage=None)
        if says_something(message):
            messages.append(message)
    if (last := _last_assistant(messages)) >= 0:
        messages[last] = replace(messages[last], model=model, usage=usage)
    dropped += ending.left_out or ()

    return Reply(
        tuple(messages),
        (*ending.declined, *dropped),
        id=clean_text(text_at(body, "id")) or None,
        model=model,
        stop_reason=ending.reason and clean_text(ending.reason),
        usage=usage,
        cut_off=ending.early or bool(dropped),
        out_of_window=ending.reason == OUT_OF_WINDOW,
        error=ending.error,
    )


def _in_whole_numbers(body: Json) -> Json | None:
    """Some gateways work their counts out, and send fractions."""
    counts = fields_at(body, "usage").items()
    return {
        key: round(n) for key, n in counts if type(n) in (int, float) and 0 <= n < 2**39
    } or None


def _last_assistant(messages: list[Message]) -> int:
    return max((i for i, message in enumerate(messages) if message.role == "assistant"), default=-1)
