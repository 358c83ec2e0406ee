"""The codes and phrases by which providers name a fault.

In a phrase, `{N}` is an exact count of input tokens, `{K}` the output asked for, `{M}` a limit,
and `{_}` a number that is not kept. "Too long", "too large", "too many tokens" and "reduce" never
stand alone, because rate limits and output caps use them too.
"""

import re

from turnledger_infrastructure.models.evidence import Evidence

_NUMBER = r"(?:\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?!\d)"
_MEANINGS = {"N": "input_tokens", "K": "output_tokens", "M": "limit"}


class Wording:
    """The ways to say one thing. `names` are codes and exception classes, in lower case."""

    def __init__(self, *phrases: str, names: tuple[str, ...] = ()) -> None:
        self._phrases = [_compiled(phrase) for phrase in phrases]
        self._names = frozenset(names)

    def found_in(self, evidence: Evidence) -> bool:
        text = evidence.text
        return bool(self._names & evidence.names) or any(p.search(text) for p in self._phrases)

    def numbers(self, evidence: Evidence) -> dict[str, int]:
        """Each number by its meaning, from the first phrase that gives it."""
        text = evidence.text
        numbers: dict[str, int] = {}
        for match in filter(None, (phrase.search(text) for phrase in self._phrases)):
            for meaning, digits in match.groupdict().items():
                if digits:
                    numbers.setdefault(meaning, int(digits.replace(",", "")))
        return numbers


def _compiled(phrase: str) -> re.Pattern[str]:
    for letter, meaning in _MEANINGS.items():
        phrase = phrase.replace(f"{{{letter}}}", f"(?P<{meaning}>{_NUMBER})")
    return re.compile(phrase.replace("{_}", _NUMBER), re.IGNORECASE)


BILLING = Wording(
    r"credit balance is too low",
    names=("billing_error", "insufficient_quota", "billing_hard_limit_reached"),
)

RATE_LIMIT = Wording(
    r"rate limit for your organization.{0,80}? of {M} (?:input |output )?tokens",
    r"tokens per (?:min|day)\w*(?: \(\w+\))?: limit {M}",
    r"token_count, limit: {M}",
    r"exceed the rate limit|rate limit (?:reached|exceeded)",
    r"tokens per (?:min|day)",
    r"too many tokens, please wait",
    r"exceeded your current quota",
    names=(
        *("rate_limit_error", "rate_limit_exceeded", "ratelimiterror", "too_many_requests"),
        *("resource_exhausted", "throttlingexception", "token_quota_exceeded"),
    ),
)

# What is requested is input and output together, so it is no count of input tokens.
DEMAND = Wording(rf"limit:? {{M}}, (?:used:? {{_}}, )?requested:? ~?(?P<requested>{_NUMBER})")

OUTPUT_CAP = Wording(
    r"max_tokens: {K} > {M}, which is the maximum allowed",
    r"maximum allowed number of output tokens",
    r"supports at most {M} completion tokens(?:, whereas you provided {K})?",
    r"maxOutputTokens value of {K} but the supported range(?: is from .{0,20}? to {M})?",
    r"maximum tokens you requested exceeds the model limit(?: of {M})?",
)

BYTES = Wording(
    r"request exceeds the maximum size",
    r"image dimensions exceed max allowed size",
    r"image exceeds [\d.]{1,8} ?Mi?B maximum",
    r"too (?:much media|many images)",
    names=("request_too_large", "image_dimensions_too_large", "image_too_large"),
)

FIELD_LENGTH = Wording(
    r"expected a string with maximum length {M}", names=("string_above_max_length",)
)

REASONING = Wording(
    r"bound to a different conversation",
    r"invalid `?(?:signature|data)`? in `?(?:redacted_)?thinking`? block",
    r"blocks in the latest assistant message cannot be modified",
    r"encrypted content.{0,200}? could not be (?:verified|decrypted)",
    names=("invalid_encrypted_content",),
)

OVERFLOW = Wording(
    # Anthropic, also through Bedrock
    r"prompt is too long(?:: {N} tokens > {M})?",
    r"input length and `?max_tokens`? exceed context limit(?:: {N} \+ {K} > {M})?",
    # OpenAI, and the many servers that copy its words
    r"maximum context length is(?: {M})?",
    r"input tokens exceed the configured limit(?: of {M})?",
    r"your messages resulted in {N} tokens",
    r"\({N} in the messages, {K} in the completion\)",
    r"input exceeds the context window",
    r"reduce the length of the messages",
    # Gemini
    r"(?:input token count \({N}\) )?exceeds the maximum number of tokens allowed(?: \({M}\))?",
    # Bedrock
    r"input is too long for requested model",
    r"too many total text bytes",
    r"number of input tokens exceeds maximum length",
    # vLLM. Its "at least" is a lower bound, and trimming by that never converges.
    r"is too large: {K}\. this model's maximum context length",
    r"maximum context length.{0,40}? your request has {N} input tokens",
    r"you passed {N} input tokens and requested {K} output tokens",
    r"context length is only(?: {M})?",
    r"you requested {K} output tokens and your prompt contains(?: {N} input tokens)?",
    r"(?:\(length {N}\) )?is longer than the maximum model length(?: of {M})?",
    # llama.cpp and its Python binding
    r"(?:\({N} tokens\) )?exceeds the available context size(?: \({M} tokens\))?",
    r"context size has been exceeded",
    r"requested tokens \({N}\) exceed context window of {M}",
    # LiteLLM
    r"ContextWindowExceededError|context window exceeded",
    # xAI, Mistral, Copilot, SGLang, Ollama Cloud, Kimi, MiniMax, LM Studio, Cerebras
    r"maximum prompt length is(?: {M}(?: but the request contains {N})?)?",
    r"(?:contains {N} tokens.{0,40}?)?too large for model with {M} maximum context length",
    r"prompt token count of {N} exceeds the limit of {M}",
    r"(?:\({N} tokens\) )?is longer than the model's context length(?: \({M} tokens\))?",
    r"exceeded max context length",
    r"exceeded model token limit(?:: {M})?",
    r"context window exceeds limit",
    r"greater than the context length",
    r"current length is {N} while limit is {M}",
    names=("context_length_exceeded", "exceed_context_size_error", "contextwindowexceedederror"),
)
