"""Lists a session's model calls."""

from datetime import datetime
from typing import Literal

import msgspec
from msgspec.structs import replace

from turnledger_domain.blocks import ToolCall
from turnledger_domain.charges import Charge, Purpose
from turnledger_domain.events import Recorded
from turnledger_domain.folds import Fold
from turnledger_domain.messages import Message, Usage
from turnledger_domain.model_calls.events import (
    EVENTS,
    Failure,
    ModelCalled,
    ModelCallEnded,
    Outcome,
    ReplyKept,
)
from turnledger_domain.session.billing import charge_of
from turnledger_domain.session.events import Appended


class ModelCall(msgspec.Struct, frozen=True):
    """An attempt at a reply, or a call with no `number` that is known only by its usage.

    Those are a summarizer's or extractor's own, and the replies that were appended or imported. In
    a fork, an inherited call has the `session_id` of the session that made it and paid for it.

    `outcome` is `unknown` while the call is in flight, and for good if its process died. `versions`
    are the messages that it appended. `reply` is one that was not appended, and `dropped` the tool
    calls that were cut off. `tokens` is what the guard expected the input to count, and
    `threshold_tokens` the count past which it would compact, within `window`. `clipped` are
    the messages that it was sent clipped, and `after_overflow` says that the attempt before it
    overflowed.
    """

    number: int | None
    purpose: Purpose
    version: int
    time: datetime
    outcome: Outcome | Literal["unknown", "erased"] = "unknown"
    format: str | None = None
    model: str | None = None
    tokens: int | None = None
    usage: Usage | None = None
    seconds: float | None = None
    response_id: str | None = None
    stop_reason: str | None = None
    failure: Failure | None = None
    versions: tuple[int, ...] = ()
    reply: tuple[Message, ...] = ()
    dropped: tuple[ToolCall, ...] = ()
    window: int | None = None
    threshold_tokens: int | None = None
    session_id: str = ""
    clipped: tuple[int, ...] = ()
    after_overflow: bool = False


class ModelCalls(Fold):
    events = (*EVENTS, Appended)

    def __init__(self) -> None:
        self.calls: list[ModelCall] = []
        self._places: dict[int, int] = {}
        self._replying: int | None = None
        self._stream: object = None

    def apply(self, event: Recorded) -> None:
        charge = charge_of(event, imports=True)
        match data := event.data:
            case ModelCalled():
                self._places[data.number] = len(self.calls)
                self.calls.append(_begun(data, event))
            case ModelCallEnded() if data.number in self._places:
                self._replying = self._places[data.number]
                self.calls[self._replying] = _ended(self.calls[self._replying], data, event.time)
            case ReplyKept() if data.number in self._places:
                call = self.calls[place := self._places[data.number]]
                outcome = "erased" if event.erased else call.outcome
                self.calls[place] = replace(call, outcome=outcome, reply=data.reply)
            case _ if charge and charge.calls:
                self.calls.append(_unnumbered(charge, event))
            case Appended() if self._replying is not None and event.stream == self._stream:
                call = self.calls[self._replying]
                self.calls[self._replying] = replace(call, versions=(*call.versions, event.version))
        if charge and charge.attempt in self._places:
            place = self._places[charge.attempt]
            self.calls[place] = _charged(self.calls[place], charge)
        self._stream = event.stream  # A fork may start in the middle of a commit.
        if event.ends_commit:
            self._replying = None


def _begun(attempt: ModelCalled, event: Recorded) -> ModelCall:
    call = ModelCall(
        attempt.number, "reply", event.version, event.time, session_id=event.session_id
    )
    if event.erased:
        return replace(call, outcome="erased")
    model = model if isinstance(model := attempt.params.get("model"), str) else None
    tokens = None if attempt.sent else attempt.tokens
    call = replace(call, window=attempt.window, threshold_tokens=attempt.threshold_tokens)
    return replace(call, format=attempt.format, model=model, tokens=tokens)


def _unnumbered(charge: Charge, event: Recorded) -> ModelCall:
    call = ModelCall(None, charge.purpose, event.version, event.time, "replied")
    versions = (event.version,) if isinstance(event.data, Appended) else ()
    call = replace(call, model=charge.model, usage=charge.usage)
    return replace(call, versions=versions, session_id=event.session_id)


def _charged(call: ModelCall, charge: Charge) -> ModelCall:
    """The charge is all that an erasure leaves."""
    usage = charge.usage if charge.usage.total else call.usage
    return replace(call, model=charge.model or call.model, usage=usage)


def _ended(call: ModelCall, ending: ModelCallEnded, time: datetime) -> ModelCall:
    return replace(
        call,
        outcome=ending.outcome or "erased",
        model=ending.model or call.model,
        usage=call.usage or ending.usage,
        seconds=(time - call.time).total_seconds(),
        response_id=ending.response_id,
        stop_reason=ending.stop_reason,
        failure=ending.failure,
        reply=ending.reply,
        dropped=ending.dropped,
    )
