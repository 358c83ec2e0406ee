"""Cuts a history that is too large for the summarizer into pieces that it can read."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from turnledger_domain.blocks import Text, ToolCall
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.messages import Message
from turnledger_domain.summaries.request import SummaryRequest, in_words, transcript
from turnledger_domain.tokens import (
    TokenCounter,
    estimate_tokens,
    fair_shares,
    longest_fit,
    shorten,
)

_SHORTEST_EXCERPT = 50  # tokens; a call or a result cut below this tells the summarizer nothing


def pieces(
    request: SummaryRequest, room: int, count: TokenCounter = estimate_tokens
) -> list[tuple[Message, ...]]:
    """Consecutive runs of the messages, each with a transcript of at most `room` tokens.

    Cuts fall between turns, or failing that between tool exchanges. What people and the model
    said is split and never lost; tool results and arguments are shortened. Raises
    `InvalidArgument` if `room` cannot hold even a speaker's label and one character.
    """
    if count(transcript(request.messages)) <= room:
        return [request.messages]
    target = room
    while target > 0:
        found = _Cutter(target, count).cut(request.messages)
        # A counter need not give a whole text the sum of what it gives the parts.
        largest = max(count(transcript(piece)) for piece in found)
        if largest <= room:
            return found
        target = min(target * room // largest, target * 9 // 10)
    raise _no_room(room)


class _Cutter:
    def __init__(self, room: int, count: TokenCounter) -> None:
        self.room = room
        self.count = count

    def cut(self, messages: Sequence[Message]) -> list[tuple[Message, ...]]:
        found: list[list[Message]] = [[]]
        used = 0
        for run in self.runs(messages):
            cost = self.cost(*run)
            if found[-1] and used + cost > self.room:
                found.append([])
                used = 0
            found[-1] += run
            used += cost
        return [tuple(piece) for piece in found]

    def cost(self, *messages: Message) -> int:
        """With the separator, and one more for a counter that rounds down."""
        text = transcript(messages)
        return self.count(f"\n\n{text}") + 1 if text else 0

    def runs(self, messages: Sequence[Message]) -> Iterator[list[Message]]:
        """The largest runs that fit, each of which stays in one piece."""
        for turn in _turns(messages):
            if self.cost(*turn) <= self.room:
                yield turn
                continue
            for exchange in _exchanges(turn):
                if self.cost(*exchange) <= self.room:
                    yield exchange
                else:
                    yield from self.broken_up(exchange)

    def broken_up(self, exchange: list[Message]) -> Iterator[list[Message]]:
        said = [m for m in exchange if not m.result and in_words(m)]
        calls = [replace(m, content=(call,)) for m in exchange for call in m.tool_calls]
        results = [m for m in exchange if m.result]
        for message in said:
            yield from ([part] for part in self.split(message))
        if len(calls + results) * _SHORTEST_EXCERPT <= self.room:
            groups = [calls + results]
        else:
            groups = _call_by_call(calls, results)
        for group in groups:
            shares = fair_shares([self.cost(message) for message in group], self.room)
            short = list(map(self.shortened, group, shares))
            if self.cost(*short) <= self.room:
                yield short
            else:
                yield from ([self.shortened(message, self.room)] for message in group)

    def split(self, message: Message) -> Iterator[Message]:
        text, start = in_words(message), 0
        while start < len(text):
            part = self.next_part(message, text, start)
            yield _saying(message, part)
            start += len(part)

    def next_part(self, message: Message, text: str, start: int) -> str:
        def cost(length: int) -> int:
            return self.cost(_saying(message, text[start : start + length]))

        length = longest_fit(cost, self.room, len(text) - start)
        if not length:
            raise _no_room(self.room)
        if start + length < len(text):
            space = text.rfind(" ", start + length * 9 // 10, start + length)
            length = space + 1 - start if space >= 0 else length
        return text[start : start + length]

    def shortened(self, message: Message, tokens: int) -> Message:
        """`message` is one result or one call."""
        if self.cost(message) <= tokens:
            return message
        if result := message.result:
            text = in_words(message)

            def holding(text: str) -> Message:
                return replace(message, content=(replace(result, content=(Text(text),)),))
        else:
            call = message.tool_calls[0]
            text, name = call.arguments, shorten(call.name, self.room // 3, self.count)

            def holding(text: str) -> Message:
                return replace(message, content=(ToolCall(call.id, name, text),))

        return holding(shorten(text, tokens, lambda text: self.cost(holding(text))))


def _turns(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """System and context messages go with the user message that they lead up to."""
    turn: list[Message] = []
    for message in messages:
        opens = message.role in ("system", "context", "user")
        if opens and turn and turn[-1].role not in ("system", "context"):
            yield turn
            turn = []
        turn.append(message)
    yield turn


def _exchanges(turn: list[Message]) -> Iterator[list[Message]]:
    exchange: list[Message] = []
    unanswered: set[str] = set()
    for message in turn:
        if exchange and not unanswered:
            yield exchange
            exchange = []
        exchange.append(message)
        unanswered.update(call.id for call in message.tool_calls)
        if message.result:
            unanswered.discard(message.result.call_id)
    yield exchange


def _call_by_call(calls: list[Message], results: list[Message]) -> list[list[Message]]:
    """For more parallel calls than one piece can hold: each call, followed by its result."""
    groups = [[call] for call in calls]
    waiting: defaultdict[str | None, deque[list[Message]]] = defaultdict(deque)
    for group in groups:
        waiting[group[0].tool_calls[0].id].append(group)
    for message in results:
        if asked := waiting[message.result.call_id if message.result else None]:
            asked.popleft().append(message)
        else:
            groups.append([message])
    return groups


def _saying(message: Message, text: str) -> Message:
    return replace(message, content=(Text(text),))


def _no_room(room: int) -> InvalidArgument:
    return InvalidArgument(
        f"A piece of {room} tokens cannot hold any of the history. "
        "Give the summarizer a larger window, or the summary a smaller budget."
    )
