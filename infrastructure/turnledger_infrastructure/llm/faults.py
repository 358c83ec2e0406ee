"""Says why a provider refused a call, so that only a real overflow costs any history.

In a phrase, `{N}` is an exact count of input tokens, `{K}` the output asked for, `{M}` a limit,
and `{_}` a number that is not kept. "Too long", "too large", "too many tokens" and "reduce" never
stand alone, because rate limits and output caps use them too. The phrases are kept for their
numbers. What none of them matches is judged by its kind, in `complaints`.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Literal, TypeAlias

import msgspec

from turnledger_domain.errors import Diverged
from turnledger_domain.values import MAX_ID_LENGTH
from turnledger_infrastructure.llm import complaints
from turnledger_infrastructure.llm.replies import at, is_object

_MAX_CAUSES = 8
_MAX_DEPTH = 5
_MAX_ITEMS = 4
# A server may quote the whole request after its complaint.
_MAX_TEXT = 4000
# These refuse the caller or the address, or report a delay, whatever else they say.
_NEVER_OVERFLOW = frozenset({401, 403, 404, 408, 504})

# Only these are opened: beside them lie the prompt and the output, which may say anything.
_WRAPPERS = ("body", "response", "error", "Error", "details", "metadata", "ResponseMetadata")
_TEXTS = ("message", "Message", "detail", "raw")
_STATUSES = ("status_code", "status", "HTTPStatusCode", "code")
_CODES = ("error_code", "code", "Code", "status", "type")  # the most telling first
_COUNTS = {"n_prompt_tokens": "input_tokens", "n_ctx": "limit"}

_CODE = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
_STATUS = re.compile(r"[1-5][0-9][0-9]")
_NOT_CODES = frozenset({"error", "failed", "response.failed"})

_NUMBER = r"(?:\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?!\d)"
_MEANINGS = {"N": "input_tokens", "K": "output_tokens", "M": "limit"}

_NAMED_FIELD = re.compile(r"invalid '([^']{1,200})'", re.IGNORECASE)
_CONTENT_FIELD = re.compile(r"(?:messages|input)\b(?!.*[._](?:id|name)$)")


class Evidence:
    """The statuses, codes and messages of an error, its body and its causes, outermost first."""

    def __init__(self, error: object) -> None:
        self.statuses: list[int] = []
        self.counts: dict[str, int] = {}
        self.param = ""
        self._codes: list[tuple[int, str]] = []
        self._classes: list[str] = []
        self._texts: list[str] = []
        for _ in range(_MAX_CAUSES):
            self._read_link(error)
            if not isinstance(error, BaseException) or error.__cause__ is None:
                break
            error = error.__cause__

    @property
    def status(self) -> int | None:
        """A failure inside a 200 may name the status that it stands for."""
        return next((s for s in self.statuses if s >= 400), next(iter(self.statuses), None))

    @property
    def code(self) -> str | None:
        return min(self._codes, key=lambda ranked: ranked[0])[1] if self._codes else None

    @property
    def names(self) -> set[str]:
        """Every code and exception class, in lower case."""
        return {name.lower() for name in (*self._classes, *(code for _, code in self._codes))}

    @property
    def text(self) -> str:
        # A gateway written in Go quotes the provider's JSON with `>` escaped.
        return "\n".join(self._texts).replace("\\u003e", ">")

    @property
    def statements(self) -> list[str]:
        """Each message, and each code, which may say as much: `prompt_too_long`."""
        texts = (text.replace("\\u003e", ">") for text in self._texts)
        return [*texts, *(code for _, code in self._codes)]

    def _read_link(self, error: object) -> None:
        known = len(self._texts)
        self._read(error, 0)
        if isinstance(error, BaseException):
            self._classes.append(type(error).__name__)
            # Pydantic's error, from an SDK's `parse`, quotes the model and not the provider.
            if len(self._texts) == known and not hasattr(type(error), "error_count"):
                with suppress(Exception):
                    self._read(str(error), 0)

    def _read(self, value: object, depth: int) -> None:
        if value is None or depth > _MAX_DEPTH:
            return
        if isinstance(value, str):
            self._texts.append(value[:_MAX_TEXT])
        elif isinstance(value, list | tuple):
            for item in value[:_MAX_ITEMS]:
                self._read(item, depth + 1)
        else:
            self._read_fields(value)
            # Anything else, such as an HTTP response, has only a status to give.
            if is_object(value) or isinstance(value, BaseException):
                self._open(value, depth)

    def _open(self, value: object, depth: int) -> None:
        for key in _WRAPPERS:
            inner = _field(value, key)
            if key == "metadata" and isinstance(inner, Mapping):
                # OpenRouter's holds the upstream error, and a response's is the caller's own.
                inner = inner.get("raw")
            self._read(inner, depth + 1)

    def _read_fields(self, value: object) -> None:
        for key in _STATUSES:
            status = _field(value, key)
            if isinstance(status, str) and _STATUS.fullmatch(status):
                status = int(status)
            if isinstance(status, int) and 100 <= status < 600:
                self.statuses.append(int(status))
        for rank, key in enumerate(_CODES):
            code = _field(value, key)
            if isinstance(code, str) and _CODE.fullmatch(code) and code not in _NOT_CODES:
                self._codes.append((rank, code))
        for key in _TEXTS:
            if isinstance(text := _field(value, key), str) and text:
                self._texts.append(text[:_MAX_TEXT])
        for key, meaning in _COUNTS.items():
            if type(count := _field(value, key)) is int and 0 < count < 2**40:
                self.counts.setdefault(meaning, count)
        if isinstance(param := _field(value, "param"), str):
            self.param = self.param or param


def _field(value: object, key: str) -> object:
    try:
        return at(value, key)
    except Exception:
        # A property of someone else's exception must not hide the error being classified.
        return None


class Wording:
    """The ways to say one thing. `names` are codes and exception classes, in lower case."""

    def __init__(self, *phrases: str, names: tuple[str, ...] = ()) -> None:
        self._phrases = [_compiled(phrase) for phrase in phrases]
        self._names = frozenset(names)

    def found_in(self, evidence: Evidence) -> bool:
        text = evidence.text
        return self.is_named_in(evidence) or any(p.search(text) for p in self._phrases)

    def is_named_in(self, evidence: Evidence) -> bool:
        return bool(self._names & evidence.names)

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
    r"(?:tokens|\d) per (?:sec|min|hour|day|week|month)",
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
    # OpenAI's `parse`, when the reply ran out. It goes on to quote the usage, prompt and all.
    r"could not parse response content as the length limit was reached",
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
    # Snowflake Cortex, DashScope, and Text Generation Inference
    r"max tokens of {M} exceeded",
    r"range of input length should be \[1, ?{M}\]",
    r"`max_new_tokens` must be <= {M}\. given: {N} `inputs` tokens and {K} `max_new_tokens`",
    names=("context_length_exceeded", "exceed_context_size_error", "contextwindowexceedederror"),
)

# It is read only from an error that is already known to be an overflow.
STATED_WINDOW = Wording(
    r"(?:context|max(?:imum)?(?: allowed)? (?:input|prompt|sequence)) (?:length|window|size|limit)"
    r"(?: of| is|:)? \(?{M}\)? tokens"
)

FaultKind: TypeAlias = Literal[
    "overflow",
    "bytes",
    "field_length",
    "reasoning",
    "rate_limit",
    "over_rate_limit",
    "billing",
    "output_cap",
    "other",
]


class Fault(msgspec.Struct, frozen=True, omit_defaults=True):
    """What went wrong, with none of the message's text: a message may quote the conversation.

    `input_tokens` is set only when the provider gave an exact count, and `output_tokens` is the
    output that was asked for. `limit` depends on the kind: the window, the most that the model
    writes, the tokens allowed in a period, or a field's length in characters. Waiting never helps
    an `over_rate_limit`, where the one request is larger than the period's allowance.
    """

    kind: FaultKind
    status: int | None = None
    code: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    limit: int | None = None


class Replayed(Exception):
    """A recorded failure, raised again. Its words were not kept, so it carries their meaning.

    `rules` are those that the next attempt obeyed, if it was the request's shape that was refused.
    """

    fault: Fault
    rules: tuple[str, ...] = ()


def classify(error: object, patterns: Iterable[str] = ()) -> Fault:
    """Classify an exception with its causes, or a stream's error object or event. Never raises.

    `patterns` are further regular expressions that mean overflow, matched without regard to case.
    They never override a rate limit or billing. One that does not compile is plain text.
    """
    if isinstance(error, Replayed):
        return error.fault
    if isinstance(error, Diverged):  # It quotes the conversation, which may say anything.
        return Fault("other")
    evidence = Evidence(error)
    kind, numbers = _judged(evidence, [patterns] if isinstance(patterns, str) else patterns)
    return Fault(kind, evidence.status, evidence.code, **numbers)


def _judged(evidence: Evidence, patterns: Iterable[str]) -> tuple[FaultKind, dict[str, int]]:
    """The look-alikes go first, as they borrow the words of an overflow."""
    if 402 in evidence.statuses or BILLING.found_in(evidence):
        return "billing", {}
    if 429 in evidence.statuses or RATE_LIMIT.found_in(evidence):
        demand = DEMAND.numbers(evidence)
        if demand and demand["requested"] > demand["limit"]:
            return "over_rate_limit", {"limit": demand["limit"]}
        return "rate_limit", RATE_LIMIT.numbers(evidence)
    if OUTPUT_CAP.found_in(evidence):
        return "output_cap", OUTPUT_CAP.numbers(evidence)
    said = evidence.statements
    is_unlisted = complaints.is_too_much_input(said) and not _NEVER_OVERFLOW & {*evidence.statuses}
    is_listed = OVERFLOW.found_in(evidence)
    # An overflow that gives its figures or its code is one, whatever advice comes with it.
    is_certain = is_listed and (OVERFLOW.numbers(evidence) or OVERFLOW.is_named_in(evidence))
    if (is_listed or is_unlisted or 413 in evidence.statuses) and not is_certain:
        if complaints.is_about_money(said):
            return "billing", {}
        if complaints.is_about_a_period(said):
            return "rate_limit", {}
    is_in_tokens = (is_listed or is_unlisted) and re.search("token|context", evidence.text, re.I)
    if BYTES.found_in(evidence) or (413 in evidence.statuses and not is_in_tokens):
        return "bytes", {}
    if FIELD_LENGTH.found_in(evidence):
        numbers = FIELD_LENGTH.numbers(evidence)
        if _is_about_content(evidence, numbers.get("limit")):
            return "field_length", numbers
        return "other", {}
    if REASONING.found_in(evidence):
        return "reasoning", {}
    if is_listed or is_unlisted or any(_matches(p, evidence) for p in patterns):
        numbers = STATED_WINDOW.numbers(evidence) | OVERFLOW.numbers(evidence) | evidence.counts
        output, limit = numbers.get("output_tokens"), numbers.get("limit")
        # No history is short enough when the output alone fills the window.
        return "output_cap" if output and limit and output >= limit else "overflow", numbers
    return "output_cap" if complaints.is_too_much_output(said) else "other", {}


def _is_about_content(evidence: Evidence, limit: int | None) -> bool:
    """Clipping shortens content, and does nothing for an id, a name or a tool's description."""
    named = _NAMED_FIELD.search(evidence.text)
    if field := evidence.param or (named and named[1]):
        return bool(_CONTENT_FIELD.match(field))
    return limit is None or limit > MAX_ID_LENGTH


def _matches(pattern: str, evidence: Evidence) -> bool:
    said = "\n".join((evidence.text, *sorted(evidence.names)))
    try:
        return bool(re.search(pattern, said, re.IGNORECASE))
    except re.error:
        return pattern.lower() in said.lower()
