"""One run of a graph, told to the ledger in the terms that all adapters share."""

import json
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langgraph.errors import GraphInterrupt
from langgraph.pregel import Pregel
from msgspec.structs import replace

from turnledger import (
    CallConflict,
    CallNotFound,
    CallUnrecorded,
    Failure,
    LedgerError,
    Message,
    SessionBusy,
    SessionHandle,
    StoreError,
)
from turnledger.extend import Batch, checked_text, original_of
from turnledger.integrations._run import Run
from turnledger.integrations._shared import first_of_each_id
from turnledger.integrations.langgraph import answers, live_context
from turnledger.integrations.langgraph.events import Paused, Resumed
from turnledger.integrations.langgraph.messages import (
    ORIGIN,
    describe,
    is_message,
    ledger_message,
    meant_by,
    restore,
    usage_of,
)
from turnledger.integrations.langgraph.references import Intake
from turnledger.integrations.langgraph.save import Form
from turnledger.integrations.langgraph.thread import ROOT, Thread

T = TypeVar("T")

_UNSAVED = "langchain.unsaved"
"""The origin of a result that its tool gave, in a task that did not finish."""

_LONGEST_SAVE = 600
_CUT_OFF = ("length", "max_tokens", "MAX_TOKENS", "incomplete")


@dataclass
class Loop:
    """A graph or subgraph as it runs. `saved` is the step of its last checkpoint on disk."""

    run: "GraphRun"
    saves_steps: bool
    saved: int | None = None


def results_in(input: Any, channel: str) -> list[str]:
    """The ids of the calls that the host has run itself."""
    return [m.tool_call_id for m in _messages(input, channel) if isinstance(m, ToolMessage)]


class GraphRun:
    """Its methods block.

    `given` has the calls whose results it took from the ledger, and `earlier_ids` the messages
    that the thread then had. `loops` has its graphs, by the identity of each one's `Runtime`.
    """

    root: Loop

    def __init__(
        self,
        run: Run,
        graph: Pregel[Any, Any, Any, Any],
        form: Form,
        *,
        opening: bool,
        accepts_unrecorded: bool,
        stepper: Any,
    ) -> None:
        self.run, self.graph, self.has_ended = run, graph, False
        self.loops: dict[int, tuple[object, Loop]] = {}
        self.on_end: Callable[[], object] = lambda: None
        self.is_interrupted = False
        # Nodes wait for saves in an event loop's threads, and may take them all.
        self.executor = ThreadPoolExecutor(1, "turnledger-save")
        self._form, self._stepper = form, stepper
        self.is_opening, self._accepts_unrecorded = opening, accepts_unrecorded
        self._replays, self.earlier_ids = False, frozenset[str]()
        self._progress = threading.Condition()
        self._failure: BaseException | None = None
        self._tip: str | None = None
        self.given, self._started, self._exposed = set[str](), set[str](), set[str]()
        self._results: dict[str, ToolMessage] = {}
        self._replies: dict[int, AIMessage] = {}

    def drop_input(self) -> None:
        """Go on as `invoke(None)` would. LangGraph's loop reads its input once it has loaded."""
        self._stepper.input, self.is_opening = None, False

    def begin(self, checkpoint: str | None) -> dict[str, list[BaseMessage]]:
        """Returns the checkpoints whose calls the ledger has now answered in full, and how."""
        self._tip = self.read(lambda thread: thread.latest.get(ROOT))
        self._replays = checkpoint not in (None, self._tip)

        def begin(_: SessionHandle, batch: Batch) -> answers.Given:
            given = answers.Given(set(), {})
            if not self._replays:
                intake = self._form.intake(batch)
                given = answers.give(batch, intake, self._form.channel, opening=self.is_opening)
            if batch.state(Thread).waiting:
                batch.record(Resumed())
            # With no claim to show that a run has had an approval, a crash would leave it unspent.
            for call in () if self.run.is_claimed else first_of_each_id(batch.open_calls):
                if call.approved:
                    _reopen(batch, call.id)
            return given

        self.given, settled = self.run.write(begin)
        if self.given:
            self.earlier_ids = self.read(lambda thread: frozenset(thread.by_id))
        live_context.keep_up(self.run)
        return {} if checkpoint or self.is_opening else settled

    def read(self, read: Callable[[Thread], T]) -> T:
        with self.run.current() as session:
            return read(session.state(Thread))

    def save(self, build: Callable[[SessionHandle, Batch], object], root: str | None) -> None:
        """`root` is the id of the checkpoint that it saves, if that is the outermost graph's."""

        def unless_overtaken(session: SessionHandle, batch: Batch) -> None:
            # Another writer may have changed the state and left the conversation as it was.
            if batch.state(Thread).latest.get(ROOT) != self._tip:
                raise SessionBusy(
                    f"Thread {session.id} got another checkpoint during this run, which would "
                    "have undone it. The run was stopped. Start it again."
                )
            build(session, batch)

        try:
            with self.run.current():
                self.run.write(unless_overtaken)
                self._tip = max(root, self._tip or "") if root else self._tip
                live_context.keep_up(self.run)
        except BaseException as error:
            self._fail(error)
            raise

    def note_saved(self, loop: Loop, step: int) -> None:
        with self._progress:
            loop.saved = step
            self._progress.notify_all()

    def before_node(self, loop: Loop, step: int, input: Any) -> None:
        """LangGraph saves in the background, so a node waits here for what it was given."""

        def may_go_on() -> bool:
            is_saved = loop.saved is not None and loop.saved >= step - 1
            return is_saved or not loop.saves_steps or self._failure is not None

        with self._progress:
            if not self._progress.wait_for(may_go_on, _LONGEST_SAVE):
                raise StoreError(f"Step {step - 1} of thread {self.run.id} was never saved.")
        if self._failure:
            raise self._failure
        with self.run.current() as session:
            self.run.require_unerased()
            self._exposed.update(call.key for call in session.open_calls)
            recorded = {call.id for call in session.open_calls}
            self.given = self.given - recorded  # A later response may use an id again.
            unheard = _unheard(session, self.given)
        if unheard and not answers.has_a_tool_node(self.graph):
            self._fail(
                error := CallConflict(
                    f"Call {unheard} of thread {self.run.id} got its result in the ledger during "
                    "this run, and the graph's own node could still run it, so the run was "
                    "stopped. Resume it with no input."
                )
            )
            raise error
        # The node may run the calls itself, where no callback sees them.
        for last in () if loop.saves_steps else _messages(input, self._form.channel)[-1:]:
            calls = last.tool_calls if isinstance(last, AIMessage) else []
            for id in {call["id"] or "" for call in calls} - recorded:
                self._refuse_unrecorded(id)

    def before_tool(self, call_id: str, *, in_tool: bool) -> list[ToolMessage] | None:
        """None lets it run. Otherwise it has a result, which is listed if the state lacks it.

        A call that is made `in_tool` need not be on record, as the outer one holds the session.
        """
        id = checked_text(call_id, "call id")

        def replay(_: SessionHandle, batch: Batch) -> None:
            for call in first_of_each_id(batch.open_calls) if self._replays else ():
                if call.id == id and call.state == "started" and id not in self._started:
                    _reopen(batch, id)

        try:
            answer = self.run.before_tool(id, replay)
        except CallNotFound:
            if id in self.given:
                return []
            if not in_tool:
                self._refuse_unrecorded(id)
            return None
        except LedgerError as error:  # A `ToolNode` may turn it into a result, and go on.
            self._fail(error)
            raise
        if answer is None:
            self._started.add(id)
            self._results.pop(id, None)
            return None
        if id in self.given:
            return []
        if id in self._started and answer.origin == ORIGIN:  # A later call, which reuses the id.
            if not in_tool:
                self._refuse_unrecorded(id)
            return None
        result = restore(answer, None, self._form.serde)
        return [result] if isinstance(result, ToolMessage) else []

    def has_started(self, call_id: str) -> bool:
        return call_id in self._started

    def after_tool(self, call_id: str, output: Any) -> None:
        """Middleware may yet change the result, so it is stored only if its task fails to."""
        if not isinstance(output, ToolMessage):
            return
        self._results[call_id] = output.model_copy()
        if self.has_ended:  # An async `ToolNode` leaves the others running when one call stops it.
            with suppress(LedgerError), self.run.link.current() as session:
                if session and any(call.key in self._exposed for call in session.open_calls):
                    self.run.link.write(self._keep_results)

    def tool_failed(self, call_id: str, error: BaseException) -> None:
        def record(_: SessionHandle, batch: Batch) -> None:
            if any(call.id == call_id and call.state == "started" for call in batch.open_calls):
                if isinstance(error, GraphInterrupt):
                    batch.pause_call(call_id, reason=live_context.INTERRUPTED)
                elif not self.run.is_claimed:
                    batch.renew_lease(call_id, lease=0)

        with suppress(LedgerError):  # The call then stays as started, which holds the session.
            self.run.write(record)

    def before_model(
        self, messages: Sequence[BaseMessage], params: Mapping[str, Any], provider: str | None
    ) -> int:
        with self.run.current() as session:
            request = {"messages": [] if self._form.sealed else self._sent(session, messages)}
            plain = {} if self._form.sealed else {n: v for n, v in params.items() if _is_json(v)}
            plain.pop("input", None)
            return self.run.begin_model_call(ORIGIN, plain | request, provider=provider)

    def model_replied(self, attempt: int, response: LLMResult) -> None:
        reply = getattr(next(iter(response.generations[0]), None), "message", None)
        if not isinstance(reply, AIMessage):
            return self.run.end_model_call(attempt, outcome="empty")
        if (reply.content or reply.tool_calls) and not self._form.sealed:
            self._replies[attempt] = reply.model_copy()
        facts = {k: v for k, v in reply.response_metadata.items() if isinstance(v, str)}
        stop = facts.get("finish_reason") or facts.get("stop_reason") or facts.get("status")
        outcome = "replied" if reply.content or reply.tool_calls else "empty"
        return self.run.end_model_call(
            attempt,
            outcome="cut_off" if stop in _CUT_OFF else outcome,
            usage=usage_of(reply),
            model=facts.get("model_name") or facts.get("model"),
            response_id=facts.get("id"),
            stop_reason=stop,
        )

    def model_failed(self, attempt: int, error: BaseException) -> None:
        with suppress(LedgerError):
            if isinstance(error, Exception):
                failure = Failure("other", type(error).__name__)
                self.run.end_model_call(attempt, outcome="failed", failure=failure)
            else:
                self.run.end_model_call(attempt, outcome="abandoned")

    def end(self, error: BaseException | None) -> None:
        if self.has_ended:
            return
        try:
            with suppress(LedgerError):  # What is then left open holds the session.
                self._settle(failed=error is not None)
            with suppress(LedgerError):
                self._keep_replies()
        finally:
            self.has_ended = True
            self._fail(SessionBusy(f"This run of thread {self.run.id} has ended."))
            self.run.__exit__(type(error) if error else None)
            self.executor.shutdown(wait=False)
            self.on_end()

    def _settle(self, *, failed: bool) -> None:
        """Keep the results that no task saved, and let the calls that cannot have run wait."""

        def pause(_: SessionHandle, batch: Batch) -> None:
            ready = [call.key for call in batch.open_calls if call.state == "requested"]
            is_pause = self._exposed.isdisjoint(ready) if failed else not self.is_interrupted
            if ready and is_pause and batch.state(Thread).latest.get(ROOT) == self._tip:
                batch.record(Paused())

        if self.run.session.open_calls or (failed and self._unsaved(self.run.session)):
            self.run.write(self._keep_results, results=self._unsaved(self.run.session))
            self.run.write(pause)
            live_context.keep_up(self.run)

    def _keep_replies(self) -> None:
        """Those that no task saved, such as a router's. A replay could not go on without them."""

        def keep(_: SessionHandle, batch: Batch) -> None:
            for attempt, reply in unsaved.items():
                with suppress(TypeError):  # The serializer does not know one of its values.
                    described = describe(reply, self._form.serde)
                    batch.keep_reply(attempt, ledger_message(reply, described, is_edit=False))

        saved = self.run.session.state(Thread).by_id if self._replies else {}
        if unsaved := {
            n: reply for n, reply in self._replies.copy().items() if reply.id not in saved
        }:
            self.run.write(keep)

    def _keep_results(self, session: SessionHandle, batch: Batch) -> None:
        batch.adopt(self._unsaved(session))

    def _unsaved(self, session: SessionHandle) -> list[Message]:
        intake = Intake(Thread(), 0, self._form.serde, sealed=self._form.sealed)
        started = [call.id for call in session.open_calls if call.state == "started"]
        # Another run may have taken over, and gone on without this one's result.
        started += [call.id for call in session.unknown_calls if call.key in self._exposed]
        intake.take(self._results[id] for id in started if id in self._results)
        return [replace(message, origin=_UNSAVED) for message in intake.new.values()]

    def _sent(self, session: SessionHandle, messages: Sequence[BaseMessage]) -> list[Any]:
        """A stored message that is not live goes by version: its erasure would miss a copy."""
        thread, live = session.state(Thread), {m.version for m in session.context()}
        sent = []
        for message in messages:
            described = describe(message, self._form.serde)
            versions = thread.by_id.get(message.id or "", ())
            originals = {v: original_of(thread.messages[v]) for v in versions if v not in live}
            stored = [version for version, value in originals.items() if value == described]
            sent.append({"version": stored[-1]} if stored else described)
        return sent

    def _refuse_unrecorded(self, call_id: str) -> None:
        if self._accepts_unrecorded:
            return
        self._fail(
            error := CallUnrecorded(
                f"Call {call_id} is in no saved conversation of thread {self.run.id}, so a crash "
                "in its tool would leave no trace, and the tool was not run. Keep the response in "
                'the state\'s messages, and use neither durability="exit" nor checkpointer=False. '
                "To go without that protection, pass accept_unrecorded_calls=True."
            )
        )
        raise error

    def _fail(self, error: BaseException) -> None:
        with self._progress:
            self._failure = self._failure or error
            self._progress.notify_all()


def _unheard(session: SessionHandle, given: Container[str]) -> str | None:
    """A call of the last response that was denied or resolved, and not yet told to the graph."""
    thread = session.state(Thread)
    for message in reversed(session.context()):
        if not (result := message.result):
            break
        is_own = message.origin == ORIGIN or message.erased or thread.id_of(message.version)
        if not (is_own or result.call_id in given or result.outcome == "late"):
            return result.call_id
    return None


def _reopen(batch: Batch, call_id: str) -> None:
    """Make it as if it had only been requested."""
    batch.pause_call(call_id, reason="The graph goes on from a checkpoint before this call.")
    batch.end_wait(call_id)


def _messages(state: Any, channel: str) -> list[BaseMessage]:
    value = state.get(channel) if isinstance(state, Mapping) else getattr(state, channel, state)
    items = value if isinstance(value, list) else [value]
    return [m for item in items if (m := item if is_message(item) else meant_by(item))]


def _is_json(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True
