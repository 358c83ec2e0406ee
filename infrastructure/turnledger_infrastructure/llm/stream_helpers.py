"""The SDKs' own `.stream` helpers, such as `text_stream`, around a stream that is played back."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from importlib import import_module
from typing import Any, Self

from turnledger_infrastructure.llm.playback import Stream

# Each format's SDK, its helper, and the parameter that gives a class to parse the reply as.
_HELPERS = {
    "anthropic": ("anthropic", "", "MessageStreamManager", "output_format"),
    "openai-chat": ("openai", ".chat", "ChatCompletionStreamManager", "response_format"),
    "openai-responses": ("openai", ".responses", "ResponseStreamManager", "text_format"),
}


def helper(
    format: str, request: Mapping[str, Any], send: Callable[[], Stream], *, awaited: bool
) -> Any:
    """What the SDK's `.stream` returns. As there, the request is sent when it is entered."""
    sdk, module, name, parsed_as = _HELPERS[format]
    absent = import_module(sdk).NOT_GIVEN
    options = {parsed_as: request.get(parsed_as, absent)}
    if sdk == "openai":
        options["input_tools"] = request.get("tools", absent)
    if format == "openai-responses":
        options["starting_after"] = None

    async def sent() -> _Connection:
        return _AsyncConnection(send())

    manager = getattr(import_module(f"{sdk}.lib.streaming{module}"), "Async" * awaited + name)
    return manager(sent() if awaited else lambda: _Connection(send()), **options)


class _Connection:
    """A helper also reads and closes the HTTP response under its stream, so this is both."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.headers = stream, dict[str, str]()

    @property
    def response(self) -> Self:
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self._stream)

    def close(self) -> Any:
        self._stream.close()


class _AsyncConnection(_Connection):
    def __aiter__(self) -> AsyncIterator[Any]:
        return aiter(self._stream)

    async def close(self) -> None:
        self._stream.close()

    aclose = close
