"""One provider-neutral message type."""

from collections.abc import Callable, Iterable
from datetime import datetime
from pkgutil import resolve_name
from typing import Any, Literal, Self, TypeAlias, cast

import msgspec

from turnledger_domain.blocks import Block, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.charges import Usage as Usage
from turnledger_domain.events import Source
from turnledger_domain.values import checked_time

Role: TypeAlias = Literal["system", "user", "context", "assistant", "tool", "summary"]

STAND_IN = "turnledger.stand-in"
"""The origin of a call that is recorded by its id and name alone."""

# `Message.parse` is a convenience for hosts. No rule uses it, and the domain knows no provider.
_PARSER = "turnledger_infrastructure.formats:parse"


# A load makes thousands of these and none is in a cycle, so the collector need not look at them.
class Message(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What one party said. Build it with `user`, `assistant` and the like, or with `parse`.

    `origin` is the format that it was parsed from; `extra` and `shape` are as on blocks. The
    ledger sets `misfit` (why an adopted message breaks the rules), `erased`, `clipped`, `version`
    and `session_id`. In a fork, an inherited message has the id of the session that recorded it.
    """

    role: Role
    content: tuple[Block, ...] = ()
    name: str | None = None
    sent_at: datetime | None = None
    model: str | None = None
    usage: Usage | None = None
    origin: str | None = None
    extra: dict[str, Any] | None = None
    shape: dict[str, Any] | None = None
    misfit: str | None = None
    erased: bool = False
    version: int = 0
    session_id: str = ""
    clipped: bool = False
    turn_only: bool = False

    @classmethod
    def system(
        cls,
        text: str,
        name: str | None = None,
        sent_at: datetime | str | None = None,
        *,
        turn_only: bool = False,
    ) -> Self:
        """Instructions. They may repeat wherever no call is open.

        Compaction keeps the latest copy of each, but drops a `turn_only` one with its turn.
        """
        return cls("system", (Text(text),), name, _time(sent_at), turn_only=turn_only)

    @classmethod
    def user(
        cls, text: str, name: str | None = None, sent_at: datetime | str | None = None
    ) -> Self:
        """The user's own words, which open a turn."""
        return cls("user", (Text(text),), name, _time(sent_at))

    @classmethod
    def context(
        cls, text: str, name: str | None = None, sent_at: datetime | str | None = None
    ) -> Self:
        """Text from the host, to be appended together with the user message that follows it."""
        return cls("context", (Text(text),), name, _time(sent_at))

    @classmethod
    def assistant(
        cls,
        text: str | None = "",
        name: str | None = None,
        sent_at: datetime | str | None = None,
        *,
        tool_calls: Iterable[ToolCall] = (),
        model: str | None = None,
        usage: Usage | None = None,
    ) -> Self:
        """A model's reply. Each of `tool_calls` is open until it is answered."""
        said = () if text is None or text == "" else (Text(text),)
        return cls("assistant", (*said, *(tool_calls or ())), name, _time(sent_at), model, usage)

    @classmethod
    def tool_result(cls, call_id: str, text: str, is_error: bool = False) -> Self:
        """The answer to the open call with that id."""
        if isinstance(text, RecordedResult) and (was := text.message.result):
            now = msgspec.structs.replace(was, call_id=call_id, is_error=is_error or was.is_error)
            return cast(Self, msgspec.structs.replace(text.message, content=(now,)))
        return cls("tool", (ToolResult(call_id, (Text(text),), is_error),))

    @staticmethod
    def parse(format: str, value: object) -> list["Message"]:
        """Read a provider's request, reply or message list, given as dicts or SDK objects.

        `format` is `anthropic`, `openai-chat` or `openai-responses`.
        """
        parse: Callable[[str, object], list[Message]] = resolve_name(_PARSER)
        return parse(format, value)

    @property
    def text(self) -> str:
        """What was said or returned, without reasoning, calls or media."""
        return "\n".join(part.text for part in self.content if isinstance(part, Text | ToolResult))

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [block for block in self.content if isinstance(block, ToolCall)]

    @property
    def result(self) -> ToolResult | None:
        """The one block of a `tool` message; None for every other role."""
        first = self.content[0] if self.content else None
        return first if isinstance(first, ToolResult) else None


class RecordedResult(str):
    """A result's text, from a `Recording`. `message` is the whole of it.

    Given to `resolve` or `Message.tool_result`, it is stored as it was the first time: with its
    media, and as an error, a denial or an unknown outcome if it was one.
    """

    message: Message

    def __new__(cls, message: Message) -> Self:
        text = super().__new__(cls, message.text)
        text.message = message
        return text

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.message,)


class Quoting(Message, frozen=True, gc=False):
    """A message on its way in, with what ends up in the event's header.

    It `quotes` a briefing, or `is_copy` of a reply that a ledger has already recorded.
    """

    quotes: tuple[Source, ...] = ()
    is_copy: bool = False


def as_copy(message: Message) -> Message:
    """Mark a reply that was paid for elsewhere, so that storing it adds nothing to usage."""
    if not (message.usage or message.tool_calls):
        return message
    quotes = message.quotes if isinstance(message, Quoting) else ()
    return Quoting(*msgspec.structs.astuple(unquoted(message)), quotes, True)  # type: ignore[call-arg]


def as_summary(message: Message, of: Iterable[Message]) -> Message:
    """Mark a host's own summary of a session's messages, so that it is erased with any of them."""
    if not (versions := [each.version for each in of if not each.erased]):
        return message
    fields = msgspec.structs.astuple(unquoted(message))
    return Quoting(*fields, (Source.of(*versions),))  # type: ignore[call-arg]


def unquoted(message: Message) -> Message:
    if not isinstance(message, Quoting):
        return message
    return Message(*msgspec.structs.astuple(message)[:-2])


def _time(sent_at: datetime | str | None) -> datetime | None:
    return None if sent_at is None else checked_time(sent_at, "sent_at")


def unproven(message: Message) -> Message:
    """Every renderer leaves out reasoning that lacks its provider's proof."""
    if not any(isinstance(block, Reasoning) for block in message.content):
        return message
    blocks = (Reasoning(b.text) if isinstance(b, Reasoning) else b for b in message.content)
    return msgspec.structs.replace(message, content=tuple(blocks))
