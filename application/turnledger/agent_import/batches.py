"""Commits an import a batch at a time, so that memory does not grow with the file."""

from collections.abc import Iterable

from msgspec.structs import replace

from turnledger.agent_import.events import FileRead
from turnledger.stream import Stream
from turnledger_domain.events import Event
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.draft import Draft
from turnledger_domain.session.events import Appended, Compacted, message_of
from turnledger_domain.session.state import SessionState


class Overtaken(Exception):
    """Another writer has committed. What was planned may be stored by now, so plan again."""


class Batches:
    """`versions` has each line's message, whether it is committed or only drafted."""

    def __init__(self, stream: Stream[Session], versions: dict[str, int], mark: FileRead) -> None:
        self._stream, self._mark = stream, mark
        self.versions = versions
        self.imported = set(versions.values())
        self._begin()

    @property
    def state(self) -> SessionState:
        return self._draft.state()

    @property
    def next_version(self) -> int:
        return self._draft.next_version

    @property
    def is_empty(self) -> bool:
        return not self._draft.events and not self._stored

    def add(self, event: Event, keys: Iterable[str] = ()) -> int:
        version = self.next_version
        self._draft.events.append(event)
        self.note(keys, version)
        return version

    def note(self, keys: Iterable[str], version: int) -> None:
        for key in keys:
            self.versions[key] = self._stored[key] = version
            self.imported.add(version)

    def recorded(self, version: int) -> Message | None:
        """A message of the history, unless it has been erased."""
        stream = self._stream
        if version <= stream.version:
            event = stream.scope.parts.reader.at(stream.id, version)
            return None if event.erased else message_of(event)
        drafted = self._draft.events[version - stream.version - 1]
        assert isinstance(drafted, Appended | Compacted)
        return drafted.message if isinstance(drafted, Appended) else drafted.summary

    def commit(self, **details: object) -> None:
        events = [*self._draft.events, replace(self._mark, stored=self._stored, **details)]
        planned = self._stream.state, self._stream.version

        def decide(session: Session) -> list[Event]:
            if (session, session.version) != planned:
                raise Overtaken
            return events

        self._stream.commit(decide)
        self._mark = FileRead(self._mark.format)
        self._begin()

    def _begin(self) -> None:
        self._draft = Draft(self._stream.state)
        self._stored: dict[str, int] = {}
