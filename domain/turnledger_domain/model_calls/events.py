"""What is recorded of a model call, and the fold that the next attempt starts from."""

from typing import Any, Literal, TypeAlias

import msgspec

from turnledger_domain.blocks import ToolCall
from turnledger_domain.charges import Charge
from turnledger_domain.events import Event, Recorded, Source
from turnledger_domain.folds import Fold
from turnledger_domain.messages import Message, Usage
from turnledger_domain.model_calls.calibration import Calibration
from turnledger_domain.runs import Runs, versions_in

Outcome: TypeAlias = Literal[
    "replied", "cut_off", "empty", "overflow", "failed", "invalid", "conflict", "abandoned"
]


class ParameterStored(Event, frozen=True):
    """Tools, instructions or another large parameter. Attempts refer to it until it changes."""

    event_type = "turnledger.parameter_stored"

    name: str
    value: Any
    made_from: tuple[Source, ...] = ()

    def sources(self) -> tuple[Source, ...]:
        return self.made_from

    def _briefed(self) -> tuple[Source, ...]:
        return tuple(source for source in self.made_from if source.stream)


class Stored(msgspec.Struct, frozen=True, array_like=True):
    version: int
    fingerprint: str


class ModelCalled(Event, frozen=True):
    """A request is about to be sent. Its messages are the live context at this version.

    Reasoning from before version `reasoning_from` was left out. The four fields after it are
    what the guard knew: the request's uncorrected `estimate` and corrected `tokens`, and the
    attempt that it last compacted for. With those, any process can go on from this event alone.
    `window` and `threshold_tokens` are the limits that it kept to, for whoever audits the call.
    `window_given` is the guard's own setting, if a provider had stated a smaller window.
    `strict` names the rules, beyond its format's, that the request was shaped to obey.

    If the host made the call itself, `sent` says what it sent in place of the live context.
    Messages from the same commit had no salt yet to put in the digest, so it is erased with them.
    It names the `provider` if its format is a framework's.
    """

    event_type = "turnledger.model_called"
    permanent = ("number",)

    number: int
    format: str = ""
    revision: int = 0
    digest: str = ""
    params: dict[str, Any] = {}
    stored: dict[str, Stored] = {}
    reasoning_from: int = 0
    estimate: int = 0
    tokens: int = 0
    calibration: Calibration = Calibration()
    compacted_for: int = 0
    sent: dict[str, Runs] = {}
    unsalted: Runs = ()
    window: int | None = None
    threshold_tokens: int | None = None
    strict: tuple[str, ...] = ()
    provider: str | None = None
    window_given: int | None = None

    def sources(self) -> tuple[Source, ...]:
        versions = [stored.version for stored in self.stored.values()]
        versions += versions_in(self.unsalted)
        return (Source.of(*versions),) if versions else ()

    def _charge(self) -> Charge:
        return Charge("reply", self.params.get("model"), 1, attempt=self.number)


class Failure(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why an attempt failed. An error's text may quote the request, so it is never stored.

    `kind` is overflow, bytes, field_length, reasoning, rate_limit, over_rate_limit (a request that
    exceeds the whole limit, so waiting cannot help), billing, output_cap, shape or other. `error`
    is the exception's class. `input_tokens` and `limit` are the provider's figures, if it gave any.
    """

    kind: str
    error: str | None = None
    status: int | None = None
    code: str | None = None
    input_tokens: int | None = None
    limit: int | None = None


class ModelCallEnded(Event, frozen=True):
    """How an attempt ended. A reply that was appended follows in the same commit.

    `reply` is one that was not appended, and `dropped` the calls that were cut off. No transcript
    shows those to whoever is erasing, so they go with anything that they were `made_from`. With
    `several_passes`, the server ran tools, compacted or fell back, so `usage` is not one request's.
    """

    event_type = "turnledger.model_call_ended"
    permanent = ("number",)

    number: int
    outcome: Outcome | None = None
    usage: Usage | None = None
    model: str | None = None
    response_id: str | None = None
    stop_reason: str | None = None
    failure: Failure | None = None
    reply: tuple[Message, ...] = ()
    dropped: tuple[ToolCall, ...] = ()
    several_passes: bool = False
    made_from: tuple[Source, ...] = ()

    def sources(self) -> tuple[Source, ...]:
        return self.made_from

    def _charge(self) -> Charge:
        return Charge("reply", self.model, 0, self.usage or Usage(), self.number)

    def _has_reply(self) -> bool:
        was_refused = self.outcome in ("failed", "overflow") and not self.usage
        return self.outcome != "empty" and not was_refused


class ReplyKept(Event, frozen=True):
    """An attempt's reply that a framework used and never appended, such as a router's."""

    event_type = "turnledger.reply_kept"
    permanent = ("number",)

    number: int
    reply: tuple[Message, ...] = ()
    made_from: tuple[Source, ...] = ()

    def sources(self) -> tuple[Source, ...]:
        return self.made_from


class UsageReported(Event, frozen=True):
    """What a summarizer or an extractor said that its own model call cost."""

    event_type = "turnledger.usage_reported"

    purpose: Literal["summary", "extraction"]
    usage: Usage
    model: str | None = None
    provider: str | None = None

    def _charge(self) -> Charge:
        return Charge(self.purpose, self.model, 1, self.usage)


EVENTS = (ParameterStored, ModelCalled, ModelCallEnded, ReplyKept, UsageReported)


class LastCall(Fold):
    events = (ModelCalled, ModelCallEnded)
    starts_at = ModelCalled

    def __init__(self) -> None:
        self.attempt = ModelCalled(0)
        self.ending: ModelCallEnded | None = None

    def apply(self, event: Recorded) -> None:
        match event.data:
            case ModelCalled() as attempt:
                self.attempt, self.ending = attempt, None
            case ModelCallEnded() as ending if ending.number == self.attempt.number:
                self.ending = ending

    def calibration(self, format: str, model: object) -> Calibration:
        """What the provider has reported so far. Another model counts in its own way."""
        attempt, ending = self.attempt, self.ending
        if attempt.sent or (attempt.format, attempt.params.get("model")) != (format, model):
            return Calibration()
        counted = None
        if ending and ending.failure:
            counted = ending.failure.input_tokens
        if ending and ending.usage and not ending.several_passes:
            counted = ending.usage.total - ending.usage.output_tokens
        if not counted:
            return attempt.calibration
        return attempt.calibration.observing(attempt.estimate, counted)
