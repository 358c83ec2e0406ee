"""The SDK's `Session` protocol."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from agents import RunContextWrapper, RunHooks, TResponseInputItem
from agents.memory import SessionSettings, coerce_session_settings, resolve_session_limit

from turnledger import (
    AsyncSessionHandle,
    InvalidArgument,
    Ledger,
    Message,
    SessionHandle,
    SummaryRequest,
)
from turnledger.extend import Batch, checked_id, in_thread
from turnledger.integrations._shared import Link, first_of_each_id
from turnledger.integrations.openai_agents import live_context
from turnledger.integrations.openai_agents.hooks import LedgerHooks
from turnledger.integrations.openai_agents.messages import Item, to_items, to_message

_log = logging.getLogger("turnledger")


class LedgerSession:
    """Pass it to `Runner.run` as `session`, with its `hooks`. The first write creates the session.

    With a `user`, every method refuses another's session, and claims one that has none. Between
    turns, a context of more than `compact_above` tokens is compacted to a summary and `keep_turns`
    turns. `lease` is how many seconds a tool may take.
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
        lease: float = 60,
    ) -> None:
        for name, count in (("compact_above", compact_above or 0), ("keep_turns", keep_turns)):
            if not isinstance(count, int) or count < 0:
                raise InvalidArgument(f"{name} must be a whole number from 0 up, not {count!r}.")
        self.session_id = session_id
        self.session_settings: SessionSettings | None = (
            None if session_settings is None else coerce_session_settings(session_settings)
        )
        self._link, self._items = Link(ledger, session_id), live_context.Items()
        self._user = None if user is None else checked_id(user, "user")
        self._hooks = LedgerHooks(self._link, self._user, lease)
        self._above, self._keep_turns, self._summarizer = compact_above, keep_turns, summarizer
        self._considered: Message | None = None

    @property
    def hooks(self) -> RunHooks[Any]:
        """They record each model call, and commit each tool call before the tool runs."""
        return self._hooks

    # The runner passes `wrapper` only if all four methods take it. Other callers pass none.
    async def get_items(
        self, limit: int | None = None, *, wrapper: RunContextWrapper[Any] | None = None
    ) -> list[TResponseInputItem]:
        """The newest `limit` items, oldest first."""
        if wrapper is not None and limit is None:  # The last turn may have ended on a tool.
            await self._compact_if_large()
        limit = resolve_session_limit(limit, self.session_settings)
        self._hooks.input_is_due = True

        def read() -> list[Item]:
            with self._link.current(user=self._user) as session:
                return self._items.of(live_context.visible(session) if session else [], limit)

        return await in_thread(read)

    async def add_items(
        self, items: list[TResponseInputItem], *, wrapper: RunContextWrapper[Any] | None = None
    ) -> None:
        """Store the items, all or none."""
        if not (given := list(items)):
            return

        def write() -> bool:
            response = self._hooks.take_response(given)
            messages = response.messages(given) if response else list(map(to_message, given))

            def add(session: SessionHandle, batch: Batch) -> None:
                live_context.add(session, batch, messages, response.versions if response else ())
                if response or wrapper is not None:
                    _await_approval(batch, given)

            self._link.write(add, user=self._user)
            self._hooks.input_was_stored()
            return messages[-1].role == "assistant"

        if await in_thread(write):
            await self._compact_if_large()

    async def pop_item(
        self, *, wrapper: RunContextWrapper[Any] | None = None
    ) -> TResponseInputItem | None:
        """Take the newest item out of the live context. The history keeps it."""

        def pop(session: SessionHandle, batch: Batch) -> Item:
            for message in reversed(live_context.visible(session)):
                if items := to_items(message):
                    live = [m.version for m in batch.context()]
                    batch.retract(live[live.index(message.version) :], reason="pop_item")
                    return items[-1]
            return None

        popped: TResponseInputItem | None = await self._edit(pop)
        return popped

    async def clear_session(self, *, wrapper: RunContextWrapper[Any] | None = None) -> None:
        """Empty the live context. The history stays: to remove it, use `ledger.erase`."""
        await self._edit(
            lambda _, b: b.retract([m.version for m in b.context()], reason="clear_session")
        )

    async def run_compaction(self, args: Mapping[str, Any] | None = None) -> None:
        """Compact if the context is large, or with `{"force": True}` whatever its size.

        It does nothing while a call is open.
        """
        await (self._compact() if args and args.get("force") else self._compact_if_large())

    async def _edit(self, build: Callable[[SessionHandle, Batch], Any]) -> Any:
        def edit() -> Any:
            with self._link.current(user=self._user) as session:
                return self._link.write(build, user=self._user) if session else None

        return await in_thread(edit)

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
        with self._link.current(user=self._user) as session:
            live = session.context() if session and not session.open_calls else []
            if not live or live[-1] is self._considered:
                return False
            self._considered = live[-1]
            return self._items.tokens(live) > (self._above or 0)

    async def _compact(self) -> None:
        ledger, id, user = self._link.ledger, self._link.id, self._user
        # On a handle of its own, a slow summarizer holds up nothing else.
        session = await in_thread(
            lambda: ledger.session(id, user=user) if ledger.exists(id) else None
        )
        if session and not (handle := AsyncSessionHandle(session)).open_calls:
            await handle.compact(self._summarizer, keep_turns=self._keep_turns)


def _await_approval(batch: Batch, items: list[Item]) -> None:
    """The runner stores a call with no result only when it pauses for a person's decision.

    The call has started if it runs an agent, and one of that agent's tools needs the decision.
    """
    stored = [i.get("call_id") for i in items if isinstance(i, dict) and not i.get("async")]
    for call in first_of_each_id(batch.open_calls):
        if call.id in stored:
            batch.pause_call(call.id)
