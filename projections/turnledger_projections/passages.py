"""What search sees of an event."""

import re
from datetime import datetime
from typing import NamedTuple

import msgspec

from turnledger_domain.events import Recorded, Searchable
from turnledger_domain.session.events import Appended
from turnledger_domain.values import clean_text

FACT = "fact"


class Passage(NamedTuple):
    text: str
    role: str
    time: datetime
    speaker: str | None = None
    fact: Searchable | None = None


def passage_of(event: Recorded) -> Passage | None:
    """What a user or an assistant said, the calls made, or a recorded fact."""
    data = event.data
    if data is None or event.erased:
        return None
    if not isinstance(data, Appended):
        if (fact := data.searchable()) is None:
            return None
        if not isinstance(fact, Searchable):
            raise TypeError(f"{type(data).__name__}.searchable() must return a Searchable or None")
        return Passage(clean_text(fact.text), FACT, event.time, fact=fact)
    message = data.message
    if message.role not in ("user", "assistant") or message.erased:
        return None
    calls = [f"{call.name}({_unescaped(call.arguments)})" for call in message.tool_calls]
    text = "\n".join(filter(None, [message.text, *calls]))
    time = message.sent_at or event.time
    return Passage(text, message.role, time, message.name) if text else None


def _unescaped(arguments: str) -> str:
    if "\\" not in arguments:
        return arguments
    try:
        spelled_out = msgspec.json.encode(msgspec.json.decode(arguments)).decode()
    except (msgspec.DecodeError, RecursionError):
        return arguments
    return re.sub(r"\\(.)", lambda found: " " if found[1] in "nrt" else found[1], spelled_out)
