"""The rules of a turn: who may own it, what others may do meanwhile, and what answered it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import msgspec

from turnledger_domain.blocks import Text
from turnledger_domain.calls import OpenCall, explain_hold
from turnledger_domain.errors import SessionBusy, SessionHeld, TurnLost
from turnledger_domain.events import Event, Recorded
from turnledger_domain.exchange import CallRef, Exchange, Slot
from turnledger_domain.messages import Message
from turnledger_domain.runs import includes
from turnledger_domain.session import events as ev
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.state import Draft, Progress
from turnledger_domain.session.tool_calls import lease_end, unknown_result

_EDITS = (
    ev.Cleared | ev.Compacted | ev.Clipped | ev.Rewritten | ev.Retracted | ev.Placed | ev.Archived
)
_OF_CALLS = ev.CallStarted | ev.ApprovalRequested | ev.WaitEnded | ev.CallDecided


class Owner(msgspec.Struct):
    """A handle's hold on a turn: the version of its claim, and the calls and replies that are its.

    `key` and `fingerprint` are those of the request that the turn is for.
    """

    version: int
    lease: float
    key: str | None = None
    fingerprint: bytes | None = None
    started: set[CallRef] = set()
    replies: list[Message] = []

    def note(self, committed: Iterable[Recorded]) -> None:
        for event in committed:
            match event.data:
                case ev.CallStarted(call=call):
                    self.started.add(call)
                case ev.Appended(message=Message(role="assistant"), staged=False):
                    self.replies += filter(None, [ev.message_of(event)])

    def holds(self, claim: ev.Claim | None) -> bool:
        return claim is not None and claim.version == self.version and claim.outcome is None


def start(
    session: Session,
    messages: Sequence[Message],
    now: datetime,
    lease: float,
    *,
    resolving: bool = False,
    again: bool = False,
    opening: bool = False,
    answering: Collection[str] = (),
) -> list[Event]:
    """If `resolving`, calls that may have run are first given an unknown outcome.

    A request that comes `again` has its messages stored already, and so gives none. One that is
    `opening` will add them itself. Calls that the host is `answering` hold nothing.
    """
    claim = ev.TurnStarted(lease_end(now, lease))
    session.require_unarchived()
    if session.turn and session.turn.is_live(now):
        raise busy(session.id, session.turn)
    draft = Draft(session)

    def unanswered(slots: Iterable[Slot]) -> list[Slot]:
        return [slot for slot in slots if slot.id not in answering]

    if resolving:
        slots = unanswered(_may_have_run(session))
        calls = zip(slots, session.describe_all(slots), strict=True)
        draft.events += (unknown_result(slot) for slot, call in calls if not call.is_leased(now))
    then = draft.state() if draft.events else session
    left, is_new = unanswered(then.exchange.open), opening or bool(messages)
    is_waiting = any(slot.waiting for slot in left)
    if unanswered(_may_have_run(then)) or (is_new and left) or (again and is_waiting):
        raise held(session.id, then.open_calls)
    return [*draft.events, *then.append(messages), claim]


def _may_have_run(session: Session) -> list[Slot]:
    """A host need not record a start, so a call is known not to have run only in these cases."""
    calls = [(slot, session.progress.get(slot.ref) or Progress()) for slot in session.exchange.open]
    last = session.turn
    asking = {ref[0] for ref, progress in session.progress.items() if progress.asked}

    def has_not_run(slot: Slot, progress: Progress) -> bool:
        # No owner has had it since it was approved, or its owner stopped to ask about the reply.
        is_fresh = progress.approved and progress.decided_at > (last.version if last else 0)
        was_left = last is not None and last.outcome == "finished" and slot.ref[0] in asking
        return slot.waiting or (not progress.started_at and bool(is_fresh or was_left))

    return [slot for slot, progress in calls if not has_not_run(slot, progress)]


def renew(session: Session, owner: Owner, now: datetime) -> list[Event]:
    return [ev.TurnRenewed(lease_end(now, owner.lease))] if owner.holds(session.turn) else []


def end(session: Session, owner: Owner, *, failed: bool) -> list[Event]:
    return [ev.TurnEnded("failed" if failed else "finished")] if owner.holds(session.turn) else []


def admit(
    session: Session, events: Sequence[Event], owner: Owner | None, now: Callable[[], datetime]
) -> Sequence[Event]:
    """Every commit to a session passes here. Only a turn's owner changes the conversation."""
    claim = session.turn
    if owner:
        if not owner.holds(claim) and not _only_own_results(session, events, owner):
            raise lost(session.id)
    elif claim and claim.outcome is None and changes_conversation(events):
        require_free(session, None, now)
        # The owner may only be frozen, and must find on waking that its turn is over.
        if not isinstance(events[-1], ev.TurnStarted | ev.Archived):
            return [*events, ev.TurnEnded("lapsed")]
    return events


def require_free(session: Session, owner: Owner | None, now: Callable[[], datetime]) -> None:
    """Whether this writer may change the conversation, asked before a model is paid."""
    if owner and not owner.holds(session.turn):
        session.require_unarchived()
        raise lost(session.id)
    if not owner and session.turn and session.is_running(now):
        raise busy(session.id, session.turn)


def changes_conversation(events: Iterable[Event]) -> bool:
    """The result of a call does not: whoever ran the tool may report it."""
    return any(
        isinstance(event, _EDITS) or (isinstance(event, ev.Appended) and not event.message.result)
        for event in events
        if not ev.is_restoration(event)
    )


def only_reports(events: Sequence[Event]) -> bool:
    return any(isinstance(e, ev.Appended) for e in events) and not changes_conversation(events)


def _only_own_results(session: Session, events: Sequence[Event], owner: Owner) -> bool:
    if changes_conversation(events) or any(isinstance(event, _OF_CALLS) for event in events):
        return False
    exchange = session.exchange.copy()
    for event in events:
        if isinstance(event, ev.Appended):
            answered = exchange.add(event.message, 0)
            if (answered.ref if answered else event.corrects) not in owner.started:
                return False
    return True


class Answer(NamedTuple):
    """`claim` is that of a turn that has not ended, and so may have more to say.

    It `is_void` if the conversation has nothing of the request, which must then begin afresh.
    """

    replies: list[Message]
    is_whole: bool
    claim: ev.Claim | None
    is_void: bool = False


def answer(since_its_claim: Iterable[Recorded]) -> Answer:
    """Follow a turn, through any takeovers and approvals, until the conversation has a reply."""
    replies, exchange, claim = list[Message](), Exchange(unreplied=True), None
    for commit in _commits(since_its_claim):
        last = commit[-1].data
        is_anothers = isinstance(last, ev.TurnStarted) or last == ev.TurnEnded("lapsed")
        if not exchange.unreplied and (is_anothers or claim is None or claim.outcome):
            return Answer(replies, True, None)
        for event in commit:
            claim = ev.advance_claim(claim, event)
            if isinstance(event.data, ev.Appended) and (message := ev.message_of(event)):
                exchange = ev.advance_exchange(exchange, event)
                replies += (
                    [message] if message.role == "assistant" and not event.data.staged else []
                )
    return Answer(replies, not exchange.unreplied, claim)


def opening_answer(since_its_claim: Iterable[Recorded]) -> Answer:
    """`answer`, for a turn that adds its own input, in the first commit that has a message.

    Its messages may be encrypted, or end on a tool's result. So it is whole once an owner finishes.
    """
    replies, exchange = list[Message](), Exchange(unreplied=True)
    claim, owners, input, is_gone, is_erased = None, 0, 0, False, False
    for commit in _commits(since_its_claim):
        has_input = bool(input)
        for event in commit:
            claim, data = ev.advance_claim(claim, event), event.data
            owners += isinstance(data, ev.TurnStarted) or data == ev.TurnEnded("lapsed")
            if data == ev.TurnEnded("finished"):
                return Answer(replies, True, None)
            is_gone |= not replies and _takes_out(data, input)
            if owners > 1 and (is_gone or not input):
                return erased_answer() if is_erased else Answer([], False, None, is_void=True)
            if not (isinstance(data, ev.Appended) and (message := ev.message_of(event))):
                continue
            if message.role == "user" and owners > 1 and replies and not exchange.unreplied:
                return Answer(replies, True, None)
            input = input or (0 if message.result else event.version)
            is_erased |= event.erased and message.role == "user"
            exchange = ev.advance_exchange(exchange, event)
            if has_input and message.role == "assistant" and not data.staged:
                replies.append(message)

    if is_gone and is_erased:
        return erased_answer()._replace(claim=claim)
    return Answer(replies, False, claim, is_void=not input or is_gone)


def erased_answer() -> Answer:
    """For a request that has been erased, and so must never begin afresh."""
    return Answer([Message("assistant", (Text(ev.ERASED_TEXT),), erased=True)], True, None)


def _takes_out(edit: Event | None, version: int) -> bool:
    if not isinstance(edit, ev.Retracted | ev.Placed):
        return False
    is_placed = isinstance(edit, ev.Placed) and includes(edit.placed, version)
    return includes(edit.replaced, version) and not is_placed


def _commits(events: Iterable[Recorded]) -> Iterator[list[Recorded]]:
    commit = []
    for event in events:
        commit.append(event)
        if event.ends_commit:
            yield commit
            commit = []


def latest_replies(session: Session) -> list[Message]:
    """The assistant's live messages since the user last spoke."""
    replies = []
    for message in reversed(session.live.values()):
        if message.role == "user":
            break
        replies += [message] if message.role == "assistant" else []
    return replies[::-1]


def held(id: str, calls: Sequence[OpenCall]) -> SessionHeld:
    return SessionHeld(explain_hold(id, calls), session_id=id, open_calls=calls)


def busy(id: str, claim: ev.Claim | None) -> SessionBusy:
    lease = claim and f" If its owner has died, it ends at {claim.lease_until:%H:%M:%S} UTC."
    return SessionBusy(
        f"Session {id} is running another turn, so nothing was written. Try again when that ends, "
        f"or wait for it with session.turn(…, wait=seconds).{lease or ''}"
    )


def lost(id: str) -> TurnLost:
    return TurnLost(
        f"This turn's lease on session {id} ran out, and another worker has gone on, so nothing "
        "was written. Leave the turn. If it had a key, that key now gives the other's answer."
    )
