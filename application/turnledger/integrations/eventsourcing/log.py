"""The verified log as a `NotificationLog`.

A follower's `Tracking` is one rising integer, and it alone commits with the follower's own work.
So a notification's id is the event's position followed by the start of its hash, by which a log
that has been set back is told from one that has only grown.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NoReturn, cast

from eventsourcing.application import NotificationLog
from eventsourcing.persistence import Notification
from eventsourcing.system import Follower

from turnledger import (
    InvalidArgument,
    Ledger,
    LogRewound,
    Problem,
    Recorded,
    SessionQuarantined,
    Unsupported,
)
from turnledger.extend import checked_id
from turnledger.integrations._shared import checked_ledger

_CHECK_BYTES = 3
_CHECKS = 256**_CHECK_BYTES
_AT_A_TIME = 64


def follow_ledger(
    follower: Follower[Any],
    ledger: Ledger,
    name: str,
    *,
    all_tenants: bool = False,
    on_damage: Callable[[Problem], object] | None = None,
) -> None:
    """From now on, `follower.pull_and_process(name)` gives its policy each new `Recorded` event.

    The follower's `topics` are event types. A damaged stream stops it with `SessionQuarantined`,
    unless there is an `on_damage` to tell: that stream is then skipped.
    """
    if not isinstance(follower, Follower):
        raise InvalidArgument(f"Expected an eventsourcing Follower, not {type(follower).__name__}.")
    if checked_id(name, "name") in follower.readers:
        raise InvalidArgument(f"This follower already follows {name!r}. Use another name.")
    log = _Log(checked_ledger(ledger), name, all_tenants, on_damage)
    follower.follow(name, log)
    follower.mappers[name] = cast(Any, log)
    if follower.pull_section_size == Follower.pull_section_size:
        follower.readers[name].section_size = _AT_A_TIME


@dataclass(frozen=True)
class _Verified(Notification):
    event: Recorded


class _Log(NotificationLog):
    """It is its own mapper, since the library's would import whatever a topic names."""

    def __init__(
        self,
        ledger: Ledger,
        name: str,
        all_tenants: bool,
        on_damage: Callable[[Problem], object] | None,
    ) -> None:
        ledger.follow(all_tenants=all_tenants, on_damage=on_damage)  # Bad options are refused now.
        self._ledger, self._name, self._all_tenants = ledger, name, all_tenants
        self._on_damage, self._told = on_damage, set[Problem]()
        # One tenant's position would pass over another's earlier events.
        whose = b"" if all_tenants else ledger.tenant.encode()
        self._mask = int.from_bytes(sha256(whose).digest()[:_CHECK_BYTES])
        self._passed_over: dict[object, str] = {}

    def __getitem__(self, section_id: str) -> NoReturn:
        raise Unsupported("A ledger's notification ids have gaps, so read them with select().")

    def select(
        self,
        start: int | None,
        limit: int,
        stop: int | None = None,
        topics: Sequence[str] = (),
        *,
        inclusive_of_start: bool = True,
    ) -> list[Notification]:
        if start and inclusive_of_start:
            raise Unsupported("Select from just after an id, with inclusive_of_start=False.")
        # Tracking moves only with an event of its topics, so each poll would read the others again.
        asked = start, tuple(topics)
        if passed_over := self._passed_over.pop(asked, None):
            try:
                return self._read(passed_over, asked, limit, stop)
            except LogRewound:
                pass  # What was lost may be only what the follower never took.
        try:
            return self._read(self._cursor(start) if start else None, asked, limit, stop)
        except LogRewound:
            raise LogRewound(
                f"The last event that this follower took from {self._name!r}, at position "
                f"{(start or 0) // _CHECKS}, is not there. The log was restored or replaced, or "
                "that name was another tenant's. Follow it from the start, under a new name."
            ) from None

    def to_domain_event(self, notification: _Verified) -> Recorded:
        return notification.event

    def _read(
        self,
        after: str | None,
        asked: tuple[int | None, tuple[str, ...]],
        limit: int,
        stop: int | None,
    ) -> list[Notification]:
        found, (_, topics) = list[Notification](), asked
        events = self._ledger.follow(
            after=after, all_tenants=self._all_tenants, timeout=0, on_damage=self._damaged
        )
        for event in events:
            id = event.position * _CHECKS + (int.from_bytes(event.hash[:_CHECK_BYTES]) ^ self._mask)
            if stop is not None and id > stop:
                break
            after = event.cursor
            if not topics or event.type in topics:
                found.append(
                    _Verified(event.stream.name, event.version, event.type, b"", id, event)
                )
            if len(found) >= limit:
                break
        if after and not found:
            self._passed_over = {asked: after}
        return found

    def _cursor(self, id: int) -> str:
        position, check = divmod(id, _CHECKS)
        return f"{position}.{(check ^ self._mask).to_bytes(_CHECK_BYTES).hex()}"

    def _damaged(self, problem: Problem) -> None:
        if self._on_damage is None:
            raise SessionQuarantined(
                f"{problem} The follower has stopped before it, and has missed nothing. Restore "
                "that stream, or skip it by giving follow_ledger an on_damage.",
                session_id=problem.stream.id if problem.stream else "",
                version=problem.version or 0,
                reason=problem.reason,
            )
        if problem not in self._told:
            self._on_damage(problem)
            self._told.add(problem)
