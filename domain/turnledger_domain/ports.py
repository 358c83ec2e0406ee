"""What the inner layers need from the outer ones."""

from collections.abc import Sequence
from typing import Literal, Protocol

import msgspec

from turnledger_domain.erasure import Target
from turnledger_domain.events import Recorded
from turnledger_domain.streams import StreamId


class Problem(msgspec.Struct, frozen=True):
    """Damage: the first bad event of a stream. With no `stream`, damage to the log as a whole.

    `reason` is for people, and `cause` for programs: the event was `changed`, is `missing`, was
    `moved` in the log's order, or its history has `diverged` from a copy or an anchor. An anchor
    or an export that lacks the right signature is `unproven`.
    """

    stream: StreamId | None
    version: int | None
    reason: str
    cause: Literal["changed", "missing", "moved", "diverged", "unproven", "unknown"] = "unknown"

    @property
    def session_id(self) -> str | None:
        return self.stream.id if self.stream else None

    def __str__(self) -> str:
        if self.cause == "unproven":
            return f"Nothing is proven: {self.reason}."
        if self.stream is None:
            return f"The log is damaged: {self.reason}."
        return f"{self.stream} is damaged at version {self.version}: {self.reason}."


class Cursor(msgspec.Struct, frozen=True):
    """A place in the order of all streams, bound to the event that stands there."""

    position: int = 0
    hash: bytes = b""


class Batch(msgspec.Struct, frozen=True):
    """Verified events, and the streams found damaged, whose bad events are left out.

    `left_out` has the tenant and the place of each of those.
    """

    events: Sequence[Recorded]
    damage: Sequence[Problem]
    cursor: Cursor
    left_out: Sequence[tuple[str, Cursor]] = ()


class Feed(Protocol):
    """The log in its global order, as projections read it."""

    @property
    def log_id(self) -> str: ...

    def last_position(self, tenant: str | None = None) -> int:
        """Of the log's last event, or of one tenant's. 0 if there is none."""

    def erasures(self) -> int:
        """A number that changes whenever an erasure begins or finishes."""

    def targets_since(self, mark: int) -> list[Target] | None:
        """Of each erasure under way at that count or begun since. None if they cannot be read."""

    def cursor_at(self, position: int) -> Cursor | None:
        """None if the log has no event there."""

    def read(self, after: int, limit: int, tenant: str | None = None) -> Batch | None:
        """None at the end. With a `tenant`, the events, damage and cursor are that tenant's alone.

        Positions are the whole log's either way, so `cursor_at` checks both kinds of cursor.
        """


class Embedder(Protocol):
    """Turns texts into vectors that lie close together when the texts mean much the same."""

    @property
    def name(self) -> str:
        """Vectors are kept under it, so it must change when the model does."""

    def embed(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        """One vector for each text, all of one size. Several threads may call it at once."""


class Logger(Protocol):
    """Takes a short name for what happened, and fields that hold no message content."""

    def info(self, event: str, **fields: object) -> None: ...

    def warning(self, event: str, **fields: object) -> None: ...
