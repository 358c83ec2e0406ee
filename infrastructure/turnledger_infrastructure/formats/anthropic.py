"""Anthropic's Messages API."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, cast

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.messages import Message, Role, Usage
from turnledger_domain.values import clean_json
from turnledger_infrastructure.formats import arrangement
from turnledger_infrastructure.formats.arrangement import (
    Answer,
    CallIds,
    Round,
    arrange,
    as_text,
    headed,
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
    readable_text,
    with_extra,
)
from turnledger_infrastructure.formats.media import (
    PDF,
    is_common_image,
    is_inline_pdf,
    is_on_the_web,
)
from turnledger_infrastructure.formats.roles import Written, in_order
from turnledger_infrastructure.formats.server_work import (
    without_abandoned_tools,
)
from turnledger_infrastructure.formats.vocabulary import stop_of, unusual

FORMAT = "anthropic"
ROLE_OF_BLOCK = {
    "tool_use": "assistant",
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_result": "user",
}
_CONTENT = "text or a list of blocks"
_ONLY_IN_A_REPLY = ("usage", "stop_reason", "model")

_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)
_MOST = 4

_CALL_ID = re.compile(r"[A-Za-z0-9_-]+")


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
    counts = reply.optional_child("usage")
    usage = _usage(counts) if counts else None
    model = reply.optional_text("model")
    shape = notes(
        content=form,
        stop=unusual(stop_of(reply.peek("stop_reason"))),
        # When the provider names the block that it stopped in, the ones before it are whole.
        last_is_whole=bool(reply.peek("incomplete_content")),
    )
    return Message("assistant", content, model=model, usage=usage, origin=FORMAT, shape=shape)


def _usage(counts: Fields) -> Usage:
    """The server's compactions are billed too, and its totals leave them out."""
    passes = counts.children("iterations") if isinstance(counts.peek("iterations"), list) else ()
    billed = [counts, *(each for each in passes if each.peek("type") == "compaction")]
    return Usage(*(sum(each.count(key) for each in billed) for key in _COUNTS))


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
            # Thinking that lost its signature in the ledger must not pass for this.
            shape = notes(unsigned=is_blank(signature))
            return Reasoning(text, signature, extra=block.rest("type"), shape=shape)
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


def is_signed(block: Block) -> bool:
    return isinstance(block, Reasoning) and not is_blank(block.encrypted or block.signature)


def _is_sent(block: Block) -> bool:
    return is_signed(block) or (isinstance(block, Reasoning) and bool(noted(block, "plain")))


def without_stale_thinking(messages: Sequence[Message], stale: Collection[int]) -> list[Message]:
    """Only a signature binds thinking to its prefix."""
    versions = stale if isinstance(stale, range | set | frozenset) else frozenset(stale)
    return [
        replace(message, content=tuple(b for b in message.content if not is_signed(b)))
        if message.role == "assistant" and message.version in versions
        else message
        for message in messages
    ]


def write_block(block: Block, role: str) -> Json | None:
    """The block as it may stand in a message of that role, or None if nothing of it may."""
    if isinstance(block, Text):
        return None if is_blank(block.text) else _text(block)
    if isinstance(block, ToolCall):
        call = {"type": "tool_use", "id": block.id, "name": block.name}
        return with_extra(call, block.extra) | {"input": _input(block.arguments)}
    if isinstance(block, Reasoning):
        return _thinking(block) if _is_sent(block) else None
    if isinstance(block, Media) and role == "user" and (source := _source(block)):
        return with_extra({"type": block.kind, "source": source}, block.extra)
    if isinstance(block, Opaque) and _belongs(block.value, role):
        value: Json = clean_json(block.value)
        return value
    text = as_text(block)
    return None if is_blank(text) else {"type": "text", "text": text}


def write_reply(message: Message) -> list[Json]:
    """The content of the reply that reads as this message."""
    blocks = (
        _thinking(block) if isinstance(block, Reasoning) else write_block(block, "assistant")
        for block in message.content
    )
    return [block for block in blocks if block]


def write_result(answer: Answer) -> Json:
    result = answer.result
    parts = [part for block in result.content if (part := write_block(block, "user"))]
    written: Json = {"type": "tool_result", "tool_use_id": answer.call.id}
    if noted(result, "content") == "list":
        written["content"] = parts
    elif parts:
        written["content"] = bare_text(parts) or parts
    elif result.content:
        written["content"] = result.text
    if result.is_error or result.outcome:
        written["is_error"] = True
        if not parts:
            written["content"] = arrangement.SILENT_ERROR
    return with_extra(written, result.extra)


def _text(block: Text) -> Json:
    written = with_extra({"type": "text", "text": block.text}, block.extra)
    if isinstance(citations := written.get("citations"), list):
        for citation in citations:
            # Replies name the cited file, and requests have no such field.
            if isinstance(citation, dict):
                citation.pop("file_id", None)
    return written


def _input(arguments: str) -> Json:
    if is_blank(arguments):
        return {}
    try:
        value = clean_json(json.loads(arguments))
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"input": arguments}


def _thinking(block: Reasoning) -> Json:
    if block.encrypted:
        return with_extra({"type": "redacted_thinking", "data": block.encrypted}, block.extra)
    thinking = {"type": "thinking", "thinking": block.text, "signature": block.signature or ""}
    return with_extra(thinking, block.extra)


def _source(media: Media) -> Json | None:
    if media.data:
        takes = is_common_image(media) or is_inline_pdf(media)
        inline = {"type": "base64", "media_type": media.media_type, "data": media.data}
        return inline if takes else None
    if is_on_the_web(media):
        takes = media.kind == "image" or (
            media.kind == "document" and media.media_type in (PDF, None)
        )
        return {"type": "url", "url": media.url} if takes else None
    uploaded = (media.extra or {}).get("source")
    if isinstance(uploaded, dict) and "type" in uploaded:
        return {"type": uploaded["type"]}
    return None


def _belongs(value: Json, role: str) -> bool:
    kind = value.get("type")
    if not isinstance(kind, str) or is_blank(kind) or kind == "text" or kind in ROLE_OF_BLOCK:
        return False
    if kind == "compaction":
        return role == "assistant" and value.get("content") not in ("", [])
    if kind.endswith(("_tool_use", "_tool_result")):
        return role == "assistant"
    return role == "user" or kind not in ("image", "document")


def keep_last_cache_marks(system: list[Json], messages: list[Json], *, taken: int = 0) -> None:
    """`taken` is how many marks the rest of the request has."""
    marked = [*_marked(system), *_marked(messages)]
    for block in marked[: max(len(marked) + taken - _MOST, 0)]:
        del block["cache_control"]


def count_cache_marks(blocks: object) -> int:
    return len(list(_marked(blocks))) if isinstance(blocks, list) else 0


def _marked(blocks: list[Json]) -> Iterator[Json]:
    for block in blocks:
        if not isinstance(block, dict):
            continue
        source = block.get("source")
        inner = (source if isinstance(source, dict) else block).get("content")
        if isinstance(inner, list):
            yield from _marked(inner)
        if block.get("cache_control"):
            yield block


def write(messages: Sequence[Message], dialect: Dialect) -> Json:
    def is_own(message: Message, block: Reasoning) -> bool:
        # Compatible servers sign nothing, whereas Claude refuses thinking that is not signed.
        is_claude = "claude" in (message.model or "").lower()
        return bool(noted(block, "unsigned") and dialect.made(message)) and not is_claude

    if not dialect.is_first:
        messages = with_plain_reasoning(without_abandoned_tools(messages), is_own)
    ids = CallIds(_CALL_ID, dialect, reusable=False)
    request = _Request(ids, dialect)
    for step in arrange(FORMAT, messages, ids, _is_sent, dialect):
        if isinstance(step, Round):
            request.add_round(step)
        elif step.role == "system":
            request.add_system(step)
        elif step.result:
            request.add(stray_as_user_text(step, step.result))
        else:
            request.add(step)
    return request.finish()


class _Request:
    def __init__(self, ids: CallIds, dialect: Dialect) -> None:
        self._ids, self._dialect = ids, dialect
        self._sources: dict[int, Message] = {}
        self._server_ids: dict[str, str] = {}
        self._system: list[Json] = []
        self._system_is_list = False
        self._messages: list[Json] = []
        # Whether a later system message may keep its role depends on what comes next.
        self._unplaced: list[Message] = []

    def add(self, message: Message) -> None:
        if blocks := self._blocks(message):
            self._place_system(legal=message.role == "assistant")
            if noted(message, "joined") and message.role == "user" and self._ends_on("tool_result"):
                self._messages[-1]["content"] += blocks
            else:
                self._append(message, blocks)

    def add_round(self, step: Round) -> None:
        if all(message.origin for message in step.response):
            for message in step.response:
                self.add(message)
        else:
            content = tuple(block for message in step.response for block in message.content)
            self.add(Message("assistant", content))
        for index, answer in enumerate(step.answers):
            if index == 0 or noted(answer.message, "apart"):
                self._messages.append({"role": "user", "content": []})
            self._messages[-1]["content"].append(write_result(answer))
            with_extra(self._messages[-1], answer.message.extra)

    def add_system(self, message: Message) -> None:
        if self._messages:
            self._unplaced.append(message)
            return
        self._system_is_list |= noted(message, "content") == "list"
        self._system += self._blocks(Message("system", _words(message)))

    def finish(self) -> Json:
        self._place_system(legal=True)
        if self._messages and self._messages[-1]["role"] == "assistant":
            _trim_prefill(self._messages[-1])
        written = (
            Written.of(value, self._sources[at]) if at in self._sources else Written(value)
            for at, value in enumerate(self._messages)
        )
        self._messages = in_order(FORMAT, written, self._dialect)
        keep_last_cache_marks(self._system, self._messages)
        if not self._system:
            return {"messages": self._messages}
        system = None if self._system_is_list else bare_text(self._system)
        return {"system": system or self._system, "messages": self._messages}

    def _blocks(self, message: Message) -> list[Json]:
        written = (write_block(block, message.role) for block in message.content)
        return [block for block in written if block and self._pair_server_tool(block)]

    def _pair_server_tool(self, block: Json) -> bool:
        """Keep a server tool's id unique too. False for a result whose call is gone."""
        if block["type"].endswith("_tool_use"):
            wanted = str(block.get("id"))
            block["id"] = self._server_ids[wanted] = self._ids.claim(wanted, native=True)
        elif block["type"].endswith("_tool_result"):
            block["tool_use_id"] = self._server_ids.get(str(block.get("tool_use_id")))
            return block["tool_use_id"] is not None
        return True

    def _append(self, message: Message, blocks: list[Json]) -> None:
        stands_first = not self._dialect.is_first and _is_signed_summary(blocks)
        if not self._messages and message.role != "user" and not stands_first:
            self._messages.append({"role": "user", "content": arrangement.OPENING})
        usual = "list" if message.role == "assistant" and message.origin else "text"
        form = noted(message, "content") or usual
        content = (bare_text(blocks) if form == "text" else None) or blocks
        written: Json = {"role": message.role}
        if blocks or form != "absent":
            written["content"] = content
        self._sources[len(self._messages)] = message
        self._messages.append(with_extra(written, message.extra))

    def _place_system(self, *, legal: bool) -> None:
        if not self._unplaced:
            return
        unplaced, self._unplaced = self._unplaced, []
        last_foreign = max((i for i, m in enumerate(unplaced) if not m.origin), default=-1)
        for index, message in enumerate(unplaced):
            blocks = self._blocks(message)
            may_follow = self._messages[-1]["role"] != "assistant" or self._ends_on("_tool_result")
            if legal and may_follow and index > last_foreign:
                if blocks or (message.extra or {}).get("output_config"):
                    self._append(message, blocks)
            elif words := _words(message):
                marked = Message("user", headed(arrangement.SYSTEM, words), shape={"joins": "next"})
                self._append(marked, self._blocks(marked))

    def _ends_on(self, kind: str) -> bool:
        content = self._messages[-1].get("content") if self._messages else None
        return isinstance(content, list) and bool(content) and content[-1]["type"].endswith(kind)


def _is_signed_summary(blocks: list[Json]) -> bool:
    return bool(blocks and blocks[0]["type"] == "compaction" and blocks[0].get("signature"))


def _words(message: Message) -> tuple[Text, ...]:
    texts = (b if isinstance(b, Text) else Text(as_text(b)) for b in message.content)
    return tuple(text for text in texts if not is_blank(text.text))


def _trim_prefill(message: Json) -> None:
    content = message["content"]
    if isinstance(content, str):
        message["content"] = content.rstrip()
    elif content[-1]["type"] == "text":
        content[-1]["text"] = content[-1]["text"].rstrip()
