"""The SDK's `Session` protocol."""

import logging
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from typing import Any, Literal, NamedTuple

from agents import RunContextWrapper, RunHooks, TResponseInputItem
from agents.memory import (
    SessionABC,
    SessionSettings,
    coerce_session_settings,
    resolve_session_limit,
)

from turnledger import (
    AsyncSessionHandle,
    Erased,
    InvalidArgument,
    Ledger,
    LedgerError,
    Message,
    Recorded,
    SessionHandle,
    SummaryRequest,
)
from turnledger.extend import (
    Appended,
    Batch,
    Fold,
    ForkSafeLock,
    as_copy,
    checked_id,
    in_thread,
    original_of,
)
from turnledger.integrations._run import Run, Terms
from turnledger.integrations._shared import Link
from turnledger.integrations.openai_agents import callers, compaction, live_context
from turnledger.integrations.openai_agents.hooks import LedgerHooks
from turnledger.integrations.openai_agents.messages import Item, is_sealed, to_items, to_message
from turnledger.integrations.openai_agents.recorder import Recorder, pending_calls
from turnledger.integrations.openai_agents.responses import Meter

_log = logging.getLogger("turnledger")

RUNNING: ContextVar[tuple[tuple["LedgerSession", Recorder], ...]] = ContextVar(
    "running", default=()
)
"""The runs of `LedgerRunner` that this task is in. The SDK's wrappers pass no context on."""


class Snapshot(NamedTuple):
    """What the SDK's compaction asks of a store that can replace its newest items at once."""

    items: list[Item]
    complete: bool
    replace_suffix: Callable[[int, list[Item]], Awaitable[bool]]


@dataclass
class _Attempt:
    """One `add_items`. If it was committed, its items are the first messages `after` a version."""

    items: list[Item]
    after: int | None = None


class LedgerSession(SessionABC):
    """Pass it to `LedgerRunner.run` as `session`. The first run or write creates the session.

    With a `user`, every method refuses another's session, and claims one that has none. Between
    turns, a context of more than `compact_above` tokens is compacted to a summary and `keep_turns`
    turns. `wait`, `lease` and `unanswered` are those of `session.turn`. Say that it is `encrypted`
    if a wrapper of your own encrypts only part of each item.
    """

    def __init__(
        self,
        session_id: str,
        ledger: Ledger,
        user: str | None = None,
        *,
        session_settings: SessionSettings | dict[str, Any] | None = None,
        compact_above: int | None = None,
        keep_turns: int = 4,
        summarizer: Callable[[SummaryRequest], str | Awaitable[str]] | None = None,
        wait: float = 0,
        lease: float = 60,
        unanswered: Literal["hold", "unknown"] = "hold",
        encrypted: bool = False,
        accept_unrecorded_calls: bool = False,
    ) -> None:
        for name, count in (("compact_above", compact_above or 0), ("keep_turns", keep_turns)):
            if not isinstance(count, int) or count < 0:
                raise InvalidArgument(f"{name} must be a whole number from 0 up, not {count!r}.")
        self.session_id = session_id
        self.session_settings: SessionSettings | None = (
            SessionSettings()
            if session_settings is None
            else coerce_session_settings(session_settings)
        )
        self._link, self._items = Link(ledger, session_id), live_context.Items()
        self._user = None if user is None else checked_id(user, "user")
        self._terms, self._encrypted = Terms(wait, lease, unanswered), encrypted
        self._accepts_unrecorded = accept_unrecorded_calls
        self._hooks = LedgerHooks(lambda run: None if self._claimed() else self._recorder(run))
        self._unclaimed: dict[int, Recorder] = {}
        self._lock, self._items_lock = ForkSafeLock(), ForkSafeLock()
        self._above, self._keep_turns, self._summarizer = compact_above, keep_turns, summarizer
        self._considered: Message | None = None
        self._failed: _Attempt | None = None
        self._cached_from = 0

    @property
    def hooks(self) -> RunHooks[Any]:
        """For code that must call the SDK's `Runner` itself. `LedgerRunner` does not need them.

        With these alone a run is not a turn, so `wait` does nothing, and `lease` is the seconds
        that a tool may take. A failed model call has the outcome `unknown`.
        """
        return self._hooks

    # The runner passes `wrapper` only if all four methods take it. Other callers pass none.
    async def get_items(
        self, limit: int | None = None, *, wrapper: RunContextWrapper[Any] | None = None
    ) -> list[TResponseInputItem]:
        """The newest `limit` items, oldest first. Below 0 it gives all, as `SQLiteSession` does."""
        window, wrapper = self._take_history_window(), wrapper or callers.run_context()
        if wrapper is not None and limit is None:  # A turn may have ended on a tool.
            await self._compact_if_large()
        limit = resolve_session_limit(limit, self.session_settings)
        limit = None if limit is not None and limit < 0 else limit
        if window:  # Through this the runner learns of a cut, and drops results that it stranded.
            window.limit = limit

        def read() -> list[Item]:
            if recorder := self._recorder(wrapper):
                recorder.history_was_read()
            with self._current(recorder) as session, self._items_lock:
                self._cached_from = self._cached_from or (session.version if session else 0)
                return self._items.of(live_context.visible(session) if session else [], limit)

        return await in_thread(read)

    _windowed_get_items = get_items

    async def add_items(
        self, items: list[TResponseInputItem], *, wrapper: RunContextWrapper[Any] | None = None
    ) -> None:
        """Store the items, all or none.

        A call that fails or is cancelled may have stored them. Repeating it stores them only once.
        """
        if not (given := list(items)):
            return
        wrapper, made = wrapper or callers.run_context(), callers.items_as_made() or given

        failed, self._failed = self._failed, None
        attempt = failed if failed and failed.items == given else _Attempt(given)

        def write() -> bool:
            expecting = (r for r in reversed(list(self._unclaimed.values())) if r.expects(given))
            recorder = self._recorder(wrapper) or next(expecting, None)
            messages = (
                recorder.add(given, made, wrapper) if recorder else self._add_directly(attempt)
            )
            is_reply = messages[-1].role == "assistant" and not is_sealed(given[-1])
            if recorder and is_reply and not recorder.run.is_claimed:
                self._let_go(recorder)
            return is_reply

        try:
            if await in_thread(write):
                await self._compact_if_large()
        except BaseException:
            self._failed = _Attempt(deepcopy(given), attempt.after)
            raise

    async def pop_item(
        self, *, wrapper: RunContextWrapper[Any] | None = None
    ) -> TResponseInputItem | None:
        """Take the newest item out of the live context. The history keeps it."""
        checks = callers.key_checks()

        def pop(session: SessionHandle, batch: Batch) -> Item:
            for message in reversed(shown := live_context.visible(session)):
                if items := to_items(message, shown):
                    for check in checks:
                        check(items[-1])
                    live = [m.version for m in batch.context()]
                    batch.retract(live[live.index(message.version) :], reason="pop_item")
                    return items[-1]
            return None

        popped: TResponseInputItem | None = await self._edit(pop, wrapper or callers.run_context())
        return popped

    async def clear_session(self, *, wrapper: RunContextWrapper[Any] | None = None) -> None:
        """Keep all that was said from later model calls, titles, search and briefings.

        The history stays: to remove it, use `ledger.erase`.
        """
        await self._edit(lambda _, batch: batch.clear(reason="clear_session"), wrapper)

    async def run_compaction(self, args: Mapping[str, Any] | None = None) -> None:
        """Compact if the context is large, or with `{"force": True}` whatever its size.

        It does nothing while a call is open.
        """
        await (self._compact() if args and args.get("force") else self._compact_if_large())

    # The SDK's compaction calls these two if they exist. Otherwise it clears and then adds, which
    # a crash can part. A subclass may change items on their way, so it is left to do that.
    async def _atomic_replace_items(self, items: list[Item]) -> bool:
        if type(self) is not LedgerSession:
            return False

        def replace(session: SessionHandle, batch: Batch) -> bool:
            if 0 < self._cached_from < session.state(compaction.LastErasure).version:
                raise Erased(
                    f"Part of session {session.id} was erased after the compaction read it, so "
                    "nothing was written. Compact it again."
                )
            return compaction.replace(
                batch, [message.version for message in batch.context()], items
            )

        try:
            return bool(await self._edit(replace, None))
        except Erased:  # The wrapper may have compacted its own cache, which it now drops.
            self._cached_from = 0
            raise

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[Item], bool] | None = None
    ) -> Snapshot | None:
        def listed(session: SessionHandle, _: Batch) -> list[tuple[int, Item]]:
            shown = live_context.visible(session)
            return [(m.version, item) for m in shown for item in to_items(m, shown)]

        if type(self) is not LedgerSession:
            return None
        context = callers.run_context()
        rows = await self._edit(listed, context) or []
        newest = rows[max(len(rows) - limit, 0) :]

        async def replace_suffix(start: int, output: list[Item]) -> bool:
            def replace(session: SessionHandle, batch: Batch) -> bool:
                now, old = listed(session, batch), newest[start:]
                if not old or now[-len(old) :] != old:
                    return False
                earlier = now[: -len(old)] if prune_prefix else []
                expired = takewhile(lambda row: prune_prefix and prune_prefix(row[1]), earlier)
                return compaction.replace(
                    batch, [version for version, _ in (*expired, *old)], output
                )

            return bool(await self._edit(replace, context))

        return Snapshot([item for _, item in newest], len(newest) == len(rows), replace_suffix)

    def _new_run(
        self,
        *,
        opening: bool,
        key: str | None = None,
        answering: Callable[[SessionHandle], Iterable[str]] = pending_calls,
    ) -> Run:
        terms = self._terms._replace(key=key)
        return Run(self._link, terms, user=self._user, opening=opening, answering=answering)

    def _new_recorder(self, run: Run, *, sealed: bool = False) -> Recorder:
        accepts = self._accepts_unrecorded or run.is_claimed
        return Recorder(run, sealed=sealed or self._encrypted, accepts_unrecorded=accepts)

    def _claimed(self) -> Recorder | None:
        own = (recorder for session, recorder in RUNNING.get() if session is self)
        return next((recorder for recorder in own if not recorder.run.has_ended), None)

    def _recorder(self, context: RunContextWrapper[Any] | None) -> Recorder | None:
        """The SDK's own `Runner` never says that a run has failed, so its runs take no claim."""
        if (claimed := self._claimed()) or context is None:
            return claimed
        # Each tool gets a context of its own, but all those of a run share its usage.
        key, unclaimed = id(context.usage), self._unclaimed
        with self._lock:
            if key not in unclaimed:
                unclaimed[key] = self._new_recorder(self._new_run(opening=False).unclaimed())
                Meter.of(context)
                weakref.finalize(context.usage, _forget, weakref.ref(self), key)
            return unclaimed[key]

    def _let_go(self, recorder: Recorder) -> None:
        for key, each in list(self._unclaimed.items()):
            if each is recorder:
                self._unclaimed.pop(key, None)
        recorder.run.__exit__(None)

    def _add_directly(self, attempt: _Attempt) -> list[Message]:
        messages, tried_after = list(map(to_message, attempt.items)), attempt.after

        def add(session: SessionHandle, batch: Batch, *, is_checked: bool = False) -> bool:
            if tried_after is not None and _follow(tried_after, attempt.items, batch.context()):
                attempt.after = tried_after
                return True
            # Under a wrapper that passes no context, this may be how a run begins.
            may_be_held = any(call.state != "requested" for call in batch.open_calls)
            if may_be_held and not messages[0].result and not is_checked:
                return False
            attempt.after = batch.version
            live_context.add(session, batch, _unless_put_back(batch, messages))
            return True

        if not self._link.write(add, user=self._user):
            self._new_run(opening=True).unclaimed().__exit__(None)
            self._link.write(partial(add, is_checked=True), user=self._user)
        return messages

    async def _edit(
        self, build: Callable[[SessionHandle, Batch], Any], context: RunContextWrapper[Any] | None
    ) -> Any:
        def edit() -> Any:
            target = recorder.run if (recorder := self._recorder(context)) else self._link
            with self._current(recorder) as session:
                return target.write(build, user=self._user) if session else None

        return await in_thread(edit)

    @contextmanager
    def _current(self, recorder: Recorder | None) -> Iterator[SessionHandle | None]:
        source = recorder.run if recorder else self._link
        with source.current(user=self._user) as session:
            if session:
                # Outside a run, a session that cannot be written now can still be read.
                with nullcontext() if recorder else suppress(LedgerError):
                    compaction.restore(session, source, self._keep_turns)
            yield session

    async def _compact_if_large(self) -> None:
        if self._above is None or not await in_thread(self._is_due):
            return
        try:
            await self._compact()
        except Exception as error:  # The turn is stored, so its run must not fail for this.
            if _log.hasHandlers():
                _log.warning("Session %r not compacted: %s", self._link.id, type(error).__name__)

    def _is_due(self) -> bool:
        """Once for each state of the conversation, so a failing summarizer is asked once a turn."""
        source = recorder.run if (recorder := self._claimed()) else self._link
        with source.current(user=self._user) as session:
            live = session.context() if session and not session.open_calls else []
            if not live or live[-1] == self._considered:
                return False
            self._considered = live[-1]
            return self._items.tokens(live) > (self._above or 0)

    async def _compact(self) -> None:
        ledger, id, user = self._link.ledger, self._link.id, self._user

        def handle() -> SessionHandle | None:
            # Outside a turn, a handle of its own lets a slow summarizer hold up nothing else.
            if recorder := self._claimed():
                session = recorder.run.session
            elif ledger.exists(id):
                session = ledger.session(id, user=user)
            else:
                return None
            # Encrypted items cannot be summarised, and their wrapper would drop a plain summary.
            is_encrypted = any(is_sealed(original_of(m)) for m in session.context()[-1:])
            return None if session.open_calls or is_encrypted or self._encrypted else session

        if session := await in_thread(handle):
            await AsyncSessionHandle(session).compact(self._summarizer, keep_turns=self._keep_turns)


def _follow(version: int, items: list[Item], live: Iterable[Message]) -> bool:
    since = (original_of(message) for message in live if message.version > version)
    return list(islice(since, len(items))) == items


class _CallsMade(Fold):
    events = (Appended,)

    def __init__(self) -> None:
        self.made: set[int] = set()

    def apply(self, event: Recorded) -> None:
        if isinstance(event.data, Appended):
            self.made.update(_calls_in([event.data.message]))


def _calls_in(messages: Iterable[Message]) -> set[int]:
    return {hash((c.id, c.name, c.arguments)) for message in messages for c in message.tool_calls}


def _unless_put_back(batch: Batch, messages: list[Message]) -> list[Message]:
    """A call that was popped or cleared, in any process, is not made again by adding it."""
    calls = _calls_in(messages)
    if not calls or not (known := calls & batch.state(_CallsMade).made):
        return messages
    gone = known - _calls_in(batch.context())
    return [as_copy(m) if m.tool_calls and _calls_in([m]) <= gone else m for m in messages]


def _forget(session: "weakref.ref[LedgerSession]", key: int) -> None:
    if owner := session():
        owner._unclaimed.pop(key, None)
