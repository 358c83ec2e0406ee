"""Sorts the messages given to a rewrite into those that are kept and those that are new."""

from collections.abc import Iterable

from turnledger.stream import Stream
from turnledger_domain.events import Source
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.editing import Edited
from turnledger_domain.values import checked_list


def wanted(stream: Stream[Session], messages: Iterable[Message]) -> list[int | Edited]:
    return [_sort(stream, message) for message in checked_list(messages)]


def _sort(stream: Stream[Session], message: Message) -> int | Edited:
    if isinstance(message, Message) and stream.state.live.get(message.version) == message:
        return message.version
    admitted = admit(message)
    if not (message.version and message.session_id):
        return Edited(admitted)
    origin = stream.scope.stream(message.session_id)
    return Edited(
        admitted, Source.of(message.version, stream=None if origin == stream.id else origin)
    )
