"""Records one attempt: before it is sent, and when it has ended."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from turnledger.model_calls import requests, storing
from turnledger.model_calls.credentials import Credentials
from turnledger.model_calls.events import (
    Failure,
    LastCall,
    ModelCalled,
    ModelCallEnded,
    Outcome,
)
from turnledger.session import SessionHandle
from turnledger_domain.blocks import Block, Opaque
from turnledger_domain.errors import Conflict, InvalidMessage, LedgerError
from turnledger_domain.events import Event, Source
from turnledger_domain.intake import admit
from turnledger_domain.session.aggregate import Session
from turnledger_infrastructure import formats
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.models.replies import Reply


class Attempt:
    """Making one commits it. `context` is then the part of the request to send."""

    context: dict[str, Any]
    number: int

    def __init__(
        self, session: SessionHandle, planned: ModelCalled, credentials: Credentials
    ) -> None:
        self._session, self._stream, self._credentials = session, session._stream, credentials
        self._stream.commit(lambda _: self._begin(planned), exclusive=True)

    def _begin(self, planned: ModelCalled) -> list[Event]:
        # Reading a fold takes in any erasure, so the state is read after it.
        last, state = self._session.state(LastCall).attempt, self._stream.state
        state.require_unarchived()
        request = requests.build(state, planned.format, planned.params, planned.reasoning_from)
        self.context, self.number = request.context, last.number + 1
        events, inline, stored = storing.split(last, planned.params, state.version)
        self._sent = Source.of(*state.live, *(parameter.version for parameter in stored.values()))
        self._sent_from = state
        facts = {"number": self.number, "revision": formats.REVISION, "digest": request.digest}
        return [*events, replace(planned, params=inline, stored=stored, **facts)]

    def replied(self, reply: Reply, response: object, failure: Failure | None = None) -> None:
        """Append the reply. If it cannot be, keep it on the attempt and on the error."""
        reply = self._masked(reply)
        outcome: Outcome = "cut_off" if reply.cut_off else "replied" if reply.messages else "empty"
        ending = self._ending(outcome, reply, failure)

        def decide(state: Session) -> list[Event]:
            # The ending goes first, so that the session's version is then the reply's.
            appended = state.append([admit(message) for message in reply.messages])
            return [self._traced(ending, state), *appended]

        try:
            self._stream.commit(decide, exclusive=True)
        except LedgerError as error:
            if isinstance(error, Conflict | InvalidMessage):
                self.ended("conflict" if isinstance(error, Conflict) else "invalid", reply)
            error.reply = response
            raise

    def ended(
        self, outcome: Outcome, reply: Reply | None = None, failure: Failure | None = None
    ) -> None:
        """Record an end that appends nothing. It never hides the caller's error with its own."""
        ending = self._ending(outcome, reply, failure)
        whole = replace(ending, reply=self._masked(reply).messages) if reply else ending
        if not (self._record(whole) or (whole != ending and self._record(ending))):
            log.warning("outcome_unrecorded", session=self._session.id, attempt=self.number)

    def _masked(self, reply: Reply) -> Reply:
        """The error of a tool that the provider ran may quote the address or token it was given."""
        mask = self._credentials.masked

        def masked(block: Block) -> Block:
            if not isinstance(block, Opaque):
                return block
            said = ("content",) if block.value.get("is_error") else ("error",)
            errors = {name: mask(block.value[name]) for name in said if block.value.get(name)}
            return (
                replace(block, value=block.value | errors, text=mask(block.text))
                if errors
                else block
            )

        messages = (replace(m, content=tuple(map(masked, m.content))) for m in reply.messages)
        return replace(reply, messages=tuple(messages))

    def _record(self, ending: ModelCallEnded) -> bool:
        with suppress(LedgerError):
            self._stream.commit(lambda now: [] if now.is_archived else [self._traced(ending, now)])
            return True
        return False

    def _traced(self, ending: ModelCallEnded, state: Session) -> ModelCallEnded:
        if not (ending.reply or ending.dropped):
            return ending
        if state is not self._sent_from:  # An erasure during the call made the handle load again.
            return replace(ending, reply=(), dropped=())
        return replace(ending, made_from=(self._sent,))

    def _ending(
        self, outcome: Outcome, reply: Reply | None, failure: Failure | None
    ) -> ModelCallEnded:
        if failure:
            failure = replace(failure, code=self._credentials.masked(failure.code))
        if reply is None:
            return ModelCallEnded(self.number, outcome, failure=failure)
        facts = reply.usage, reply.model, reply.id, reply.stop_reason
        ending = ModelCallEnded(self.number, outcome, *facts, failure, dropped=reply.dropped)
        return replace(ending, several_passes=reply.ran_tools)
