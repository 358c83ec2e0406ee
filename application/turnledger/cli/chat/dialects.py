"""What each format calls its parameters and its stream's events."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from turnledger import AnthropicSummarizer, OpenAISummarizer

Json = dict[str, Any]


class Dialect(ABC):
    format: ClassVar[str]
    sdk: ClassVar[str] = "openai"
    summarizer: ClassVar[type[OpenAISummarizer | AnthropicSummarizer]] = OpenAISummarizer
    no_tool: ClassVar[object] = "none"

    @abstractmethod
    def send(self, client: Any) -> Any: ...

    @abstractmethod
    def params(self, client: Any, max_tokens: int) -> Json: ...

    @abstractmethod
    def tool(self, name: str, description: str, schema: Json) -> Json: ...

    @abstractmethod
    def text(self, event: object) -> object:
        """The piece of the reply that an event carries, if any."""

    @abstractmethod
    def is_cut_off(self, event: object) -> bool: ...


class Anthropic(Dialect):
    format = sdk = "anthropic"
    summarizer = AnthropicSummarizer
    no_tool = {"type": "none"}

    def send(self, client: Any) -> Any:
        return client.messages.create

    def params(self, client: Any, max_tokens: int) -> Json:
        return {"max_tokens": max_tokens}

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}

    def text(self, event: object) -> object:
        return _at(event, "delta", "text")

    def is_cut_off(self, event: object) -> bool:
        return _at(event, "delta", "stop_reason") in ("max_tokens", "model_context_window_exceeded")


class OpenAIChat(Dialect):
    format = "openai-chat"

    def send(self, client: Any) -> Any:
        return client.chat.completions.create

    def params(self, client: Any, max_tokens: int) -> Json:
        # OpenAI's reasoning models refuse the old name, and many other servers ignore the new.
        is_openai = client.base_url.host.endswith(("api.openai.com", ".openai.azure.com"))
        limit = "max_completion_tokens" if is_openai else "max_tokens"
        return {limit: max_tokens, "stream_options": {"include_usage": True}}

    def tool(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    def text(self, event: object) -> object:
        delta = _at(event, "choices", 0, "delta")
        return _at(delta, "content") or _at(delta, "refusal")

    def is_cut_off(self, event: object) -> bool:
        return _at(event, "choices", 0, "finish_reason") == "length"


class OpenAIResponses(Dialect):
    format = "openai-responses"

    def send(self, client: Any) -> Any:
        return client.responses.create

    def params(self, client: Any, max_tokens: int) -> Json:
        return {"max_output_tokens": max_tokens}

    def tool(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", **function, "strict": False}

    def text(self, event: object) -> object:
        is_said = _at(event, "type") in ("response.output_text.delta", "response.refusal.delta")
        return _at(event, "delta") if is_said else None

    def is_cut_off(self, event: object) -> bool:
        return _at(event, "response", "incomplete_details", "reason") == "max_output_tokens"


DIALECTS = {dialect.format: dialect for dialect in (Anthropic(), OpenAIChat(), OpenAIResponses())}


def _at(value: Any, *path: str | int) -> object:
    """The SDKs do not validate events, and compatible servers leave fields out."""
    for step in path:
        if isinstance(step, str):
            value = getattr(value, step, None)
        else:
            value = value[step] if isinstance(value, list) and step < len(value) else None
    return value
