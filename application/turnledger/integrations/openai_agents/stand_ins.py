"""A model and tools that answer from a `Recording`."""

from collections.abc import AsyncIterator, Iterable
from copy import copy
from typing import Any, cast

from agents import FunctionTool, Model, ModelResponse, Tool, Usage
from agents.testing import ModelStep, ScriptedModel
from agents.tool_context import ToolContext
from openai.types.responses import Response
from openai.types.responses.response_usage import InputTokensDetails

from turnledger import InvalidArgument, ToolCall
from turnledger.extend import original_of
from turnledger.integrations.openai_agents.messages import FORMAT, Item, to_items, to_message
from turnledger.testing import Recording

_OUTPUTS = {"input_text": "text", "input_image": "image", "input_file": "file"}


class RecordedModel(Model):
    """Give it as `RunConfig(model=…)`, so that it stands for the model of every agent in a run."""

    def __init__(self, recording: Recording) -> None:
        self._answer = recording.answer

    async def get_response(self, *arguments: Any, **named: Any) -> ModelResponse:
        return await self._scripted(*arguments, **named).get_response(*arguments, **named)

    async def stream_response(self, *arguments: Any, **named: Any) -> AsyncIterator[Any]:
        async for event in self._scripted(*arguments, **named).stream_response(*arguments, **named):
            yield event

    def _scripted(
        self, system_instructions: str | None, input: str | list[Item], *_: Any, **__: Any
    ) -> ScriptedModel:
        items = [{"role": "user", "content": input}] if isinstance(input, str) else input
        request = {"instructions": system_instructions, "input": items}
        call = self._answer(FORMAT, request, to_message)
        said = [_as_output(item) for message in call.reply for item in to_items(message)]
        usage = Usage(requests=1)
        if used := call.usage:
            cache = {"cached_tokens": used.cache_read_tokens}
            cache["cache_write_tokens"] = used.cache_write_tokens
            usage.input_tokens_details = InputTokensDetails.model_validate(cache)
            usage.input_tokens, usage.total_tokens = used.total - used.output_tokens, used.total
            usage.output_tokens = used.output_tokens
        return ScriptedModel(
            [ModelStep(Response.construct(output=said).output, usage, call.response_id)]
        )


def _as_output(item: Item) -> Item:
    if item.get("role") != "assistant" or not isinstance(item.get("content"), str):
        return item
    part = {"type": "output_text", "text": item["content"], "annotations": []}
    return {"id": "recorded", "type": "message", "status": "completed", **item, "content": [part]}


def recorded_tools(recording: Recording, tools: Iterable[Tool]) -> list[Tool]:
    """Copies of function tools that give the recorded results, and never run."""

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        call = ToolCall(context.tool_call_id, context.tool_name, arguments)
        result = recording.tool_named(call.name)(call)
        item = original_of(result.message) if result.message.origin == FORMAT else None
        if not (item and isinstance(parts := item.get("output"), list)):
            return str(result)
        return [part | {"type": _OUTPUTS.get(part["type"])} for part in parts]

    def recorded(tool: Tool) -> Tool:
        if not isinstance(tool, FunctionTool):
            raise InvalidArgument(
                f"{type(tool).__name__} is no function tool, so it would run for real. Leave it "
                "out, or give it an executor of your own that calls recording.tool."
            )
        recording.tool_named(tool.name)
        stand_in = copy(tool)
        stand_in.on_invoke_tool = cast(Any, invoke)
        return stand_in

    return list(map(recorded, tools))
