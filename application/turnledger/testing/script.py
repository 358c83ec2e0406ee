"""What a session's history holds for a replay: its prompts, replies, results and summaries."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

from msgspec.structs import replace

from turnledger.core.scope import Scope
from turnledger_domain.blocks import ToolCall
from turnledger_domain.events import Recorded
from turnledger_domain.exchange import CallRef
from turnledger_domain.messages import Message
from turnledger_domain.model_calls.events import ModelCalled, ModelCallEnded
from turnledger_domain.model_calls.history import ModelCall, ModelCalls
from turnledger_domain.runs import versions_in
from turnledger_domain.session.events import (
    Appended,
    CallDecided,
    CallStarted,
    Clipped,
    Compacted,
    Retracted,
    Rewritten,
    message_of,
)
from turnledger_infrastructure.formats import FORMATS

# Adapters record a call by its id and name alone while they may store no text.
_STAND_IN = "turnledger.stand-in"
_WRITTEN_HERE = ("summarizer", "plain", "fallback")


@dataclass(eq=False)
class ModelStep:
    """An attempt, or a reply whose request was not recorded: then `attempt` is None.

    `call.reply` has what the model said. A framework may make the calls of one turn side by side,
    so any that began by version `until` may come before this one.
    """

    call: ModelCall
    attempt: ModelCalled | None
    until: int
    name: str = ""
    number: int | None = None
    required: bool = True

    @property
    def by_host(self) -> bool:
        """Whether it may be other than the guard's, which appends a reply with its ending."""
        return bool(self.attempt and (self.attempt.sent or self.call.outcome == "erased"))

    @property
    def is_unanswered(self) -> bool:
        """The session has nothing from it, so the host may well have sent the request again."""
        lost = self.call.outcome in ("unknown", "conflict")
        return lost or (self.call.outcome == "abandoned" and not self.call.reply)


@dataclass(eq=False)
class ToolStep:
    """A tool call, made in the reply of `asked_in`. One that is `required` is known to have run."""

    call: ToolCall
    asked_in: ModelStep
    erased: bool
    result: Message | None = None
    decision: CallDecided | None = None
    started: bool = False
    required: bool = False

    @property
    def version(self) -> int:
        return self.asked_in.call.version


@dataclass
class Script:
    """Each list is in the order of the log. A summary comes with its version.

    `clipped` has the whole of each message that was clipped.
    """

    models: list[ModelStep] = field(default_factory=list)
    tools: list[ToolStep] = field(default_factory=list)
    summaries: list[tuple[int, Compacted]] = field(default_factory=list)
    prompts: list[Message] = field(default_factory=list)
    clipped: list[Message] = field(default_factory=list)


def read_script(scope: Scope, session_id: str, span: range) -> Script:
    """The steps that begin in a stretch of versions, with how they ended, even later on."""
    stream, head = scope.find(session_id)
    events = list(scope.log.reader.forward(stream, span.start, head)) if span else []
    calls = ModelCalls()
    for event in events:
        calls._offer(event)
    reader = _Reader(calls.calls)
    for event in events:
        reader.take(event)
    script = reader.finish(span)
    cut = {event.data.version for event in events if isinstance(event.data, Clipped)}
    script.clipped = [m for event in events if event.version in cut and (m := message_of(event))]
    return script


class _Reader:
    def __init__(self, calls: Iterable[ModelCall]) -> None:
        self._calls = {call.version: call for call in calls if call.number}
        self._script = Script()
        self._attempts: dict[int, ModelStep] = {}
        self._owners: dict[int, ModelStep] = {}
        self._awaiting: list[ModelStep] = []
        self._this_turn: list[ModelStep] = []
        self._speaking: ModelStep | None = None
        self._by_ref: dict[CallRef, ToolStep] = {}
        self._by_id: dict[str, list[ToolStep]] = {}
        self._said: list[Message] = []
        self._withdrawn: set[int] = set()

    def take(self, event: Recorded) -> None:
        match data := event.data:
            case ModelCalled():
                self._speaking = None
                # A request that was withheld leaves only the messages to go by.
                if not data.sent or any(data.sent.values()):
                    self._begin(data, self._calls[event.version])
            case ModelCallEnded() if step := self._attempts.get(data.number):
                has_said = data.outcome in ("replied", "cut_off", None)
                if has_said and step.by_host and not step.call.versions:
                    self._awaiting.append(step)
            case Compacted() if data.origin in _WRITTEN_HERE or event.erased:
                self._script.summaries.append((event.version, data))
            case Retracted() | Rewritten():
                self._withdrawn.update(versions_in(data.replaced))
            case CallStarted() if tool := self._by_ref.get(data.call):
                tool.started = True
            case CallDecided() if tool := self._by_ref.get(data.call):
                tool.decision = data
            case Appended() if (message := message_of(event)) and _is_new(data):
                self._message(message, event)

    def _begin(self, attempt: ModelCalled, call: ModelCall) -> None:
        step = self._attempts[attempt.number] = ModelStep(call, attempt, call.version)
        self._owners |= dict.fromkeys(call.versions, step)
        self._script.models.append(step)
        if step.by_host:
            self._this_turn.append(step)
            for other in self._this_turn:
                other.until = call.version

    def _message(self, message: Message, event: Recorded) -> None:
        if message.role == "assistant":
            return self._reply(message, event)
        self._speaking = None
        if result := message.result:
            if result.outcome != "late" and (unanswered := self._by_id.get(result.call_id)):
                unanswered.pop(0).result = message
        elif message.role == "user" or (message.role == "context" and message.origin in FORMATS):
            self._said.append(message)
            self._this_turn = []
        return None

    def _reply(self, message: Message, event: Recorded) -> None:
        step = self._owners.get(message.version) or self._awaited(message) or self._speaking
        if step is None:
            facts = {"model": message.model, "usage": message.usage}
            call = ModelCall(None, "reply", event.version, event.time, "replied")
            step = ModelStep(replace(call, **facts), None, event.version)
            self._script.models.append(step)
        self._speaking = None if message.version in self._owners else step
        step.call = replace(step.call, reply=(*step.call.reply, message))
        for index, made in enumerate(message.tool_calls):
            tool = self._by_ref[message.version, index] = ToolStep(made, step, message.erased)
            twins = [t for t in self._by_id.get(made.id, ()) if t.asked_in is step]
            self._by_id[made.id] = [*twins, tool]
            self._script.tools.append(tool)

    def _awaited(self, message: Message) -> ModelStep | None:
        """A framework stores a reply some time after its call, and not always in their order."""
        fitting = [
            step
            for step in self._awaiting
            if message.erased or step.call.usage in (None, message.usage)
        ]
        named = [s for s in fitting if (id := s.call.response_id) and id in str(message.shape)]
        if step := next(reversed(named or fitting), None):
            self._awaiting.remove(step)
        return step

    def finish(self, span: range) -> Script:
        script = self._script
        has_starts = any(tool.started for tool in script.tools)

        def is_played(version: int) -> bool:
            """With no requests to be true to, what was taken back by a rewind is left out."""
            return version in span and (bool(self._attempts) or version not in self._withdrawn)

        script.models = [step for step in script.models if is_played(step.call.version)]
        script.tools = [tool for tool in script.tools if is_played(tool.version)]
        for place, step in enumerate(script.models, 1):
            step.number = step.call.number if self._attempts else place
            step.name = (
                f"model call {step.number}"
                if step.number
                else f"the reply at version {step.call.version}"
            )
            # Beside recorded calls, any other reply may be the host's own words.
            step.required = not (step.is_unanswered or (self._attempts and not step.attempt))
        for tool in script.tools:
            result = tool.result and tool.result.result
            # A framework answers some calls itself, such as a handoff, and starts no tool for them.
            by_framework = tool.asked_in.call.format not in (None, *FORMATS)
            ran = tool.started or not (has_starts or by_framework)
            tool.required = bool(ran and result and not result.outcome)
        script.prompts = self._prompts([m for m in self._said if is_played(m.version)])
        return script

    def _prompts(self, said: list[Message]) -> list[Message]:
        """What a foreign host sent in one go is one prompt, so that it gets one reply.

        What was said after the last model call is left out, since nothing could answer it.
        """
        steps, prompts = iter(self._script.models), []
        step = next(steps, None)

        def answer(message: Message) -> ModelStep | None:
            nonlocal step
            while step and step.call.version < message.version:
                step = next(steps, None)
            return step

        for following, group in groupby(said, answer):
            first, *others = messages = list(group)
            if following is None:
                break
            if not following.attempt:
                content = tuple(block for message in messages for block in message.content)
                erased = first.erased or any(message.erased for message in others)
                messages = [replace(first, role="user", content=content, erased=erased)]
            prompts += [message for message in messages if message.role == "user"]
        return prompts


def _is_new(appended: Appended) -> bool:
    """A rewrite stages its edits. A framework also stages what is said, to put it in its place."""
    origin = appended.message.origin
    is_edit = appended.staged and (appended.made_from is not None or origin in (None, *FORMATS))
    return not is_edit and origin != _STAND_IN
