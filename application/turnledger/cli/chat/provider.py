"""Makes the SDK's client, and puts its errors into words."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar
from urllib.parse import urlsplit

from turnledger import (
    AnthropicSummarizer,
    InvalidArgument,
    LedgerError,
    MissingExtra,
    OpenAISummarizer,
)
from turnledger.text.escape import one_line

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


_LONGEST_QUOTE = 300


class NoReply(Exception):
    """The model gave no answer. The session is sound, and asking again may work."""


@dataclass(frozen=True)
class Endpoint:
    dialect: Dialect
    client: Any

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """A stream raises whatever its transport and its parser do, so no narrower class serves."""
        try:
            yield
        except LedgerError:
            raise
        except Exception as error:
            raise NoReply(self._explain(error)) from error

    def explained(self, events: Iterable[object]) -> Iterator[object]:
        """The reader's own errors, such as a closed pipe, are not taken for the endpoint's."""
        with self.explaining():
            yield from events

    def _explain(self, error: Exception) -> str:
        where = str(self.client.base_url.copy_with(userinfo=b"", query=None)).rstrip("/")
        status = getattr(error, "status_code", None)
        if isinstance(status, int) and status >= 400:
            return f"{where} answered {status}: {_said(error)}.{self._advice(status)}"
        if isinstance(error, import_module(self.dialect.sdk).APIConnectionError):
            cause = _said(error.__cause__ or error)
            return f"The connection to {where} failed: {cause}. Check the server and --base-url."
        return f"The reply from {where} failed: {_said(error)}."

    def _advice(self, status: int) -> str:
        if status in (401, 403):
            return f" Check {self.dialect.sdk.upper()}_API_KEY."
        if status == 404:
            return " Check --model, --format and --base-url."
        return " Wait, or check the account's limits." if status == 429 else ""


def connect(format: str, base_url: str | None) -> Endpoint:
    """Nothing is sent yet."""
    dialect = DIALECTS[format]
    name = dialect.sdk
    base_url = base_url or os.environ.get(f"{name.upper()}_BASE_URL") or None
    if base_url:
        _require_http(base_url)
    credential = _credential(name, is_hosted=base_url is None)
    try:
        sdk = import_module(name)
    except ImportError:
        raise MissingExtra(f"{format} needs the {name} SDK", extra=name) from None
    if name == "openai":
        return Endpoint(dialect, sdk.OpenAI(base_url=base_url, **credential))
    # This SDK adds /v1 itself. Dropping it lets one URL serve every format.
    base_url = base_url and base_url.rstrip("/").removesuffix("/v1")
    return Endpoint(dialect, sdk.Anthropic(base_url=base_url, **credential))


def _credential(sdk: str, *, is_hosted: bool) -> dict[str, str]:
    for parameter in ("api_key", "auth_token") if sdk == "anthropic" else ("api_key",):
        variable = f"{sdk}_{parameter}".upper()
        if key := os.environ.get(variable, "").strip():
            # The transport's own complaint would quote the key.
            if not (key.isascii() and key.isprintable()):
                raise InvalidArgument(f"{variable} has characters that no key has. Set it again.")
            return {parameter: key}
    if is_hosted:
        raise InvalidArgument(
            f"Set {sdk.upper()}_API_KEY, or give --base-url for a server that needs no key. "
            "--format chooses the provider."
        )
    return {"api_key": "none"}  # Neither SDK sends a request without one.


def _require_http(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not (is_sound and url.isprintable()):
        raise InvalidArgument("The base URL must be like http://127.0.0.1:8080/v1.")


def _said(error: BaseException) -> str:
    said = getattr(error, "body", None)
    for key in ("error", "message"):
        said = said.get(key, said) if isinstance(said, dict) else said
    return one_line(str(said or error) or type(error).__name__, _LONGEST_QUOTE).rstrip(".")
