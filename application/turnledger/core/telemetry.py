"""Spans, metrics and notable logs. None of them holds content.

The spans of model calls and tools are made from the commit that ends them. So they are the same
for the guard, every adapter and a host's own loop, whichever process began the call.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from time import perf_counter, time_ns
from typing import Any, NamedTuple, Protocol, TypeAlias
from weakref import WeakValueDictionary

from msgspec.structs import asdict, replace

from turnledger.core.scope import Log, Scope
from turnledger_domain.errors import Conflict, LedgerError, SessionBusy, SessionHeld
from turnledger_domain.events import Recorded
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.billing import charge_of
from turnledger_domain.session.events import Appended, Claim
from turnledger_domain.streams import SESSION, StreamId
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.otel import Attributes, Instruments, is_configured, traceparent
from turnledger_infrastructure.record.writer import Commit

OPERATION, VERSION = "gen_ai.operation.name", "turnledger.version"


class Finished(NamedTuple):
    """A call that a commit has ended. `kind` is few enough in its values to go on a `metric`."""

    name: str
    metric: str
    seconds: float | None
    kind: Attributes
    details: Attributes
    error: str | None = None
    tokens: dict[str, int] = {}


History: TypeAlias = Callable[[], Iterable[Recorded]]
"""The events before a commit, newest first."""


class Traced(Protocol):
    """A stream, as telemetry sees it."""

    scope: Scope
    id: StreamId
    activity: "Activity | None"

    @property
    def state(self) -> object: ...

    @property
    def version(self) -> int: ...

    def _newest_first(self) -> Iterator[Recorded]: ...


class Activity:
    """A turn or a compaction. Its handle carries its span, since its steps may change threads."""

    def __init__(self, stream: Traced, name: str, kind: Attributes, parent: Any = None) -> None:
        self.otel = _instruments()
        self.outer: Activity | None = None
        self.span = self.otel.start(name, {**kind, **_place(stream.id, stream.version)}, parent)
        self._kind, self._started = kind, perf_counter()
        self.is_current = self._is_over = False
        self._context_before: Any = None

    def running(self) -> "Activity | None":
        return (self.outer and self.outer.running()) if self._is_over else self

    def make_current(self) -> None:
        self._context_before, self.is_current = self.otel.context.get_current(), True
        self.otel.context.attach(self.otel.trace.set_span_in_context(self.span))

    def step_out(self) -> None:
        """Unlike `detach`, this is harmless in a task or thread that did not step in."""
        if self.is_current and self.otel.trace.get_current_span() is self.span:
            self.otel.context.attach(self._context_before)

    def end(self, stream: Traced, error: type[BaseException] | None, details: Attributes) -> None:
        """A handoff may have moved the handle to another stream meanwhile."""
        if self._is_over:
            return
        self._is_over, name = True, error.__name__ if error else None
        with _harmlessly():
            if operation := self._kind.get(OPERATION):
                took, kind = perf_counter() - self._started, {**self._kind, "error.type": name}
                self.otel.record(f"gen_ai.{operation}.duration", took, kind)
            self.otel.end(self.span, name, {**_place(stream.id, stream.version), **details})


def turn(stream: Traced) -> Activity | None:
    if not is_configured():
        return None
    return Activity(stream, "invoke_agent", {OPERATION: "invoke_agent"})


@contextmanager
def compaction(stream: Traced) -> Iterator[None]:
    if not is_configured():
        yield
        return
    activity = Activity(stream, "turnledger.compact", {}, _parent(stream))
    activity.outer, stream.activity = stream.activity and stream.activity.running(), activity
    failure = None
    try:
        yield
    except BaseException as error:
        failure = type(error)
        raise
    finally:
        activity.end(stream, failure, {})


def write(stream: Traced, commit: Commit) -> list[Recorded] | None:
    """The commit's span names its versions, and each of its events names that span."""
    otel, parent, started = _instruments(), _parent(stream), perf_counter()
    before = commit.after.version if commit.after else 0
    place = _place(commit.stream, before + len(commit.events))
    span = otel.start(
        "turnledger.commit", {**place, "turnledger.first_version": before + 1}, parent
    )
    recorded, outcome, failure = None, "failed", None
    try:
        recorded = stream.scope.log.writer.write(replace(commit, traceparent=traceparent(span)))
        outcome = "committed" if recorded else "overtaken"
        return recorded
    except BaseException as error:
        failure = type(error).__name__
        raise
    finally:
        with _harmlessly():
            kind = {"turnledger.outcome": outcome, "error.type": failure}
            otel.record("turnledger.commits", 1, kind)
            otel.record("turnledger.commit.duration", perf_counter() - started, kind)
            otel.end(span, failure, kind)
            if recorded:
                _report(otel, stream, recorded, parent or otel.current() or span)


def refused(stream: Traced, error: LedgerError, *, will_retry: bool = False) -> None:
    if isinstance(error, SessionHeld):
        is_waiting = all(call.state == "waiting" for call in error.open_calls)
        reason, calls = "approval" if is_waiting else "no_result", len(error.open_calls)
        say = log.info if is_waiting else log.warning
        say("session_held", **_names(stream), reason=reason, calls=calls)
        count("turnledger.holds", {"turnledger.reason": reason})
    elif isinstance(error, Conflict) or (isinstance(error, SessionBusy) and not will_retry):
        count("turnledger.conflicts", {"error.type": type(error).__name__})


def note_takeover(stream: Traced, unended: Claim, claim: Claim | None) -> None:
    if claim and (claim.version != unended.version or claim.outcome == "lapsed"):
        log.warning("turn_taken_over", **_names(stream), lapsed_turn=unended.version)
        count("turnledger.takeovers")


def count(name: str, kind: Attributes | None = None) -> None:
    if is_configured():
        _instruments().record(name, 1, kind)


def watch_views(opened: Log) -> None:
    _logs[id(opened)] = opened
    wake()


def wake() -> None:
    """A process that commits nothing must still report its views' lag."""
    if is_configured():
        _instruments()


_logs = WeakValueDictionary[int, Log]()


@cache
def _instruments() -> Instruments:
    return Instruments(_view_lags)


def _view_lags() -> Iterator[tuple[int, Attributes]]:
    seen = set[tuple[str, str]]()
    for reference in _logs.valuerefs():
        if (opened := reference()) is None or opened.audience.is_closed:
            continue
        with suppress(LedgerError):
            runner, log_id = opened.runner(), opened.feed.log_id
            for name, view in runner.projections.items():
                if (log_id, name) not in seen:
                    seen.add((log_id, name))
                    kind = {"turnledger.view": name, "turnledger.log.id": log_id}
                    yield runner.status(view).lag, kind


def _report(otel: Instruments, stream: Traced, recorded: list[Recorded], parent: Any) -> None:
    for charge in filter(None, map(charge_of, recorded)):
        kind = {"turnledger.purpose": charge.purpose, "turnledger.model": charge.model}
        if charge.calls:
            otel.record("turnledger.model_calls", charge.calls, kind)
        for name, tokens in asdict(charge.usage).items():
            if tokens:
                of_type = {**kind, "turnledger.token.type": name.removesuffix("_tokens")}
                otel.record("turnledger.tokens", tokens, of_type)
    calls = stream.scope.log.model_calls(recorded, stream._newest_first)
    for call in calls if otel.reports_calls else ():
        _emit(otel, stream, call, parent, is_client=True)
    for call in _tools(stream, recorded):
        _emit(otel, stream, call, parent)


def _emit(
    otel: Instruments, stream: Traced, call: Finished, parent: Any, *, is_client: bool = False
) -> None:
    seconds = max(call.seconds or 0, 0)
    attributes = {**_place(stream.id, None), **call.kind, **call.details}
    began = time_ns() - int(seconds * 1e9)
    otel.end(otel.start(call.name, attributes, parent, is_client=is_client, at=began), call.error)
    if call.seconds is not None:
        otel.record(call.metric, seconds, {**call.kind, "error.type": call.error})
    for name, tokens in call.tokens.items():
        otel.record("gen_ai.client.token.usage", tokens, {**call.kind, "gen_ai.token.type": name})


def _tools(stream: Traced, recorded: Sequence[Recorded]) -> Iterator[Finished]:
    """The state is that from before the commit, so an adopted history has no such calls."""
    state = stream.state
    calls = {c.id: c for c in reversed(state.open_calls)} if isinstance(state, Session) else {}
    for event in recorded if calls else ():
        result = event.data.message.result if isinstance(event.data, Appended) else None
        if (
            result
            and result.outcome in (None, "unknown")
            and (call := calls.pop(result.call_id, None))
        ):
            began = None if result.outcome else call.started_at
            yield Finished(
                f"execute_tool {call.name}",
                "gen_ai.execute_tool.duration",
                (event.time - began).total_seconds() if began else None,
                {OPERATION: "execute_tool", "gen_ai.tool.name": call.name},
                {
                    "gen_ai.tool.call.id": call.id,
                    VERSION: event.version,
                    "turnledger.first_version": call.version,
                },
                "unknown_outcome" if result.outcome else "tool_error" if result.is_error else None,
            )


def _parent(stream: Traced) -> Any:
    """None stands for the current span, which within a turn's block may be one of the host's."""
    activity = stream.activity and stream.activity.running()
    if activity is None or (activity.is_current and activity.otel.current()):
        return None
    return activity.span


def _place(stream: StreamId, version: int | None) -> Attributes:
    name = "gen_ai.conversation.id" if stream.kind == SESSION else "turnledger.aggregate.id"
    return {"turnledger.tenant": stream.tenant, name: stream.id, VERSION: version}


def _names(stream: Traced) -> dict[str, object]:
    return {"tenant": stream.id.tenant, "session": stream.id.id, "version": stream.version}


@contextmanager
def _harmlessly() -> Iterator[None]:
    """The commit stands, so its caller must not be told that it failed."""
    try:
        yield
    except Exception as error:
        log.warning("telemetry_failed", error=type(error).__name__)
