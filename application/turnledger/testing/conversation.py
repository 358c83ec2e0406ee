"""A request's conversation as messages, whichever provider or framework it was written for."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from turnledger.api.ledger import Ledger
from turnledger.features.model_calls.replay import Sent
from turnledger.features.model_calls.requests import canonical
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.messages import Message
from turnledger_domain.originals import original_of
from turnledger_infrastructure import formats
from turnledger_infrastructure.formats import openai_agents

Read: TypeAlias = Callable[[Any], Message]
"""Turns one item of a framework's conversation into a message."""

_CONVERSATION = ("messages", "input", "system", "instructions")


def parameters_of(request: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in request.items() if name not in _CONVERSATION}


def messages_of(format: str, request: Mapping[str, Any], read: Read | None = None) -> list[Message]:
    """Its instructions come first, as a system message."""
    if read is None:
        return formats.read(format, {n: request[n] for n in _CONVERSATION if n in request})
    lead = [Message.system(text)] if (text := request.get("instructions")) else []
    return lead + [read(item) for item in request.get("input", request.get("messages", ()))]


def recorded_messages(ledger: Ledger, id: str, sent: Sent, read: Read | None) -> list[Message]:
    """With no `read`, a framework's items are known by the stored messages made from them."""
    format = sent.attempt.format
    if format in formats.FORMATS:
        return messages_of(format, sent.arguments)
    stored = {} if read else {canonical(original_of(m)): m for m in sent.state.live.values()}

    def message(item: Any) -> Message:
        match item:
            case {"version": int(version)} if len(item) == 1:
                return ledger.replay(id, version=sent.state.version).message(version)
        return read(item) if read else stored.get(canonical(item)) or _unstored(format, item)

    return messages_of(format, sent.arguments, message)


def _unstored(format: str, item: Any) -> Message:
    """What a host adds to one call is most often plain instructions."""
    match item:
        case _ if format == openai_agents.FORMAT:
            return openai_agents.to_message(item)
        case ["system", {"content": str(text)}] | {
            "part_kind": "system-prompt",
            "content": str(text),
        }:
            return Message.system(text)
        case ["human", {"content": str(text)}] | {"part_kind": "user-prompt", "content": str(text)}:
            return Message.user(text)
    raise InvalidArgument(
        f"This call sent a message that only {format} can read. Replay it with that framework's "
        "RecordedModel, or read it with ledger.request()."
    )
