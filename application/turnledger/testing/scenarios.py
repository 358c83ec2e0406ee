"""Given some events, when a command runs, then it returns these events or is refused."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Generic, TypeVar

from turnledger.core.aggregates import Command, kind_of, own_events
from turnledger.testing.differences import between, changes, picture
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Event, Recorded
from turnledger_domain.folds import Aggregate, Fold
from turnledger_domain.runs import versions_in
from turnledger_domain.session.aggregate import Session
from turnledger_domain.streams import SESSION, StreamId
from turnledger_infrastructure.record import layout
from turnledger_infrastructure.record.mapper import RecordMapper, Unsealed
from turnledger_infrastructure.record.registry import Registry

F = TypeVar("F", bound=Fold)

__tracebackhide__ = True  # pytest then shows a failure at the test's own line.

_START = datetime(2026, 1, 1, tzinfo=UTC)


def given(
    fold: type[F], *history: Event, id: str = "test", events: Iterable[type[Event]] = ()
) -> "Scenario[F]":
    """A fold or an aggregate after these events, which take the versions from 1.

    `events` are types that the fold does not list, as in `Ledger(events=[…])`.

    Events are encoded and read back, so one that a ledger could not store fails here too. Follow
    each `when` with another step, because that is what reports a refusal. Races, keys and ownership
    belong to the ledger, so test those on `Ledger("memory://")`.
    """
    if not (isinstance(fold, type) and issubclass(fold, Fold)):
        raise InvalidArgument(
            f"{fold!r} is not a subclass of turnledger.extend.Fold. Name the class first, as in "
            "given(Budget, Granted(100))."
        )
    kind = kind_of(fold) if issubclass(fold, Aggregate) and fold is not Session else SESSION
    mapper = RecordMapper(Registry([*fold.events, *events]))
    return Scenario(fold, _History(mapper, StreamId("default", kind, id))).given(*history)


@dataclass(frozen=True)
class _History:
    """Events are sealed and read back as a ledger does it, so what it would refuse fails here."""

    mapper: RecordMapper
    stream: StreamId
    records: tuple[bytes, ...] = ()
    erased: frozenset[int] = frozenset()
    time: datetime = _START
    actor: str | None = None

    def with_commit(self, events: Sequence[Event]) -> "_History":
        records, last = list(self.records), len(self.records) + len(events)
        for version, event in enumerate(events, len(records) + 1):
            prev = layout.hash_of(layout.split(records[-1])[0]) if records else b""
            salt = version.to_bytes(15)
            new = Unsealed(self.stream, self.stream.name, version, event, self.time, prev, salt)
            new.more, new.actor = version < last, self.actor
            records.append(self.mapper.seal(new)[0].state)
        return replace(self, records=tuple(records))

    def read(self) -> list[Recorded]:
        events = []
        for version, (stored, body) in enumerate(map(layout.split, self.records), 1):
            header, hash = layout.decode_header(stored), layout.hash_of(stored)
            kept = None if version in self.erased else body
            events.append(self.mapper.open(self.stream, header, hash, kept, version))
        return events


class Scenario(Generic[F]):
    """A history, and the `state` folded from it. Start one with `given`.

    Each step returns a new scenario, so one can be the start of many tests.
    """

    state: F

    def __init__(self, fold: type[F], history: _History) -> None:
        self._fold, self._history = fold, history
        self.state = self._folded()

    def __repr__(self) -> str:
        return f"<Scenario of {self._fold.__name__} at version {self.version}>"

    @property
    def version(self) -> int:
        """That of the last event, or 0."""
        return len(self._history.records)

    def given(self, *events: Event) -> "Scenario[F]":
        """Go on after more events, such as another writer's."""
        history = self._history
        for event in _checked(events, "given"):
            history = history.with_commit([event])
        return Scenario(self._fold, history)

    def at(self, time: datetime) -> "Scenario[F]":
        """Record the events that follow at this time."""
        if not isinstance(time, datetime) or time.utcoffset() is None:
            raise InvalidArgument(f"Give a datetime with a time zone, not {time!r}.")
        return Scenario(self._fold, replace(self._history, time=time.astimezone(UTC)))

    def acting_as(self, actor: str | None) -> "Scenario[F]":
        """Record the events that follow as this actor's."""
        return Scenario(self._fold, replace(self._history, actor=actor))

    def erased(self, *versions: int) -> "Scenario[F]":
        """Erase these events and those made from them, or all so far if none is named.

        Only their permanent fields are left. Unlike a ledger, it adds no event of its own.
        """
        history, every = self._history, range(1, self.version + 1)
        for version in versions:
            if version not in every:
                raise InvalidArgument(f"{self!r} has no version {version!r} to erase.")
        gone = {*history.erased, *(versions or every)}
        for event in history.read():
            own = (source for source in event.sources if source.stream in ("", event.stream.name))
            if any(gone.intersection(versions_in(source.versions)) for source in own):
                gone.add(event.version)
        return Scenario(self._fold, replace(history, erased=frozenset(gone)))

    def when(self, command: Command[F]) -> "Outcome[F]":
        """Run a command. It fails at once if the command changes the state, even to refuse."""
        state, name = self._folded(), self._fold.__name__
        before = picture(state, name)
        refusal: Exception | None = None
        returned: Iterable[Event] = ()
        try:
            returned = command(state)
            # A generator decides only as it is read.
            returned = list(returned) if isinstance(returned, Iterable) else returned
        except Exception as error:
            refusal, returned = error, ()
        if changed := changes(before, picture(state, name)):
            raise AssertionError(
                "The command changed the state. It may run more than once, so it must only return "
                "events, and leave the change to apply().\n"
                + "\n".join(f"  {path}: was {old}, is {new}" for path, old, new in changed)
            ) from refusal
        events = list(returned) if isinstance(state, Session) else own_events(returned)
        return Outcome(Scenario(self._fold, self._history.with_commit(events)), events, refusal)

    def _folded(self) -> F:
        state, events = self._fold(), self._history.read()
        if isinstance(state, Aggregate):
            for event in events:
                if lacking := state._lacks(event.data):
                    state._restore([events[version - 1] for version in lacking])
                state._offer(event)
            return state
        start = state.starts_at.event_type if state.starts_at else None
        first = max((index for index, e in enumerate(events) if e.type == start), default=0)
        for event in events[first:]:
            state._offer(event)
        return state


class Outcome(Generic[F]):
    """What a command did. If it raised, everything but `then_refused` fails."""

    def __init__(self, after: Scenario[F], events: list[Event], refusal: Exception | None) -> None:
        self._after, self._events, self._refusal = after, events, refusal

    @property
    def events(self) -> list[Event]:
        """Those that the command returned."""
        self.then_accepted()
        return list(self._events)

    @property
    def state(self) -> F:
        """The state once those events are applied."""
        return self.then_accepted().state

    def when(self, command: Command[F]) -> "Outcome[F]":
        """Run the next command, whatever events this one returned."""
        return self.then_accepted().when(command)

    def then(self, *expected: Event) -> Scenario[F]:
        """The command returned exactly these events, in order. `then()` expects none."""
        if _checked(expected, "then") != self.events:
            raise AssertionError(
                f"The command returned other events {between(expected, self._events)}"
            )
        return self._after

    def then_accepted(self) -> Scenario[F]:
        """The command was not refused, whatever events it returned."""
        if self._refusal is not None:
            raise AssertionError(
                f"Expected events, but the command raised {_named(self._refusal)}"
            ) from self._refusal
        return self._after

    def then_refused(
        self, error: type[Exception], *, match: str | re.Pattern[str] = "", **attributes: object
    ) -> Scenario[F]:
        """The command raised `error`, with these attributes and with `match` in its message.

        `match` is a regular expression. The scenario goes on as it was before the command.
        """
        if not (isinstance(error, type) and issubclass(error, Exception)):
            raise InvalidArgument(f"then_refused takes a class of exception, not {error!r}.")
        refusal, expected = self._refusal, f"Expected {error.__name__}"
        if refusal is None:
            returned = "".join(f"\n  {event!r}" for event in self._events) or " no events."
            raise AssertionError(f"{expected}, but the command returned{returned}")
        raised = f"but the command raised {_named(refusal)}"
        if not isinstance(refusal, error):
            raise AssertionError(f"{expected}, {raised}") from refusal
        if not re.search(match, str(refusal)):
            raise AssertionError(f"{expected} matching {match!r}, {raised}") from refusal
        for name, value in attributes.items():
            if not hasattr(refusal, name) or getattr(refusal, name) != value:
                found = repr(getattr(refusal, name)) if hasattr(refusal, name) else "missing"
                raise AssertionError(
                    f"{expected} with {name}={value!r}, {raised}\nIts {name} is {found}."
                ) from refusal
        return self._after


def _checked(events: Sequence[Event], step: str) -> list[Event]:
    for event in events:
        if not isinstance(event, Event):
            raise InvalidArgument(f"{step}() takes events, one for each argument, not {event!r}.")
    return list(events)


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
