"""What a session's history holds for a replay: its prompts, replies, results and summaries."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from turnledger.core.scope import Scope
from turnledger_domain.blocks import ToolCall
from turnledger_domain.events import Recorded
from turnledger_domain.exchange import CallRef
from turnledger_domain.memory.events import Continued
from turnledger_domain.messages import Message
from turnledger_domain.model_calls.events import ModelCalled, ModelCallEnded
from turnledger_domain.model_calls.history import ModelCall, ModelCalls
from turnledger_domain.runs import versions_in
from turnledger_domain.session.events import (
    Appended,
    ApprovalRequested,
    CallDecided,
    CallStarted,
    Clipped,
    Compacted,
    Retracted,
    Rewritten,
    TurnEnded,
    TurnStarted,
    message_of,
)
from turnledger_infrastructure.formats import FORMATS

# Adapters record a call by its id and name alone while they may store no text.
_STAND_IN = "turnledger.stand-in"
_WRITTEN_HERE = ("summarizer", "plain", "fallback")
_THE_END = Message.assistant("[The recorded session ends here.]")


@dataclass(eq=False)
class ModelStep:
    """An attempt, or a reply whose request was not recorded: then `attempt` is None.

    `call.reply` has what the model said. A framework may make the calls of one turn side by side,
    so any that began by version `until` may come before this one.

    One that `is_assumed` stands where an agent must send a request and this session has none: its
    turn was cut short there, or a handoff brought the reply along. One that `is_in_a_tool` is not
    made if a stand-in takes that tool's place.
    """

    call: ModelCall
    attempt: ModelCalled | None
    until: int
    name: str = ""
    number: int | None = None
    required: bool = True
    is_assumed: bool = False
    is_in_a_tool: bool = False

    @property
    def by_host(self) -> bool:
        """Whether it may be other than the guard's, which appends a reply with its ending."""
        return bool(self.attempt and (self.attempt.sent or self.call.outcome == "erased"))

    @property
    def is_a_gap(self) -> bool:
        """Whether no reply was given here at all. Its version is then the last before the gap."""
        return self.is_assumed and not any(message.version for message in self.call.reply)

    @property
    def is_unanswered(self) -> bool:
        """The session has nothing from it, so the host may well have sent the request again."""
        lost = self.call.outcome in ("unknown", "conflict")
        return lost or (self.call.outcome == "abandoned" and not self.call.reply)


@dataclass(eq=False)
class ToolStep:
    """A tool call, made in the reply of `asked_in`. One that is `required` is known to have run.

    One that `waited` needed approval. If it `was_gated`, that was so from the reply on.
    """

    call: ToolCall
    asked_in: ModelStep
    erased: bool
    result: Message | None = None
    decision: CallDecided | None = None
    started: bool = False
    waited: bool = False
    was_gated: bool = False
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


class ErasureWatch:
    """A script is a copy in memory, which no erasure reaches. Make this before the script."""

    def __init__(self, scope: Scope, session_id: str, start: int) -> None:
        self._log, self._start = scope.log, start
        self._erasures = scope.log.feed.erasures()
        self._stream, self._head = scope.find(session_id)
        self._erased = self._count()

    def has_seen_more(self) -> bool:
        """Whether more of the session has been erased since this was made."""
        if (erasures := self._log.feed.erasures()) != self._erasures:
            if self._count() != self._erased:
                return True
            self._erasures = erasures
        return False

    def _count(self) -> int:
        events = self._log.reader.forward(self._stream, self._start, self._head)
        return sum(event.erased for event in events)


def first_version(scope: Scope, session_id: str) -> int | None:
    """A handoff writes its session's opening. The agent takes over at the request in hand."""
    stream, head = scope.find(session_id)
    found, is_opening, is_continued = None, True, False
    for event in scope.log.reader.forward(stream, 1, head):
        is_continued |= event.type == Continued.event_type
        if (message := message_of(event)) and message.role == "user":
            found = event.version
        is_opening &= not event.ends_commit
        if not is_opening and (found or not is_continued):
            break
    return found if is_continued else None


def read_script(scope: Scope, session_id: str, span: range) -> Script:
    """The steps that begin in a stretch of versions, with how they ended, even later on."""
    stream, head = scope.find(session_id)
    events = list(scope.log.reader.forward(stream, span.start, head)) if span else []
    calls = ModelCalls()
    for event in events:
        calls._offer(event)
    reader = _Reader(calls.calls, span)
    for event in events:
        reader.take(event)
    script = reader.finish()
    cut = {event.data.version for event in events if isinstance(event.data, Clipped)}
    script.clipped = [m for event in events if event.version in cut and (m := message_of(event))]
    return script


class _Reader:
    def __init__(self, calls: Iterable[ModelCall], span: range) -> None:
        self._span = span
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
        self._unreplied: Recorded | None = None
        self._turn: str | None = None
        self._commit, self._ended_at = 0, 0

    def take(self, event: Recorded) -> None:
        if event.version >= self._span.stop and self._begins_a_step(event):
            self._end(event.version - 1)
        match data := event.data:
            case TurnStarted():
                self._turn = "started"
            case TurnEnded():
                self._turn = data.outcome
            case ApprovalRequested() if tool := self._by_ref.get(data.call):
                tool.waited, tool.was_gated = True, data.call[0] > self._commit
            case ModelCalled():
                self._speaking = self._unreplied = None
                # A request that was withheld leaves only the messages to go by.
                if not data.sent or any(data.sent.values()):
                    self._begin(data, self._calls[event.version])
            case ModelCallEnded() if step := self._attempts.get(data.number):
                has_said = data.outcome in ("replied", "cut_off", None)
                if has_said and step.by_host and not (step.call.versions or step.call.reply):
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
        if event.ends_commit:
            self._commit = event.version

    def _cut_short(self, version: int, *reply: Message) -> None:
        """A turn that its owner finished with no reply was meant to end there."""
        if self._unreplied and self._turn != "finished":
            outcome: Any = "replied" if reply else "empty"
            call = ModelCall(None, "reply", version, self._unreplied.time, outcome, reply=reply)
            self._script.models.append(ModelStep(call, None, version, is_assumed=True))
        self._unreplied = None

    def _begins_a_step(self, event: Recorded) -> bool:
        role = message.role if (message := message_of(event)) else None
        is_unasked = role == "assistant" and not (self._attempts or self._speaking)
        return isinstance(event.data, ModelCalled) or role == "user" or is_unasked

    def _end(self, version: int) -> None:
        """The stretch may stop in the middle of a turn, which the agent must be able to leave."""
        if self._ended_at:
            return
        self._ended_at = version
        last = next(reversed(self._script.models), None)
        if last and last.call.outcome == "unknown" and not self._unreplied:
            last.call = replace(last.call, outcome="replied", reply=(_THE_END,))
        elif self._attempts or not self._is_the_users_word:
            self._cut_short(version, _THE_END)

    @property
    def _is_committed(self) -> bool:
        """Whether what awaits a reply came in an earlier commit, and so is no part of this turn."""
        return bool(self._unreplied and self._unreplied.version <= self._commit)

    @property
    def _is_the_users_word(self) -> bool:
        message = self._unreplied and message_of(self._unreplied)
        return bool(message and message.role in ("user", "context"))

    def _begin(self, attempt: ModelCalled, call: ModelCall) -> None:
        step = self._attempts[attempt.number] = ModelStep(call, attempt, call.version)
        self._owners |= dict.fromkeys(call.versions, step)
        self._script.models.append(step)
        if step.by_host:
            step.is_in_a_tool = any(t.started for each in self._by_id.values() for t in each)
            self._this_turn.append(step)
            for other in self._this_turn:
                other.until = call.version

    def _message(self, message: Message, event: Recorded) -> None:
        if message.role == "assistant":
            return self._reply(message, event)
        self._speaking = None
        if result := message.result:
            if result.outcome != "late" and (unanswered := self._by_id.get(result.call_id)):
                unanswered.pop(0).result, self._unreplied = message, event
                if not unanswered:
                    del self._by_id[result.call_id]
        elif message.role == "user" or (message.role == "context" and message.origin in FORMATS):
            # With no turns to show it, only a foreign host's tool loop is known to have been cut.
            is_cut = self._turn or not (self._attempts or self._is_the_users_word)
            if is_cut and self._unreplied and (self._turn is None or self._is_committed):
                self._cut_short(event.version - 1)
            self._unreplied = event
            self._said.append(message)
            self._this_turn = []
        return None

    def _reply(self, message: Message, event: Recorded) -> None:
        step = self._owners.get(message.version) or self._awaited(message) or self._speaking
        if step is None:
            facts = {"model": message.model, "usage": message.usage}
            call = ModelCall(None, "reply", event.version, event.time, "replied")
            step = ModelStep(replace(call, **facts), None, event.version)
            source = event.data.made_from if isinstance(event.data, Appended) else None
            step.is_assumed = bool(source and source.stream)
            self._script.models.append(step)
        self._unreplied = event if message.tool_calls else None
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

    def finish(self) -> Script:
        script, span = self._script, self._span
        self._end(self._commit)
        has_starts = any(tool.started for tool in script.tools)

        def is_played(version: int) -> bool:
            """With no requests to be true to, what was taken back by a rewind is left out."""
            return version in span and (bool(self._attempts) or version not in self._withdrawn)

        ending = [s for s in script.models if s.is_a_gap and s.call.version == self._ended_at]
        steps = [s for s in script.models if is_played(s.call.version) and s not in ending]
        script.models = steps + ending if span else []
        script.tools = [tool for tool in script.tools if is_played(tool.version)]
        said = [message for message in self._said if is_played(message.version)]
        place = 0
        for step in script.models:
            if step.is_assumed:
                step.name, step.required = f"version {step.call.version}", False
                continue
            place += 1
            step.number = step.call.number if self._attempts else place
            step.name = (
                f"model call {step.number}"
                if step.number
                else f"the reply at version {step.call.version}"
            )
            # A greeting, or any other reply beside recorded calls, may be the host's own words.
            is_greeting = said and step.call.version < said[0].version and not _calls_tools(step)
            is_the_hosts = not step.attempt and (self._attempts or is_greeting)
            step.required = not (step.is_unanswered or is_the_hosts or step.is_in_a_tool)
        for tool in script.tools:
            result = tool.result and tool.result.result
            # A framework answers some calls itself, such as a handoff, and starts no tool for them.
            by_framework = tool.asked_in.call.format not in (None, *FORMATS)
            ran = tool.started or not (has_starts or by_framework)
            tool.required = bool(ran and result and not result.outcome)
        script.prompts = self._prompts(said)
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
            if not (following.attempt or (following.is_assumed and self._attempts)):
                content = tuple(block for message in messages for block in message.content)
                erased = first.erased or any(message.erased for message in others)
                messages = [replace(first, role="user", content=content, erased=erased)]
            prompts += [message for message in messages if message.role == "user"]
        return prompts


def _calls_tools(step: ModelStep) -> bool:
    return any(message.tool_calls for message in step.call.reply)


def _is_new(appended: Appended) -> bool:
    """A rewrite stages its edits. A framework also stages what is said, to put it in its place."""
    origin = appended.message.origin
    is_edit = appended.staged and (appended.made_from is not None or origin in (None, *FORMATS))
    return not is_edit and origin != _STAND_IN
