"""The typed content of a message.

`extra` holds the provider's fields that a block does not model. `shape` holds how the provider
spelled what it does model. Both are read only when rendering for the message's `origin`.
"""

from hashlib import sha256
from typing import Any, Literal, TypeAlias

import msgspec

from turnledger_domain.values import MAX_ID_LENGTH, clean_text


class _Block(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, gc=False):
    extra: dict[str, Any] | None = None
    shape: dict[str, Any] | None = None


class Text(_Block, frozen=True, tag="text"):
    """Plain text."""

    text: str


class Media(_Block, frozen=True, tag="media"):
    """An image, document or sound: inline as base64 `data`, or at a `url`."""

    kind: Literal["image", "document", "audio"]
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    filename: str | None = None


class Opaque(_Block, frozen=True, tag="opaque"):
    """A block that only its own provider understands. Others get `text`, if it has any."""

    value: dict[str, Any]
    text: str = ""


class Reasoning(_Block, frozen=True, tag="reasoning"):
    """A model's thinking. `signature` and `encrypted` are the provider's proofs, kept exactly."""

    text: str = ""
    signature: str | None = None
    encrypted: str | None = None


class ToolCall(_Block, frozen=True, tag="tool_call"):
    """A request for the host to run a tool. `arguments` is the model's own string."""

    id: str
    name: str
    arguments: str = "{}"


class ToolResult(_Block, frozen=True, tag="tool_result"):
    """The answer to a call.

    `outcome` is set when this is not simply the tool's own, timely answer: nobody knows whether
    the tool ran (`unknown`), a person refused it (`denied`), or this corrects an earlier
    `unknown` (`late`).
    """

    call_id: str
    content: tuple[Text | Media | Opaque, ...] = ()
    is_error: bool = False
    outcome: Literal["unknown", "denied", "late"] | None = None

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, Text))


Block: TypeAlias = Text | Media | Opaque | Reasoning | ToolCall | ToolResult


def short_id(call_id: str) -> str:
    """What a session calls a call. Its ids are permanent, and a long one may carry content."""
    if len(call_id) <= MAX_ID_LENGTH:
        return call_id
    return f"call_{sha256(clean_text(call_id).encode()).hexdigest()[:32]}"


def with_short_id(call: ToolCall) -> ToolCall:
    """The provider's own id is kept in `shape`, which is erased with the message."""
    if len(call.id) <= MAX_ID_LENGTH:
        return call
    shape = (call.shape or {}) | {"id": call.id}
    return msgspec.structs.replace(call, id=short_id(call.id), shape=shape)
