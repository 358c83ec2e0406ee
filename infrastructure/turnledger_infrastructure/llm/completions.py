"""One model call on the host's own client: instructions and a text in, text and its cost out."""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable, iscoroutinefunction, unwrap
from typing import Any
from urllib.parse import urlsplit

from turnledger_domain.blocks import Reasoning
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.summaries import Summary
from turnledger_domain.tokens import estimate_tokens
from turnledger_infrastructure.formats import anthropic as anthropic_reader
from turnledger_infrastructure.formats.fields import Fields, read_usage
from turnledger_infrastructure.formats.vocabulary import Stop, stop_of

THINKING_TOKENS = 8192
_MOST_THINKING_TOKENS = 24_576

_NOT_PARAMS = ("messages", "system", "stream", "tools", "tool_choice")
_OPENAI_LIMITS = ("max_tokens", "max_completion_tokens")
_OUT_OF_OUTPUT = ("length", "max_tokens")
_OPENAI_HOST = re.compile(r"(^|\.)(api\.openai\.com|openai\.azure\.com)$")
_OPENAI_REASONER = re.compile(r"(^|/)(o\d|gpt-[5-9])")
_CLAUDE_THINKER = re.compile(r"claude-[a-z]+-[5-9](?!\d)")
_INLINE_THINKING = re.compile(r"\s*<think>.*?(</think>|\Z)", re.DOTALL)
_ALWAYS_ALLOWED_UNSTREAMED = 8192


class Completion(ABC):
    """Each call is exactly one request, and the SDK's errors pass through.

    `params` go to the SDK and win over what is chosen here. Thinking is paid for out of the
    output limit, so `thinking_tokens` are added to it: from the start if the model or the params
    say that it thinks, and otherwise once a reply has run out while thinking.
    """

    def __init__(self, client: Any, model: str, **params: Any) -> None:
        if refused := [name for name in _NOT_PARAMS if name in params]:
            raise InvalidArgument(
                f"This call writes its own prompt and reads one plain reply. "
                f"Leave out {', '.join(refused)}."
            )
        self.client = client
        self.model = model
        self.params = params
        self.thinking_tokens = self._expected_thinking()

    def __call__(
        self,
        instructions: str,
        text: str,
        max_tokens: int,
        *,
        window: int | None = None,
        then: Callable[[Summary], Summary] = lambda answer: answer,
    ) -> Summary | Awaitable[Summary]:
        """Awaitable if the client is async. A refusal is empty. Thinking stays within `window`."""
        thinking = self.thinking_tokens
        if thinking and window is not None:
            spare = window - estimate_tokens(instructions) - estimate_tokens(text) - max_tokens
            thinking = max(min(thinking, spare), 0)
        send = self._prepare(instructions, text, max_tokens + thinking)
        # Not started here, so that a caller who cannot await it can close it without a warning.
        if iscoroutinefunction(unwrap(send.func)):
            return self._read_later(send, then)
        reply = send()
        return (
            self._read_later(lambda: reply, then) if isawaitable(reply) else then(self._read(reply))
        )

    async def _read_later(
        self, send: Callable[[], Awaitable[object]], then: Callable[[Summary], Summary]
    ) -> Summary:
        return then(self._read(await send()))

    def _ran_out_thinking(self) -> None:
        more = min(2 * self.thinking_tokens, _MOST_THINKING_TOKENS)
        self.thinking_tokens = max(self.thinking_tokens, more, THINKING_TOKENS)

    @abstractmethod
    def _expected_thinking(self) -> int: ...

    @abstractmethod
    def _prepare(self, instructions: str, text: str, limit: int) -> partial[Any]: ...

    @abstractmethod
    def _read(self, reply: object) -> Summary: ...


class OpenAICompletion(Completion):
    """Chat Completions, on OpenAI or any compatible server."""

    def _expected_thinking(self) -> int:
        effort = self.params.get("reasoning_effort")
        thinks = effort != "none" if effort else _OPENAI_REASONER.search(self.model)
        return THINKING_TOKENS if thinks else 0

    def _prepare(self, instructions: str, text: str, limit: int) -> partial[Any]:
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": text}]
        params = dict(self.params)
        if not any(name in params for name in _OPENAI_LIMITS):
            params[self._limit_name()] = limit
        create = self.client.chat.completions.create
        return partial(create, model=self.model, messages=messages, **params)

    def _limit_name(self) -> str:
        """OpenAI's reasoning models refuse the old name, and many other servers ignore the new."""
        host = urlsplit(str(getattr(self.client, "base_url", ""))).hostname or ""
        is_openai = _OPENAI_HOST.search(host) or _OPENAI_REASONER.search(self.model)
        return "max_completion_tokens" if is_openai else "max_tokens"

    def _read(self, reply: object) -> Summary:
        fields = Fields(reply, "reply")
        usage = read_usage(Fields(reply, "reply"), "prompt_tokens", "completion_tokens")
        model = fields.optional_text("model") or self.model
        choice = next(fields.children("choices"), None) if fields.peek("choices") else None
        message = choice.optional_child("message") if choice else None
        if not choice or not message:
            return Summary("", usage=usage, model=model, provider="openai")
        text, ending = _content(message), choice.peek("finish_reason")
        if inline := _INLINE_THINKING.match(text):
            text = text[inline.end() :]
        thought = inline or message.peek("reasoning_content") or message.peek("reasoning")
        if str(ending).lower() in _OUT_OF_OUTPUT and (
            thought or not text.strip() or _reasoning_tokens(fields)
        ):
            self._ran_out_thinking()
        refused = message.peek("refusal") or stop_of(ending) is Stop.VOID
        cut_off = _is_cut_off(ending)
        text = "" if refused else text.strip()
        return Summary(text, usage=usage, model=model, cut_off=cut_off, provider="openai")


class AnthropicCompletion(Completion):
    """The Messages API, on Anthropic or any compatible server."""

    def _expected_thinking(self) -> int:
        thinking = self.params.get("thinking")
        if not thinking:
            return THINKING_TOKENS if _CLAUDE_THINKER.search(self.model) else 0
        if thinking.get("type") == "disabled":
            return 0
        return int(thinking.get("budget_tokens", THINKING_TOKENS))

    def _prepare(self, instructions: str, text: str, limit: int) -> partial[Any]:
        params = {"max_tokens": limit, **self.params}
        # The SDK refuses a long reply without streaming, unless the call names a timeout.
        if params["max_tokens"] > _ALWAYS_ALLOWED_UNSTREAMED:
            params.setdefault("timeout", getattr(self.client, "timeout", 600))
        messages = [{"role": "user", "content": text}]
        create = self.client.messages.create
        return partial(create, model=self.model, system=instructions, messages=messages, **params)

    def _read(self, reply: object) -> Summary:
        ending = Fields(reply, "reply").peek("stop_reason")
        message = anthropic_reader.read(reply)[0]
        if ending == "max_tokens" and any(isinstance(b, Reasoning) for b in message.content):
            self._ran_out_thinking()
        text = "" if stop_of(ending) is Stop.VOID else message.text.strip()
        model, cut_off = message.model or self.model, _is_cut_off(ending)
        return Summary(
            text, usage=message.usage, model=model, cut_off=cut_off, provider="anthropic"
        )


def _is_cut_off(ending: object) -> bool:
    """Text is whole only if the model is known to have ended it. An error is worth a retry."""
    return ending == "error" or stop_of(ending) not in (Stop.CHOSEN, Stop.VOID)


def _content(message: Fields) -> str:
    """Some compatible servers answer with a list of parts."""
    if not isinstance(message.peek("content"), list):
        return message.optional_text("content") or ""
    parts = message.children("content")
    return "".join(part.text("text") for part in parts if part.peek("type") == "text")


def _reasoning_tokens(reply: Fields) -> int:
    usage = reply.optional_child("usage")
    details = usage.optional_child("completion_tokens_details") if usage else None
    return details.count("reasoning_tokens") if details else 0
