"""A preservation is a legal hold: nothing in its scope is erased until it is released."""

from collections.abc import Sequence
from datetime import datetime

import msgspec

from turnledger_domain.errors import InvalidArgument, Preserved
from turnledger_domain.events import Event, Recorded
from turnledger_domain.streams import StreamId
from turnledger_domain.values import checked_text

PRESERVATION = "turnledger.preservation"
"""The kind of its stream. Each has its own, so those of two stores never clash in a copy."""

_MOST_NAMED = 5
_LONGEST_REASON = 4096


class PreservationPlaced(Event, frozen=True):
    """It covers a `user`'s streams, or the one of this `kind` and `id`, or else the tenant's."""

    event_type = "turnledger.preservation_placed"

    reason: str
    user: str | None = None
    kind: str | None = None
    id: str | None = None


class PreservationReleased(Event, frozen=True):
    event_type = "turnledger.preservation_released"

    reason: str


class Preservation(msgspec.Struct, frozen=True):
    """Exactly one of `user`, `session_id`, `work` and `everything` is its scope.

    One whose record is `unreadable` has lost its scope, and covers everything until it is released.
    """

    id: str
    reason: str
    placed_at: datetime | None
    placed_by: str | None = None
    user: str | None = None
    session_id: str | None = None
    work: str | None = None
    everything: bool = False
    unreadable: bool = False
    released_at: datetime | None = None
    released_by: str | None = None
    release_reason: str | None = None


class Order(msgspec.Struct, frozen=True):
    """A preservation's events. `placed` is None if that one is damaged."""

    stream: StreamId
    placed: Recorded | None
    released: Recorded | None = None

    @property
    def terms(self) -> PreservationPlaced | None:
        data = self.placed and self.placed.data
        return data if isinstance(data, PreservationPlaced) else None

    def covers(self, stream: StreamId, owner: str | None, *, owner_is_known: bool) -> bool:
        """Where damage leaves a doubt, the data stays."""
        terms = self.terms
        if self.released or stream.tenant != self.stream.tenant:
            return False
        if terms is None or stream == self.stream:
            return True
        if terms.user is not None:
            return owner == terms.user or not owner_is_known
        return terms.id is None or (terms.kind, terms.id) == (stream.kind, stream.id)


def checked_reason(reason: object) -> str:
    text = checked_text(reason, "reason")
    if not text.strip() or len(text) > _LONGEST_REASON:
        raise InvalidArgument(
            f"Give a reason of 1 to {_LONGEST_REASON} characters, such as a case number."
        )
    return text


def refusal(streams: Sequence[StreamId], orders: Sequence[str]) -> Preserved:
    """It never gives a reason, since an error may reach the person whose data it is."""
    named = ", ".join(map(str, streams[:_MOST_NAMED])) or "data that it would reach"
    more = f" and {len(streams) - _MOST_NAMED} more" if streams[_MOST_NAMED:] else ""
    way_out = (
        f"Erase it after the release of preservation {', '.join(orders)}. "
        "See why it is kept:  turnledger preservations"
        if orders
        else "Ask whoever looks after this store."
    )
    return Preserved(
        f"Nothing was erased, because a preservation covers {named}{more}.\n{way_out}",
        preservations=orders,
    )
