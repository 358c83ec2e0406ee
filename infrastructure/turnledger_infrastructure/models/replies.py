"""A provider's reply, as messages that are safe to append and the facts of how it ended."""

from typing import Any

import msgspec
from msgspec.structs import replace

from turnledger_domain.blocks import Opaque, ToolCall
from turnledger_domain.errors import InvalidMessage
from turnledger_domain.messages import Message, Usage
from turnledger_domain.values import checked_choices, clean_text
from turnledger_infrastructure.formats import FORMATS, parse
from turnledger_infrastructure.formats.spelling import Json
from turnledger_infrastructure.models.attributes import fields_at, is_object, text_at
from turnledger_infrastructure.models.endings import OUT_OF_WINDOW, SHAPES, Ending
from turnledger_infrastructure.models.trimming import says_something, trim


class Reply(msgspec.Struct, frozen=True):
    """What one model call gave.

    `messages` is empty if the model said nothing, or only reasoned. Otherwise its last assistant
    message alone carries the model and the usage. `dropped` holds the calls that may have been
    cut off, which must not be run. `cut_off` says that the model did not get to finish, and
    `out_of_window` that the context window was the cause. `error` is set when a 200 was really a
    failure.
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
    def ran_tools(self) -> bool:
        """Whether the server ran tools of its own while it wrote this."""
        blocks = (b for message in self.messages for b in message.content if isinstance(b, Opaque))
        return any(str(b.value.get("type")).endswith(("_tool_use", "_call")) for b in blocks)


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
    return _reply(format, body, ending._replace(early=True), last_in_doubt=last_in_doubt)


def _reply(format: str, body: Json, ending: Ending, *, last_in_doubt: bool) -> Reply:
    said = ending.said | {"model": body.get("model")}
    try:
        parsed = parse(format, said | {"usage": body.get("usage")})
    except InvalidMessage:
        # Usage that cannot be read is no reason to lose the reply that it came with.
        parsed = parse(format, said | {"usage": _in_whole_numbers(body)})
    last = _last_assistant(parsed)
    model, usage = parsed[last].model, parsed[last].usage
    # When the provider names the block that it stopped in, the ones before it are whole.
    last_in_doubt = last_in_doubt and ending.left_out is None

    messages: list[Message] = []
    dropped: list[ToolCall] = []
    for index, message in enumerate(parsed):
        if message.role == "assistant":
            content, unfinished = trim(
                message.content, early=ending.early, last_in_doubt=last_in_doubt and index == last
            )
            dropped += unfinished
            message = replace(message, content=content, model=None, usage=None)
        if says_something(message):
            messages.append(message)
    if (last := _last_assistant(messages)) >= 0:
        messages[last] = replace(messages[last], model=model, usage=usage)
    dropped += ending.left_out or ()

    return Reply(
        tuple(messages),
        tuple(dropped),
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
