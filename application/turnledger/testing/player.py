"""Keeps a replay's place in its script, and says which recorded step each call of today's is."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from turnledger.api.ledger import Ledger
from turnledger.features.model_calls import replay, requests
from turnledger.testing.conversation import Read, messages_of, parameters_of, recorded_messages
from turnledger.testing.matching import Matcher
from turnledger.testing.script import ModelStep, Script, ToolStep
from turnledger.text.escape import counted, one_line
from turnledger.text.request_diff import Difference
from turnledger_domain.blocks import ToolCall
from turnledger_domain.calls import OpenCall
from turnledger_domain.errors import Diverged, Erased
from turnledger_domain.exchange import pair
from turnledger_domain.messages import Message
from turnledger_domain.model_calls.events import ModelCalled
from turnledger_domain.session.events import Compacted
from turnledger_infrastructure import formats

_FAR = 2**62


class Player:
    """`models` and `tools` are the steps that are left. It is for one thread at a time."""

    def __init__(
        self, ledger: Ledger, id: str, script: Script, matcher: Matcher, *, compares_requests: bool
    ) -> None:
        self._ledger, self._id, self._matcher = ledger, id, matcher
        self._compares_requests, self._has_prompts = compares_requests, bool(script.prompts)
        self._count = sum(not step.is_assumed for step in script.models)
        self.models, self.tools = list(script.models), list(script.tools)
        self._summaries = list(script.summaries)
        self._latest = 0

    def play_model(self, format: str, request: Mapping[str, Any], read: Read | None) -> ModelStep:
        """What need not be played is passed over once something later has been."""
        step = self._find_model(format, request, read)
        self._require_unerased(step)
        if step.call.outcome == "replied" and not step.call.reply:
            raise self.diverged(step, "its reply was never stored, so it cannot be given again.")
        version = step.call.version
        self.models.remove(step)
        self.models = [each for each in self.models if each.required or each.call.version > version]
        self._summaries = [(at, summary) for at, summary in self._summaries if at > version]
        self._latest = max(self._latest, version)
        return step

    def due_attempt(self) -> ModelCalled | None:
        return next((step.attempt for step in self.models if step.required), None)

    def play_tool(self, call: ToolCall, given: object) -> ToolStep:
        step = self.find_tool(call)
        # Behind a framework, it may be the tool that asks, and a stand-in has taken its place.
        if step.waited and step.asked_in.call.format in formats.FORMATS:
            if not (step.decision and step.decision.approved):
                text = f"{in_words(call)} was run, and in the recording it was never approved."
                raise self.diverged(step.asked_in, text)
            is_free = isinstance(given, OpenCall) and given.state != "waiting"
            if step.was_gated and is_free and not getattr(given, "approved", None):
                text = f"{in_words(call)} was run at once, and in the recording it needed approval."
                raise self.diverged(step.asked_in, text)
        self.tools.remove(step)
        self.tools = [each for each in self.tools if each.required or each.version >= step.version]
        return step

    def find_tool(self, call: ToolCall) -> ToolStep:
        """Any call will do, whatever its id, of a reply that has been given or else of the next."""
        first = next((step for step in self.tools if step.required), None)
        last = max(first.version if first else _FAR, self._latest)
        due = [step for step in self.tools if step.version <= last]
        named = [step for step in due if step.call.name == call.name]
        named.sort(key=lambda step: step.call.id != call.id)
        misses = [self._matcher.arguments(step.call.arguments, call.arguments) for step in named]
        if None in misses:
            return named[misses.index(None)]
        if any(step.erased for step in due):
            raise self.erased("a tool call")
        if named:
            raise self.diverged(named[0].asked_in, f"{in_words(call)} differs in", misses[0])
        if not due:
            raise self.diverged(None, f"{in_words(call)} was called, and no recorded call is left.")
        expected = first or due[0]
        text = f"{in_words(call)} was called where the recording has {in_words(expected.call)}."
        raise self.diverged(expected.asked_in, text)

    def due_summaries(self) -> list[Compacted]:
        """Those that were written before the next model call."""
        until = next((step.call.version for step in self.models if step.required), _FAR)
        return [summary for version, summary in self._summaries if version < until]

    def pass_summary(self) -> None:
        del self._summaries[0]

    def require_all_played(self, *, model: bool, tools_named: Collection[str] | None) -> None:
        """With no names, every tool's calls."""
        left = [(step, "it") for step in self.models if step.required and model]
        tools = [step for step in self.tools if step.required]
        tools = [step for step in tools if tools_named is None or step.call.name in tools_named]
        left += [(step.asked_in, f"its call {in_words(step.call)}") for step in tools]
        if left:
            step, name = min(left, key=lambda pair: pair[0].call.version)
            self._require_unerased(step)
            unmade = counted(len(left), "recorded call")
            text = f"{name} was never made. That leaves {unmade} unmade."
            if not self._has_prompts:
                text += " The recording has no prompt, so call the agent without one."
            raise self.diverged(step, text)

    def context_before(self, version: int) -> list[Message]:
        if version == 1:
            return []
        return self.unerased(self._ledger.replay(self._id, version=version - 1).context())

    def unerased(self, messages: Collection[Message]) -> list[Message]:
        if gone := next((message for message in messages if message.erased), None):
            raise self.erased(f"the message at version {gone.version}")
        return list(messages)

    def erased(self, what: str) -> Erased:
        return Erased(
            f"Session {self._id} cannot be replayed here: {what} has been erased. "
            "Replay another stretch of it, with start= or before=."
        )

    def diverged(self, step: ModelStep | None, text: str, at: Difference | None = None) -> Diverged:
        place = f"at {step.name}" if step else "after its end"
        text += f" {at}\n(- is recorded, + is today's)" if at else ""
        return Diverged(
            f"The replay of session {one_line(self._id)} diverged {place}: {text}",
            call=step.number if step else None,
            message=at.message if at else None,
        )

    def _find_model(self, format: str, request: Mapping[str, Any], read: Read | None) -> ModelStep:
        until = next((step.until for step in self.models if step.required), _FAR)
        due = [step for step in self.models if step.call.version <= until]
        if not due:
            count = counted(self._count, "model call")
            text = f"another request was sent, and the recording has only {count}."
            raise self.diverged(None, text)
        if not self._compares_requests:
            # A turn that was cut short has to end there, whatever is sent.
            is_cut = due[0].is_assumed
            return due[0] if is_cut else next((step for step in due if step.required), due[0])
        misses: dict[ModelStep, Difference] = {}
        for step in sorted(due, key=lambda step: step.is_unanswered):
            if not (miss := self._difference(step, format, request, read)):
                return step
            misses[step] = miss
        nearest = max(misses, key=lambda step: _reach(misses[step]))
        raise self.diverged(nearest, "the request differs in", misses[nearest])

    def _difference(
        self, step: ModelStep, format: str, request: Mapping[str, Any], read: Read | None
    ) -> Difference | None:
        if step.attempt is None:
            context = self.context_before(step.call.version + step.is_a_gap)
            if step.is_assumed and pair(context).unanswered:
                return None  # It ended before the results had all come.
            if step.is_assumed:
                return self._matcher.results(*_alike(context, format, request, read))
            if context and context[-1].role == "summary":
                return None  # A foreign host's compaction took the place of the prompt.
            return self._matcher.histories(*_alike(context, format, request, read))
        sent = replay.sent(self._ledger._scope, self._id, step.attempt.number)
        is_same = sent.attempt.format == format
        if is_same and read is None:
            misses = [self._matcher.requests(each, request) for each in _renderings(sent)]
            return None if None in misses else max(filter(None, misses), key=_reach)
        recorded = recorded_messages(self._ledger, self._id, sent, read if is_same else None)
        params = (parameters_of(sent.arguments), parameters_of(request)) if is_same else ({}, {})
        return self._matcher.conversations(*_alike(recorded, format, request, read), params)

    def _require_unerased(self, step: ModelStep) -> None:
        if step.call.outcome == "erased":
            raise self.erased(step.name)
        self.unerased(step.call.reply)


def in_words(call: ToolCall) -> str:
    return f"{one_line(call.name, 64)}({one_line(call.arguments, 80)})"


def _reach(difference: Difference) -> int:
    """How far two requests agree."""
    return difference.message or _FAR


def _renderings(sent: replay.Sent) -> Iterator[Mapping[str, Any]]:
    """The request, and what today's guard makes of the same context.

    That differs if an earlier release rendered it, or if the guard had learned in another session
    that the server is strict.
    """
    yield sent.arguments
    attempt = sent.attempt
    if not attempt.sent and (attempt.strict or attempt.revision != formats.REVISION):
        for strict in dict.fromkeys([attempt.strict, ()]):
            given = sent.state, attempt.format, sent.params, attempt.reasoning_from
            yield requests.build(*given, strict=strict).arguments


def _alike(
    recorded: list[Message], format: str, request: Mapping[str, Any], read: Read | None
) -> tuple[list[Message], list[Message]]:
    """Both sides as messages. A provider's format changes what it cannot hold, so it gets both."""
    if read is None:
        recorded = messages_of(format, formats.render(format, recorded))
    return recorded, messages_of(format, request, read)
