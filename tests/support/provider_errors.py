"""Errors as providers send them, each with what it means.

`OVERFLOWS`, `LOOK_ALIKES` and `STALE_REASONING` are lists of `Row`, and `ROWS` holds them all by
name. `row.answer()` is for `ProviderServer.queue`, and `row.format` names the SDK to call with.
`row.arrives` says how the row reaches the caller:

- "status": the SDK raises on an HTTP error;
- "stream": the SDK raises while a 200 stream is read;
- "event": it is an event of a 200 stream, and the SDK raises nothing;
- "reply": it is a 200 reply, and `kind` is None if nothing in it is an error;
- "exception": a library raises it in the caller's process, as `row.exception()`.

`row.numbers` are the expected input tokens, output tokens and limit. Where only a fragment of a
message is known, the words around it are filler.
"""

from typing import NamedTuple

from support.provider_server import Events, Failure, Said, reply_body, reply_events

ANTHROPIC, CHAT, RESPONSES = "anthropic", "openai-chat", "openai-responses"
# N holds "429", which must not be taken for a status.
N, K, M = 14290, 1024, 8192
NONE = (None, None, None)


class Row(NamedTuple):
    name: str
    format: str
    status: int | None
    body: object
    kind: str | None
    numbers: tuple = NONE
    arrives: str = "status"

    def answer(self):
        if self.arrives in ("status", "reply"):
            return Failure(self.status, self.body)
        preamble = reply_events(RESPONSES, "")[:2] if self.format == RESPONSES else []
        return Events([*preamble, self.body])

    def exception(self):
        return ValueError(self.body)


def anthropic_error(message, type="invalid_request_error", **fields):
    return {"type": "error", "error": {"type": type, "message": message, **fields}}


def openai_error(message, code=None, param=None, type="invalid_request_error", **fields):
    return {"error": {"message": message, "type": type, "param": param, "code": code, **fields}}


def _google(status, name, message):
    return [{"error": {"code": status, "message": message, "status": name}}]


def _bedrock(message, type="ValidationException"):
    return {"message": message, "type": type}


def _vllm(message, param=None):
    return openai_error(message, 400, param, "BadRequestError")


def _overflow(name, format, body, numbers=NONE, *, status=400, arrives="status"):
    return Row(name, format, status, body, "overflow", numbers, arrives)


def _fragment(name, message, numbers=NONE):
    return _overflow(name, CHAT, openai_error(message), numbers)


_EXCEEDED = "context_length_exceeded"
_TOO_LONG = f"prompt is too long: {N} tokens > {M} maximum"
_WITH_OUTPUT = (
    f"input length and `max_tokens` exceed context limit: 7429 + {K} > {M}, "
    "decrease input length or `max_tokens` and try again"
)
_MAXIMUM = f"This model's maximum context length is {M} tokens"
_RESULTED = f"{_MAXIMUM}. However, your messages resulted in {N} tokens."
_REQUESTED = (
    f"{_MAXIMUM}. However, you requested {N + K} tokens "
    f"({N} in the messages, {K} in the completion)"
)
_CONFIGURED = (
    f"Input tokens exceed the configured limit of {M} tokens. Your messages resulted in {N} "
    "tokens. Please reduce the length of the messages."
)
WINDOW = (
    "Your input exceeds the context window of this model. Please adjust your input and try again."
)
_WINDOW = openai_error(WINDOW, _EXCEEDED, "input")
_FAILED = reply_body(RESPONSES, "") | {
    "status": "failed",
    "error": {"code": _EXCEEDED, "message": WINDOW},
}
_ALLOWED = f"exceeds the maximum number of tokens allowed ({M})"
_NOVA = (
    "The model returned the following errors: Input Tokens Exceeded: "
    "Number of input tokens exceeds maximum length."
)
_TOO_LARGE = (
    "'max_tokens' or 'max_completion_tokens' is too large: {0}. "
    + _MAXIMUM
    + " and your request has {1} input tokens ({0} > 8192 - {1})."
)
_PASSED = (
    f"You passed {N} input tokens and requested {K} output tokens. "
    f"However, the model's context length is only {M} tokens"
)
_AT_LEAST = (
    f"{_MAXIMUM}. However, you requested {K} output tokens and your prompt contains at least "
    f"{M + 1 - K} input tokens, for a total of at least {M + 1} tokens."
)
_DECODER = f"The decoder prompt (length {N}) is longer than the maximum model length of {M}"
_LLAMA = f"request ({N} tokens) exceeds the available context size ({M} tokens), try increasing it"
_LLAMA_OLDER = "the request exceeds the available context size"
_LLAMA_FIELDS = {"type": "exceed_context_size_error", "n_prompt_tokens": N, "n_ctx": M}
_LLAMA_SECOND = openai_error("Context size has been exceeded.", 500, type="server_error")
_LITELLM = "litellm.ContextWindowExceededError: litellm.BadRequestError: "
_IN_STREAM = {"status": 200, "arrives": "stream"}
_AS_EVENT = {"status": 200, "arrives": "event"}
_RAISED = {"status": None, "arrives": "exception"}
_EXACT, _BOTH, _LIMIT = (N, None, M), (N, K, M), (None, None, M)

# fmt: off
OVERFLOWS = [
    _overflow("anthropic", ANTHROPIC, anthropic_error(_TOO_LONG), _EXACT),
    _overflow("anthropic-in-stream", ANTHROPIC, anthropic_error(_TOO_LONG), _EXACT, **_IN_STREAM),
    _overflow("anthropic-with-output", ANTHROPIC, anthropic_error(_WITH_OUTPUT), (7429, K, M)),
    _overflow("anthropic-without-backticks", ANTHROPIC,
              anthropic_error(_WITH_OUTPUT.replace("`", "")), (7429, K, M)),
    Row("anthropic-during-generation", ANTHROPIC, 200,
        reply_body(ANTHROPIC, Said("So", stop="model_context_window_exceeded")), None,
        arrives="reply"),
    _overflow("chat", CHAT, openai_error(_RESULTED, _EXCEEDED, "messages"), _EXACT),
    _overflow("chat-in-stream", CHAT, openai_error(_RESULTED, _EXCEEDED), _EXACT, **_IN_STREAM),
    _overflow("chat-newer", CHAT, openai_error(_CONFIGURED, _EXCEEDED, "messages"), _EXACT),
    _overflow("chat-with-output", CHAT, openai_error(_REQUESTED), _BOTH),
    _overflow("responses", RESPONSES, _WINDOW),
    _overflow("responses-nested-event", RESPONSES, {"type": "error"} | _WINDOW, **_IN_STREAM),
    _overflow("responses-flat-event", RESPONSES, _WINDOW["error"] | {"type": "error"}, **_AS_EVENT),
    _overflow("responses-failed-event", RESPONSES,
              {"type": "response.failed", "response": _FAILED}, **_AS_EVENT),
    _overflow("responses-failed-reply", RESPONSES, _FAILED, status=200, arrives="reply"),
    _overflow("gemini", CHAT,
              _google(400, "INVALID_ARGUMENT", f"The input token count ({N}) {_ALLOWED}"), _EXACT),
    _overflow("gemini-without-opening", CHAT, _google(400, "INVALID_ARGUMENT", _ALLOWED), _LIMIT),
    _overflow("bedrock", ANTHROPIC, _bedrock("Input is too long for requested model")),
    _overflow("bedrock-in-stream", ANTHROPIC,
              anthropic_error("Input is too long for requested model", "validationException"),
              **_IN_STREAM),
    _overflow("bedrock-text-bytes", ANTHROPIC, _bedrock("too many total text bytes")),
    _overflow("bedrock-anthropic", ANTHROPIC, _bedrock(_TOO_LONG), _EXACT),
    _overflow("bedrock-anthropic-with-output", ANTHROPIC, _bedrock(_WITH_OUTPUT), (7429, K, M)),
    _overflow("nova", CHAT, _bedrock(_NOVA)),
    _overflow("nova-in-stream", CHAT, {"error": _bedrock(_NOVA, "validationException")},
              **_IN_STREAM),
    _overflow("vllm-older", CHAT, _vllm(_REQUESTED)["error"] | {"object": "error"}, _BOTH),
    _overflow("vllm-too-large", CHAT, _vllm(_TOO_LARGE.format(K, 7429)), (7429, K, M)),
    _overflow("vllm-passed", CHAT, _vllm(_PASSED), _BOTH),
    _overflow("vllm-at-least", CHAT, _vllm(_AT_LEAST, "input_tokens"), (None, K, M)),
    _overflow("vllm-engine", CHAT, _vllm(_DECODER), _EXACT),
    _overflow("vllm-engine-in-process", CHAT, _DECODER, _EXACT, **_RAISED),
    _overflow("llama.cpp", CHAT, openai_error(_LLAMA, 400, **_LLAMA_FIELDS), _EXACT),
    _overflow("llama.cpp-anthropic", ANTHROPIC, openai_error(_LLAMA, 400, **_LLAMA_FIELDS), _EXACT),
    _overflow("llama.cpp-older", CHAT, openai_error(_LLAMA_OLDER, 500, **_LLAMA_FIELDS), _EXACT,
              status=500),
    _overflow("llama.cpp-second", CHAT, _LLAMA_SECOND, status=500),
    _overflow("llama.cpp-second-in-stream", CHAT, _LLAMA_SECOND, **_IN_STREAM),
    _overflow("llama-cpp-python", CHAT, f"Requested tokens ({N}) exceed context window of {M}",
              _EXACT, **_RAISED),
    _overflow("litellm", CHAT, openai_error(_LITELLM + _TOO_LONG, "400", type=None), _EXACT),
    _overflow("litellm-own-check", CHAT,
              openai_error(_LITELLM + "Context Window exceeded for given call", "400", type=None)),
    _fragment("openrouter", f"This endpoint's maximum context length is {M} tokens.", _LIMIT),
    _fragment("xai", f"This model's maximum prompt length is {M}.", _LIMIT),
    _fragment("groq", "Please reduce the length of the messages or completion."),
    _fragment("mistral", f"Prompt too large for model with {M} maximum context length", _LIMIT),
    _fragment("copilot", f"prompt token count of {N} exceeds the limit of {M}", _EXACT),
    _fragment("longer-than-context", "The input is longer than the model's context length."),
    _fragment("ollama-cloud", "prompt too long; exceeded max context length by 12 tokens"),
    _fragment("kimi", "Your request exceeded model token limit"),
    _fragment("minimax", "invalid params, context window exceeds limit"),
    _fragment("lm-studio", "The number of tokens to keep is greater than the context length."),
    _fragment("cerebras", f"Current length is {N} while limit is {M}", _EXACT),
    Row("lm-studio-empty", CHAT, 200, reply_body(CHAT, ""), None, arrives="reply"),
]

_ORGANIZATION = anthropic_error(
    "This request would exceed the rate limit for your organization (org-1) of 30,000 input "
    "tokens per minute. Please reduce the prompt length or the maximum tokens requested",
    "rate_limit_error",
)
_TPM = (
    "Request too large for test-model in organization org-1 on tokens per min (TPM): "
    "Limit 30000, {}. The input or output tokens must be reduced in order to run successfully."
)
_OVER = openai_error(_TPM.format("Requested 41000"), "rate_limit_exceeded", type="tokens")
_USED = openai_error(
    _TPM.format("Used 25000, Requested 9000"), "rate_limit_exceeded", type="tokens"
)
_QUOTA = (
    "You exceeded your current quota. "
    "Quota exceeded for metric: generate_content_paid_tier_input_token_count, limit: 30000"
)
_WAIT = "Too many tokens, please wait before trying again."
_STRING = "Invalid '{}': string too long. Expected a string with maximum length {}."
_RATE, _CAP = (None, None, 30000), (None, 90000, 64000)


def _too_long(param, limit):
    return openai_error(_STRING.format(param, limit), "string_above_max_length", param)


LOOK_ALIKES = [
    Row("anthropic-rate", ANTHROPIC, 429, _ORGANIZATION, "rate_limit", _RATE),
    Row("anthropic-rate-in-stream", ANTHROPIC, 200, _ORGANIZATION, "rate_limit", _RATE, "stream"),
    Row("openai-rate", CHAT, 429, _USED, "rate_limit", _RATE),
    Row("openai-over-rate", CHAT, 429, _OVER, "over_rate_limit", _RATE),
    Row("openai-over-rate-event", RESPONSES, 200, _OVER["error"] | {"type": "error"},
        "over_rate_limit", _RATE, "event"),
    Row("gemini-rate", CHAT, 429, _google(429, "RESOURCE_EXHAUSTED", _QUOTA), "rate_limit", _RATE),
    Row("bedrock-rate", ANTHROPIC, 429, _bedrock(_WAIT, "ThrottlingException"), "rate_limit"),
    Row("bedrock-rate-in-stream", ANTHROPIC, 200, anthropic_error(_WAIT, "throttlingException"),
        "rate_limit", arrives="stream"),
    Row("bedrock-daily-rate", ANTHROPIC, 429,
        _bedrock("Too many tokens per day", "ThrottlingException"), "rate_limit"),
    Row("cerebras-rate", CHAT, 429,
        openai_error("Tokens per minute limit exceeded - too many tokens processed",
                     "token_quota_exceeded"), "rate_limit"),
    Row("groq-over-rate", CHAT, 413, _OVER, "over_rate_limit", _RATE),
    Row("anthropic-billing", ANTHROPIC, 400, anthropic_error("Your credit balance is too low"),
        "billing"),
    Row("anthropic-output-cap", ANTHROPIC, 400,
        anthropic_error("max_tokens: 90000 > 64000, which is the maximum allowed number of "
                        "output tokens for test-model"), "output_cap", _CAP),
    Row("openai-output-cap", CHAT, 400,
        openai_error("max_tokens is too large: 90000. This model supports at most 64000 "
                     "completion tokens, whereas you provided 90000.", param="max_tokens"),
        "output_cap", _CAP),
    Row("gemini-output-cap", CHAT, 400,
        _google(400, "INVALID_ARGUMENT",
                "Unable to submit request because it has a maxOutputTokens value of 90000 but "
                "the supported range is from 1 (inclusive) to 64000 (exclusive)"),
        "output_cap", _CAP),
    Row("bedrock-output-cap", ANTHROPIC, 400,
        _bedrock("The maximum tokens you requested exceeds the model limit of 64000"),
        "output_cap", (None, None, 64000)),
    Row("vllm-output-fills-the-window", CHAT, 400, _vllm(_TOO_LARGE.format(9000, 20)),
        "output_cap", (20, 9000, M)),
    Row("anthropic-bytes", ANTHROPIC, 413,
        anthropic_error("Request exceeds the maximum size", "request_too_large"), "bytes"),
    Row("gateway-bytes", CHAT, 413, "<h1>413 Request Entity Too Large</h1>", "bytes"),
    Row("anthropic-image", ANTHROPIC, 400,
        anthropic_error("At least one of the image dimensions exceed max allowed size for "
                        "many-image requests: 2000 pixels"), "bytes"),
    Row("anthropic-image-code", ANTHROPIC, 400,
        anthropic_error("Refused.", details={"error_code": "image_dimensions_too_large"}), "bytes"),
    Row("bedrock-image", ANTHROPIC, 400,
        _bedrock("image exceeds 5 MB maximum: 9000000 bytes > 5242880 bytes"), "bytes"),
    Row("chat-long-content", CHAT, 400, _too_long("messages[3].content", 10485760),
        "field_length", (None, None, 10485760)),
    Row("responses-long-output", RESPONSES, 400, _too_long("input[3].output", 10485760),
        "field_length", (None, None, 10485760)),
    Row("chat-long-id", CHAT, 400, _too_long("messages[2].tool_calls[0].id", 40), "other"),
    Row("responses-long-id", RESPONSES, 400, _too_long("input[2].call_id", 64), "other"),
    Row("anthropic-encoding", ANTHROPIC, 400,
        anthropic_error("The request body is not valid JSON: no low surrogate in string"), "other"),
    Row("anthropic-output-ran-out", ANTHROPIC, 200,
        reply_body(ANTHROPIC, Said("So", stop="length")), None, arrives="reply"),
    Row("chat-output-ran-out", CHAT, 200, reply_body(CHAT, Said("So", stop="length")), None,
        arrives="reply"),
]

STALE_REASONING = [
    Row("thinking-bound-elsewhere", ANTHROPIC, 400,
        anthropic_error("The block is bound to a different conversation"), "reasoning"),
    Row("thinking-signature", ANTHROPIC, 400,
        anthropic_error("Invalid `signature` in `thinking` block"), "reasoning"),
    Row("thinking-modified", ANTHROPIC, 400,
        anthropic_error("`thinking` blocks in the latest assistant message cannot be modified"),
        "reasoning"),
    Row("encrypted-content", RESPONSES, 400, openai_error("Refused.", "invalid_encrypted_content"),
        "reasoning"),
]
# fmt: on

ROWS = {row.name: row for row in (*OVERFLOWS, *LOOK_ALIKES, *STALE_REASONING)}
