"""Takes a turn, keeps its lease alive, and gives it up."""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from turnledger.core.commit import Stream
from turnledger.idempotency import fingerprint
from turnledger_domain.errors import Conflict, LedgerError, SessionErased, StoreError
from turnledger_domain.events import Event
from turnledger_domain.messages import Message
from turnledger_domain.session import turns
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import TurnStarted
from turnledger_domain.session.tool_calls import lease_end
from turnledger_infrastructure.logs import log

_RENEWALS_IN_A_LEASE = 3


class Request(NamedTuple):
    messages: Sequence[Message]
    key: str | None
    lease: float
    resolving: bool
    opening: bool = False
    answering: Callable[[], Collection[str]] = tuple

    @property
    def adds_its_input(self) -> bool:
        return self.opening and not self.messages

    def start(
        self, session: Session, messages: Sequence[Message], now: datetime, *, again: bool = False
    ) -> list[Event]:
        return turns.start(
            session,
            messages,
            now,
            self.lease,
            resolving=self.resolving,
            again=again,
            opening=not again and (self.opening or bool(self.messages)),
            answering=self.answering(),
        )


class Entered(NamedTuple):
    """The owner adds to `replies` as it commits, and `repeated` says that its key is known."""

    answered: bool
    replies: list[Message]
    repeated: bool


def enter(stream: Stream[Session], request: Request) -> Entered:
    """It makes `stream` the owner, unless the request's key has its answer."""
    messages, key, lease, _, opening, _ = request
    if stream.owner:  # Another task is using this same handle.
        raise stream.refused(turns.busy(stream.id.id, stream.state.turn))
    now, content = stream.scope.now, fingerprint(["turn", messages]) if key else None
    stream.heed_erasures()

    def begin(session: Session) -> list[Event]:
        return request.start(session, messages, now())

    while True:
        receipt = stream.commit(begin, key=key, fingerprint=content)
        earlier = _retry(stream, request, receipt.version) if receipt.duplicate else None
        if not (earlier and earlier.is_void):
            break
        # A key marks only one commit, so the next attempt has another, which any retry can derive.
        key = fingerprint([key, receipt.version]).hex()
    stream.behind_since = None
    if earlier and earlier.is_whole:
        return Entered(True, earlier.replies, True)
    replies = earlier.replies if earlier else []
    replies = replies if messages or opening else turns.latest_replies(stream.state)
    stream.owner = turns.Owner(stream.version, lease, key, content, replies=replies)
    answered = bool(replies) and not (stream.state.exchange.unreplied or request.adds_its_input)
    return Entered(answered, replies, receipt.duplicate)


def check(stream: Stream[Session], request: Request) -> None:
    """Refuse and resolve as `enter` would, but leave out the messages and the claim."""
    stream.refresh()
    stream.commit(lambda session: request.start(session, (), stream.scope.now())[:-1])
    stream.behind_since = None


def _retry(stream: Stream[Session], request: Request, claimed_at: int) -> turns.Answer:
    """Find the answer to a request that has come before, or else take its turn over."""
    found: list[turns.Answer] = []

    def decide(session: Session) -> list[Event]:
        assert stream.head is not None
        now, reader = stream.scope.now(), stream.scope.log.reader
        follow = turns.opening_answer if request.adds_its_input else turns.answer
        found[:] = [answer := follow(reader.forward(stream.id, claimed_at, stream.head))]
        if answer.claim and answer.claim.is_live(now):
            raise turns.busy(session.id, answer.claim)
        if answer.is_whole or answer.is_void:
            return []
        again = bool(request.messages)
        events = request.start(session, (), now, again=again)
        if again and not session.exchange.unreplied:
            raise _withdrawn(session.id)
        return events

    stream.refresh()
    stream.commit(decide)
    return found[0]


def _withdrawn(id: str) -> Conflict:
    error = Conflict(
        f"The messages with this key were taken out of session {id} before they were answered. "
        "Send them again with a new key."
    )
    error.retryable = False
    return error


def leave(stream: Stream[Session], *, failed: bool) -> None:
    """It raises nothing: all that the turn did is on disk, and a claim that is left will lapse."""
    if (owner := stream.owner) is None:
        return
    try:
        stream.commit(lambda session: turns.end(session, owner, failed=failed))
    except SessionErased:
        pass
    except LedgerError as error:
        log.warning("turn_not_ended", session=stream.id.id, detail=str(error))
    finally:
        stream.owner = None


def start_successor(old: Stream[Session], new: Stream[Session], opening: list[Event]) -> bool:
    """Start a session that goes on in mid-turn, with the same owner and key."""
    new.activity = old.activity
    if (owner := old.owner) is None:
        return new.start(opening)
    claim = TurnStarted(lease_end(old.scope.now(), owner.lease))
    if started := new.start([*opening, claim], owner.key, owner.fingerprint):
        new.owner = replace(owner, version=new.version)
    return started


class Heartbeat:
    """Renews a lease from a thread, so that a slow tool or a busy event loop cannot lose it.

    It stops by itself if it is dropped. `current` gives the owner's stream, which it never writes
    through, as a handle belongs to one task.
    """

    def __init__(self, current: Callable[[], Stream[Session]], lease: float) -> None:
        stopped = threading.Event()
        self.stop = weakref.finalize(self, stopped.set)
        beating = current, lease / _RENEWALS_IN_A_LEASE, stopped
        threading.Thread(target=_beat, args=beating, name="turnledger-lease", daemon=True).start()


def _beat(current: Callable[[], Stream[Session]], every: float, stopped: threading.Event) -> None:
    own: Stream[Session] | None = None
    pause = every
    while not stopped.wait(pause):
        theirs, pause = current(), every
        if (owner := theirs.owner) is None:
            return
        try:
            if own is None or own.id != theirs.id:
                own = Stream(theirs.scope, theirs.id, Session, theirs.head)
            own.activity = theirs.activity
            _renew(own, owner)
        except StoreError as error:
            log.warning("turn_not_renewed", session=theirs.id.id, detail=str(error))
            pause = every / 4
        except LedgerError:  # It was erased or is damaged, as the owner's next command will find.
            return


def _renew(stream: Stream[Session], owner: turns.Owner) -> None:
    stream.commit(lambda session: turns.renew(session, owner, stream.scope.now()))
