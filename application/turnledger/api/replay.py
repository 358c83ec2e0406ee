"""A session as it stood at one version."""

from abc import ABC, abstractmethod
from datetime import datetime
from typing import Any, Literal, TypeVar

from turnledger.core.aggregates import following
from turnledger.core.commit import Stream
from turnledger.core.sessions import history
from turnledger.features.memory.carry import recollect
from turnledger_domain.calls import OpenCall
from turnledger_domain.errors import InvalidArgument, SessionHeld
from turnledger_domain.folds import Fold
from turnledger_domain.memory.note import Note, note_of
from turnledger_domain.memory.snapshots import Snapshot, Snapshots
from turnledger_domain.messages import Message
from turnledger_domain.session import turns
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import message_of
from turnledger_domain.session.live_context import stale_now, window
from turnledger_domain.streams import require_version
from turnledger_domain.values import checked_count, checked_text
from turnledger_infrastructure import formats

F = TypeVar("F", bound=Fold)


class SessionFacts(ABC):
    """The properties of a session, which sync and async handles share."""

    _stream: Stream[Session]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r} at version {self.version}>"

    @property
    @abstractmethod
    def _state(self) -> Session: ...

    @property
    def id(self) -> str:
        return self._stream.id.id

    @property
    def version(self) -> int:
        return self._stream.version

    @property
    def time(self) -> datetime:
        """When this version was recorded."""
        assert self._stream.time is not None
        return self._stream.time

    @property
    def user(self) -> str | None:
        return self._state.user

    @property
    def title(self) -> str | None:
        """The title that was given. The catalog falls back on the first request."""
        return self._state.title

    @property
    def labels(self) -> dict[str, str]:
        return dict(self._state.labels)

    @property
    def parent(self) -> str | None:
        """The session that this one was forked from, at version `forked_at`."""
        return (parent := self._stream.state.parent) and parent[0]

    @property
    def forked_at(self) -> int | None:
        return (parent := self._stream.state.parent) and parent[1]

    @property
    def status(self) -> Literal["active", "running", "interrupted", "waiting", "held", "archived"]:
        state, stream = self._state, self._stream
        if state.is_running((lambda: self.time) if stream.is_past else stream.scope.now):
            return "running"
        return "archived" if state.is_archived else state.exchange.status

    @property
    def interrupted(self) -> bool:
        """Whether the last turn lacks its reply."""
        return self._state.exchange.unreplied

    @property
    def open_calls(self) -> list[OpenCall]:
        return self._state.open_calls

    @property
    def unknown_calls(self) -> list[OpenCall]:
        """Calls that may have run and hold nothing up. `resolve` still takes their real result."""
        state = self._state
        return state.describe_all(state.unknown)

    @property
    def pinned(self) -> list[int]:
        """The versions of the messages that compaction must keep."""
        return sorted(self._state.pinned)

    @property
    def injected(self) -> list[str]:
        """The context that is being held for the next user message."""
        state = self._state
        return [state.known[version].text for version in state.injected]


class Replay(SessionFacts):
    """Read-only. A `SessionHandle` is one of these at the latest version, with commands."""

    def __init__(self, stream: Stream[Session]) -> None:
        self._stream = stream

    @property
    def _state(self) -> Session:
        """Every read first asks the store whether what it holds has been erased."""
        self._stream.heed_erasures()
        return self._stream.state

    def context(self, *, last: int | None = None) -> list[Message]:
        """The live messages: what the model would be sent now.

        `last` takes only that many, or a few more so as not to split a tool exchange. Standing
        system messages stay, and those from before the window do not count.
        """
        self._restore()
        messages = list(self._stream.state.live.values())
        if last is None:
            return messages
        return window(messages, checked_count(last, "last"))

    def history(self) -> list[Message]:
        """Every message ever, summaries included, in the order recorded. It reads the whole log."""
        return history(self._stream)

    def message(self, version: int) -> Message:
        """One message of the history, whole, even if it has been clipped or compacted since."""
        stream = self._stream
        require_version(stream.id, checked_count(version, "version", least=1), stream.version)
        stream.heed_erasures()
        event = stream.scope.log.reader.at(stream.id, version)
        if message := message_of(event):
            return message
        raise InvalidArgument(
            f"Version {version} of session {self.id} is not a message: its type is {event.type}. "
            "Take the version from a message, a clip or a search hit."
        )

    def render(
        self, format: str, *, last: int | None = None, model: str | None = None
    ) -> dict[str, Any]:
        """The live context as `anthropic`, `openai-chat` or `openai-responses` request arguments.

        No provider accepts a call with no result, and none is invented: this raises `SessionHeld`.
        Name the `model` if another made some of the replies, so that it gets only what it can take.
        """
        messages, state = self.context(last=last), self._stream.state
        if format in formats.FORMATS and state.exchange.open:
            raise self._held()
        # A window drops the prefix that all the reasoning in it was bound to.
        stale = stale_now(state) if len(messages) == len(state.live) else state.live
        dialect = formats.Dialect(model=None if model is None else checked_text(model, "model"))
        return formats.render(format, messages, stale=stale, pinned=state.pinned, dialect=dialect)

    def state(self, fold: type[F]) -> F:
        """A team's own state, folded from this session's events up to this version."""
        return following(self._stream, fold).state()

    def note(self) -> Note:
        """Where the checkpoints so far leave things, those from before a handoff included."""
        return note_of(recollect(self._stream).checkpoints)

    def snapshots(self) -> list[Snapshot]:
        """What each run of the bridge found, oldest first. It reads the whole log."""
        return list(self.state(Snapshots).taken)

    def _restore(self) -> None:
        """The past stays as erasure left it."""
        self._stream.heed_erasures()

    def _held(self) -> SessionHeld:
        error = turns.held(self.id, self.open_calls)
        error.session = self
        self._stream.refused(error)
        return error
