"""A chat model and tools that answer from a `Recording`."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from inspect import signature
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.messages.tool import default_tool_parser
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.constants import TASKS
from langgraph.types import Command

from turnledger import InvalidArgument, Message, ToolCall
from turnledger.extend import with_original
from turnledger.integrations.langgraph.messages import (
    ORIGIN,
    arguments_of,
    describe,
    ledger_message,
    restore,
)
from turnledger.integrations.langgraph.references import Follower
from turnledger.integrations.langgraph.serializers import default_serializer
from turnledger.integrations.langgraph.thread import Thread
from turnledger.testing import Recording

_GOTO = "branch:to:"


class RecordedModel(BaseChatModel):
    """Build the graph with it in place of its chat model."""

    answer: Callable[..., Any]

    def __init__(self, recording: Recording) -> None:
        super().__init__(answer=recording.answer, cache=False)  # type: ignore[call-arg]

    @property
    def _llm_type(self) -> str:
        return "recorded"

    def bind_tools(self, tools: Sequence[Any], **_: Any) -> Any:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools])

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **params: Any
    ) -> ChatResult:
        serde = default_serializer()

        def read(described: Any) -> Message:
            message = restore(with_original(Message("user"), described), None, serde)
            return ledger_message(message, described, is_edit=False)

        request = {"messages": [describe(message, serde) for message in messages]}
        request |= {"tools": params.get("tools", [])}
        said = self.answer(ORIGIN, request, read).reply
        reply = restore(said[0], None, serde) if said and said[0].origin == ORIGIN else _reply(said)
        return ChatResult(generations=[ChatGeneration(message=reply)])


def _reply(said: Sequence[Message]) -> AIMessage:
    made = [call for message in said for call in message.tool_calls]
    raw = [{"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in made]
    calls, invalid = default_tool_parser(raw)
    text = "\n\n".join(message.text for message in said if message.text)
    return AIMessage(text, tool_calls=calls, invalid_tool_calls=invalid)


class _Tool(BaseTool):
    result_of: Callable[[ToolCall], Any]
    outcome_of: Callable[[int, BaseMessage], Any]

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> Any:
        return (ToolCall(tool_call_id or "", self.name, arguments_of(tool_input)),), {}

    def _run(self, call: ToolCall) -> Any:
        text = self.result_of(call)
        if text.message.origin == ORIGIN:
            stored = restore(text.message, None, default_serializer())
            result = stored.model_copy(update={"tool_call_id": call.id})
            return self.outcome_of(text.message.version, result)
        status = "error" if text.message.result.is_error else "success"
        return ToolMessage(str(text), tool_call_id=call.id, name=self.name, status=status)


def _outcome(recording: Recording, tool: Any, version: int, result: BaseMessage) -> Any:
    """The result, or the `Command` that does what the recorded task did along with it."""
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
    given = signature(function or getattr(tool, "_run", tool))
    says_so = "Command" in str(given.return_annotation)
    # A tool cannot make a command's message unless it is given its call's id.
    if not (says_so or re.search("InjectedToolCallId|ToolRuntime|runtime", str(given))):
        return result
    thread = recording.ledger.replay(recording.id).state(Thread)
    tasks = (wrote for step in thread.steps.values() for wrote in step.updates)
    holding = [wrote for wrote in tasks if version in thread.versions(wrote.said)]
    task = max(holding, key=lambda wrote: len(wrote.namespace), default=None)
    depth = ensure_config()["metadata"].get("langgraph_checkpoint_ns", "").count("|")
    if task is None or len(list(filter(None, task.namespace.split("|")))) < depth:
        if not says_so:
            return result
        raise InvalidArgument(
            f"The log does not show what {result.name}'s Command did in its own graph, as when it "
            "is for the parent graph. Leave that tool out of recorded_tools(), so that it runs."
        )
    # A task may run several tools, and its writes do not say whose they are. One makes them all.
    if version != thread.versions(task.said)[-1]:
        return result
    update, goto = list[tuple[str, Any]](), list[Any]()
    channel = "messages"
    for _, name, packed in task.writes:
        value = Follower(thread, thread.order[-1], default_serializer()).unpack(packed)
        if name == TASKS or name.startswith(_GOTO):
            goto.append(value if name == TASKS else name.removeprefix(_GOTO))
        elif isinstance(value, list) and any(isinstance(each, ToolMessage) for each in value):
            channel = name
        elif not name.startswith("join:"):
            update.append((name, value))
    if not (update or says_so):
        return result
    # A dict cannot write one channel twice.
    first: Any = Command(update={channel: [result]}, goto=goto if says_so else ())
    return [first, *(Command(update={name: value}) for name, value in update)]


def recorded_tools(recording: Recording, tools: Iterable[Any]) -> list[BaseTool]:
    """Tools with the same names and schemas, which give the recorded results and never run.

    A stand-in repeats a recorded `Command`'s update, and its `goto` if the tool is annotated as
    returning `Command`. The log does not show a command for a parent graph, so leave such a tool
    live.
    """

    def recorded(tool: Any) -> BaseTool:
        function = convert_to_openai_tool(tool)["function"]
        return _Tool(
            name=function["name"],
            description=function.get("description", ""),
            args_schema=function["parameters"],
            return_direct=getattr(tool, "return_direct", False),
            result_of=recording.tool_named(function["name"]),
            outcome_of=partial(_outcome, recording, tool),
        )

    return list(map(recorded, tools))
