"""Who is asking: the tenant, perhaps one user, and the actor that events will name."""

from dataclasses import dataclass
from datetime import datetime

from turnledger.wiring import Parts
from turnledger_domain.errors import SessionNotFound, SessionQuarantined
from turnledger_domain.ports import Problem
from turnledger_domain.session.events import Created, Forked
from turnledger_domain.streams import SESSION, StreamId
from turnledger_domain.values import checked_id, checked_time
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.stores.base import LAST, Head


@dataclass(frozen=True)
class Scope:
    parts: Parts
    tenant: str
    user: str | None = None
    actor: str | None = None

    def now(self) -> datetime:
        return checked_time(self.parts.clock(), "What the clock returns")

    def stream(self, session_id: str) -> StreamId:
        return StreamId(self.tenant, SESSION, checked_id(session_id, "session id"))

    def find(self, session_id: str) -> tuple[StreamId, Head]:
        stream = self.stream(session_id)
        head = self.parts.reader.head(stream)
        if head is None or not self.sees(stream):
            raise self.not_found(stream)
        return stream, head

    def exists(self, session_id: str) -> bool:
        try:
            self.find(session_id)
        except SessionNotFound:
            return False
        except SessionQuarantined:
            return self.user is None
        return True

    def not_found(self, stream: StreamId) -> SessionNotFound:
        return SessionNotFound(
            f"Tenant {self.tenant} has no session {stream.id}. "
            "Check the id with `turnledger list`, or create it."
        )

    def sees(self, stream: StreamId) -> bool:
        """A user sees only their own sessions, and a team's aggregates belong to no user."""
        if stream.tenant != self.tenant or self.user is None:
            return stream.tenant == self.tenant
        if stream.kind != SESSION:
            return False
        reader = self.parts.reader
        opening = reader.at(stream, reader.lineage(stream, LAST)[0].first).data
        return isinstance(opening, Created | Forked) and opening.user == self.user

    def sees_if_readable(self, stream: StreamId) -> bool:
        try:
            return self.sees(stream)
        except SessionQuarantined:
            return False

    def user_filter(self, user: str | None) -> tuple[str | None, bool]:
        """The user to filter by, and whether anything can match."""
        if user is None:
            return self.user, True
        user = checked_id(user, "user")
        return user, self.user in (None, user)

    def lineage(self, stream: StreamId, last: int) -> list[tuple[str, int]]:
        segments = self.parts.reader.lineage(stream, last)
        return [(segment.stream.name, segment.last) for segment in reversed(segments)]

    def report(self, stream: StreamId, error: SessionQuarantined) -> None:
        """Let the views show damage that lies behind their positions."""
        log.warning("quarantined", tenant=self.tenant, session=stream.id, version=error.version)
        self.parts.runner.mark_damaged([Problem(stream, error.version, error.reason)])
