"""Puts any list of messages in the order that all providers demand: each call, then its result."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Text, ToolCall, ToolResult
from turnledger_domain.exchange import CallRef, pair
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats import notices
from turnledger_infrastructure.formats.call_ids import CallIds, portable_name
from turnledger_infrastructure.formats.portable import as_text, headed, portable
from turnledger_infrastructure.formats.spelling import is_blank, noted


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
                content[at] = Text(notices.unanswered(call))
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
    return Message("tool", (ToolResult(call.id, (Text(notices.NO_RESULT),), True, "unknown"),))


def _on_its_channel(message: Message) -> Message:
    if message.role == "summary" and noted(message, "sealed"):
        # Its own provider reads the encrypted form, and the text beside it is for the others.
        return replace(message, role="user")
    if message.role == "summary" and not all(is_blank(as_text(b)) for b in message.content):
        return replace(message, role="user", content=headed(notices.SUMMARY, message.content))
    if message.role in ("summary", "context"):
        return replace(message, role="user")
    return message
