"""Pairs results with calls. The aggregate, the catalog and the renderers all use this one rule.

An exchange is an assistant response that makes calls, with its results. Ids are paired within
it, because real runs reuse them across turns.
"""

from collections.abc import Sequence
from typing import Literal, Self, TypeAlias

import msgspec

from turnledger_domain.blocks import ToolCall
from turnledger_domain.messages import Message

CallRef: TypeAlias = tuple[int, int]
"""The version of the message that made a call, and the call's index among that message's calls."""


class Slot(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A call that awaits its result. If `reused`, its id now means a later call."""

    id: str
    ref: CallRef
    waiting: bool = False
    reused: bool = False


class Exchange(msgspec.Struct, omit_defaults=True):
    """Where the conversation stands after its last message."""

    open: list[Slot] = []
    answering: bool = False
    unreplied: bool = False

    def copy(self) -> Self:
        return type(self)(list(self.open), self.answering, self.unreplied)

    def slot(self, call_id: str) -> Slot | None:
        for slot in self.open:
            if slot.id == call_id:
                return slot
        return None

    def abandons(self, message: Message) -> bool:
        """Whether this message moves on from open calls, as only a foreign history may."""
        if not self.open:
            return False
        return message.role == "user" or (message.role == "assistant" and self.answering)

    def add(self, message: Message, version: int) -> Slot | None:
        """Take the next message. Return the call that it answers, if any."""
        if (role := message.role) == "tool":
            return self._answer(message)
        if role == "user" or role == "assistant":
            if self.open and self.abandons(message):
                self.open = []
            self.answering, index = False, 0
            for block in message.content:
                if isinstance(block, ToolCall):
                    self.open.append(Slot(block.id, (version, index)))
                    index += 1
            self.unreplied = role == "user" or bool(self.open)
        return None

    def _answer(self, message: Message) -> Slot | None:
        result = message.result
        slot = self.slot(result.call_id) if result and result.outcome != "late" else None
        if slot:
            self.open.remove(slot)
            self.answering = True
        return slot

    def set_waiting(self, ref: CallRef, waiting: bool) -> None:
        self.open = [Slot(s.id, ref, waiting) if s.ref == ref else s for s in self.open]

    @property
    def status(self) -> Literal["active", "interrupted", "waiting", "held"]:
        if self.open:
            return "waiting" if all(slot.waiting for slot in self.open) else "held"
        return "interrupted" if self.unreplied else "active"


class Pairing(msgspec.Struct):
    """How a list of messages pairs up. Here messages go by their index in the list.

    `results` maps each answered call to its result. `unanswered` calls have none, and `strays`
    are results that answer no call in the list, late ones included. Each of `exchanges` lists
    the assistant messages of one response and then their results.
    """

    results: dict[CallRef, int] = {}
    unanswered: list[CallRef] = []
    strays: list[int] = []
    exchanges: list[list[int]] = []


def window_start(messages: Sequence[Message], last: int) -> int:
    """Where the last so many messages begin, moved back to keep an exchange or a context whole."""
    start = max(len(messages) - last, 0)
    for members in pair(messages).exchanges:
        if members[0] < start <= members[-1]:
            start = members[0]
    while 0 < start < len(messages) and messages[start - 1].role == "context":
        if messages[start].role not in ("user", "context"):
            break
        start -= 1
    return start


def pair(messages: Sequence[Message]) -> Pairing:
    pairing = Pairing()
    exchange = Exchange()
    for index, message in enumerate(messages):
        abandoned = exchange.abandons(message)
        if abandoned:
            pairing.unanswered += [slot.ref for slot in exchange.open]
        continued = bool(exchange.open) and not abandoned
        if slot := exchange.add(message, index):
            pairing.results[slot.ref] = index
            pairing.exchanges[-1].append(index)
        elif message.role == "tool":
            pairing.strays.append(index)
        elif message.role == "assistant" and continued:
            pairing.exchanges[-1].append(index)
        elif message.role == "assistant" and exchange.open:
            pairing.exchanges.append([index])
    pairing.unanswered += [slot.ref for slot in exchange.open]
    return pairing
