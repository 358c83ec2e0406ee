"""The life of a tool call: approval, start, and how it ends."""

import math
from datetime import datetime, timedelta

from turnledger_domain.blocks import Text, ToolResult, short_id
from turnledger_domain.errors import CallConflict, CallNotFound, InvalidArgument
from turnledger_domain.events import Event
from turnledger_domain.exchange import CallRef, Slot, pair
from turnledger_domain.messages import Message
from turnledger_domain.session import events as ev
from turnledger_domain.session.appending import correction, require_decided
from turnledger_domain.session.state import Progress, SessionState

UNKNOWN_TEXT = (
    "The outcome of this call is unknown. It was interrupted before its result was recorded, so "
    "it may or may not have run. Check before running it again."
)
DENIED_TEXT = "A person denied this call, and it did not run."
_LONGEST_LEASE = 366 * 24 * 3600


def find(session: SessionState, call: str) -> CallRef:
    """Look a call up by key or by id. An id means an open call, or else the newest that had it."""
    ids = (call, short_id(call)) if isinstance(call, str) else ()
    for slot in (*session.exchange.open, *reversed(session.unknown)):
        if (slot.id in ids and not slot.reused) or call == session.key_of(slot.ref):
            return slot.ref
    for version, message in reversed(session.live.items()):
        for index, made in enumerate(message.tool_calls):
            if made.id in ids or call == session.key_of((version, index)):
                return version, index
    open_ids = ", ".join(slot.id for slot in session.exchange.open) or "none"
    raise CallNotFound(f"Session {session.id} has no call {call!r} (open: {open_ids}).")


def start(
    session: SessionState, call: str, now: datetime, lease: float, again: bool
) -> list[Event]:
    until = lease_end(now, lease)
    ref = _open(session, call).ref
    found = session.describe(ref)
    if found.state == "waiting":
        raise CallConflict(f"{found}. Record a decision before starting it.")
    if found.approved is False:
        raise CallConflict(f"{found.name} ({found.id}) was denied, so it may not run.")
    if found.is_leased(now):
        raise CallConflict(f"{found}. Its worker's lease has not ended: do not run it.")
    if found.state == "started" and not again:
        raise CallConflict(
            f"{found}. Record what happened with resolve(), "
            "or pass again=True if the tool is safe to repeat."
        )
    return [ev.CallStarted(ref, until)]


def renew(session: SessionState, call: str, now: datetime, lease: float) -> list[Event]:
    until = lease_end(now, lease)
    ref = _open(session, call).ref
    if session.describe(ref).state != "started":
        raise CallConflict(f"Call {call!r} has no lease to renew. Start it with start_call().")
    return [ev.LeaseRenewed(ref, until)]


def request_approval(session: SessionState, call: str, reason: str) -> list[Event]:
    ref = find(session, call)
    progress = session.progress.get(ref) or Progress()
    if progress.asked or progress.approved is not None:
        return []
    _refuse_if_started(session, _open(session, call))
    return [ev.ApprovalRequested(ref, reason)]


def pause(session: SessionState, call: str, reason: str) -> list[Event]:
    slot = _open(session, call)
    return [] if slot.waiting else [ev.ApprovalRequested(slot.ref, reason)]


def end_wait(session: SessionState, call: str) -> list[Event]:
    slot = _open(session, call)
    return [ev.WaitEnded(slot.ref)] if slot.waiting else []


def decide(session: SessionState, call: str, approved: bool, reason: str) -> list[Event]:
    earlier = (session.progress.get(find(session, call)) or Progress()).approved
    if earlier is approved:
        return []
    if earlier is not None:
        word = "approved" if earlier else "denied"
        raise CallConflict(f"Call {call!r} was already {word}, and the first decision stands.")
    slot = _open(session, call)
    _refuse_if_started(session, slot)
    decided = ev.CallDecided(slot.ref, approved, reason)
    if approved:
        return [decided]
    _refuse_out_of_turn(session, slot)
    text = f"{DENIED_TEXT} Reason: {reason}" if reason else DENIED_TEXT
    return [decided, ev.Appended(_result(ToolResult(slot.id, (Text(text),), True, "denied")))]


def resolve(session: SessionState, call: str, result: str | None, is_error: bool) -> list[Event]:
    ref = find(session, call)
    if slot := next((slot for slot in session.exchange.open if slot.ref == ref), None):
        _refuse_out_of_turn(session, slot)
        require_decided(session, slot)
        if result is None:
            return [unknown_result(slot)]
        return [ev.Appended(Message.tool_result(slot.id, result, is_error))]
    if slot := next((slot for slot in session.unknown if slot.ref == ref), None):
        if result is None:
            return []
        require_decided(session, slot)
        message = Message.tool_result(slot.id, result, is_error)
        return [correction(session.known[ref[0]], slot, message)]
    if result is not None and (result, is_error) in _recorded_results(session, ref):
        return []
    raise _closed(session, call)


def resolve_abandoned(session: SessionState, now: datetime) -> list[Event]:
    """Record as unknown every open call that nobody is deciding on or may still be running."""
    return [
        unknown_result(slot)
        for slot, call in zip(session.exchange.open, session.open_calls, strict=True)
        if not slot.waiting and not call.is_leased(now)
    ]


def unknown_result(slot: Slot) -> ev.Appended:
    return ev.Appended(_result(ToolResult(slot.id, (Text(UNKNOWN_TEXT),), True, "unknown")))


def _result(result: ToolResult) -> Message:
    return Message("tool", (result,))


def _recorded_results(session: SessionState, ref: CallRef) -> list[tuple[str, bool]]:
    since = [message for message in session.live.values() if message.version >= ref[0]]
    call_id = session.describe(ref).id
    answers = [
        since[answer].result
        for (caller, index), answer in pair(since).results.items()
        if (since[caller].version, index) == ref
    ]
    answers += [m.result for m in since if m.result and m.result.outcome == "late"]
    return [(a.text, a.is_error) for a in answers if a and a.call_id == call_id]


def _open(session: SessionState, call: str) -> Slot:
    ref = find(session, call)
    for slot in session.exchange.open:
        if slot.ref == ref:
            return slot
    raise _closed(session, call)


def _closed(session: SessionState, call: str) -> CallConflict:
    return CallConflict(
        f"Call {call!r} of session {session.id} is no longer open. Call refresh() and read how it "
        "ended. An earlier call with the same id goes by its key, which is in unknown_calls."
    )


def _refuse_if_started(session: SessionState, slot: Slot) -> None:
    found = session.describe(slot.ref)
    if found.state == "started":
        raise CallConflict(f"{found}. It is too late to approve or deny it.")


def _refuse_out_of_turn(session: SessionState, slot: Slot) -> None:
    # Only an adopted response can have two open calls with one id, and results pair in order.
    if session.exchange.slot(slot.id) != slot:
        raise CallConflict(f"An earlier open call also has the id {slot.id!r}. Resolve it first.")


def lease_end(now: datetime, lease: float) -> datetime:
    is_number = isinstance(lease, int | float) and not isinstance(lease, bool)
    if not is_number or math.isnan(lease) or not 0 <= lease <= _LONGEST_LEASE:
        raise InvalidArgument(f"A lease is a number of seconds, up to a year, not {lease!r}.")
    return now + timedelta(seconds=lease)
