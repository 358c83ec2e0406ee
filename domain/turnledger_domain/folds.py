"""State made by applying events in order."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from turnledger_domain.errors import NewerFormat
from turnledger_domain.events import Event, Recorded, UnknownEvent


class Fold(ABC):
    """State folded from the `events` that it names. It must be constructible with no arguments.

    Write commands as methods that check the rules and return events, and change state in `apply`
    alone. `apply` must accept an event whose `data` is None, which is one that has been erased.

    If one type of event restates all that the fold knows, name it as `starts_at`. A fold over a
    session then begins at the latest of those, and need not read the history before it.

    A command runs again if another writer commits first, so it must have no other effect. `apply`
    must not raise, as its event is already committed, and must depend only on its events, as later
    handles go on from a pickled copy. A fold's first use in a process reads the session's history.

    Using a fold registers its `events`. An event from a newer schema makes it raise `NewerFormat`.
    """

    events: ClassVar[Sequence[type[Event]]] = ()
    starts_at: ClassVar[type[Event] | None] = None

    @abstractmethod
    def apply(self, event: Recorded) -> None:
        """Take the next event."""

    def _offer(self, event: Recorded) -> None:
        if any(event.type == cls.event_type for cls in self.events):
            if isinstance(event.data, UnknownEvent):
                raise NewerFormat(
                    f"{event.stream} cannot be folded at version {event.version}: "
                    f"{event.data.problem}. Upgrade the code that defines it, or add an upcaster."
                )
            self.apply(event)


class Owned(Event, frozen=True):
    """Names the user: as the first event of an aggregate, or later in a session that has none."""

    event_type = "turnledger.owned"

    user: str


class Aggregate(Fold):
    """A fold with a stream of its own. `kind` is its stable, namespaced name: `acme.budget`.

    If `ownable`, each one can belong to a user as a session does. Otherwise all are the tenant's.
    """

    kind: ClassVar[str]
    ownable: ClassVar[bool] = False

    def _restore(self, carried: Sequence[Recorded]) -> None:
        """Take the events that a resume point carries. The resume point itself is applied next."""
        raise NotImplementedError

    def _lacks(self, event: Event | None) -> Sequence[int]:
        """The earlier events that must be restored before this one is applied."""
        return ()

    def _moved_by(self, event: Recorded) -> bool:
        """Whether a writer that has not seen this event is now out of date."""
        return False


class Receipt(msgspec.Struct, frozen=True):
    """`version` is the commit's last. If `duplicate`, it is the first receipt for that key."""

    version: int
    duplicate: bool = False
