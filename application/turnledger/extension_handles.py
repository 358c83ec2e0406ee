"""Handles on a team's own state: a fold over a session, or an aggregate with its own stream."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeAlias, TypeVar

from turnledger.idempotency import Receipt, fingerprint
from turnledger.scope import Scope
from turnledger.stream import Stream
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Event, Recorded, is_core
from turnledger_domain.folds import Aggregate, Fold
from turnledger_domain.session.aggregate import Session
from turnledger_infrastructure.record.registry import NAMESPACED
from turnledger_infrastructure.stores.base import Head

F = TypeVar("F", bound=Fold)
A = TypeVar("A", bound=Aggregate)

Command: TypeAlias = Callable[[F], Iterable[Event]]
"""Checks the rules against the state and returns events. It may be run more than once."""

_EXECUTED = fingerprint("execute")


class SessionFold(Generic[F]):
    """Follows a session handle. Its first use reads the whole history, later ones what is new."""

    def __init__(self, stream: Stream[Session], fold: type[F]) -> None:
        if not (isinstance(fold, type) and issubclass(fold, Fold)):
            raise InvalidArgument(f"{fold!r} is not a subclass of turnledger.extend.Fold.")
        stream.scope.parts.registry.register(fold.events)
        self._stream, self._state, self._at = stream, fold(), Head(0, b"")
        self._session = stream.state

    def state(self) -> F:
        stream = self._stream
        stream.heed_erasures()
        if self._session is not stream.state:  # An erasure made the handle load again.
            self._session, self._state, self._at = stream.state, type(self._state)(), Head(0, b"")
        if stream.head and stream.head != self._at:
            for event in self._unseen(stream.head):
                self._state._offer(event)
                self._at = Head(event.version, event.hash)
            self._at = stream.head
        return self._state

    def _unseen(self, head: Head) -> Iterable[Recorded]:
        stream, (version, hash) = self._stream, self._at
        reader, start = stream.scope.parts.reader, self._state.starts_at
        # Events taken before the first use may have been decoded before their types were known.
        if version and stream.recent and stream.recent[0].version <= version + 1:
            return [event for event in stream.recent if event.version > version]
        if version or start is None:
            return reader.forward(stream.id, version + 1, head, hash)
        wanted, found = {cls.event_type for cls in self._state.events}, []
        for _, event in reader.backward(stream.id, head, page=16):
            if event.type in wanted:
                found.append(event)
            if event.type == start.event_type:
                break
        return reversed(found)

    def execute(self, command: Command[F], key: str | None) -> Receipt:
        def decide(session: Session) -> list[Event]:
            session.require_unarchived()
            return _own_events(command(self.state()))

        return self._stream.commit(decide, key=key, fingerprint=_EXECUTED)


class AggregateHandle(Generic[A]):
    """One of a team's own aggregates. Nothing is written until its first command."""

    def __init__(self, scope: Scope, aggregate: type[A], id: str) -> None:
        kind = getattr(aggregate, "kind", "")
        is_aggregate = isinstance(aggregate, type) and issubclass(aggregate, Aggregate)
        if not is_aggregate or not NAMESPACED.fullmatch(kind):
            raise InvalidArgument(
                f"{aggregate!r} must be a subclass of turnledger.extend.Aggregate with a "
                'namespaced kind, such as kind = "acme.budget".'
            )
        scope.parts.registry.register(aggregate.events)
        stream = scope.stream(id, kind)
        self._stream = Stream(scope, stream, aggregate, scope.parts.reader.head(stream))

    @property
    def id(self) -> str:
        return self._stream.id.id

    @property
    def version(self) -> int:
        """0 until the first event."""
        return self._stream.version

    @property
    def state(self) -> A:
        self._stream.heed_erasures()
        return self._stream.state

    def execute(self, command: Command[A], *, key: str | None = None) -> Receipt:
        """Commit the command's events. If another writer gets in first, it decides again.

        A repeated `key` returns the first receipt and writes nothing.
        """
        self._stream.heed_erasures()
        return self._stream.commit(
            lambda state: _own_events(command(state)), key=key, fingerprint=_EXECUTED
        )

    def refresh(self) -> None:
        self._stream.refresh()


def _own_events(returned: Iterable[Event]) -> list[Event]:
    if not isinstance(returned, Iterable):
        raise InvalidArgument(f"A command returns a list of events, not {type(returned).__name__}.")
    events = list(returned)
    for event in events:
        if not isinstance(event, Event) or is_core(getattr(event, "event_type", "")):
            raise InvalidArgument(
                f"A command may return only namespaced events, and {type(event).__name__} is not "
                "one. Change the conversation through the session's own commands."
            )
    return events
