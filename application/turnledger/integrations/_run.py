"""One run of a framework's agent. What may happen in it is decided here, for every adapter."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple, NoReturn, Self, TypeVar

from turnledger import (
    AsyncTurn,
    CallConflict,
    CallNotFound,
    CallUnrecorded,
    Conflict,
    Erased,
    LedgerError,
    Message,
    SessionBusy,
    SessionHandle,
    ToolCall,
    Turn,
    TurnAnswered,
    TurnLost,
)
from turnledger.extend import STAND_IN, Batch, ForkSafeLock, checked_text, in_thread
from turnledger.integrations._shared import Link, adopt, committed, first_of_each_id

R = TypeVar("R")

Build = Callable[[SessionHandle, Batch], R]


class Terms(NamedTuple):
    """As in `session.turn`."""

    wait: float = 0
    lease: float = 60
    unanswered: Literal["hold", "unknown"] = "hold"
    key: str | None = None


class Run:
    """A turn, on one handle that the framework's threads share. Enter it, sync or async.

    It reads and writes as a `Link` does, and its methods block. Its session is the `user`'s before
    anything is stored, and is never made again once it has been erased. A run that is `opening`
    brings new input, so any open call holds it. Any other goes on from a pause or a crash.
    `answering` picks the ids of the open calls whose results the host brings, which hold nothing.

    A key names new input. If its run has finished, entering raises `TurnAnswered`. If that run
    failed, this one `is_repeated`: the input is stored, and must not be given again.
    """

    session: SessionHandle
    _turn: Turn

    def __init__(
        self,
        link: Link,
        terms: Terms,
        *,
        user: str | None,
        opening: bool,
        answering: Callable[[SessionHandle], Iterable[str]] = lambda _: (),
    ) -> None:
        self._answering = answering
        self.link, self.id = link, link.id
        self._terms, self._user, self._opening = terms, user, opening
        self._lock = ForkSafeLock(reentrant=True)
        self._started: set[str] = set()
        self._attempts: set[int] = set()
        self.is_claimed = self.has_ended = self._is_overtaken = False

    def __enter__(self) -> Self:
        self._prepare().__enter__()
        return self._entered()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            if self.has_ended:
                return
            with suppress(LedgerError):
                for number in sorted(self._attempts):
                    failed = kind is not None and issubclass(kind, Exception)
                    self.end_model_call(number, outcome="failed" if failed else "abandoned")
            self.has_ended = True
            self._turn.__exit__(kind)
            self.link.take_back(self.session)

    async def __aenter__(self) -> Self:
        await AsyncTurn(await in_thread(self._prepare), in_thread).__aenter__()
        return self._entered()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await in_thread(lambda: self.__exit__(kind))

    @property
    def is_repeated(self) -> bool:
        return self._turn.repeated

    @property
    def has_its_reply(self) -> bool:
        """A repeated run's first worker may have died between its reply and the end of its turn."""
        last = self.session.context()[-1:] if self.is_repeated and self._turn.replies else []
        return any(message.role == "assistant" and not message.tool_calls for message in last)

    def end_as_answered(self) -> NoReturn:
        self.__exit__(None)
        error = TurnAnswered(
            f"Session {self.id} has already run the request with this key, so nothing was run. "
            "Answer with this error's replies, and give a new request a new key."
        )
        error.replies = self._turn.replies
        raise error

    def unclaimed(self) -> Self:
        """Begin without a claim, where the framework will not say when the run ends.

        It is refused as any run is. If another then overtakes it, its next write is `SessionBusy`.
        """
        self._prepare().check()
        return self

    @contextmanager
    def current(self, *, user: str | None = None) -> Iterator[SessionHandle]:
        """The session as it stands, for this thread alone."""
        with self._lock:
            self._require_running()
            self._catch_up()
            yield self.session

    def write(
        self, build: Build[R], *, user: str | None = None, results: Iterable[Message] = ()
    ) -> R:
        """Commit, unless the run must stop: its turn was taken, or what it has read was erased.

        It then stores only those of `results` that answer calls which it started, and raises.
        """

        def unless_erased(session: SessionHandle, batch: Batch) -> R:
            self.require_unerased()
            result = build(session, batch)
            self.require_unerased()
            return result

        with self._lock:
            try:
                return self._commit(unless_erased)
            except (Erased, TurnLost, SessionBusy):
                with suppress(LedgerError):
                    self._report(results)
                if self.is_claimed and not self.has_ended:
                    self._turn.check()  # `TurnLost` goes first, since it must not be retried.
                raise

    def require_unerased(self) -> None:
        """The framework keeps the history in memory, and would send it and store it again."""
        with self._lock:
            if self._turn.erased:
                raise Erased(
                    f"Part of session {self.id} was erased during this run, which had read it. "
                    "The run was stopped, so that none of that is stored again. Start another."
                )

    def require_no_open_call(self, new: Iterable[Message]) -> None:
        """An unclaimed run shows that it is `opening` only when it stores its `new` input."""
        with self._lock:
            if not self.is_claimed and self.session.open_calls:
                self._catch_up()
                ids = [message.result.call_id for message in new if message.result]
                ids += self._answering(self.session)
                self.session.turn(opening=True, answering=ids).check()

    def before_tool(self, call_id: str, record: Build[object] | None = None) -> Message | None:
        """Commit that a tool starts, and return None. Or return the result to use in its place.

        `record` runs first in the same commit, to put the call in the live context. To reach a
        call that waits, the host must have approved it in its own framework.
        """
        id = checked_text(call_id, "call id")

        def start(session: SessionHandle, batch: Batch) -> Message | None:
            if record:
                record(session, batch)
            call = next((c for c in first_of_each_id(batch.open_calls) if c.id == id), None)
            if call is None:
                if answer := answer_to(batch.context(), id):
                    return answer
                raise CallNotFound(f"Session {self.id} has no call {id!r}, so it was not run.")
            # Under a claim, the turn's lease says whether the worker lives.
            lease = 0 if self.is_claimed else self._terms.lease
            if call.state == "started" and id in self._started:
                batch.renew_lease(id, lease=lease)
                return None
            if call.state == "waiting":
                batch.decide(id, approved=True, reason="The host ran it.")
            batch.start_call(id, lease=lease)
            return None

        with self._lock:
            if (answer := self.write(start)) is None:
                self._started.add(id)
            return answer

    def begin_model_call(
        self,
        format: str,
        request: Mapping[str, Any],
        record: Build[object] | None = None,
        *,
        results: Iterable[Message] = (),
        provider: str | None = None,
    ) -> int:
        """`record` runs first in the same commit. Leaving the run ends an unfinished call."""

        def begin(session: SessionHandle, batch: Batch) -> int:
            if record:
                record(session, batch)
            return batch.begin_model_call(format, request, provider=provider or None)

        with self._lock:
            self._attempts.add(number := self.write(begin, results=results))
            return number

    def end_model_call(self, number: int, **facts: Any) -> None:
        """It holds no text, so what was paid for is counted even if the run must stop."""

        def end(_: SessionHandle, batch: Batch) -> None:
            batch.end_model_call(number, **facts)

        with self._lock:
            self._attempts.discard(number)
            try:
                self._commit(end)
            except SessionBusy:
                if not self.has_ended:
                    self.session.refresh()
                    committed(self.session, end)
                raise

    def _prepare(self) -> Turn:
        self.session = self.link.lend(user=self._user)
        wait, lease, unanswered, key = self._terms
        self._turn = self.session.turn(
            key=key if self._opening else None,
            wait=wait,
            lease=lease,
            unanswered=unanswered,
            opening=self._opening,
            answering=lambda: self._answering(self.session),
        )
        self._turn.is_current = False  # A framework ends its run in whatever thread it likes.
        return self._turn

    def _entered(self) -> Self:
        if self._turn.answered and self.is_repeated:
            self.end_as_answered()
        self.is_claimed = True
        return self

    def _commit(self, build: Build[R]) -> R:
        self._require_running()
        while True:
            try:
                return committed(self.session, build)
            except (CallConflict, TurnLost):
                raise
            except Conflict:
                self._catch_up()

    def _catch_up(self) -> None:
        if self.is_claimed:
            return self.session.refresh()
        before = _said(self.session)
        self.session.refresh()
        self._is_overtaken |= _said(self.session) != before
        return self._require_running()

    def _require_running(self) -> None:
        if self.has_ended or self._is_overtaken:
            raise SessionBusy(
                f"This run of session {self.id} has ended, or another has gone on past it, so "
                "nothing was written. Start it again."
            )

    def _report(self, results: Iterable[Message]) -> None:
        own = [m for m in results if m.result and m.result.call_id in self._started]

        def report(_: SessionHandle, batch: Batch) -> None:
            # A call that was itself erased may be quoted by its result.
            erased = {m.version for m in batch.context() if m.erased}
            calls = (*batch.open_calls, *self.session.unknown_calls)
            ids = {call.id for call in calls if call.started_at and call.version not in erased}
            batch.adopt(m for m in own if m.result and m.result.call_id in ids)

        if own and not self.has_ended:
            self.session.refresh()
            committed(self.session, report)


def _said(session: SessionHandle) -> list[int]:
    """Results are left out: an operator may add one while the run goes on."""
    return [message.version for message in session.context() if not message.result]


def answer_to(live: Sequence[Message], call_id: str) -> Message | None:
    """The result of the newest call with that id, or its correction."""
    answer = None
    for message in reversed(live):
        if any(call.id == call_id for call in message.tool_calls):
            return answer
        if message.result and message.result.call_id == call_id:
            answer = answer or message
    return None


def stand_in(call_id: str, name: str) -> Message:
    """A call without its arguments, for when no text may be stored: encrypted, or nobody's yet."""
    return Message("assistant", (ToolCall(call_id, name, "{}"),), origin=STAND_IN)


def drop_stand_ins(batch: Batch, call_ids: Iterable[str]) -> None:
    """The host has the results of these calls, and stores them in its own way."""
    ids, live = set(call_ids), (m for m in batch.context() if m.origin == STAND_IN)
    withdraw(batch, [m.version for m in live if any(call.id in ids for call in m.tool_calls)])


def withdraw(batch: Batch, versions: Collection[int]) -> None:
    """Take out messages whose calls are over, and whose results the ledger will not be given."""
    if not versions:
        return
    # A started call that left without a result would be reported as unknown for good.
    calls = [call for call in batch.open_calls if call.version in versions and call.started_at]
    adopt(batch, [Message.tool_result(call.id, "The host has the result.") for call in calls])
    live = batch.context()
    ids = {call.id for m in live if m.version in versions for call in m.tool_calls}
    results = (m for m in live if m.version > min(versions) and m.result)
    ends = [m.version for m in results if m.result and m.result.call_id in ids]
    batch.retract([*versions, *ends], reason="The host keeps this call in its own way.")


def withheld(request: Mapping[str, Any]) -> dict[str, Any]:
    """What is recorded of a model call when none of its text may be."""
    return {"model": request.get("model"), "input": [], "withheld": True}


def unrecorded(batch: Batch, new: Iterable[Message]) -> list[str]:
    """The tools that a bare store first hears of with their results. Ask before adding `new`."""
    started = {call.id for call in batch.open_calls if call.state == "started"}
    names = {call.id: call.name for call in batch.open_calls}
    found = []
    for message in new:
        names |= {call.id: call.name for call in message.tool_calls}
        result = message.result
        if result and not result.outcome and result.call_id in names.keys() - started:
            found.append(names[result.call_id])
    return found


def refuse_unrecorded(id: str, tools: Sequence[str], fix: str) -> None:
    """Call it once they are stored."""
    if tools:
        raise CallUnrecorded(
            f"{tools[0]} ran before session {id} heard of it, so a crash in it would have left no "
            f"trace, and it could have run twice. The call and its result are stored. {fix} "
            "To go without that protection, pass accept_unrecorded_calls=True."
        )
