"""What a conversation keeps beside its messages. Its shape outlives erasure, and no text does."""

from bisect import bisect
from collections import defaultdict
from datetime import UTC, datetime
from typing import Any, NamedTuple

from turnledger.extend import (
    ContentErased,
    Event,
    Fold,
    Forked,
    Placed,
    Recorded,
    Retracted,
    Source,
)


class EntryStored(Event, frozen=True):
    """One of Pydantic AI's messages: an envelope, and the ledger's messages at `versions`."""

    event_type = "turnledger.pydantic_ai.entry_stored"
    permanent = ("id", "parent_id", "kind", "versions")

    id: str
    parent_id: str | None
    kind: str
    versions: tuple[int, ...]
    envelope: dict[str, Any] = {}

    def sources(self) -> tuple[Source, ...]:
        return (Source.of(*self.versions),) if self.versions else ()


class Saved(Event, frozen=True):
    """The record. `others` has the fields that no event names."""

    event_type = "turnledger.pydantic_ai.saved"
    permanent = ("revision", "head_id", "branches", "updated_at")

    revision: str
    head_id: str | None
    branches: tuple[str, ...]
    updated_at: str
    others: dict[str, Any] = {}


class CallsDeferred(Event, frozen=True):
    """The requests that the last save paused on. They repeat the calls made at `versions`."""

    event_type = "turnledger.pydantic_ai.calls_deferred"

    requests: dict[str, Any]
    versions: tuple[int, ...]

    def sources(self) -> tuple[Source, ...]:
        return (Source.of(*self.versions),) if self.versions else ()


class Described(Event, frozen=True):
    event_type = "turnledger.pydantic_ai.described"

    title: str | None = None
    metadata: dict[str, Any] | None = None


class DeletionBegun(Event, frozen=True):
    """The conversation is gone for the host. Its forks are taking what they need."""

    event_type = "turnledger.pydantic_ai.deletion_begun"


def deletion_of(id: str) -> str:
    """The reason of the erasure that ends a deletion. An archived session takes no other event."""
    return f"The host deleted conversation {id}."


class Entry(NamedTuple):
    stored: EntryStored
    event: Recorded


class Tree(Fold):
    """A conversation's entries and record. An erasure starts a new one, so it can hold caches.

    `owned` has the id of the latest entry that holds each saved version.
    `dropped` has the messages that left the live context before any save took them. A session that
    outlives a deletion starts afresh at `deleted_at`, and has only erasures up to `unused_until`.
    `roots` and `stored_at`, which has every version that ever held an entry, span deletions.
    """

    events = (
        EntryStored,
        Saved,
        CallsDeferred,
        Described,
        DeletionBegun,
        ContentErased,
        Forked,
        Placed,
        Retracted,
    )

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.owned: dict[int, str] = {}
        self.encoded: dict[str, bytes] = {}
        self.keys: dict[int, bytes] = {}
        self.roots: set[str] = set()
        self._times: list[tuple[int, datetime]] = []
        self.stored_at = defaultdict[str, set[int]](set)
        self._begin()

    def _begin(self) -> None:
        self.saved: Saved | None = None
        self.deferred: CallsDeferred | None = None
        self.described = Described()
        self.is_deleted = False
        self.deleted_at = self.unused_until = 0
        self.dropped: set[int] = set()

    def apply(self, event: Recorded) -> None:
        self._times.append((event.version, event.time))
        match data := event.data:
            case EntryStored():
                self.entries[data.id] = Entry(data, event)
                self.owned |= dict.fromkeys(data.versions, data.id)
                self.dropped.difference_update(data.versions)
                self.stored_at[data.id].update(data.versions, [event.version])
                self.roots.update([] if data.parent_id else [data.id])
            case Retracted() | Placed():
                for first, last in data.replaced:
                    self.dropped |= set(range(first, last + 1)).difference(self.owned)
            case Saved():
                self.saved, self.deferred, self.is_deleted = data, None, False
            case CallsDeferred():
                self.deferred = data
            case Forked():
                self._begin()
            case ContentErased() if data.reason == deletion_of(event.session_id):
                self._begin()
                self.entries, self.deleted_at, self.unused_until = {}, event.version, event.version
            case ContentErased() if event.version == self.unused_until + 1:
                self.unused_until = event.version
            case _ if event.type == Described.event_type:
                self.described = data if isinstance(data, Described) else Described()
            case _ if event.type == DeletionBegun.event_type:
                self.saved, self.is_deleted = None, True

    def stored_by(self, version: int) -> datetime:
        """A time by which the message at that version had been stored."""
        later = bisect(self._times, version, key=lambda each: each[0])
        return self._times[later][1] if later < len(self._times) else datetime.now(UTC)

    def line(self, head_id: str | None, limit: int | None = None) -> list[EntryStored]:
        """The entries that lead to one, oldest first."""
        found: list[EntryStored] = []
        while head_id is not None and (limit is None or len(found) < limit):
            found.append(self.entries[head_id].stored)
            head_id = found[-1].parent_id
        return found[::-1]
