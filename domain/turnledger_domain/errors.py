"""Every error that a caller can meet. Each has a stable `code` and says what to do next."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from turnledger_domain.calls import OpenCall


class LedgerError(Exception):
    """The base of all Turnledger errors.

    `retryable` says whether the same command can succeed later with nothing put right by hand.
    If a model had already answered, `reply` is that answer.

    Its text is for developers, and may name ids, paths and content. A service answers with
    `http_status` and `public_text`, which depend on nothing that is stored.
    """

    code: ClassVar[str] = "ledger_error"
    retryable: bool = False
    reply: Any = None
    http_status: int = 500
    public_text: ClassVar[str] = "Something went wrong on our side."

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
    http_status = 400
    public_text = "The request is not valid."


class InvalidMessage(InvalidArgument):
    """A message is malformed, over a limit or out of place. Nothing was written."""

    code = "invalid_message"
    http_status = 400
    public_text = "That message cannot be accepted."


class InvalidTranscript(InvalidArgument):
    """A file cannot be imported. The text names the file, the line and the cause."""

    code = "invalid_transcript"
    http_status = 400
    public_text = "That file cannot be imported."


class SessionNotFound(LedgerError, LookupError):
    """This tenant, or this user, has no session with that id."""

    code = "session_not_found"
    http_status = 404
    public_text = "There is no such conversation."


class AggregateNotFound(LedgerError, LookupError):
    """This tenant, or this user, has no work or other aggregate with that id."""

    code = "aggregate_not_found"
    http_status = 404
    public_text = "There is no such item."


class SessionExists(LedgerError):
    """The id is taken."""

    code = "session_exists"
    http_status = 409
    public_text = "That id cannot be used. Choose another."


class SessionArchived(LedgerError):
    """The session takes no more commands. It still reads, replays and forks."""

    code = "session_archived"
    http_status = 409
    public_text = "This conversation is closed. Start a new one."


class SessionHeld(LedgerError):
    """A tool call has no result. `session` is a handle on which to resolve `open_calls`."""

    code = "session_held"
    http_status = 409
    public_text = "An action in this conversation must be approved or checked before it goes on."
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
    http_status = 500
    public_text = "This conversation cannot be opened."

    def __init__(self, text: str, *, session_id: str, version: int, reason: str) -> None:
        super().__init__(text)
        self.session_id = session_id
        self.version = version
        self.reason = reason


class Conflict(LedgerError):
    """Another writer got there first. Nothing was written."""

    code = "conflict"
    http_status = 409
    public_text = "Something changed in the meantime. Reload to see what."
    retryable = True


class CallConflict(Conflict):
    """The call is already started, decided or answered, or is waiting for approval."""

    code = "call_conflict"
    http_status = 409
    public_text = "That cannot be done to the action as it now stands."
    retryable = False


class SessionBusy(LedgerError):
    """Another worker's turn is running. Nothing was written."""

    code = "session_busy"
    http_status = 409
    public_text = "A reply is still being written. Try again in a moment."
    retryable = True


class TurnLost(Conflict):
    """This turn's lease ran out, and another worker has taken the session over."""

    code = "turn_lost"
    http_status = 409
    public_text = "This reply was interrupted. Reload the conversation."
    retryable = False


class TurnAnswered(LedgerError):
    """A framework's run with this key has finished already. `replies` has what the model said."""

    code = "turn_answered"
    http_status = 409
    public_text = "This request has already been answered."
    replies: Sequence[Any] = ()


class CallNotFound(InvalidMessage, LookupError):
    """The session has no call with that id or key."""

    code = "call_not_found"
    http_status = 404
    public_text = "There is no such action."


class CallUnrecorded(LedgerError):
    """A framework ran a tool before the ledger heard of it. The call and its result are stored."""

    code = "call_unrecorded"


class KeyReused(LedgerError):
    """An idempotency key came again with other content, or after its session was erased whole."""

    code = "key_reused"
    http_status = 422
    public_text = "This request's key has been used before. A new request needs a new key."


class WorkRuleBroken(LedgerError):
    """A work refused a command. `rule` is the stable name of the rule that it would break.

    - `questions_answered`: no question is open when the plan is made or revised.
    - `one_plan`, `plan_first`: there is one plan, and it comes before tasks, delegation and review.
    - `in_the_plan`, `in_the_draft`: the task, reviewer or question exists.
    - `no_cycles`, `distinct_ids`: dependencies form no cycle, and no task has a reviewer's id.
    - `dependencies_first`, `unblock_first`: a task starts only when it is ready.
    - `one_claim`: a task in progress is not started again, and only a handle that has seen its
      claim ends it.
    - `task_is_current`, `plan_is_current`: the handle has seen the task's block and revisions, and
      before finishing, the plan's.
    - `start_first`, `evidence_given`: completing needs a start and evidence.
    - `done_once`: only a rejection or a revision reopens a done task.
    - `tasks_done`: every task is completed or cancelled before a review, and before finishing.
    - `review_is_current`: nothing has changed since the handle saw the work, or since `as_of`.
    - `all_approved`: every reviewer's approval stands.
    - `finished_for_good`: a finished work takes no more commands.
    """

    code = "work_rule_broken"
    http_status = 409
    public_text = "That cannot be done to the work as it now stands."

    def __init__(self, text: str, *, rule: str) -> None:
        super().__init__(text)
        self.rule = rule


class EmptySummary(LedgerError):
    """The summarizer returned no text, so nothing was compacted."""

    code = "empty_summary"
    http_status = 502
    public_text = "The model gave no answer. Try again."
    retryable = True


class WritebackMissing(LedgerError):
    """A session that has recorded no knowledge was to be ended, and no reason was given."""

    code = "writeback_missing"
    http_status = 409
    public_text = "This conversation cannot be closed yet."


class ContextOverflow(LedgerError):
    """A request cannot be made to fit the model's window. The text names its largest parts."""

    code = "context_overflow"
    http_status = 413
    public_text = "That is too long for the model. Start a new conversation with less."


class ReplyIncomplete(LedgerError):
    """A stream ended early, or a reply reports a failure that its SDK does not raise."""

    code = "reply_incomplete"
    http_status = 502
    public_text = "The model did not finish its reply. Try again."
    retryable = True


class ReplayMismatch(LedgerError):
    """A request, built again from a sound log, does not match the digest that was recorded."""

    code = "replay_mismatch"


class Diverged(LedgerError, AssertionError):
    """Today's code did not do what a `Recording` holds.

    `call` is the number of the model call at which, or in whose tool calls, the two parted.
    `message` is the first message of its request that differs, counted from 1, if one does.
    """

    code = "diverged"

    def __init__(self, text: str, *, call: int | None = None, message: int | None = None) -> None:
        super().__init__(text)
        self.call, self.message = call, message


class Erased(LedgerError):
    """What was asked for depends on content that has been erased."""

    code = "erased"
    http_status = 410
    public_text = "That content has been deleted."


class SessionErased(SessionNotFound, Erased):
    """The session was erased whole. Its id can be used again."""

    code = "session_erased"


class Preserved(LedgerError):
    """An erasure would reach what `preservations` cover, so nothing was erased."""

    code = "preserved"
    http_status = 409
    public_text = "That cannot be deleted at present."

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
        if retryable:
            self.http_status = 503


class StoreNotFound(StoreError):
    """There is no store at that URL, and the caller asked not to create one."""

    code = "store_not_found"


class Unsupported(StoreError):
    """This store cannot do that. Nothing was written."""

    code = "unsupported"
    http_status = 501


class LogRewound(StoreError):
    """The log no longer has an event that was read from it."""

    code = "log_rewound"


class KeyringError(StoreError):
    """A key is missing, wrong or out of reach. The log is neither damaged nor erased."""

    code = "keyring_error"


def closed() -> StoreError:
    return StoreError("This ledger is closed. Open a new one.")
