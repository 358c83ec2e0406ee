"""What search sees of an event."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import msgspec

from turnledger_domain.events import Event, Recorded, Searchable
from turnledger_domain.session.events import Appended
from turnledger_domain.values import clean_text
from turnledger_projections.search.unread import EventTypes

FACT = "fact"


class Passage(NamedTuple):
    text: str
    role: str
    time: datetime
    speaker: str | None = None
    fact: Searchable | None = None


@dataclass(frozen=True)
class Coverage:
    """`known` gives the class that this process has for an event type."""

    known: EventTypes
    tool_output: bool = False

    def has_place(self, event: Recorded) -> bool:
        """Whether it is a message of a covered role. An erased or empty one keeps its place."""
        if not isinstance(event.data, Appended):
            return False
        role = event.data.message.role
        return role in ("user", "assistant") or (role == "tool" and self.tool_output)

    def passage_of(self, event: Recorded) -> Passage | None:
        data = event.data
        if data is None or event.erased:
            return None
        if not isinstance(data, Appended):
            return _fact(data, event.time)
        message = data.message
        if message.erased or not self.has_place(event):
            return None
        calls = [f"{call.name}({_unescaped(call.arguments)})" for call in message.tool_calls]
        text = "\n".join(filter(None, [message.text, *calls]))
        time = message.sent_at or event.time
        return Passage(text, message.role, time, message.name) if text else None


def _fact(data: Event, time: datetime) -> Passage | None:
    if (fact := data.searchable()) is None:
        return None
    if not isinstance(fact, Searchable):
        raise TypeError(f"{type(data).__name__}.searchable() must return a Searchable or None")
    return Passage(clean_text(fact.text), FACT, time, fact=fact)


def _unescaped(arguments: str) -> str:
    if "\\" not in arguments:
        return arguments
    try:
        spelled_out = msgspec.json.encode(msgspec.json.decode(arguments)).decode()
    except (msgspec.DecodeError, RecursionError):
        return arguments
    return re.sub(r"\\(.)", lambda found: " " if found[1] in "nrt" else found[1], spelled_out)
