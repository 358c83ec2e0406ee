"""What callers are told about a tool call that has no result yet."""

import shlex
from collections.abc import Sequence
from datetime import datetime
from typing import Literal

import msgspec


class OpenCall(msgspec.Struct, frozen=True):
    """A call with no result. `key` is unique for good: give it to the tool as its idempotency key.

    `version` is that of the message that made the call. `reason` is why approval was asked for.
    """

    id: str
    name: str
    arguments: str
    state: Literal["requested", "waiting", "started"]
    key: str
    version: int
    approved: bool | None = None
    started_at: datetime | None = None
    lease_until: datetime | None = None
    reason: str = ""

    def is_leased(self, now: datetime) -> bool:
        """Whether a worker may still be running it."""
        return self.lease_until is not None and now < self.lease_until

    def __str__(self) -> str:
        if self.state == "waiting":
            return f"{self.name} ({self.id}) is waiting for approval"
        since = "was requested"
        if self.started_at:
            since = f"started at {self.started_at:%Y-%m-%d %H:%M} UTC"
        return f"{self.name} ({self.id}) {since} and has no result, so it may have run"


def how_to_decide(session_id: str, call_id: str) -> str:
    command = shlex.join(["turnledger", "decide", session_id, call_id])
    return f"Record the decision with decide(), or:  {command} --approve   (or --deny)"


def explain_hold(session_id: str, calls: Sequence[OpenCall]) -> str:
    first = next((call for call in calls if call.state != "waiting"), None)
    if first is None:
        way_out = how_to_decide(session_id, calls[0].id)
    else:
        command = shlex.join(["turnledger", "resolve", session_id, first.id])
        way_out = f"Record what happened:  {command} --result TEXT   (or --unknown)"
    return f"Session {session_id} is held: {'; '.join(map(str, calls))}.\n{way_out}"
