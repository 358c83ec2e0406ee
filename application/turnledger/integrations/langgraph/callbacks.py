"""Hears, from LangChain's callbacks, what LangGraph does not tell a saver.

A saver cannot add a callback to the run that uses it, so these two handlers are registered for the
whole process. They do nothing for a run that has no `LedgerSaver`.
"""

import inspect
from collections.abc import Callable, Container
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.prebuilt.tool_node import ToolInvocationError

from turnledger.integrations.langgraph.run import GraphRun, Loop

_STEP_TAG = "graph:step:"


@dataclass
class Start:
    """A chain that has just started. If it is a graph, its next act is to load a checkpoint."""

    id: UUID
    input: Any


@dataclass
class Part:
    """A chain, tool or model call within a run. `loop` is set on a graph, and `call` on a tool.

    `answers` has what stands in for the results of the tools that a node was kept from running.
    """

    run: GraphRun
    in_tool: bool = False
    answers: dict[str, ToolMessage | None] = field(default_factory=dict)
    is_node: bool = False
    loop: Loop | None = None
    call: str | None = None
    attempt: int | None = None


class Answered(ToolInvocationError):
    """Stops a tool whose call has its result. It is the one error that a `ToolNode` handles."""

    def __init__(self, call_id: str) -> None:
        self.message = (
            f"Call {call_id} already has a result in the ledger, so its tool was not run. If that "
            "stops the graph, answer the response's other calls too."
        )
        Exception.__init__(self, self.message)


_started = ContextVar[Start | None]("turnledger_started", default=None)
_running = WeakValueDictionary[UUID, Start]()
_parts: dict[UUID | None, Part] = {}
_work: dict[UUID, Callable[[], object]] = {}


def starting() -> Start | None:
    start = _started.get()
    return start if start and start.id in _running else None


def part_of(start: Start) -> Part | None:
    return _parts.get(start.id)


def watch(start: Start, part: Part) -> None:
    _parts[start.id] = part


class _Listener(BaseCallbackHandler):
    """It runs inline, so that a saver sees what it sets, and leaves an event loop unblocked."""

    run_inline = True
    raise_error = True

    def on_chain_start(
        self,
        serialized: Any,
        inputs: Any,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        tags: list[str] | None = None,
        **_: Any,
    ) -> None:
        _running[run_id] = start = Start(run_id, inputs)
        _started.set(start)
        if not (part := _enter(run_id, parent_run_id)):
            return
        loop = _parts[parent_run_id].loop
        steps = [tag.removeprefix(_STEP_TAG) for tag in tags or () if tag.startswith(_STEP_TAG)]
        if loop and steps:
            part.is_node, part.answers = True, {}
            _blocking(run_id, partial(part.run.before_node, loop, int(steps[-1]), inputs))

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        if (part := _parts.get(run_id)) and part.answers:
            _put_answers(outputs, part.answers, part.run.earlier_ids)
        # A `ToolNode` reports a call to a tool that it lacks, such as an erased one, by itself.
        if part and part.is_node and part.run.given:
            _put_answers(outputs, dict.fromkeys(part.run.given), part.run.earlier_ids)
        _leave(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        _leave(run_id, error)

    def on_tool_start(
        self, *_: Any, run_id: UUID, parent_run_id: UUID | None = None, **named: Any
    ) -> None:
        if (part := _enter(run_id, parent_run_id)) and named.get("tool_call_id") is not None:
            _blocking(run_id, partial(_start_tool, run_id, part, str(named["tool_call_id"])))

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if (part := _parts.pop(run_id, None)) and part.call is not None:
            _blocking(run_id, partial(part.run.after_tool, part.call, output))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if (part := _parts.pop(run_id, None)) and part.call is not None:
            _blocking(run_id, partial(part.run.tool_failed, part.call, error))

    def on_chat_model_start(
        self,
        serialized: Any,
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        **named: Any,
    ) -> None:
        if (parent := _parts.get(parent_run_id)) and parent.run.run.is_claimed:
            params = named.get("invocation_params") or {}
            asked = messages[0], params, (named.get("metadata") or {}).get("ls_provider")
            _blocking(run_id, partial(_call_model, run_id, Part(parent.run), *asked))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if (part := _parts.pop(run_id, None)) and part.attempt:
            _blocking(run_id, partial(part.run.model_replied, part.attempt, response))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if (part := _parts.pop(run_id, None)) and part.attempt:
            _blocking(run_id, partial(part.run.model_failed, part.attempt, error))

    def on_retriever_start(
        self, *_: Any, run_id: UUID, parent_run_id: UUID | None = None, **__: Any
    ) -> None:
        _enter(run_id, parent_run_id)

    def on_retriever_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        _parts.pop(run_id, None)

    on_retriever_error = on_retriever_end


class _Worker(BaseCallbackHandler):
    """Does what would block an event loop. It is given a thread for each event that it heeds."""

    raise_error = True
    ignore_retriever = ignore_retry = ignore_custom_event = True

    @property
    def ignore_chain(self) -> bool:
        return not _work

    ignore_agent = ignore_llm = ignore_chat_model = ignore_chain

    def _do(self, *_: Any, run_id: UUID, **__: Any) -> None:
        if work := _work.pop(run_id, None):
            work()

    on_chain_start = on_chain_end = on_chain_error = _do
    on_tool_start = on_tool_end = on_tool_error = _do
    on_chat_model_start = on_llm_end = on_llm_error = _do


@cache
def register() -> None:
    for handler in (_Listener(), _Worker()):
        variable = ContextVar[BaseCallbackHandler | None]("turnledger", default=handler)
        register_configure_hook(variable, inheritable=True)


def _blocking(id: UUID, work: Callable[[], object]) -> None:
    """LangChain awaits the `_Worker` after the `_Listener`, but calls sync handlers in any order.

    A running event loop does not show which it is doing, as a coroutine may call `invoke`.
    """
    caller = inspect.currentframe()
    while caller and caller.f_globals is globals():
        caller = caller.f_back
    if caller and caller.f_code.co_flags & inspect.CO_COROUTINE:
        _work[id] = work
    else:
        work()


def _enter(id: UUID, parent_id: UUID | None) -> Part | None:
    if parent := _parts.get(parent_id):
        _parts[id] = Part(parent.run, parent.in_tool, parent.answers)
    return parent and _parts[id]


def _leave(id: UUID, error: BaseException | None) -> None:
    _work.pop(id, None)
    if start := _running.pop(id, None):
        start.input = None
    if (part := _parts.get(id)) and part.loop is part.run.root:
        _blocking(id, partial(_end_run, part.run, error))
    else:
        _parts.pop(id, None)


def _end_run(run: GraphRun, error: BaseException | None) -> None:
    try:
        run.end(error)
    finally:
        # A cancelled chain may report no end. A tool that is still running will report its result.
        for id, part in list(_parts.items()):
            if part.run is run and part.call is None:
                _parts.pop(id, None)


def _start_tool(id: UUID, part: Part, call_id: str) -> None:
    answers = part.run.before_tool(call_id, in_tool=part.in_tool)
    if answers is None:
        part.in_tool = True
        part.call = call_id if part.run.has_started(call_id) else None
        return
    _parts.pop(id, None)
    part.answers[call_id] = next(iter(answers), None)
    raise Answered(call_id)


def _call_model(
    id: UUID, part: Part, messages: list[BaseMessage], params: dict[str, Any], provider: str | None
) -> None:
    part.attempt = part.run.before_model(messages, params, provider)
    _parts[id] = part


def _put_answers(output: Any, answers: dict[str, ToolMessage | None], kept: Container[str]) -> None:
    """Swap each report of `Answered` for the real result, unless the state has that already.

    The node's writes are these same lists, and are not yet saved or streamed. A node may also
    return messages that the state has, whose ids are in `kept`.
    """
    if isinstance(output, list):
        for item in list(output):
            if not isinstance(item, ToolMessage):
                _put_answers(item, answers, kept)
            elif item.tool_call_id in answers and item.status == "error" and item.id not in kept:
                at, answer = output.index(item), answers.pop(item.tool_call_id)
                output[at : at + 1] = [answer] if answer else []
    elif isinstance(output, dict):
        for value in output.values():
            _put_answers(value, answers, kept)
