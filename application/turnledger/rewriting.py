"""Sorts the messages given to a rewrite into those that are kept and those that are new."""

from collections.abc import Iterable

from turnledger.stream import Stream
from turnledger_domain.errors import Erased, SessionErased, SessionNotFound
from turnledger_domain.events import Source
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.editing import Edited
from turnledger_domain.session.events import message_of
from turnledger_domain.streams import StreamId


def wanted(stream: Stream[Session], messages: Iterable[Message]) -> list[int | Edited]:
    return [_sort(stream, message) for message in messages]


def _sort(stream: Stream[Session], message: Message) -> int | Edited:
    live = stream.state.live.get(message.version) if isinstance(message, Message) else None
    # A message that was erased after the caller read it stays erased.
    if live and (live == message or (live.erased and live.session_id == message.session_id)):
        return live.version
    admitted = admit(message)
    origin = _recorded_in(stream, message)
    if origin is None:
        return Edited(admitted)
    if stream.scope.parts.reader.at(origin, message.version).erased:
        raise _erased(message)
    return Edited(
        admitted, Source.of(message.version, stream=None if origin == stream.id else origin)
    )


def _recorded_in(stream: Stream[Session], message: Message) -> StreamId | None:
    """None for a new message, and for one that was read from another ledger."""
    version, reader = message.version, stream.scope.parts.reader
    if not (message.session_id and isinstance(version, int) and version > 0):
        return None
    for segment in reader.lineage(stream.id, stream.version):
        if segment.stream.id == message.session_id and segment.first <= version <= segment.last:
            return segment.stream
    try:
        origin, head = stream.scope.find(message.session_id)
    except SessionErased:
        raise _erased(message) from None
    except SessionNotFound:
        return None
    # Once an id has been reused, only an exact match shows which of its sessions is meant.
    exists = version <= head.version
    if origin.generation > 1 and not (exists and message_of(reader.at(origin, version)) == message):
        raise _erased(message)
    return origin if exists else None


def _erased(message: Message) -> Erased:
    return Erased(
        f"Version {message.version} of session {message.session_id} has been erased. "
        "Leave that message out."
    )
