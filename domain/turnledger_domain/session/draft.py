"""For commands whose later events depend on their earlier ones."""

import copy
from datetime import UTC, datetime

from turnledger_domain.events import Event, Recorded
from turnledger_domain.session.state import SessionState
from turnledger_domain.streams import SESSION, StreamId

_NEVER = datetime.min.replace(tzinfo=UTC)


class Draft:
    """Collects events, shows the state that they would lead to, and leaves the real one alone."""

    def __init__(self, base: SessionState) -> None:
        self.events: list[Event] = []
        self._base = base
        self._scratch: SessionState | None = None

    @property
    def next_version(self) -> int:
        return self._base.version + len(self.events) + 1

    def state(self) -> SessionState:
        """The first call costs as much as the live context."""
        if self._scratch is None:
            self._scratch = SessionState()
            for name, value in vars(self._base).items():
                setattr(self._scratch, name, copy.copy(value))
            self._scratch.exchange = self._base.exchange.copy()
        for version in range(self._scratch.version + 1, self.next_version):
            self._scratch.apply(self.recorded(version))
        return self._scratch

    def recorded(self, version: int) -> Recorded:
        """One of the draft's own events, as yet with no time or hash."""
        event = self.events[version - self._base.version - 1]
        stream = StreamId("", SESSION, self._base.id)
        return Recorded(stream, version, event.event_type, _NEVER, b"", event)
