"""Handles on a team's own state: a fold over a session, or an aggregate with its own stream."""

import pickle
import sys
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Generic, TypeAlias, TypeVar

from turnledger.core import owners
from turnledger.core.cache import Kept
from turnledger.core.commit import Stream
from turnledger.core.scope import Scope
from turnledger.core.sessions import load_moment
from turnledger.idempotency import fingerprint
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Event, Recorded, Source, UnknownEvent, is_core
from turnledger_domain.folds import Aggregate, Fold, Owned, Receipt
from turnledger_domain.session.aggregate import Session
from turnledger_domain.streams import SESSION, StreamId
from turnledger_domain.values import clean_json
from turnledger_infrastructure.record.erasures import has_ended
from turnledger_infrastructure.record.ownership import owner_of
from turnledger_infrastructure.record.registry import NAMESPACED
from turnledger_infrastructure.stores.base import Head

Absent = TypeVar("Absent")
F = TypeVar("F", bound=Fold)
A = TypeVar("A", bound=Aggregate)

_EXECUTED = fingerprint("execute")


def kind_of(aggregate: type[Aggregate]) -> str:
    kind = getattr(aggregate, "kind", "")
    is_aggregate = isinstance(aggregate, type) and issubclass(aggregate, Aggregate)
    if not is_aggregate or not NAMESPACED.fullmatch(kind):
        raise InvalidArgument(
            f"{aggregate!r} must be a subclass of turnledger.extend.Aggregate with a "
            'namespaced kind, such as kind = "acme.budget".'
        )
    return kind


def user_for(scope: Scope, aggregate: type[Aggregate], user: str | None) -> str | None:
    """The user whose aggregates are meant. None reaches all of the tenant's."""
    if not aggregate.ownable:
        if user is not None:
            raise InvalidArgument(
                f"A {aggregate.__name__} belongs to the tenant. Leave out user, or set "
                "ownable = True on the class."
            )
        return None
    owner, allowed = scope.user_filter(user)
    if not allowed:
        raise InvalidArgument("This ledger is for one user, and cannot reach another's.")
    return owner


def require_owner(scope: Scope, stream: StreamId, user: str | None) -> None:
    if owner_of(scope.log.store, stream)[0] != user:
        raise scope.not_found(stream)


def ids(scope: Scope, aggregate: type[Aggregate], user: str | None) -> list[str]:
    store, kind = scope.log.store, kind_of(aggregate)
    owner = user_for(scope, aggregate, user)
    return sorted(
        stream.id
        for stream in scope.streams(kind)
        if not has_ended(store, stream) and (owner is None or owner_of(store, stream)[0] == owner)
    )


def chosen(
    absent: Absent, session_id: str | Absent, *pairs: tuple[type[Aggregate], str | Absent] | Absent
) -> tuple[str, str | Absent]:
    """The kind and id of the one stream that some selectors name, if they name any."""
    named = [(SESSION, session_id)] if session_id is not absent else []
    for pair in pairs:
        if isinstance(pair, tuple) and len(pair) == 2:
            named += [(kind_of(pair[0]), pair[1])] if pair[1] is not absent else []
        elif pair is not absent:
            raise InvalidArgument('Name an aggregate by its class and id: (Budget, "support").')
    if len(named) > 1:
        raise InvalidArgument("Give only one of session_id, work and aggregate.")
    return named[0] if named else (SESSION, absent)


Command: TypeAlias = Callable[[F], Iterable[Event]]
"""Checks the rules against the state and returns events. It may be run more than once."""


class SessionFold(Generic[F]):
    """Follows a session handle. Its first use reads the whole history, later ones what is new."""

    def __init__(self, stream: Stream[Session], fold: type[F]) -> None:
        if not (isinstance(fold, type) and issubclass(fold, Fold)):
            raise InvalidArgument(f"{fold!r} is not a subclass of turnledger.extend.Fold.")
        stream.scope.log.registry.register(fold.events)
        self._stream, self._state, self._at = stream, fold(), Head(0, b"")
        self._session = stream.state
        self._due = _events_worth(0)
        self.versions: list[int] = []
        """Those of the events that the state was folded from."""

    def state(self) -> F:
        self._stream.heed_erasures()
        return self.as_read()

    def as_read(self) -> F:
        """The state, without asking the store whether anything has been erased since."""
        stream = self._stream
        if self._session is not stream.state:  # An erasure made the handle load again.
            self._session, self._state, self._at = stream.state, type(self._state)(), Head(0, b"")
            self.versions = []
        if stream.head and stream.head != self._at:
            if self._at.version or not self._from_cache(stream.head):
                self._fold_up_to(stream.head)
            self._keep()
        return self._state

    def _fold_up_to(self, head: Head) -> None:
        wanted = {cls.event_type for cls in self._state.events}
        for event in self._unseen(head):
            if event.type in wanted:
                self._state._offer(event)
                self.versions.append(event.version)
            self._at = Head(event.version, event.hash)
        self._at = head

    def _from_cache(self, head: Head) -> bool:
        stream, fold = self._stream, type(self._state)
        kept = stream.scope.log.cache.get(stream.id, fold) if stream.uses_cache else None
        if kept is None or (kept.stream, kept.erasures) != (stream.id, stream.erasures):
            return False
        if kept.head.version > head.version or not stream.has(kept.head):
            return False
        (self._state, self.versions), self._at = pickle.loads(kept.value), kept.head
        self._due = kept.head.version + _events_worth(kept.size)
        if self._at != head:
            self._fold_up_to(head)
        return True

    def _keep(self) -> None:
        """A pickle is a copy that no handle can change, and has a size. It never leaves memory."""
        stream = self._stream
        if not stream.uses_cache or self._at.version < self._due:
            return
        try:
            state = pickle.dumps((self._state, self.versions))
        except Exception:  # A team's fold may hold anything. It is then folded for each handle.
            self._due = sys.maxsize
            return
        self._due = self._at.version + _events_worth(len(state))
        kept = Kept(stream.id, self._at, stream.erasures, state, len(state))
        stream.scope.log.cache.put(kept, type(self._state))

    def _unseen(self, head: Head) -> Iterable[Recorded]:
        stream, (version, hash) = self._stream, self._at
        reader, start = stream.scope.log.reader, self._state.starts_at
        # Events taken before the first use may have been decoded before their types were known.
        if version and stream.recent and stream.recent[0].version <= version + 1:
            recent = [event for event in stream.recent if event.version > version]
            if not any(type(event.data) is UnknownEvent for event in recent):
                return recent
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
            check_claim(events := own_events(command(self.state())))
            return events

        with owners.recording(self._stream) as check_claim:
            return self._stream.commit(decide, key=key, fingerprint=_EXECUTED)


def _events_worth(size: int) -> int:
    """After so many new events, to fold them again costs more than to keep a state of this size."""
    return 16 + size // 4000


def following(stream: Stream[Session], fold: type[F]) -> SessionFold[F]:
    """A handle keeps each fold that it has used."""
    if not isinstance(fold, type) or fold not in stream.folds:
        stream.folds[fold] = SessionFold(stream, fold)
    kept: SessionFold[F] = stream.folds[fold]
    return kept


class AggregateHandle(Generic[A]):
    """One of a team's own aggregates. Nothing is written until its first command."""

    def __init__(self, scope: Scope, aggregate: type[A], id: str, user: str | None = None) -> None:
        stream = scope.stream(id, kind_of(aggregate))
        self._user = user_for(scope, aggregate, user)
        scope.log.registry.register(aggregate.events)
        self._admitted = self._user is None
        # Another user's is not found even if it is damaged, so this comes before the load.
        if self._user and scope.last_version(stream):
            require_owner(scope, stream, self._user)
        self._stream = Stream(scope, stream, aggregate, scope.log.reader.head(stream))
        self._admit(self._stream)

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

    def execute(
        self, command: Command[A], *, key: str | None = None, content: object = None
    ) -> Receipt:
        """Commit the command's events. If another writer gets in first, it decides again.

        A repeated `key` returns the first receipt and writes nothing. Give the command's arguments
        as `content`, in JSON values, and a repeat with other ones is `KeyReused`.
        """
        stream = self._stream

        def decide(state: A) -> list[Event]:
            self._admit(stream)
            events = own_events(command(state))
            opens = events and not stream.version
            return [Owned(self._user), *events] if opens and self._user else events

        stream.heed_erasures()
        asked = _EXECUTED if key is None or content is None else fingerprint(clean_json(content))
        try:
            return stream.commit(decide, key=key, fingerprint=asked)
        finally:
            self._admit(stream)

    def refresh(self) -> None:
        """Take in what other writers have committed."""
        self._stream.refresh()
        self._admit(self._stream)

    def replay(self, *, version: int | None = None, at: datetime | str | None = None) -> A:
        """A copy of the state as it stood at a version or a time, or else as it stands now."""
        self.refresh()
        scope, stream, aggregate = self._stream.scope, self._stream.id, type(self._stream.state)
        if version is None and at is None:
            return Stream(scope, stream, aggregate, self._stream.head).state
        return load_moment(scope, stream, aggregate, version, at).state

    def _admit(self, stream: Stream[A]) -> None:
        """An id that was free when this handle was opened may since have gone to another user."""
        if stream.version and not self._admitted:
            # If it has, the handle is left holding none of their state.
            self._stream = Stream(stream.scope, stream.id, type(stream.state), None)
            require_owner(stream.scope, stream.id, self._user)
            self._stream, self._admitted = stream, True


def state_for(scope: Scope, aggregate: type[A], id: str, user: str | None) -> tuple[A, Source]:
    """An aggregate that is the tenant's or this user's, and the events that it was folded from."""
    stream = AggregateHandle(scope, aggregate, id)._stream
    if stream.version and owner_of(scope.log.store, stream.id)[0] not in (None, user):
        raise scope.not_found(stream.id)
    return stream.state, Source(((1, stream.version),) if stream.version else (), stream.id.name)


def own_events(returned: Iterable[Event]) -> list[Event]:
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
