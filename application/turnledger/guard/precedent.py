"""What the guard of a recorded session knew, for the guard that replays it.

A request depends on more than the host's code: on what providers told that guard in other sessions,
and on where its clips were kept. A replay takes those from the record, and leaves alone what
today's guard has learned.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakValueDictionary, ref

from turnledger.api.session import SessionHandle
from turnledger_domain.messages import Message
from turnledger_domain.model_calls.events import LastCall, ModelCalled

_calling = ContextVar[SessionHandle | None]("turnledger_calling", default=None)
_offered = ContextVar["ref[Precedent] | None"]("turnledger_offered", default=None)
_followed = WeakValueDictionary[object, "Precedent"]()


class Precedent:
    """`clipped` has the whole of each clipped message, and `windows` those that errors stated."""

    def __init__(self, clipped: Sequence[Message], due: Callable[[], ModelCalled | None]) -> None:
        self.clipped, self.due = clipped, due
        self.windows: dict[tuple[str, str], int] = {}
        self._logs: dict[int, object] = {}  # Kept, so that no other log is given the same `id`.
        self._history: list[object] = []

    def offer(self, history: Sequence[Message]) -> None:
        """To the first call of a session that is about to be made with this history.

        That call may compact or clip before any `send` is called, and neither can be undone.
        """
        if any(message.role == "user" for message in history):
            self._history = [message.text for message in history]
            _offered.set(ref(self))

    def is_offered_to(self, session: SessionHandle) -> bool:
        if session.state(LastCall).attempt.number:
            return False
        return [m.text for m in session.history()[: len(self._history)]] == self._history

    def lead(self, session: SessionHandle) -> None:
        """From now on, whichever guard and handle the session is called with."""
        log = session._stream.scope.log
        self._logs[id(log)], _followed[_key(session)] = log, self

    def lead_the_caller(self) -> bool:
        """For a `send` that the host has wrapped. True if the guard had not known until now."""
        session = _calling.get()
        if session is None or session._compacting or precedent_of(session) is self:
            return False
        self.lead(session)
        return True


def precedent_of(session: SessionHandle) -> Precedent | None:
    if _followed and (followed := _followed.get(_key(session))):
        return followed
    offered = reference() if (reference := _offered.get()) else None
    return offered if offered and offered.is_offered_to(session) else None


@contextmanager
def calling(session: SessionHandle) -> Iterator[None]:
    token = _calling.set(session)
    try:
        yield
    finally:
        _calling.reset(token)


def _key(session: SessionHandle) -> object:
    return id(session._stream.scope.log), session._stream.id
