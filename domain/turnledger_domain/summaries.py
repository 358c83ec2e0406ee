"""What a summarizer is given, and the plain one that needs no model."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

import msgspec

from turnledger_domain.messages import Message

_CHARACTERS_PER_TOKEN = 4
_SHORTEST_LINE = 80


class SummaryRequest(msgspec.Struct, frozen=True):
    """The `messages` that will leave the context, and a `budget` in tokens for what replaces them.

    The new summary replaces `previous_summary` too, so carry forward what still matters in it.
    """

    session_id: str
    messages: tuple[Message, ...]
    previous_summary: str | None
    budget: int

    @property
    def text(self) -> str:
        """The previous summary and the messages as one plain transcript, ready for a prompt."""
        lines = [f"summary: {self.previous_summary}"] if self.previous_summary else []
        for message in self.messages:
            if message.text:
                lines.append(f"{message.role}: {message.text}")
            lines += [f"call: {call.name}({call.arguments})" for call in message.tool_calls]
        return "\n\n".join(lines)


Summarizer: TypeAlias = Callable[[SummaryRequest], str]


def plain_summary(request: SummaryRequest) -> str:
    """Quote the user's own words, then say what was run and what was last answered."""
    room = request.budget * _CHARACTERS_PER_TOKEN
    messages = request.messages
    tools = Counter(call.name for message in messages for call in message.tool_calls)
    replies = [m.text for m in messages if m.role == "assistant" and m.text.strip()]

    ending = []
    if tools:
        counted = ", ".join(f"{name} x{count}" for name, count in tools.items())
        ending.append(_clip(f"Tools called: {counted}", room // 10))
    if replies:
        ending.append(_clip(f"Last reply: {_one_line(replies[-1])}", room // 10))
    opening = []
    if request.previous_summary:
        opening.append(_clip(request.previous_summary, room // 2))
    left = room - sum(len(line) + 1 for line in opening + ending)
    said = [f"The user said: {_one_line(m.text)}" for m in messages if m.role == "user" and m.text]
    lines = [*opening, *_fit(said, left), *ending]
    return "\n".join(lines)[:room] or f"{len(messages)} earlier messages held no text."


def _fit(lines: Sequence[str], room: int) -> list[str]:
    """Drop lines from the middle if there are too many, then shorten the longest."""
    most = max(room // _SHORTEST_LINE, 3)
    if len(lines) > most and sum(len(line) + 1 for line in lines) > room:
        half = (most - 1) // 2
        lines = [*lines[:half], f"({len(lines) - 2 * half} more left out)", *lines[-half:]]
    width = room
    for count, length in enumerate(sorted(map(len, lines))):
        width = room // (len(lines) - count) - 1
        if length > width:
            break
        room -= length + 1
    return [_clip(line, width) for line in lines]


def _clip(text: str, width: int) -> str:
    """Keep both ends: the goal tends to come first, and the latest state last."""
    if len(text) <= width:
        return text
    head = max(width * 2 // 3, 1)
    tail = max(width - head - 3, 0)
    return f"{text[:head]} … {text[len(text) - tail :]}"


def _one_line(text: str) -> str:
    return " ".join(text.split())
