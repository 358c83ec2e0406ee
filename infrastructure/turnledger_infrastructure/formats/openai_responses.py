"""OpenAI's Responses API.

A run of the model's items is one assistant message, and each item is a block of it. A message
item gives a block for each of its parts: the first notes the item's own fields, and the others
note that they are `joined` to it.

Reasoning is tied to the items that it led to, an item's id is used once, and a built-in tool that
the host runs is tied to its output.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.messages import Message
from turnledger_domain.values import clean_json
from turnledger_infrastructure.formats.arrangement import (
    CallIds,
    Round,
    arrange,
    as_text,
    content_showing_errors,
    stray_as_user_text,
    with_plain_reasoning,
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
from turnledger_infrastructure.formats.media import (
    is_common_image,
    is_inline_pdf,
    is_on_the_web,
    media_at,
    url_of,
)
from turnledger_infrastructure.formats.roles import Written, in_order
from turnledger_infrastructure.formats.vocabulary import BLOCKS, Kind, stop_of_response, unusual

Part: TypeAlias = Text | Media | Opaque

_ONLY_IN_OUTPUT = ("annotations", "logprobs")

FORMAT = "openai-responses"

_RUN_BY_THE_HOST = ("computer_call", "local_shell_call", "shell_call", "apply_patch_call")
_ORDINARY = ("function_call", "custom_tool_call")
_ANSWERS = {f"{kind}_output": (kind,) for kind in (*_ORDINARY, *_RUN_BY_THE_HOST)} | {
    "function_call_output": ("function_call", "local_shell_call")
}

_CALL_ID = re.compile(r".{1,64}", re.DOTALL)
# `model_dump()` writes these as null where the server sent nothing, and the server refuses that.
_NEVER_NULL = ("id", "status", "namespace", "async", "async_")


def read_part(part: Fields) -> Part:
    match part.kind():
        case "input_text" | "output_text" | "text":
            return Text(part.text("text"), extra=part.rest("type"))
        case "refusal":
            return Text(part.text("refusal"), extra=part.rest("type"), shape=notes(type="refusal"))
        case "input_image":
            image = media_at("image", part.optional_text("image_url"))
            return replace(image, extra=part.rest("type"))
        case "input_file":
            file = media_at("document", part.optional_text("file_data") or _file_url(part))
            return replace(file, filename=part.optional_text("filename"), extra=part.rest("type"))
    value = part.whole()
    return Opaque(value, readable_text(value))


def _file_url(part: Fields) -> str | None:
    url = part.peek("file_url")
    is_address = isinstance(url, str) and is_on_the_web(Media("document", url=url))
    return part.text("file_url") if is_address else None


def write_part(block: Block, role: str, *, native: bool) -> Json | None:
    """The block as it may stand in a message of that role, or None if nothing of it may."""
    if isinstance(block, Text):
        return _text(block, role)
    if isinstance(block, Media) and role != "assistant" and (part := _media(block, native=native)):
        return part
    if isinstance(block, Opaque) and not is_blank(block.value.get("type")):
        value: Json = clean_json(block.value)
        return value
    text = as_text(block)
    return None if is_blank(text) else _text(Text(text), role)


def _text(block: Text, role: str) -> Json:
    if role != "assistant":
        text = {"type": "input_text", "text": block.text}
        return with_extra(text, block.extra, unsent=_ONLY_IN_OUTPUT)
    if noted(block, "type") == "refusal":
        return with_extra({"type": "refusal", "refusal": block.text}, block.extra)
    written = with_extra({"type": "output_text", "text": block.text}, block.extra)
    if written.get("logprobs", ()) is None:
        del written["logprobs"]
    return written


def _media(media: Media, *, native: bool) -> Json | None:
    url = url_of(media)
    is_own = native and bool(url or media.extra)
    part: Json
    if media.kind == "image" and (is_own or is_common_image(media)):
        part = {"type": "input_image", "image_url": url, "detail": None if native else "auto"}
    elif media.kind == "document" and not media.data and is_on_the_web(media):
        part = {"type": "input_file", "file_url": url, "filename": native and media.filename}
    elif media.kind == "document" and (is_own or is_inline_pdf(media)):
        filename = media.filename if native else media.filename or "document.pdf"
        part = {"type": "input_file", "file_data": url, "filename": filename}
    else:
        return None
    return with_extra({key: value for key, value in part.items() if value}, media.extra)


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
    items = reply.children("output")
    details = reply.peek("incomplete_details")
    reason = details.get("reason") if isinstance(details, dict) else None
    ending = notes(stop=unusual(stop_of_response(reply.peek("status"), reason)))
    messages = [replace(m, shape=ending) if m.role == "assistant" else m for m in _messages(items)]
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


class Item(NamedTuple):
    """`continues` says that this can be what the reasoning just before it led to.

    `plain` reasoning is sent though it has no proof. `source` is the message of a prompt.
    """

    value: Json
    continues: bool = False
    plain: bool = False
    source: Message | None = None


def linked(items: list[Item], dialect: Dialect) -> Iterator[Item]:
    """Yield the items whose links hold, without the ids that would point at what is left out."""
    unpaired = _unpaired(items) if dialect.is_first else _unpaired(items) | _abandoned(items)
    used: set[str] = set()
    waiting: list[Item] = []
    lost_reasoning = False
    for index, (item, continues, plain, _) in enumerate(items):
        kind, item_id = item.get("type", "message"), item.get("id")
        if not continues or not _is_by_the_model(item):
            waiting, lost_reasoning = [], False
        is_repeat = isinstance(item_id, str) and item_id in used
        if isinstance(item_id, str):
            used.add(item_id)

        if kind == "reasoning":
            lost_reasoning = is_repeat or (is_blank(item.get("encrypted_content")) and not plain)
            if lost_reasoning:
                waiting = []
            else:
                waiting.append(items[index])
            continue
        if index in unpaired or is_repeat:
            # The server knows what reasoning led to by that item's id.
            lost_reasoning, waiting = lost_reasoning or bool(waiting), []
        if index in unpaired:
            continue
        if is_repeat or (lost_reasoning and item_id):
            if kind == "message" or "call_id" in item:
                del item["id"]
            elif is_repeat or str(kind).endswith("_call"):
                # A server-run tool's item is nothing without its id.
                continue
        yield from waiting
        yield items[index]
        waiting = []


def _is_by_the_model(item: Json) -> bool:
    return not str(item.get("type")).endswith(("_output", "_response"))


def _unpaired(items: list[Item]) -> set[int]:
    """Ordinary calls arrive answered, so a built-in one gives way where they share an id."""
    unpaired = set()
    open_calls: dict[str, tuple[str, int]] = {}
    for index, (item, *_) in enumerate(items):
        kind = str(item.get("type"))
        call_id = str(item.get("call_id", item.get("id")))
        open_kind, opened_at = open_calls.get(call_id, ("", index))
        if kind in _ORDINARY or kind in _RUN_BY_THE_HOST:
            unpaired.add(index)
            if open_kind not in _ORDINARY:
                open_calls[call_id] = kind, index
        elif open_kind in _ANSWERS.get(kind, ()):
            del open_calls[call_id]
            unpaired.remove(opened_at)
        elif kind in _ANSWERS:
            unpaired.add(index)
    return unpaired


def _abandoned(items: list[Item]) -> set[int]:
    """The other tools' calls that the user spoke over before they had an output."""
    abandoned, pending, gone = set[int](), dict[str, int](), set[str]()
    for index, (item, *_) in enumerate(items):
        name = str(item.get("type"))
        kind = None if name in _RUN_BY_THE_HOST or name in _ANSWERS else BLOCKS[FORMAT].get(name)
        if kind in (Kind.REQUEST, Kind.SERVER_CALL):
            pending[link_of(item)] = index
        elif kind is Kind.RESULT:
            if pending.pop(link_of(item), None) is None and link_of(item) in gone:
                abandoned.add(index)
        elif item.get("role") == "user":
            abandoned.update(pending.values())
            gone.update(pending)
            pending = {}
    return abandoned


def link_of(item: Json) -> str:
    """What a built-in tool's request and its answer have in common."""
    key = "id" if item.get("type") == "mcp_approval_request" else "approval_request_id"
    return str(item.get(key, item.get("call_id")))


def write(messages: Sequence[Message], dialect: Dialect) -> Json:
    def is_own(message: Message, block: Reasoning) -> bool:
        # A summary is not the reasoning itself, which only `content` holds.
        is_plain = bool((block.extra or {}).get("content")) and is_blank(block.encrypted)
        return is_plain and dialect.made(message) is not False

    if not dialect.is_first:
        messages = with_plain_reasoning(messages, is_own)
    items: list[Item] = []
    shell_calls: set[str] = set()
    ids = CallIds(_CALL_ID, dialect, reusable=True)
    for step in arrange(FORMAT, messages, ids, _is_sent, dialect):
        written = list(_step(step, shell_calls))
        for item in written:
            if item.value.get("type") == "local_shell_call":
                shell_calls.add(str(item.value.get("call_id")))
        items += written
    sent = (
        Written.of(_as_input(value), source) if source else Written(_as_input(value))
        for value, _, _, source in linked(items, dialect)
    )
    return {"input": in_order(FORMAT, sent, dialect)}


def _is_sent(block: Block) -> bool:
    if not isinstance(block, Reasoning):
        return False
    return not is_blank(block.encrypted) or bool(noted(block, "plain"))


def _step(step: Message | Round, shell_calls: set[str]) -> Iterator[Item]:
    if isinstance(step, Round):
        for message in step.response:
            yield from _response(message)
        for call, result, message in step.answers:
            yield Item(_output(_call_type(call), call.id, result, message))
    elif step.role == "assistant":
        yield from _response(step)
    elif not step.result:
        yield from _prompt(step)
    elif step.result.call_id in shell_calls and step.result.outcome != "late":
        # A local shell call is opaque to the ledger, yet an ordinary output answers it.
        shell_calls.remove(step.result.call_id)
        yield Item(_output("function_call", step.result.call_id, step.result, step))
    else:
        yield from _prompt(stray_as_user_text(step, step.result))


def _prompt(message: Message) -> Iterator[Item]:
    parts = []
    for part in _parts(message.content, message):
        if part["type"] == "compaction":
            yield Item(part)
        else:
            parts.append(part)
    if parts:
        is_developer = message.role == "system" and noted(message, "role") == "developer"
        role = "developer" if is_developer or noted(message, "instructs") else message.role
        content = _write_content(parts, noted(message, "content"))
        yield Item(with_extra({"role": role, "content": content}, message.extra), source=message)


def write_reply(message: Message) -> list[Json]:
    """The output of the reply that reads as this message."""
    return [item.value for item in _step(message, set())]


def _response(message: Message) -> Iterator[Item]:
    runs: list[list[Block]] = []
    for block in message.content:
        if noted(block, "joined") and _is_part(block) and runs and _is_part(runs[-1][0]):
            runs[-1].append(block)
        else:
            runs.append([block])
    is_whole_reply = message.model is not None or message.usage is not None
    written = ((run[0], value) for run in runs if (value := _model_item(run, message)))
    for index, (first, value) in enumerate(written):
        continues = bool(message.origin) and not (is_whole_reply and index == 0)
        if plain := isinstance(first, Reasoning) and bool(noted(first, "plain")):
            del value["encrypted_content"]
        yield Item(value, continues, plain)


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
    content = [] if form == "empty" and bare_text(parts) == "" else _write_content(parts, form)
    written = {"role": "assistant", "content": content}
    return with_extra(written, fields if isinstance(fields, dict) else None)


def _call_type(call: ToolCall) -> str:
    return "custom_tool_call" if noted(call, "type") == "custom" else "function_call"


def _output(call_type: str, call_id: str, result: ToolResult, message: Message) -> Json:
    output = _write_content(
        _parts(content_showing_errors(result), message), noted(result, "content")
    )
    written = {"type": f"{call_type}_output", "call_id": call_id, "output": output}
    return with_extra(written, result.extra)


def _parts(blocks: Sequence[Block], message: Message) -> list[Json]:
    native = message.origin is not None
    return [part for block in blocks if (part := write_part(block, message.role, native=native))]


def _write_content(parts: list[Json], form: object) -> str | list[Json]:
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
