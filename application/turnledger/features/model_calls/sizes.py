"""Estimates what messages cost, and so how large a live context was at each change."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from turnledger.core.scope import Scope
from turnledger.core.sessions import load_at
from turnledger.queries.page import versions_between
from turnledger_domain.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Recorded
from turnledger_domain.messages import Message
from turnledger_domain.session.events import (
    Appended,
    Clipped,
    Compacted,
    Placed,
    Retracted,
    Rewritten,
)
from turnledger_domain.session.state import SessionState
from turnledger_domain.tokens import TokenCounter, estimate_tokens
from turnledger_infrastructure.formats.embedded import embedded_media, without_embedded
from turnledger_infrastructure.formats.server_work import compaction_in, since_compaction
from turnledger_infrastructure.llm.media_costs import media_tokens

PER_MESSAGE = 4
_PER_CALL = 6
_ENCRYPTED_CHARACTERS_PER_TOKEN = 6
_MOST_REMEMBERED = 50_000
_READ_BY_THE_MODEL = (
    *("system", "instructions", "tools", "functions"),
    *("response_format", "text", "text_format", "output_format", "output_config"),
)


class Size(NamedTuple):
    """`tokens` includes `media`, the tokens of images, documents and sounds."""

    tokens: int = 0
    media: int = 0
    bytes: int = 0
    images: int = 0


class Meter:
    """It remembers sizes by each message's salt, so it holds no text and counts none twice."""

    def __init__(self, count: TokenCounter) -> None:
        self._count = count
        self._known: dict[tuple[bytes, str, bool], Size] = {}

    def count(self, text: str) -> int:
        tokens = self._count(text)
        if not isinstance(tokens, int):
            raise InvalidArgument(
                f"count_tokens returned {type(tokens).__name__}, not a number of tokens. "
                "Try count_tokens=lambda text: len(tokenizer.encode(text))."
            )
        return tokens

    def parameters(self, params: Mapping[str, Any]) -> dict[str, int]:
        read = (name for name in _READ_BY_THE_MODEL if params.get(name))
        return {name: self._json(params[name]) for name in read}

    def message(self, message: Message, salt: bytes, format: str, reasoning: bool) -> Size:
        key = salt, format, reasoning
        if size := self._known.get(key):
            return size
        native = message.origin == format
        media = list(media_in(message.content, embedded=native))
        blocks = (b for b in message.content if reasoning or not isinstance(b, Reasoning))
        words = sum(self._block(block, native) for block in blocks)
        seen = sum(media_tokens(item, format) for item in media)
        if native and message.extra:
            # A spoken reply goes back as its id, and no clip can take media out of these fields.
            extra = {key: value for key, value in message.extra.items() if key != "audio"}
            words += self._fields(extra) + sum(
                media_tokens(m, format) for m in embedded_media(extra)
            )
        encoded = msgspec.json.encode([message.role, message.content, message.extra])
        images = sum(item.kind == "image" for item in media)
        size = Size(PER_MESSAGE + words + seen, seen, len(encoded), images)
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        if salt:
            self._known[key] = size
        return size

    def _block(self, block: Block, native: bool) -> int:
        match block:
            case Text():
                return self.count(block.text)
            case ToolCall():
                return _PER_CALL + self.count(f"{block.id} {block.name} {block.arguments}")
            case ToolResult():
                inner = sum(self._block(part, native) for part in block.content)
                return _PER_CALL + self.count(block.call_id) + inner
            case Reasoning() if native:
                hidden = len(block.encrypted or "") // _ENCRYPTED_CHARACTERS_PER_TOKEN
                plain = (block.extra or {}).get("content")
                return max(self.count(block.text), hidden, self._json(plain) if plain else 0)
            case Opaque():
                return self._fields(block.value) if native else self.count(block.text)
        return 0

    def _fields(self, value: dict[str, Any]) -> int:
        """A provider's own JSON, less the media in it, which is counted as media."""
        if value.get("type") == "compaction":
            hidden = len(str(value.get("encrypted_content"))) // _ENCRYPTED_CHARACTERS_PER_TOKEN
            return max(self._json(value.get("content")), hidden)
        return self._json(without_embedded(value, lambda _: True, ""))

    def _json(self, value: object) -> int:
        return self.count(value if isinstance(value, str) else msgspec.json.encode(value).decode())


def media_in(blocks: Iterable[Block], *, embedded: bool = True) -> Iterator[Media]:
    """`embedded` media lies inside a block that only its own provider is sent."""
    for block in blocks:
        if isinstance(block, Media):
            yield block
        elif isinstance(block, ToolResult):
            yield from media_in(block.content, embedded=embedded)
        elif isinstance(block, Opaque) and embedded:
            yield from embedded_media(block.value)


def still_read(format: str, state: SessionState) -> set[int]:
    """The versions that no compaction by the server has taken the place of."""
    return {m.version for m in since_compaction(format, list(state.live.values()), state.pinned)}


Change: TypeAlias = Literal["message", "clip", "compaction", "rewrite", "retraction"]

_CHANGES: dict[type, Change] = {
    Appended: "message",
    Clipped: "clip",
    Compacted: "compaction",
    Rewritten: "rewrite",
    Placed: "rewrite",
    Retracted: "retraction",
}


class ContextPoint(msgspec.Struct, frozen=True):
    """The live context at `version`. `change` is None if that event left it as it was.

    `tokens` is an estimate for the messages alone, without tools or other parameters.
    """

    version: int
    time: datetime
    change: Change | None
    messages: int
    tokens: int


def sizes_between(
    scope: Scope, session_id: str, start: int | None, before: int | None
) -> list[ContextPoint]:
    stream, head = scope.find(session_id)
    if not (span := versions_between(start, before, head.version)):
        return []
    reader, meter = scope.log.reader, Meter(estimate_tokens)
    moment = load_at(scope, session_id, span[0])
    state = moment.state

    def size(version: int) -> int:
        message = state.live[version]
        format = message.origin or "anthropic"
        return meter.message(message, state.salts[version], format, reasoning=True).tokens

    def total() -> int:
        newest = (m.origin for m in reversed(state.live.values()) if m.role == "assistant")
        return sum(map(size, still_read(next(newest, None) or "", state)))

    def point(event: Recorded, tokens: int) -> ContextPoint:
        only_adds = isinstance(event.data, Placed) and not event.data.replaced
        change = "message" if only_adds else _CHANGES.get(type(event.data))
        return ContextPoint(event.version, event.time, change, len(state.live), tokens)

    first = reader.at(stream, span[0])
    points = [point(first, total())]
    for event in reader.forward(stream, span[0] + 1, reader.tip(stream, span[-1]), first.hash):
        moment._take([event])
        if isinstance(event.data, Appended):
            if event.version in state.live:  # One that is staged waits for its rewrite.
                adds = compaction_in(event.data.message) is None
                tokens = points[-1].tokens + size(event.version) if adds else total()
                points.append(point(event, tokens))
        elif type(event.data) in _CHANGES:
            points.append(point(event, total()))
    return points
