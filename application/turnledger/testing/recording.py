"""Runs today's agent code against a past session, with no network and no tool run."""

import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial, wraps
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from msgspec.structs import replace

from turnledger.api.async_ledger import AsyncLedger
from turnledger.api.ledger import Ledger
from turnledger.guard.precedent import Precedent
from turnledger.queries.page import versions_between
from turnledger.testing.conversation import Read, messages_of
from turnledger.testing.matching import Mask, Matcher, is_summary
from turnledger.testing.player import Player, in_words
from turnledger.testing.script import ErasureWatch, ModelStep, first_version, read_script
from turnledger.text.escape import counted, one_line
from turnledger_domain.errors import Diverged, Erased, InvalidArgument, LedgerError
from turnledger_domain.exchange import Slot
from turnledger_domain.messages import Message, RecordedResult
from turnledger_domain.model_calls.events import Failure, ModelCalled
from turnledger_domain.model_calls.history import ModelCall
from turnledger_domain.session.tool_calls import unknown_result
from turnledger_domain.streams import SESSION, StreamId
from turnledger_domain.summaries import Summarizer, SummaryRequest
from turnledger_domain.values import checked_choices, checked_list
from turnledger_infrastructure import formats
from turnledger_infrastructure.forks import ForkSafeLock
from turnledger_infrastructure.formats.vocabulary import OUT_OF_WINDOW
from turnledger_infrastructure.llm import playback, stream_helpers
from turnledger_infrastructure.llm.faults import Fault
from turnledger_infrastructure.llm.tools import call_in
from turnledger_infrastructure.record import exports

R = TypeVar("R")

_OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_LARGEST_OUTPUT_MARGIN = 16
_CODING_AGENTS = ("claude-code", "codex")


class Recording:
    """A past session that answers in place of the model, the tools, or both. It only reads.

    It plays the versions from `start` to just `before` another. `mask` has regular expressions,
    or functions from text to text, for what changes on each run, and `ignore` the names of
    parameters. With `compare="tool_calls"`, requests are not compared. `format` is the one that
    `send` is called in, for a request that does not show it.
    """

    def __init__(
        self,
        ledger: Ledger | AsyncLedger,
        id: str,
        *,
        start: int | None = None,
        before: int | None = None,
        mask: Mask | Iterable[Mask] = (),
        ignore: str | Iterable[str] = (),
        compare: Literal["requests", "tool_calls"] = "requests",
        format: str | None = None,
    ) -> None:
        checked_choices([compare], "thing to compare", ("requests", "tool_calls"))
        if format is not None:
            formats.require_format(format)
        is_one = isinstance(mask, str | re.Pattern) or callable(mask)
        masks: Any = [mask] if is_one else checked_list(mask)  # type: ignore[arg-type]
        matcher = Matcher(masks, [ignore] if isinstance(ignore, str) else ignore)
        self.ledger = source = blocking(ledger)
        self.id, self._format = id, format
        start = first_version(source._scope, id) if start is None else start
        span = versions_between(start, before, source.replay(id).version)
        self._watch = ErasureWatch(source._scope, id, span.start)
        self._start, self._script = span.start, read_script(source._scope, id, span)
        if not self._script.models:
            raise InvalidArgument(
                f"Session {one_line(id)} has no model call or reply that can be read in versions "
                f"{span.start} to {span.stop - 1}, so a replay would test nothing."
            )
        is_exact = compare == "requests"
        self._player = Player(source, id, self._script, matcher, compares_requests=is_exact)
        self._precedent = Precedent(self._script.clipped, self._player.due_attempt)
        self._is_exact, self._stands_for = is_exact, set[str]()
        self._tools_named: set[str] = set()
        self._failure: LedgerError | None = None
        self._lock = ForkSafeLock(reentrant=True)

    @classmethod
    def load(cls, path: str | PathLike[str], *, id: str | None = None, **options: Any) -> Self:
        """From `turnledger export ID --record`, which is verified, or any file that imports.

        Give the `id` if the file has several conversations. `options` are the constructor's.
        """
        names = exports.read(Path(path))[0].streams() if exports.is_export(Path(path)) else ()
        streams = (stream for stream in map(StreamId.parse, names) if stream)
        tenant = next((stream.tenant for stream in streams if stream.kind == SESSION), "default")
        ledger = Ledger("memory://", tenant=tenant)
        found = ledger.import_file(path)
        # A coding agent's file gives its main session first, and then its sub-agents.
        ids = [each.id for each in found if each is found[0] or each.format not in _CODING_AGENTS]
        if id is None:
            parents = {ledger.replay(each).parent for each in ids if ledger.exists(each)}
            ids = [each for each in ids if each not in parents]
            if len(ids) != 1:
                some = one_line(", ".join(ids[:5]) or "none")
                raise InvalidArgument(
                    f"{path} has {counted(len(ids), 'conversation')}. Choose one with id=: {some}."
                )
        return cls(ledger, id or ids[0], **options)

    @property
    def prompts(self) -> list[Message]:
        """What the user said, in order. An import's last message is left out if it has no reply."""
        self._require_no_new_erasure()
        return self._player.unerased(self._script.prompts)

    @property
    def history(self) -> list[Message]:
        """The live context just before `start`, to give to `ledger.create(history=…)`."""
        self._precedent.offer(history := self._player.context_before(self._start))
        return history

    @property
    def send(self) -> Callable[..., Any]:
        """Stands for an SDK's `create`. It checks the request, and gives the recorded reply.

        A wrapper must let `Diverged` through, and call this in the guard's own thread or task.
        Otherwise the guard cannot tell that it is in a replay, and its clips and summaries may
        differ.
        """

        def send(**request: Any) -> Any:
            return self._send(request)

        vars(send)["precedent"] = self._precedent
        return self._standing_for("model", send)

    @property
    def asend(self) -> Callable[..., Awaitable[Any]]:
        """`send`, for code that awaits it."""
        return _awaited(self.send)

    @property
    def stream(self) -> Callable[..., Any]:
        """Stands for an SDK's `.stream`, with that SDK's own helpers, such as `text_stream`."""
        return self._streaming(awaited=False)

    @property
    def astream(self) -> Callable[..., Any]:
        """`stream`, for `async with`."""
        return self._streaming(awaited=True)

    @property
    def tool(self) -> Callable[[object], RecordedResult]:
        """Stands for running a call's tool. It checks the call, and gives the result's text.

        It takes one of `session.open_calls`, a `ToolCall`, or a call from an SDK's reply.

        Pass that text unchanged to `resolve` or `Message.tool_result`, and an error, media, a
        denial or an unknown outcome is stored as it was.
        """
        return self._standing_for("tools", self._tool)

    def tool_named(self, name: str) -> Callable[[object], RecordedResult]:
        """`tool`, for one tool alone. `check()` does not ask for the calls of those left live."""
        self._tools_named.add(name)
        return self._tool

    @property
    def atool(self) -> Callable[..., Awaitable[RecordedResult]]:
        """`tool`, for code that awaits it."""
        return _awaited(self.tool)

    @property
    def summarizer(self) -> Summarizer:
        """Gives each recorded summary, and fails where the session's own summarizer did."""

        def summarize(request: SummaryRequest) -> str:
            with self._playing():
                return self._summary(last_stays=False)

        vars(summarize)["window"] = 2**40  # So it is asked once, not in pieces.
        return summarize

    def decision(self, call: object) -> dict[str, Any]:
        """What was decided about a call that waits, for `session.decide(call, **decision)`."""
        with self._playing() as player:
            step = player.find_tool(call_in(call))
            if step.decision is None:
                raise player.diverged(step.asked_in, f"nobody decided about {in_words(step.call)}.")
            return {"approved": step.decision.approved, "reason": step.decision.reason}

    @property
    def answer(self) -> Callable[[str, Mapping[str, Any], Read], ModelCall]:
        """`send`, for a framework's stand-in model. It gives the call, with messages in `reply`.

        It takes a format and a request as the framework's adapter records them, and a function
        that makes a message of one item of that request's conversation.
        """
        return self._standing_for("model", self._answer)

    def check(self) -> None:
        """Raise the first divergence, even if it was caught, or name a call that was never made.

        It asks only for the calls of what was taken from this recording: `send`, `tool`, or both.
        """
        with self._playing() as player:
            taken, named = self._stands_for, self._tools_named
            # With no request compared, the tool calls are all that is tested.
            is_all = "tools" in taken or not (named or (taken and self._is_exact))
            model = "model" in taken or not (taken or named)
            player.require_all_played(model=model, tools_named=None if is_all else named)

    def _streaming(self, *, awaited: bool) -> Callable[..., Any]:
        def stream(**request: Any) -> Any:
            send = partial(self._send, request | {"stream": True})
            return stream_helpers.helper(self._format_of(request), request, send, awaited=awaited)

        vars(stream)["precedent"] = self._precedent
        return self._standing_for("model", stream)

    def _standing_for(self, kind: str, function: R) -> R:
        self._stands_for.add(kind)
        return function

    @contextmanager
    def _playing(self, *, on_trial: bool = False) -> Iterator[Player]:
        """After one failure every call fails alike, so no retry or handler can get past it.

        A request is `on_trial` if its guard will make it again, now that it knows the precedent.
        """
        with self._lock:
            if self._failure:
                raise self._failure
            try:
                self._require_no_new_erasure()
                yield self._player
            except LedgerError as error:
                self._failure = None if on_trial and isinstance(error, Diverged) else error
                raise

    def _require_no_new_erasure(self) -> None:
        if self._watch.has_seen_more():
            raise Erased(
                f"Session {one_line(self.id)} was erased, in whole or in part, after this "
                "recording had read it. Make a new Recording to replay what is left."
            )

    def _send(self, request: dict[str, Any]) -> Any:
        with self._playing(on_trial=self._precedent.lead_the_caller()) as player:
            format, error = self._format_of(request), None
            is_due = any(summary.origin != "plain" for summary in player.due_summaries())
            if is_due and _asks_for_a_summary(format, request):
                said = Message.assistant(self._summary(last_stays=True))
                call = ModelCall(None, "summary", 0, datetime.now(UTC), "replied", reply=(said,))
            else:
                step = player.play_model(format, request, None)
                call, error = step.call, self._error_of(step)
        return playback.played(format, call, error, request)

    def _answer(self, format: str, request: Mapping[str, Any], read: Read) -> ModelCall:
        with self._playing() as player:
            error = self._error_of(step := player.play_model(format, request, read))
        if error:
            raise error
        return step.call

    def _tool(self, call: object) -> RecordedResult:
        with self._playing() as player:
            step = player.play_tool(call_in(call), call)
            result = step.result or unknown_result(Slot(step.call.id, (0, 0))).message
            return RecordedResult(*player.unerased([result]))

    def _error_of(self, step: ModelStep) -> Exception | None:
        call, failure = step.call, step.call.failure
        is_answered = call.outcome in ("replied", "cut_off", "empty", "conflict", "invalid")
        # A reply that ran out of window says so itself, in its own format.
        if (is_answered and not failure) or call.stop_reason == OUT_OF_WINDOW:
            return None
        failure = failure or Failure("other")
        after = next((each.attempt for each in self._player.models if each.attempt), None)
        kind: Any = "other" if failure.kind == "shape" else failure.kind
        fault = Fault(kind, failure.status, failure.code, failure.input_tokens, limit=failure.limit)
        if step.attempt and after and _named_the_output(failure, after):
            fault = replace(fault, output_tokens=_output_limit(step.attempt))
        rules = after.strict if after and failure.kind == "shape" else ()
        text = f"As recorded, {step.name} of session {self.id} ended as {call.outcome}."
        return playback.error_of(failure.error or "ReplyIncomplete", text, fault, rules)

    def _summary(self, *, last_stays: bool) -> str:
        """A host's own summarizer may ask for a long history in pieces, so the last one stays."""
        due = self._player.due_summaries()
        if len(due) > last_stays:
            self._player.pass_summary()
        if not due or due[0].origin == "fallback":
            text = f"As recorded, the summarizer of session {self.id} gave no summary here."
            raise playback.error_of("RuntimeError", text, Fault("other"), ())
        if due[0].summary is None:
            raise self._player.erased("a summary")
        return Message("summary", due[0].summary.content[:1]).text

    def _format_of(self, request: Mapping[str, Any]) -> str:
        if format := self._format or _format_shown_by(request):
            return format
        steps = self._player.models[:1] or self._script.models[-1:]
        known = (f for s in steps for f in (s.call.format, *(m.origin for m in s.call.reply)))
        usual = "anthropic" if "max_tokens" in request else "openai-chat"
        return next((f for f in known if f in ("anthropic", "openai-chat")), None) or usual


def blocking(ledger: Ledger | AsyncLedger) -> Ledger:
    if not isinstance(ledger, Ledger | AsyncLedger):
        raise InvalidArgument(
            f"Expected a Ledger, not {type(ledger).__name__}. For a file, use Recording.load(path)."
        )
    return ledger._sync() if isinstance(ledger, AsyncLedger) else ledger


def _awaited(function: Callable[..., R]) -> Callable[..., Awaitable[R]]:
    @wraps(function)
    async def call(*arguments: Any, **named: Any) -> R:
        return function(*arguments, **named)

    return call


def _named_the_output(failure: Failure, after: ModelCalled) -> bool:
    """Whether an overflow's error counted the output in. Only the next attempt shows that."""
    if not (failure.limit and failure.input_tokens and (asked := _output_limit(after))):
        return False
    return 0 <= failure.limit - failure.input_tokens - asked <= _LARGEST_OUTPUT_MARGIN


def _output_limit(attempt: ModelCalled) -> int | None:
    return next(filter(None, map(attempt.params.get, _OUTPUT_LIMITS)), None)


def _format_shown_by(request: Mapping[str, Any]) -> str | None:
    if "input" in request:
        return "openai-responses"
    given = (request.get("tools") or (), request.get("messages") or ())
    items = [i for each in given if isinstance(each, Iterable) for i in each if isinstance(i, dict)]
    if "system" in request or any("input_schema" in item for item in items):
        return "anthropic"
    leads = [item.get("role") for item in items if "role" in item][:1]
    is_chat = leads in (["system"], ["developer"]) or any("function" in item for item in items)
    return "openai-chat" if is_chat or "max_completion_tokens" in request else None


def _asks_for_a_summary(format: str, request: Mapping[str, Any]) -> bool:
    """When a compaction is due, the agent's own request has earlier replies, or else a summary."""
    return not any(m.role == "assistant" or is_summary(m) for m in messages_of(format, request))
