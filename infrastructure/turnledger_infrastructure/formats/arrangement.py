"""Puts any list of messages in the order that all providers demand: each call, then its result.

Models read these, and prompt caches and replayed requests depend on them: a change of wording is
a change of rendering.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Media, Opaque, Text, ToolCall, ToolResult
from turnledger_domain.exchange import CallRef, pair
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats.fields import is_blank, noted
from turnledger_infrastructure.formats.media import inlined

_B = TypeVar("_B", bound=Block)

_PORTABLE = re.compile(r"[A-Za-z0-9_-]{1,40}")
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

    def __init__(self, accepted: re.Pattern[str], *, reusable: bool) -> None:
        self._accepted = accepted
        self._reusable = reusable
        self._in_request: set[str] = set()
        self._in_exchange: set[str] = set()
        self._last_suffix: dict[str, int] = {}

    def begin_exchange(self) -> None:
        self._in_exchange = set()

    def claim(self, wanted: str, *, native: bool) -> str:
        accepted = self._accepted if native else _PORTABLE
        taken = self._in_exchange if native and self._reusable else self._in_request
        fits = accepted.fullmatch(wanted) and wanted.strip() and wanted not in taken
        given = wanted if fits else self._unused(wanted)
        self._in_request.add(given)
        self._in_exchange.add(given)
        return given

    def _unused(self, wanted: str) -> str:
        given = stem = _UNPORTABLE_CHARACTER.sub("_", wanted[:32]) or "call"
        while given in self._in_request:
            suffix = self._last_suffix[stem] = self._last_suffix.get(stem, 1) + 1
            given = f"{stem}_{suffix}"
        return given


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
    return Message("user", headed(heading, list(_readable(result.content))))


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
) -> Iterator[Message | Round]:
    """Yield rounds, and between them messages that make no call.

    A message from another provider comes out `portable`. Context and summaries come out as user
    messages. A `tool` message on its own is a stray.
    """
    pairing = pair(messages)
    own = [message if message.origin == format else portable(message) for message in messages]
    exchanges = {members[0]: members for members in pairing.exchanges}
    in_exchange = {index for members in pairing.exchanges for index in members}
    # A host may store a response item by item, so its reasoning can lie in an earlier message.
    reasoned = False
    for index, message in enumerate(own):
        reasoned = message.role == "assistant" and (
            reasoned or any(map(sends_reasoning, message.content))
        )
        if members := exchanges.get(index):
            response = [member for member in members if own[member].role == "assistant"]
            sealed = reasoned or any(
                sends_reasoning(block) for member in response for block in own[member].content
            )
            yield from _exchange(own, response, pairing.results, ids, sealed=sealed)
        elif index not in in_exchange:
            yield _on_its_channel(message)


def _exchange(
    messages: list[Message],
    response: list[int],
    results: dict[CallRef, int],
    ids: CallIds,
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
            content[at] = call = _as_sent(call, ids, native=message.origin is not None)
            if answered_at is None:
                unrecorded.append(call)
            else:
                recorded[answered_at] = call
        sent.append(replace(message, content=tuple(content)))

    answered = [(recorded[index], messages[index]) for index in sorted(recorded)]
    answered += [(call, _no_result(call)) for call in unrecorded]
    answers = [Answer(call, reply.result, reply) for call, reply in answered if reply.result]
    return [Round(sent, answers)] if answers else sent


def _as_sent(call: ToolCall, ids: CallIds, *, native: bool) -> ToolCall:
    name = portable_name(call.name) if is_blank(call.name) else call.name
    return replace(call, id=ids.claim(call.id, native=native), name=name)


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
