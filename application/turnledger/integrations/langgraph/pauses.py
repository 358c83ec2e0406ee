"""Hears of the pauses that LangGraph tells its callbacks of, and not its saver."""

from typing import Any
from uuid import UUID

from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent

from turnledger.integrations.langgraph.sessions import Sessions


class PauseCallback(GraphCallbackHandler):
    raise_error = True

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._thread_ids: dict[UUID | None, str] = {}

    def on_chain_start(
        self, *_: Any, run_id: UUID, metadata: dict[str, Any] | None = None, **__: Any
    ) -> None:
        if metadata and "thread_id" in metadata:
            self._thread_ids[run_id] = str(metadata["thread_id"])

    def on_chain_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._thread_ids.pop(run_id, None)

    on_chain_error = on_chain_end

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        if not event.interrupts and event.run_id in self._thread_ids:
            self._sessions.pause(self._thread_ids[event.run_id], event.checkpoint_id)
