"""One guarded call: fit the request, record the attempt, send it, and try again if that helps."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace

from turnledger.core.steps import Outside, Steps, not_awaitable
from turnledger.features.model_calls.record import Attempt
from turnledger.guard.budget import Budget, overflow
from turnledger.guard.fit import Fitter
from turnledger.guard.precedent import precedent_of
from turnledger.guard.shape import Shape
from turnledger_domain.blocks import ToolCall
from turnledger_domain.errors import (
    ContextOverflow,
    Diverged,
    InvalidArgument,
    InvalidMessage,
    LedgerError,
    ReplyIncomplete,
)
from turnledger_domain.model_calls.events import Failure, ModelCalled
from turnledger_domain.values import clean_text
from turnledger_infrastructure.llm.faults import Fault, classify
from turnledger_infrastructure.llm.replies import Reply, read_reply
from turnledger_infrastructure.llm.strictness import Remedy, remedies

_OUT_OF_WINDOW = Fault("overflow", code="model_context_window_exceeded")


class Failed(ReplyIncomplete):
    """A failure that came as a reply or an event, and so was raised by no SDK."""

    def __init__(self, fault: Fault, partial: Reply, response: object) -> None:
        said = (partial.error or {}).get("message") or fault.code or "no reason given"
        super().__init__(f"The provider reported a failure, so nothing was appended: {said}")
        self.fault, self.partial, self.reply = fault, partial, response


class Call:
    """Making one reads the session, so do it where blocking is allowed."""

    attempt: Attempt

    def __init__(
        self, budget: Budget, caller: object, rules: dict[tuple[str, str], frozenset[str]]
    ) -> None:
        self._shape = Shape(budget, rules)
        self.format, self.params, self.session = budget.format, budget.params, budget.session
        self._budget, self._fitter = budget, Fitter(budget, caller)

    def whole(self, send: Callable[..., Any]) -> Steps[Any]:
        response, reply = yield from self.accepted(send, self._read)
        self.replied(reply, response)
        return response

    def replied(self, reply: Reply, response: object, failure: Failure | None = None) -> None:
        """If `needs_approval` raises, the paid reply is kept and all its calls wait."""
        reply = reply.answering(self.params.recorded.get("model"))
        calls = [call for message in reply.messages for call in message.tool_calls]
        waiting = dict.fromkeys((call.id for call in calls), "")
        try:
            waiting = self._reasons_to_wait(calls)
        finally:
            self.attempt.replied(reply, response, failure, waiting)

    def _reasons_to_wait(self, calls: list[ToolCall]) -> dict[str, str]:
        ask = self._budget.settings.needs_approval
        answers = {call.id: not_awaitable("needs_approval", ask(call)) for call in calls if ask}
        return {
            id: clean_text(why) if isinstance(why, str) else ""
            for id, why in answers.items()
            if why
        }

    def accepted(self, send: Callable[..., Any], read: Callable[[Any], Any]) -> Steps[Any]:
        """Send until the provider takes the request. `attempt` is then the one in flight."""
        yield from self._heed_last_ending()
        left = self._budget.settings.max_attempts
        while True:
            self._require_sendable()
            yield from self._fitter.fit()
            self._require_sendable()
            self.attempt = Attempt(self._budget.session._stream, self._planned(), self.params)
            left -= 1
            arguments = self.attempt.context | self.params.to_send()
            precedent = precedent_of(self.session)
            try:
                answer = read((yield Outside("`send`", partial(send, **arguments))))
            except Exception as error:
                fault = self.failed(error)
                if isinstance(error, Diverged) and precedent_of(self.session) is not precedent:
                    # Behind a host's wrapper, a replay is known only once `send` has been called.
                    self._budget.recalibrate()
                    self._shape.follow_the_record()
                    left += 1
                    continue
                if self.params.retract_guess(error) and left:
                    continue
                if left and self._shape.tighten(remedies_for(error, fault)):
                    continue
                if not (left and (yield from self._step_up(error, fault))):
                    self._give_up(error, fault, exhausted=not left)
            except BaseException:
                self.attempt.ended("abandoned")
                raise
            else:
                self._shape.remember()
                return answer

    def fault_in(self, reply: Reply) -> Fault | None:
        if reply.error is not None:
            return classify(reply.error, self._budget.settings.overflow_patterns)
        return _OUT_OF_WINDOW if reply.out_of_window else None

    def failed(self, error: BaseException, partial: Reply | None = None) -> Fault:
        """Record the attempt's failure. With a `partial` reply, it came in the middle of one."""
        if isinstance(error, Failed):
            fault, name = error.fault, None
        else:
            fault = classify(error, self._budget.settings.overflow_patterns)
            name = type(error).__name__
        reply = error.partial if isinstance(error, Failed) else partial or self._attached(error)
        if isinstance(error, InvalidMessage):
            self.attempt.ended("invalid", reply, failure_of(fault, name))
        elif fault.kind == "overflow":
            self.attempt.ended("cut_off" if partial else "overflow", reply, failure_of(fault, name))
        elif remedies_for(error, fault):
            self.attempt.ended("failed", reply, replace(failure_of(fault, name), kind="shape"))
        else:
            self.attempt.ended("failed", reply, failure_of(fault, name))
        return fault

    def _attached(self, error: BaseException) -> Reply | None:
        """OpenAI's `parse` raises when the output runs out, with the paid reply on the error."""
        try:
            return read_reply(self.format, getattr(error, "completion", None))
        except InvalidMessage:
            return None

    def _read(self, response: object) -> tuple[object, Reply]:
        try:
            reply = read_reply(self.format, response)
        except InvalidMessage as error:
            error.reply = response
            raise
        if fault := self.fault_in(reply):
            raise Failed(fault, reply, response)
        return response, reply

    def _step_up(self, error: Exception, fault: Fault) -> Steps[bool]:
        try:
            return (yield from self._fitter.after(fault))
        except ContextOverflow as hopeless:
            _raise_for(hopeless, error)

    def _give_up(self, error: Exception, fault: Fault, *, exhausted: bool) -> NoReturn:
        if fault.kind != "overflow":
            raise error
        tries = self._budget.settings.max_attempts
        then = f"in each of {tries} attempts" if exhausted else "and nothing more can be left out"
        _raise_for(overflow(self._budget, f"was refused as too long {then}"), error)

    def _heed_last_ending(self) -> Steps[None]:
        """A stream that overflowed midway could not be retried, so this call takes the step."""
        last, budget = self._budget.last_call, self._budget
        if last.ending and last.ending.outcome == "cut_off" and (failure := last.ending.failure):
            same_model = last.attempt.params.get("model") == self.params.recorded.get("model")
            if same_model and budget.estimate() >= last.attempt.estimate:
                self._require_sendable()
                yield from self._fitter.after(Fault("overflow", limit=failure.limit))

    def _require_sendable(self) -> None:
        session, state = self._budget.session, self._budget.state
        state.require_unarchived()
        if state.exchange.open:
            session._stream.require_current()  # Another writer may have answered.
            raise session._held()
        prompts = ("system", "instructions", "prompt")
        if not state.live and not any(map(self.params.recorded.get, prompts)):
            raise InvalidArgument(f"Session {session.id} has no messages to send. Append one.")

    def _planned(self) -> ModelCalled:
        budget, given = self._budget, self._budget.settings.window
        return ModelCalled(
            0,
            self.format,
            params=self.params.recorded,
            reasoning_from=budget.reasoning_from,
            estimate=budget.estimate(),
            tokens=budget.tokens(),
            calibration=budget.calibration,
            compacted_for=self._fitter.compacted_for(),
            window=budget.window,
            window_given=None if budget.window == given else given,
            threshold_tokens=None if budget.settings.compaction == "off" else budget.trigger,
            strict=tuple(sorted(self._shape.rules)),
        )


def remedies_for(error: BaseException, fault: Fault) -> list[Remedy]:
    if fault.kind != "other":
        return []
    if isinstance(error, Failed):
        return remedies(error.partial.error)
    return [] if isinstance(error, LedgerError) else remedies(error)


def _raise_for(error: ContextOverflow, refusal: Exception) -> NoReturn:
    error.reply = refusal.reply if isinstance(refusal, Failed) else None
    raise error from refusal


def failure_of(fault: Fault, error: str | None = None) -> Failure:
    return Failure(fault.kind, error, fault.status, fault.code, fault.input_tokens, fault.limit)
