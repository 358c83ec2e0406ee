"""A model and tools that answer from a `Recording`."""

from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic_ai import ModelRetry, RunContext, ToolDenied
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import AbstractToolset, WrapperToolset
from pydantic_ai.usage import RequestUsage

from turnledger import ToolCall, Usage
from turnledger.integrations.pydantic_ai.capability import request_of
from turnledger.integrations.pydantic_ai.messages import FORMAT, grouped, to_message, to_piece
from turnledger.testing import Recording


class RecordedModel(Model):
    """Give it to `agent.override(model=…)`, or to one run."""

    def __init__(self, recording: Recording) -> None:
        outputs = ModelProfile(supports_json_schema_output=True, supports_json_object_output=True)
        super().__init__(profile=outputs)
        self._answer = recording.answer

    @property
    def model_name(self) -> str:
        return "recorded"

    @property
    def system(self) -> str:
        return "turnledger"

    def prepare_messages(self, messages: list[ModelMessage], *_: Any, **__: Any) -> Any:
        """A request is recorded before any model has prepared it."""
        return messages

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        request = request_of(
            ModelRequestContext(
                model=self,
                messages=messages,
                model_settings=model_settings,
                model_request_parameters=model_request_parameters,
            )
        )
        del request["model"]
        call = self._answer(FORMAT, request, partial(to_message, {}))
        responses = grouped([to_piece(message) for message in call.reply])
        used = call.usage or Usage()
        response = ModelResponse(
            [part for each in responses if isinstance(each, ModelResponse) for part in each.parts],
            usage=RequestUsage(
                input_tokens=used.total - used.output_tokens,
                output_tokens=used.output_tokens,
                cache_read_tokens=used.cache_read_tokens,
                cache_write_tokens=used.cache_write_tokens,
            ),
            model_name=call.model,
            provider_response_id=call.response_id,
        )
        reason: Any = call.stop_reason if call.format == FORMAT else None
        return replace(response, finish_reason=reason)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(
            response, model_request_parameters=model_request_parameters, replay_events=True
        )


class RecordedTools(AbstractCapability[Any]):
    """With this capability, each of an agent's tools gives its recorded result, and never runs."""

    def __init__(self, recording: Recording) -> None:
        self._result_of = recording.tool

    @classmethod
    def get_serialization_name(cls) -> None:
        """No agent spec can name a recording."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _Toolset(toolset, self._result_of)


@dataclass
class _Toolset(WrapperToolset[Any]):
    result_of: Callable[[ToolCall], Any]

    async def call_tool(self, name: str, tool_args: Any, ctx: RunContext[Any], tool: Any) -> Any:
        # `tool_args` have been validated and given their defaults. The model's own are recorded.
        responses = (m for m in reversed(ctx.messages) if isinstance(m, ModelResponse))
        made = next(
            c for m in responses for c in m.tool_calls if c.tool_call_id == ctx.tool_call_id
        )
        text = self.result_of(ToolCall(made.tool_call_id, made.tool_name, made.args_as_json_str()))
        part: Any = grouped([to_piece(text.message)])[0].parts[0]
        match getattr(part, "outcome", "retried"):
            case "retried":
                raise ModelRetry(str(text))
            case "failed":
                raise ToolFailed(str(text))
            case "denied":
                return ToolDenied(str(text))
        return part.content
