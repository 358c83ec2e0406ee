"""Chooses the session that a recording goes into: the agent's own id, unless that is taken."""

from collections.abc import Iterator
from typing import NamedTuple

from turnledger.agent_import.events import FileRead
from turnledger.idempotency import fingerprint
from turnledger.scope import Scope
from turnledger_domain.streams import StreamId
from turnledger_domain.values import MAX_ID_LENGTH, clean_text
from turnledger_infrastructure.record.ownership import owner_of


class Importer(NamedTuple):
    """Who imports, and from which agent. With no `user`, any user's session may be added to.

    With one, a session that was imported with none is claimed.
    """

    scope: Scope
    user: str | None
    format: str

    def streams(self, id: str, first_key: str = "") -> Iterator[StreamId]:
        """Where a recording may be, in order of preference.

        The second is for an id that something else has, and the third for two files with one id.
        """
        id = clean_text(id)
        if 0 < len(id) <= MAX_ID_LENGTH:
            yield self.scope.stream(id)
        for apart in dict.fromkeys(["", first_key]):
            digest = fingerprint([id, self.user, self.format, apart]).hex()[:8]
            yield self.scope.stream(f"{id[:200]}-{digest}")

    def last_read(self, stream: StreamId) -> FileRead | None:
        """How the last import into this stream ended, if it is one that this importer adds to."""
        parts = self.scope.parts
        if not (self.owns(stream) or self._may_claim(stream)):
            return None
        head = parts.reader.head(stream)
        for _, event in parts.reader.backward(stream, head, page=1) if head else ():
            if event.stream == stream and isinstance(event.data, FileRead):
                return event.data if event.data.format == self.format else None
        return None

    def owns(self, stream: StreamId) -> bool:
        return self.user is None or owner_of(self.scope.parts.store, stream)[0] == self.user

    def _may_claim(self, stream: StreamId) -> bool:
        return self.scope.user is None and owner_of(self.scope.parts.store, stream) == (None, True)

    def parent_id(self, id: str) -> str:
        """The id that a session has here, or will have once it is imported."""
        streams = list(self.streams(id))
        started = [stream for stream in streams if self.scope.last_version(stream)]
        own = (stream for stream in started if self.last_read(stream))
        free = (stream for stream in streams if stream not in started)
        return (next(own, None) or next(free, streams[0])).id
