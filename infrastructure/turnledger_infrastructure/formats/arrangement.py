"""Puts any list of messages in the order that all providers demand: each call, then its result.

Models read these, and prompt caches and replayed requests depend on them: a change of wording is
a change of rendering.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.exchange import CallRef, pair
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats.dialect import Dialect
from turnledger_infrastructure.formats.fields import is_blank, noted
from turnledger_infrastructure.formats.media import inlined

_B = TypeVar("_B", bound=Block)

_PORTABLE = re.compile(r"[A-Za-z0-9_-]{1,40}")
_SHORT = re.compile(r"[A-Za-z0-9]{9}")  # Mistral takes no other.
_UNPORTABLE_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")

OPENING = "[The conversation begins.]"
SUMMARY = "[This summarises the earlier conversation.]"
SYSTEM = "[System message]"
ERROR = "Error:"
SILENT_ERROR = "Error: the tool failed and gave no output."
NO_RESULT = "No result was recorded for this call. It may or may not have run."
MEDIA_FOLLOWS = "[Attached to the next user message.]"


class CallIds:
    """The ids of one request. Each depends only on those before it, so appending changes none.

    A call that came from this provider keeps any id that matches `accepted`, and with `reusable`
    may repeat one from an earlier exchange. Every other id is made to suit all providers.
    """

    def __init__(self, accepted: re.Pattern[str], dialect: Dialect, *, reusable: bool) -> None:
        self._only_short = "short_ids" in dialect.strict
        self._accepted = accepted
        self._reusable = reusable
        self._in_request: set[str] = set()
        self._in_exchange: set[str] = set()
        self._last_suffix: dict[str, int] = {}

    def begin_exchange(self) -> None:
        self._in_exchange = set()

    def claim(self, wanted: str, *, native: bool, own: bool = False) -> str:
        """An `own` id goes back to the model that made it, so any form will do."""
        accepted = self._accepted if native else _PORTABLE
        taken = self._in_exchange if native and self._reusable else self._in_request
        fits = (own or accepted.fullmatch(wanted)) and wanted.strip() and wanted not in taken
        if self._only_short:
            given = self._short(wanted)
        else:
            given = wanted if fits else self._unused(wanted)
        self._in_request.add(given)
        self._in_exchange.add(given)
        return given

    def _short(self, wanted: str) -> str:
        given = wanted
        while not _SHORT.fullmatch(given) or given in self._in_request:
            count = self._last_suffix[wanted] = self._last_suffix.get(wanted, 0) + 1
            given = sha256(f"{count} {wanted}".encode()).hexdigest()[:9]
        return given

    def _unused(self, wanted: str) -> str:
        given = stem = _UNPORTABLE_CHARACTER.sub("_", wanted[:32]) or "call"
        while given in self._in_request:
            suffix = self._last_suffix[stem] = self._last_suffix.get(stem, 1) + 1
            given = f"{stem}_{suffix}"
        return given


def needs_its_maker(message: Message) -> bool:
    """Whether the message renders differently for the model that wrote it."""
    return any(
        not (block.signature or block.encrypted)
        if isinstance(block, Reasoning)
        else isinstance(block, ToolCall)
        and (noted(block, "id") or not _PORTABLE.fullmatch(block.id))
        for block in message.content
    )


def with_plain_reasoning(
    messages: Sequence[Message], is_own: Callable[[Message, Reasoning], bool]
) -> list[Message]:
    """Note as `plain` the reasoning with no proof that led to a call: its model needs it back."""
    marked, calls = list(messages), False
    for index in range(len(messages) - 1, -1, -1):
        message = messages[index]
        calls = message.role == "assistant" and (calls or bool(message.tool_calls))
        if calls and any(isinstance(block, Reasoning) for block in message.content):
            content = (
                replace(b, shape={"plain": True})
                if isinstance(b, Reasoning) and is_own(message, b)
                else b
                for b in message.content
            )
            marked[index] = replace(message, content=tuple(content))
    return marked


def portable_name(name: str) -> str:
    """A tool's or a speaker's name, in the characters that every provider allows."""
    return _UNPORTABLE_CHARACTER.sub("_", name[:64]) or "unnamed"


def unanswered(call: ToolCall) -> str:
    return f"[Tool call: {call.name}({call.arguments}). {NO_RESULT}]"


def stray(result: ToolResult, tool: str | None) -> str:
    what = "error" if result.is_error else "result"
    call = f"tool call {result.call_id}" + (f" ({tool})" if tool else "")
    if result.outcome == "late":
        return f"[Correction: the outcome of {call} was reported as unknown. Its {what} came late:]"
    return f"[The {what} of {call}, which is not shown in this conversation:]"


def media_of(call: ToolCall) -> str:
    return f"[From the result of tool call {call.id}:]"


def omitted(media: Media) -> str:
    name = media.filename or media.media_type
    if not name and media.url and not media.url.startswith("data:"):
        name = media.url
    return f"[{media.kind.capitalize()} omitted" + (f": {name[:200]}]" if name else "]")


def portable(message: Message) -> Message:
    """The message without its provider's fields, reasoning, opaque blocks or blank text.

    Its `origin` is None, which is how a writer tells it from a message of its own.
    """
    content: list[Block] = []
    for block in message.content:
        if isinstance(block, ToolCall):
            content.append(ToolCall(block.id, portable_name(block.name), block.arguments))
        elif isinstance(block, ToolResult):
            parts = tuple(_readable(block.content))
            content.append(ToolResult(block.call_id, parts, block.is_error, block.outcome))
        else:
            content += _readable([block])
    return Message(message.role, tuple(content), message.name)


def _readable(blocks: Iterable[Block]) -> Iterator[Text | Media]:
    for block in blocks:
        if isinstance(block, Text | Opaque) and not is_blank(block.text):
            yield Text(block.text)
        elif isinstance(block, Media):
            yield inlined(replace(block, extra=None, shape=None))


def as_text(block: Block) -> str:
    """What to say where only text may go."""
    if isinstance(block, Media):
        return omitted(block)
    return block.text if isinstance(block, Text | Opaque) else ""


def headed(heading: str, blocks: Sequence[_B], separator: str = "\n") -> tuple[_B | Text, ...]:
    if blocks and isinstance(first := blocks[0], Text):
        return (Text(heading + separator + first.text, extra=first.extra), *blocks[1:])
    return (Text(heading), *blocks)


def stray_as_user_text(message: Message, result: ToolResult) -> Message:
    heading = stray(result, message.name)
    return Message(
        "user", headed(heading, list(_readable(result.content))), shape={"joins": "both"}
    )


def content_showing_errors(result: ToolResult) -> tuple[Text | Media | Opaque, ...]:
    """A result's content, for a provider that has no field to say that the tool failed."""
    if not result.is_error or (result.outcome and result.content):
        return result.content
    if not result.content:
        return (Text(SILENT_ERROR),)
    if as_text(result.content[0])[:5].lower() == "error":
        return result.content
    return headed(ERROR, result.content, " ")


class Answer(NamedTuple):
    """A result and its message, with the call under the id that is sent."""

    call: ToolCall
    result: ToolResult
    message: Message


class Round(NamedTuple):
    """A response that makes calls, and exactly one answer to each, in the order recorded."""

    response: list[Message]
    answers: list[Answer]


def arrange(
    format: str,
    messages: Sequence[Message],
    ids: CallIds,
    sends_reasoning: Callable[[Block], bool],
    dialect: Dialect,
) -> Iterator[Message | Round]:
    """Yield rounds, and between them messages that make no call.

    A message from another provider comes out `portable`. Context and summaries come out as user
    messages, with a note that each `joins` the next. A `tool` message on its own is a stray.
    """
    leading = "no_system" not in dialect.strict
    for step in _steps(format, messages, ids, sends_reasoning, dialect):
        is_system = isinstance(step, Message) and step.role == "system"
        leading = leading and is_system
        if isinstance(step, Round):
            yield from _as_words(step) if "no_tool_role" in dialect.strict else [step]
        elif is_system and not leading and "one_system" in dialect.strict:
            if words := list(_readable(step.content)):
                yield Message("user", headed(SYSTEM, words), shape={"joins": "both"})
        else:
            yield step


def _as_words(step: Round) -> Iterator[Message]:
    for message in step.response:
        content = (
            Text(f"[Tool call: {b.name}({b.arguments})]") if isinstance(b, ToolCall) else b
            for b in portable(message).content
        )
        yield Message("assistant", tuple(content))
    for call, result, _ in step.answers:
        said = list(_readable(content_showing_errors(result)))
        yield Message("user", headed(f"[The result of {call.name}:]", said))


def _steps(
    format: str,
    messages: Sequence[Message],
    ids: CallIds,
    sends_reasoning: Callable[[Block], bool],
    dialect: Dialect,
) -> Iterator[Message | Round]:
    pairing = pair(messages)
    own = [message if message.origin == format else portable(message) for message in messages]
    exchanges = {members[0]: members for members in pairing.exchanges}
    in_exchange = {index for members in pairing.exchanges for index in members}
    # A host may store a response item by item, so its reasoning can lie in an earlier message.
    reasoned = False
    compacted_at = 0
    for index, message in enumerate(own):
        reasoned = message.role == "assistant" and (
            reasoned or any(map(sends_reasoning, message.content))
        )
        if members := exchanges.get(index):
            response = [member for member in members if own[member].role == "assistant"]
            sealed = reasoned or any(
                sends_reasoning(block) for member in response for block in own[member].content
            )
            yield from _exchange(own, response, pairing.results, ids, dialect, sealed=sealed)
        elif index not in in_exchange:
            version = messages[index].version
            compacted_at = version if message.role == "summary" else compacted_at
            # A compaction may have kept a user's message and taken out the reply to it.
            was_kept = message.role == "user" and version < compacted_at
            is_added = message.role == "summary" or (
                message.role == "context" and not message.origin
            )
            if was_kept or is_added:
                message = replace(message, shape=(message.shape or {}) | {"joins": "next"})
            yield _on_its_channel(message)


def _exchange(
    messages: list[Message],
    response: list[int],
    results: dict[CallRef, int],
    ids: CallIds,
    dialect: Dialect,
    *,
    sealed: bool,
) -> Sequence[Message | Round]:
    """A `sealed` response is covered by its reasoning's proof, so none of its calls may go."""
    ids.begin_exchange()
    sent: list[Message] = []
    recorded: dict[int, ToolCall] = {}
    unrecorded: list[ToolCall] = []
    for index in response:
        message = messages[index]
        content = list(message.content)
        calls = [(at, block) for at, block in enumerate(content) if isinstance(block, ToolCall)]
        for nth, (at, call) in enumerate(calls):
            answered_at = results.get((index, nth))
            if answered_at is None and not sealed:
                content[at] = Text(unanswered(call))
                continue
            content[at] = call = _as_sent(call, message, ids, dialect)
            if answered_at is None:
                unrecorded.append(call)
            else:
                recorded[answered_at] = call
        sent.append(replace(message, content=tuple(content)))

    answered = [(recorded[index], messages[index]) for index in sorted(recorded)]
    answered += [(call, _no_result(call)) for call in unrecorded]
    answers = [Answer(call, reply.result, reply) for call, reply in answered if reply.result]
    return [Round(sent, answers)] if answers else sent


def _as_sent(call: ToolCall, message: Message, ids: CallIds, dialect: Dialect) -> ToolCall:
    name = portable_name(call.name) if is_blank(call.name) else call.name
    native = message.origin is not None
    whole = whole if isinstance(whole := noted(call, "id"), str) else call.id
    own = native and not dialect.is_first and dialect.made(message)
    if own is None:
        # With no model named, an id stays whole if it holds a signature or one refers to it.
        own = whole != call.id or "__thought__" in whole or repr(whole) in repr(message.extra)
    return replace(call, id=ids.claim(whole if own else call.id, native=native, own=own), name=name)


def _no_result(call: ToolCall) -> Message:
    return Message("tool", (ToolResult(call.id, (Text(NO_RESULT),), True, "unknown"),))


def _on_its_channel(message: Message) -> Message:
    if message.role == "summary" and noted(message, "sealed"):
        # Its own provider reads the encrypted form, and the text beside it is for the others.
        return replace(message, role="user")
    if message.role == "summary" and not all(is_blank(as_text(b)) for b in message.content):
        return replace(message, role="user", content=headed(SUMMARY, message.content))
    if message.role in ("summary", "context"):
        return replace(message, role="user")
    return message
