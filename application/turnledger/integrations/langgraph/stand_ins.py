"""A chat model and tools that answer from a `Recording`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.messages.tool import default_tool_parser
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool

from turnledger import Message, ToolCall
from turnledger.extend import with_original
from turnledger.integrations.langgraph.messages import (
    ORIGIN,
    arguments_of,
    describe,
    ledger_message,
    restore,
)
from turnledger.integrations.langgraph.serializers import default_serializer
from turnledger.testing import Recording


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

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> Any:
        return (ToolCall(tool_call_id or "", self.name, arguments_of(tool_input)),), {}

    def _run(self, call: ToolCall) -> BaseMessage:
        text = self.result_of(call)
        if text.message.origin == ORIGIN:
            stored = restore(text.message, None, default_serializer())
            return stored.model_copy(update={"tool_call_id": call.id})
        status = "error" if text.message.result.is_error else "success"
        return ToolMessage(str(text), tool_call_id=call.id, name=self.name, status=status)


def recorded_tools(recording: Recording, tools: Iterable[Any]) -> list[BaseTool]:
    """Tools with the same names and schemas, which give the recorded results and never run."""

    def recorded(tool: Any) -> BaseTool:
        function = convert_to_openai_tool(tool)["function"]
        return _Tool(
            name=function["name"],
            description=function.get("description", ""),
            args_schema=function["parameters"],
            return_direct=getattr(tool, "return_direct", False),
            result_of=recording.tool,
        )

    return list(map(recorded, tools))
