"""Estimates what messages and parameters will cost, before any correction."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from turnledger_domain.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.messages import Message
from turnledger_domain.tokens import TokenCounter
from turnledger_infrastructure.models.media_costs import media_tokens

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
        native, media = message.origin == format, list(media_in(message.content))
        blocks = (b for b in message.content if reasoning or not isinstance(b, Reasoning))
        words = sum(self._block(block, native) for block in blocks)
        words += self._json(message.extra) if native and message.extra else 0
        seen = sum(media_tokens(item, format) for item in media)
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
                return max(self.count(block.text), hidden)
            case Opaque():
                return self._json(block.value) if native else self.count(block.text)
        return 0

    def _json(self, value: object) -> int:
        return self.count(value if isinstance(value, str) else msgspec.json.encode(value).decode())


def media_in(blocks: Iterable[Block]) -> Iterator[Media]:
    for block in blocks:
        if isinstance(block, Media):
            yield block
        elif isinstance(block, ToolResult):
            yield from media_in(block.content)
