"""The rules for adding messages: strict for a host's own, lenient for a foreign history."""

from collections.abc import Sequence

import msgspec

from turnledger_domain.blocks import Opaque, ToolCall, short_id, with_short_id
from turnledger_domain.calls import explain_hold, how_to_decide
from turnledger_domain.errors import (
    CallConflict,
    CallNotFound,
    CallsOpen,
    InvalidMessage,
    LedgerError,
)
from turnledger_domain.events import Event, Source
from turnledger_domain.exchange import Exchange, Slot
from turnledger_domain.messages import Message
from turnledger_domain.session import compaction
from turnledger_domain.session.events import Appended
from turnledger_domain.session.state import Draft, SessionState
from turnledger_domain.values import MAX_ID_LENGTH

NO_SUMMARIES = "A summary cannot be written by hand: only compaction mints one. Use compact()."
LONE_CONTEXT = (
    "A context message goes directly before a user message. "
    "Append the two together, or hold it for the next one with inject()."
)


def append(session: SessionState, messages: Sequence[Message], *, lenient: bool) -> list[Event]:
    draft = Draft(session)
    exchange = session.exchange.copy()
    injected, unknown = session.injected, list(session.unknown)

    def add(event: Appended) -> None:
        nonlocal unknown
        unknown = session.follow(exchange, unknown, event.message, draft.next_version)
        draft.events.append(event)

    for index, message in enumerate(messages):
        if message.role == "summary":
            if not lenient:
                raise InvalidMessage(NO_SUMMARIES)
            draft.events += compaction.adopt_summary(draft.state(), message)
            continue
        message = _with_short_ids(message, exchange, unknown, lenient=lenient)
        if unknown and (slot := _corrected(message, exchange, unknown)):
            if not lenient:
                require_decided(session, slot)
            unknown.remove(slot)
            known = session.known if slot.ref[0] in session.known else draft.state().known
            add(correction(known[slot.ref[0]], slot, message))
            continue
        following = messages[index + 1] if index + 1 < len(messages) else None
        if error := _objection(session, exchange, message, following):
            if not lenient:
                raise error
            message = msgspec.structs.replace(message, misfit=_misfit(exchange, message))
        if message.role == "user":
            for version in injected:
                add(Appended(session.known[version], delivers=version))
            injected = []
        read = draft.state().live if message.role == "assistant" and summarises(message) else None
        add(Appended(message, made_from=Source.of(*read) if read else None))
    return draft.events


def summarises(message: Message) -> bool:
    """A provider's own compaction is made from what it was sent, and so is erased with that."""
    return any(
        isinstance(block, Opaque) and block.value.get("type") == "compaction"
        for block in message.content
    )


def _with_short_ids(
    message: Message, exchange: Exchange, unknown: list[Slot], *, lenient: bool
) -> Message:
    """A foreign history keeps its ids, as its host goes on using them."""
    if message.role == "assistant" and not lenient:
        if any(len(call.id) > MAX_ID_LENGTH for call in message.tool_calls):
            content = (with_short_id(b) if isinstance(b, ToolCall) else b for b in message.content)
            return msgspec.structs.replace(message, content=tuple(content))
    elif (result := message.result) and len(result.call_id) > MAX_ID_LENGTH:
        result = msgspec.structs.replace(result, call_id=short_id(result.call_id))
        if any(slot.id == result.call_id for slot in (*exchange.open, *unknown)):
            return msgspec.structs.replace(message, content=(result,))
    return message


def correction(caller: Message, slot: Slot, message: Message) -> Appended:
    """Turn a real result into the correction of an outcome that was recorded as unknown."""
    assert message.result is not None
    late = msgspec.structs.replace(message.result, outcome="late")
    name = caller.tool_calls[slot.ref[1]].name
    return Appended(
        msgspec.structs.replace(message, content=(late,), name=name),
        corrects=slot.ref,
        made_from=Source.of(slot.ref[0]),
    )


def require_decided(session: SessionState, slot: Slot) -> None:
    """A result says that the tool ran, which nobody has yet allowed a waiting call to do."""
    if (progress := session.progress.get(slot.ref)) and progress.waiting:
        raise _undecided(session, slot)


def _undecided(session: SessionState, slot: Slot) -> CallConflict:
    call = f"Call {slot.id!r} of session {session.id}"
    if not slot.waiting:
        return CallConflict(
            f"{call} was closed while it waited for approval, so it takes no result. "
            "If it ran all the same, record that with adopt()."
        )
    return CallConflict(
        f"{call} is waiting for approval, so it takes no result yet. "
        + how_to_decide(session.id, slot.id)
    )


def held(session: SessionState) -> CallsOpen:
    calls = session.open_calls
    return CallsOpen(explain_hold(session.id, calls), session_id=session.id, open_calls=calls)


def _corrected(message: Message, exchange: Exchange, unknown: list[Slot]) -> Slot | None:
    result = message.result
    if result is None or result.outcome == "unknown":
        return None
    if result.outcome != "late" and exchange.slot(result.call_id):
        return None
    return next(
        (slot for slot in reversed(unknown) if slot.id == result.call_id and not slot.reused), None
    )


def _objection(
    session: SessionState, exchange: Exchange, message: Message, following: Message | None
) -> LedgerError | None:
    if result := message.result:
        if result.outcome != "late" and (slot := exchange.slot(result.call_id)):
            is_early = slot.waiting and result.outcome != "unknown"
            return _undecided(session, slot) if is_early else None
        open_ids = ", ".join(slot.id for slot in exchange.open) or "none"
        return CallNotFound(
            f"Session {session.id} has no open call {result.call_id!r} for this result "
            f"(open: {open_ids}). Append the assistant message that makes the call first."
        )
    if exchange.open and _interrupts(exchange, message):
        if exchange.open[0].ref[0] <= session.version:
            return held(session)
        return InvalidMessage(
            f"A {message.role} message cannot follow call {exchange.open[0].id!r}, "
            "which has no result yet. Put its result first."
        )
    if message.role == "context" and (not following or following.role not in ("context", "user")):
        return InvalidMessage(LONE_CONTEXT)
    if message.role == "assistant":
        return check_call_ids(message, taken={slot.id for slot in exchange.open})
    return None


def check_call_ids(message: Message, taken: set[str]) -> InvalidMessage | None:
    for call in message.tool_calls:
        if not 0 < len(call.id) <= MAX_ID_LENGTH:
            return InvalidMessage(f"A call id must have 1 to {MAX_ID_LENGTH} characters.")
        if not call.name:
            return InvalidMessage(f"Call {call.id!r} names no tool.")
        if call.id in taken:
            return InvalidMessage(f"Two open calls would have the id {call.id!r}. Rename one.")
        taken.add(call.id)
    return None


def _interrupts(exchange: Exchange, message: Message) -> bool:
    return bool(exchange.open) and (message.role != "assistant" or exchange.answering)


def _misfit(exchange: Exchange, message: Message) -> str:
    if result := message.result:
        if result.outcome != "late" and exchange.slot(result.call_id):
            return f"answers a call that was waiting for approval ({result.call_id})"
        return f"answers no open call ({result.call_id})"
    if _interrupts(exchange, message):
        return f"follows a call with no result ({', '.join(slot.id for slot in exchange.open)})"
    if message.role == "context":
        return "is not directly before a user message"
    return "has a call whose id or name is empty, too long or repeated"
