"""Every error that a caller can meet. Each has a stable `code` and says what to do next."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from turnledger_domain.calls import OpenCall


class LedgerError(Exception):
    """The base of all Turnledger errors.

    `retryable` says whether the same command can succeed later with nothing put right by hand.
    If a model had already answered, `reply` is that answer.
    """

    code: ClassVar[str] = "ledger_error"
    retryable: bool = False
    reply: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Errors cross process pools, but subclasses have their own signatures and a session
        # handle cannot travel.
        state = {name: value for name, value in vars(self).items() if name != "session"}
        return _revive, (type(self), self.args), state


def _revive(kind: type[LedgerError], args: tuple[Any, ...]) -> LedgerError:
    return kind.__new__(kind, *args)


class InvalidArgument(LedgerError, ValueError):
    """An id, version, option or URL cannot be used. Nothing was written."""

    code = "invalid_argument"


class InvalidMessage(InvalidArgument):
    """A message is malformed, over a limit or out of place. Nothing was written."""

    code = "invalid_message"


class InvalidTranscript(InvalidArgument):
    """A file cannot be imported. The text names the file, the line and the cause."""

    code = "invalid_transcript"


class SessionNotFound(LedgerError, LookupError):
    """This tenant, or this user, has no session with that id."""

    code = "session_not_found"


class AggregateNotFound(LedgerError, LookupError):
    """This tenant, or this user, has no work or other aggregate with that id."""

    code = "aggregate_not_found"


class SessionExists(LedgerError):
    """The id is taken."""

    code = "session_exists"


class SessionArchived(LedgerError):
    """The session takes no more commands. It still reads, replays and forks."""

    code = "session_archived"


class SessionHeld(LedgerError):
    """A tool call has no result. `session` is a handle on which to resolve `open_calls`."""

    code = "session_held"
    session: Any = None

    def __init__(self, text: str, *, session_id: str, open_calls: Sequence["OpenCall"]) -> None:
        super().__init__(text)
        self.session_id = session_id
        self.open_calls = list(open_calls)


class CallsOpen(SessionHeld, InvalidMessage):
    """A message or an edit has to wait until the open calls are answered."""

    code = "session_held"


class SessionQuarantined(LedgerError):
    """An event is changed, missing or out of order. `version` is the first bad one."""

    code = "session_quarantined"

    def __init__(self, text: str, *, session_id: str, version: int, reason: str) -> None:
        super().__init__(text)
        self.session_id = session_id
        self.version = version
        self.reason = reason


class Conflict(LedgerError):
    """Another writer got there first. Nothing was written."""

    code = "conflict"
    retryable = True


class CallConflict(Conflict):
    """The call is already started, decided or answered, or is waiting for approval."""

    code = "call_conflict"
    retryable = False


class SessionBusy(LedgerError):
    """Another worker's turn is running. Nothing was written."""

    code = "session_busy"
    retryable = True


class TurnLost(Conflict):
    """This turn's lease ran out, and another worker has taken the session over."""

    code = "turn_lost"
    retryable = False


class TurnAnswered(LedgerError):
    """A framework's run with this key has finished already. `replies` has what the model said."""

    code = "turn_answered"
    replies: Sequence[Any] = ()


class CallNotFound(InvalidMessage, LookupError):
    """The session has no call with that id or key."""

    code = "call_not_found"


class CallUnrecorded(LedgerError):
    """A framework ran a tool before the ledger heard of it. The call and its result are stored."""

    code = "call_unrecorded"


class KeyReused(LedgerError):
    """An idempotency key came again with other content, or after its session was erased whole."""

    code = "key_reused"


class WorkRuleBroken(LedgerError):
    """A work refused a command. `rule` is the stable name of the rule that it would break."""

    code = "work_rule_broken"

    def __init__(self, text: str, *, rule: str) -> None:
        super().__init__(text)
        self.rule = rule


class EmptySummary(LedgerError):
    """The summarizer returned no text, so nothing was compacted."""

    code = "empty_summary"
    retryable = True


class WritebackMissing(LedgerError):
    """A session that has recorded no knowledge was to be ended, and no reason was given."""

    code = "writeback_missing"


class ContextOverflow(LedgerError):
    """A request cannot be made to fit the model's window. The text names its largest parts."""

    code = "context_overflow"


class ReplyIncomplete(LedgerError):
    """A stream ended early, or a reply reports a failure that its SDK does not raise."""

    code = "reply_incomplete"
    retryable = True


class ReplayMismatch(LedgerError):
    """A request, built again from a sound log, does not match the digest that was recorded."""

    code = "replay_mismatch"


class Erased(LedgerError):
    """What was asked for depends on content that has been erased."""

    code = "erased"


class SessionErased(SessionNotFound, Erased):
    """The session was erased whole. Its id can be used again."""

    code = "session_erased"


class Preserved(LedgerError):
    """An erasure would reach what `preservations` cover, so nothing was erased."""

    code = "preserved"

    def __init__(self, text: str, *, preservations: Sequence[str] = ()) -> None:
        super().__init__(text)
        self.preservations = list(preservations)


class NewerFormat(LedgerError):
    """The data is whole, but was written by newer code than this."""

    code = "newer_format"


class ProjectionFailed(LedgerError):
    """A projection raised. The log and the other views are unaffected."""

    code = "projection_failed"


class MissingExtra(LedgerError, ImportError):
    """An optional dependency is not installed. `extra` names the extra that brings it."""

    code = "missing_extra"

    def __init__(self, need: str, *, extra: str) -> None:
        super().__init__(f"{need}. Install it:  pip install 'turnledger[{extra}]'")
        self.extra = extra


class StoreError(LedgerError):
    """The store could not be opened, read or written."""

    code = "store_error"

    def __init__(self, text: str, *, retryable: bool = False) -> None:
        super().__init__(text)
        self.retryable = retryable


class StoreNotFound(StoreError):
    """There is no store at that URL, and the caller asked not to create one."""

    code = "store_not_found"


class Unsupported(StoreError):
    """This store cannot do that. Nothing was written."""

    code = "unsupported"


class LogRewound(StoreError):
    """The log no longer has an event that was read from it."""

    code = "log_rewound"


def closed() -> StoreError:
    return StoreError("This ledger is closed. Open a new one.")
