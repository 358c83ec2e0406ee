"""Sorts the messages given to a rewrite into those that are kept and those that are new."""

from collections.abc import Iterable

from turnledger.stream import Stream
from turnledger_domain.errors import Erased, SessionNotFound
from turnledger_domain.events import Source
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.editing import Edited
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
        raise Erased(
            f"Version {message.version} of session {origin.id} has been erased. "
            "Leave that message out."
        )
    return Edited(
        admitted, Source.of(message.version, stream=None if origin == stream.id else origin)
    )


def _recorded_in(stream: Stream[Session], message: Message) -> StreamId | None:
    """None for a new message, and for one that was read from another ledger."""
    if not (message.session_id and isinstance(message.version, int) and message.version > 0):
        return None
    for segment in stream.scope.parts.reader.lineage(stream.id, stream.version):
        if (
            segment.stream.id == message.session_id
            and segment.first <= message.version <= segment.last
        ):
            return segment.stream
    try:
        origin, head = stream.scope.find(message.session_id, even_erased=True)
    except SessionNotFound:
        return None
    return origin if message.version <= head.version else None
