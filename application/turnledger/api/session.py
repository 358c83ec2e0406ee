"""The handle through which a host drives one session."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Literal, TypeVar

from turnledger.api.batch import Batch
from turnledger.api.replay import Replay
from turnledger.api.turn import Turn
from turnledger.core import compaction, owners, sessions
from turnledger.core.aggregates import Command, following
from turnledger.core.commit import Stream
from turnledger.core.features import Features
from turnledger.core.steps import drive
from turnledger.features.memory import bridge, handoff, knowledge
from turnledger.features.memory.carry import still_quotable
from turnledger.features.memory.handoff import Terms
from turnledger.features.model_calls import payments
from turnledger.idempotency import fingerprint
from turnledger.queries.following import Follower, follow
from turnledger.queries.tails import SessionTail
from turnledger_domain.blocks import ToolCall
from turnledger_domain.briefing import Briefing
from turnledger_domain.calls import OpenCall
from turnledger_domain.errors import (
    CallNotFound,
    SessionArchived,
    SessionErased,
    SessionHeld,
    StoreError,
    TurnLost,
)
from turnledger_domain.events import Event, Recorded
from turnledger_domain.extractions import Extractor
from turnledger_domain.folds import Fold, Receipt
from turnledger_domain.intake import admit
from turnledger_domain.memory import note
from turnledger_domain.memory.knowledge import Kind, Knowledge
from turnledger_domain.memory.remembering import proposed
from turnledger_domain.messages import Message, RecordedResult
from turnledger_domain.session import tool_calls
from turnledger_domain.session.aggregate import Session
from turnledger_domain.summaries import Summarizer
from turnledger_domain.values import (
    Labels,
    checked_count,
    checked_labels,
    checked_list,
    checked_text,
    clean_json,
)
from turnledger_infrastructure.logs import log

F = TypeVar("F", bound=Fold)

Call = str | ToolCall | OpenCall
"""A call, or its id or key."""


class SessionHandle(Replay):
    """It belongs to one task. Each command is one commit, on disk before it returns.

    `append`, `adopt`, `rewrite`, `retract`, `compact`, `archive`, `end` and `handoff` rest on the
    conversation that this handle has seen, and raise `Conflict` if another writer has moved it on.
    The other commands go ahead, but the handle must still `refresh` before it next changes the
    conversation.
    """

    _compacting = _building = False

    def __init__(self, stream: Stream[Session], features: Features) -> None:
        self._stream, self._features = stream, features

    def refresh(self) -> None:
        """Take in what other writers have committed."""
        self._stream.refresh()

    def follow(
        self, *, after: int | Literal["now"] = 0, timeout: float | None = None
    ) -> Iterator[Recorded]:
        """This session's events past a version, then new ones until none has come for `timeout`.

        It does not move this handle, and ends with the event that erases the session whole.
        """
        return follow(Follower(SessionTail(self._stream.scope, self._stream.id, after), timeout))

    def turn(
        self,
        *messages: Message,
        key: str | None = None,
        wait: float = 0,
        lease: float = 60,
        unanswered: Literal["hold", "unknown"] = "hold",
        opening: bool = False,
        answering: Iterable[str] | Callable[[], Iterable[str]] = (),
    ) -> Turn:
        """Own the conversation for a `with` block, which begins by adding `messages`.

        If another turn is running, it waits up to `wait` seconds and then raises `SessionBusy`. A
        repeated `key` gives the first answer, or takes over from an owner that failed. If this
        process dies, others may go on after `lease` seconds. With no messages it continues the
        last turn, unless it is `opening` a new one whose messages the block will add. Open calls
        whose ids it is `answering` do not hold it. A function for those ids is asked after a wait.

        Leaving the block, even by an error, ends the turn. Meanwhile, other handles' changes to the
        conversation raise `SessionBusy`. An open call that may have run raises `SessionHeld`,
        unless `unanswered` is "unknown", which records that outcome and goes on.

        A turn is answered once the conversation ends in an assistant message with no open call. If
        a request failed and the user went on without retrying it, its key gives the next reply.
        """
        return Turn(self, messages, key, wait, lease, unanswered, opening, answering)

    def append(self, *messages: Message, key: str | None = None) -> Receipt:
        """Add messages, all or none. Repeating a `key` returns its first receipt."""
        return self._add(Session.append, messages, key)

    def adopt(self, messages: Iterable[Message], *, key: str | None = None) -> Receipt:
        """Add a foreign history. What breaks the rules is kept, with the reason in `misfit`."""
        return self._add(Session.adopt, checked_list(messages), key)

    def inject(self, text: str, *, key: str | None = None) -> Receipt:
        """Hold context for the next user message, across restarts. An empty briefing adds none."""
        held = admit(Message.context(text)).text

        def decide(session: Session) -> list[Event]:
            events = session.inject(held, still_quotable(self._stream.scope, text))
            return [] if isinstance(text, Briefing) and not text else events

        return self._commit(decide, key=key, content=fingerprint(["inject", held]))

    def start_call(self, call: Call, *, lease: float = 60, again: bool = False) -> OpenCall:
        """Commit the intent to run a tool. Of two workers, the second gets `CallConflict`.

        `lease` is how many seconds it may take. A call whose lease has ended may have run, so it
        starts a second time only with `again=True`.
        """
        name = self._key_of(call)
        self._commit(lambda session: session.start_call(name, self._now(), lease, again))
        return self._stream.state.describe(tool_calls.find(self._stream.state, name))

    def renew_lease(self, call: Call, *, lease: float = 60) -> Receipt:
        """Say that a started tool is still running, and may take `lease` seconds more."""
        name = self._key_of(call)
        return self._commit(lambda session: session.renew_lease(name, self._now(), lease))

    def request_approval(self, call: Call, *, reason: str = "") -> Receipt:
        """Make the call wait for `decide`."""
        name, reason = self._key_of(call), checked_text(reason, "reason")
        return self._commit(lambda session: session.request_approval(name, reason))

    def decide(self, call: Call, *, approved: bool, reason: str = "") -> Receipt:
        """Record a person's choice. A denial answers the call, and a reversal is `CallConflict`."""
        name, reason = self._key_of(call), checked_text(reason, "reason")
        return self._commit(lambda session: session.decide(name, approved, reason))

    def resolve(self, call: Call, *, result: str | None = None, is_error: bool = False) -> Receipt:
        """Record how a call ended. With no `result`, the outcome is unknown.

        A result that comes after "unknown" is recorded as a correction, and the model is told.
        A call that is waiting for approval has not run, so it is refused. Use `decide`.
        """
        name = self._key_of(call)
        text = None if result is None else admit(Message.tool_result("", result, is_error)).text
        text = result if isinstance(result, RecordedResult) else text
        return self._commit(lambda session: session.resolve(name, text, is_error))

    def compact(
        self,
        summarizer: Summarizer | None = None,
        *,
        keep_turns: int = 4,
        budget: int = 1000,
        extractor: Extractor | None = None,
    ) -> Receipt | None:
        """Replace all but the last turns with a summary of about `budget` tokens.

        System and pinned messages stay, and the history keeps everything. Returns None, and
        writes nothing, if there is nothing new to summarise.
        """
        given = summarizer, keep_turns, budget, extractor
        return drive(compaction.compact(self._stream, self._features, *given))

    def rewrite(self, messages: Iterable[Message], *, reason: str = "") -> Receipt:
        """Make `messages` the live context. Those unchanged from `context()` are not copied."""
        listed, reason = checked_list(messages), checked_text(reason, "reason")
        return self._commit(
            lambda session: session.rewrite(sessions.wanted(self._stream, listed), reason),
            exclusive=True,
        )

    def retract(self, versions: Iterable[int | Message], *, reason: str = "") -> Receipt:
        """Take messages out of the live context, even if it reopens a call or strands a result."""
        chosen = {_version(item) for item in checked_list(versions)}
        reason = checked_text(reason, "reason")
        return self._commit(lambda session: session.retract(chosen, reason), exclusive=True)

    def pin(self, version: int | Message) -> Receipt:
        """Keep a live message, with its tool exchange or its context, through every compaction."""
        return self._commit(lambda session: session.pin(_version(version), True))

    def unpin(self, version: int | Message) -> Receipt:
        """Let compaction replace the message again."""
        return self._commit(lambda session: session.pin(_version(version), False))

    def retitle(self, title: str) -> Receipt:
        """Set the title that lists show in place of the first request."""
        title = checked_text(title, "title")
        return self._commit(lambda session: session.retitle(title))

    def label(self, labels: Labels | None = None, *, remove: Iterable[str] = ()) -> Receipt:
        """Set and remove labels. The others stay as they are."""
        added, removed = checked_labels(labels), checked_labels(remove)
        return self._commit(lambda session: session.label(added, removed))

    def fork(
        self,
        id: str | None = None,
        *,
        version: int | None = None,
        title: str | None = None,
        labels: Labels | None = None,
    ) -> "SessionHandle":
        """Start a session that shares this one's history up to `version`. Nothing is copied.

        It takes the user, title and labels as they stood then. It cannot start inside a tool
        exchange or a rewrite, or between a context message and its user message.
        """
        return SessionHandle(
            sessions.fork(self._stream, id, version, title, labels), self._features
        )

    def archive(self, *, reason: str = "") -> Receipt:
        """Close the session for good. It still reads, replays and forks."""
        reason = checked_text(reason, "reason")
        return self._commit(lambda session: session.archive(reason), exclusive=True)

    def checkpoint(
        self,
        *,
        goal: str | None = None,
        state: str | None = None,
        completed: Iterable[str] | None = None,
        in_progress: Iterable[str] | None = None,
        blockers: Iterable[str] | None = None,
        notes: str | None = None,
        load: Iterable[str] | None = None,
        log: str | None = None,
    ) -> Receipt:
        """Record a milestone in the session's `note`. If it changes nothing, nothing is written.

        What is left out stays as it was. `completed` is added to, and leaves `in_progress`.
        """
        texts = {"goal": goal, "state": state, "notes": notes, "log": log}
        lists = {"completed": completed, "in_progress": in_progress, "blockers": blockers}
        fields = note.checked({**texts, **lists, "load": load})

        def decide(session: Session) -> list[Event]:
            session.require_unarchived()
            return note.checkpoint(self.note(), fields)

        return self._commit(decide)

    def remember(
        self,
        text: str,
        *,
        kind: Kind = "fact",
        area: str | None = None,
        why: str | None = None,
        key: str | None = None,
        path: str | None = None,
        shared: bool = False,
        supersedes: str | Knowledge | Iterable[str | Knowledge] = (),
        cites: int | Message | Iterable[int | Message] = (),
    ) -> Knowledge:
        """Record knowledge for this user's later sessions, or if `shared` for the whole tenant.

        A repeat reinforces the entry. `key` names what it answers, so that rivals are flagged.
        Erasing a message that it `cites` erases it too.
        """
        details = {"area": area, "why": why, "key": key, "path": path}
        new = proposed(text, kind, **details, shared=shared)
        return knowledge.remember(self._stream, new, supersedes, cites)

    def bridge(
        self,
        *,
        trigger: Literal["request", "task", "topic"] = "request",
        extractor: Extractor | None = None,
    ) -> Receipt:
        """Take a snapshot of what is new, now or as soon as the open calls are answered.

        `trigger` is "request", "task" or "topic". An error from the `extractor` is raised, and the
        next extraction covers what was missed.
        """
        return drive(bridge.bridge(self._stream, self._features, trigger, extractor))

    def end(
        self, *, no_writeback: str | None = None, extractor: Extractor | None = None
    ) -> Receipt:
        """Bridge and archive. If no knowledge was recorded, `no_writeback` must say why not."""
        with self._holding():
            return drive(bridge.end(self._stream, self._features, no_writeback, extractor))

    def handoff(
        self, id: str | None = None, *, budget: int = 4000, pins: bool = True
    ) -> "SessionHandle":
        """Archive this session, and return a new one that holds a briefing for its first turn.

        Pinned messages are quoted whole, beyond `budget`, unless `pins` is false. Handing off
        again gives the same session.

        The briefing has the user's first 3 and latest 200 requests, the decisions, the note with at
        least the last 40 lines of its log, the last summary, unknown calls, key files and the work,
        as far as `budget` allows.
        """
        terms = Terms(checked_count(budget, "budget", least=20), bool(pins))
        with self._holding():
            successor = handoff.hand_off(self._stream, self._features, id, terms)
        return SessionHandle(successor, self._features)

    def execute(self, fold: type[F], command: Command[F], *, key: str | None = None) -> Receipt:
        """Run a team's own command on the state of `fold`, and commit its events to this session.

        A repeated `key` returns the first receipt and writes nothing.
        """
        return following(self._stream, fold).execute(command, key)

    def commit(
        self, build: Callable[[Batch], object], *, key: str | None = None, content: object = None
    ) -> Receipt:
        """Write all the steps that `build` takes on a `Batch`, or none. It may be run again.

        Like `append`, it raises `Conflict` if another writer has moved the conversation on. A
        repeated `key` returns the first receipt, or is `KeyReused` if its `content` differs.
        """
        asked = None if key is None else fingerprint(["commit", clean_json(content)])
        batch = None

        def decide(session: Session) -> list[Event]:
            nonlocal batch
            self._building = True
            try:
                build(batch := Batch(self._stream))
            finally:
                self._building = False
                session.require_unarchived()  # Only now is it known what the batch has to pay.
            if batch._erased:
                raise batch._erased
            check_claim(batch._draft.events)
            # Reading a fold takes in any erasure, and the steps before that rest on erased text.
            fresh = self._stream.state
            return batch._draft.events if fresh is session else decide(fresh)

        try:
            with owners.recording(self._stream) as check_claim:
                return self._commit(decide, exclusive=True, key=key, content=asked)
        except (SessionArchived, SessionErased, TurnLost):  # No retry can store its model calls.
            for ending in batch._endings if batch else ():
                with suppress(SessionErased):
                    payments.pay(self._stream, ending)
            raise

    def _restore(self) -> None:
        super()._restore()
        if self._building:  # A commit now would take the versions that the batch has counted on.
            return
        try:
            compaction.restore(self._stream, self._features, reading=not self._stream.owner)
        except (StoreError, TurnLost) as error:  # One who may not write must still be able to read.
            detail = f"An erased summary could not be written again. {error}"
            log.warning("summary_not_restored", session=self.id, detail=detail)

    def _add(
        self,
        command: Callable[[Session, Sequence[Message]], list[Event]],
        messages: Iterable[Message],
        key: str | None,
    ) -> Receipt:
        admitted = [admit(message) for message in messages]
        content = None if key is None else fingerprint(admitted)
        return self._commit(
            lambda session: command(session, admitted), exclusive=True, key=key, content=content
        )

    def _commit(
        self,
        decide: Callable[[Session], list[Event]],
        *,
        exclusive: bool = False,
        key: str | None = None,
        content: bytes | None = None,
    ) -> Receipt:
        try:  # What `_holding` does, at a tenth of the cost.
            return self._stream.commit(decide, exclusive=exclusive, key=key, fingerprint=content)
        except SessionHeld as held:
            held.session = self
            raise

    @contextmanager
    def _holding(self) -> Iterator[None]:
        try:
            yield
        except SessionHeld as held:
            held.session = self
            raise

    def _key_of(self, call: Call) -> str:
        # Ids are reused across turns. An id means the call that this handle's owner has seen.
        if isinstance(call, OpenCall):
            return call.key
        name = checked_text(call.id if isinstance(call, ToolCall) else call, "call id")
        stream = self._stream
        if stream.behind_since:
            stream = Stream(stream.scope, stream.id, Session, stream.behind_since)
        try:
            return stream.state.key_of(tool_calls.find(stream.state, name))
        except CallNotFound:
            return name

    def _now(self) -> datetime:
        return self._stream.scope.now()


def _version(item: int | Message) -> int:
    return checked_count(item.version if isinstance(item, Message) else item, "version", least=1)
