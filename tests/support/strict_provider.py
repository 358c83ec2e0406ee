"""A provider in the test's own process that refuses whatever a real one would.

    provider = StrictProvider("anthropic", window=8000, script=lambda request: Said("Hi."))
    reply = provider(model="m", max_tokens=100, messages=[...])    # or provider.send

It returns the reply as a dict, or with `stream=True` an iterator of event dicts. `asend` is the
coroutine form, and `ProviderServer(provider.handle)` puts it behind the real SDKs.

`script(request)` gives a `Said` or a string, or raises. The provider fills in the id, model,
usage and signature. For Anthropic it adds thinking to every reply unless `thinks=False`, and
`thinks=True` does the same for Responses.

It raises the SDK's own exception for a request that, in this order:

- is over `max_bytes` as JSON ("bytes");
- breaks a rule of `validators` ("invalid");
- holds thinking that was altered, or whose system, tools or earlier messages were ("reasoning");
- is over the window with its output, by `provider.count(request)` ("overflow").

`.requests` has a JSON copy of every request, refused or not, and `.outcomes` has "ok" or one of
those words for each. `.violations` lists every broken rule.
"""

import hashlib
import json
import re
from dataclasses import replace

import anthropic
import httpx2
import openai

from support.provider_errors import WINDOW, anthropic_error, openai_error
from support.provider_replies import as_said, reply_body, reply_events
from support.provider_server import Events, Failure
from support.validators import problems
from turnledger_domain.messages import Usage

# Unlike four characters to a token: short words are one, and so is each digit pair, each mark of
# punctuation and each character outside ASCII.
_TOKEN = re.compile(r"[A-Z]?[a-z]{1,6}|[A-Z]{1,2}|[0-9]{1,2}|\n+| {2,8}|\S")
_MEDIA = ("image", "image_url", "input_image", "input_audio", "file", "input_file")
_UNREAD = ("type", "role", "status", "id", "signature", "encrypted_content", "cache_control")
_TRANSPORT = ("timeout", "extra_headers", "extra_query")
_OUTPUT = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_PER_OBJECT = 3


class StrictProvider:
    def __init__(
        self, format, window=8000, script=None, *, thinks=None, image_tokens=600, max_bytes=32 << 20
    ):
        self.format = format
        self.window = window
        self.script = script or (lambda request: "Noted.")
        self.thinks = format == "anthropic" if thinks is None else thinks
        self.image_tokens = image_tokens
        self.max_bytes = max_bytes
        self.requests = []
        self.outcomes = []
        self.violations = []
        self._field = "input" if format == "openai-responses" else "messages"
        self._reasoned = set()

    def send(self, **request):
        sent = {key: value for key, value in request.items() if not _is_transport(key, value)}
        encoded = json.dumps(sent)
        request = json.loads(encoded)
        self.requests.append(request)
        if len(encoded) > self.max_bytes:
            self._refuse("bytes", "Request exceeds the maximum size", "request_too_large", 413)
        self._check_rules(sent)
        signer = self._check_thinking(request) if self.format == "anthropic" else None
        tokens = self._check_size(request)
        self.outcomes.append("ok")
        said = self._completed(as_said(self.script(request)), request, tokens, signer)
        body = reply_body(self.format, said)
        if self.format == "openai-responses" and said.thinking is not None:
            self._reasoned.update(item["id"] for item in body["output"][1:])
        return iter(reply_events(self.format, said)) if request.get("stream") else body

    __call__ = send

    async def asend(self, **request):
        return self.send(**request)

    def handle(self, format, request):
        try:
            reply = self.send(**request)
        except (anthropic.APIStatusError, openai.APIStatusError) as error:
            return Failure(error.status_code, error.response.json())
        return reply if isinstance(reply, dict) else Events(list(reply))

    def count(self, request):
        """The input tokens of a request."""
        said = [request.get(key) for key in ("system", "instructions", self._field)]
        tools = json.dumps(request["tools"]) if request.get("tools") else ""
        return self._tokens([*said, tools])

    def _tokens(self, value):
        if isinstance(value, str):
            return len(_TOKEN.findall(value))
        if isinstance(value, list):
            return sum(map(self._tokens, value))
        if not isinstance(value, dict):
            return 0
        if value.get("type") in _MEDIA or value.get("type") == "base64":
            return self.image_tokens
        if value.get("type") == "tool_use":
            value = value | {"input": json.dumps(value.get("input"), ensure_ascii=False)}
        return _PER_OBJECT + self._tokens([v for key, v in value.items() if key not in _UNREAD])

    def _check_rules(self, request):
        keys = ("system", "messages") if self.format == "anthropic" else (self._field,)
        body = {key: request[key] for key in keys if key in request}
        found = problems(self.format, body, reasoned=self._reasoned)
        if body.get(self._field) == []:
            found.append(f"{self._field} is empty")
        if found:
            self.violations += [f"request {len(self.requests)}: {problem}" for problem in found]
            self._refuse("invalid", found[0])

    def _check_thinking(self, request):
        """Returns the digest of the whole request, to which the next thinking is bound."""
        prefix = hashlib.sha256(_canonical([_blocks(request.get("system")), request.get("tools")]))
        for index, message in enumerate(request["messages"]):
            blocks = _blocks(message["content"])
            for place, block in enumerate(blocks):
                if block["type"] != "thinking":
                    continue
                invalid = (
                    f"messages.{index}.content.{place}: Invalid `signature` in `thinking` block"
                )
                bound_to = block["signature"].partition(".")[0]
                if block["signature"] != _signature(bound_to, block["thinking"]):
                    self._refuse("reasoning", invalid)
                if bound_to != prefix.hexdigest()[:24]:
                    self._refuse(
                        "reasoning", f"{invalid}. The block is bound to a different conversation."
                    )
            prefix.update(_canonical([message["role"], blocks]))
        return prefix.hexdigest()[:24]

    def _check_size(self, request):
        tokens, window = self.count(request), self.window
        output = next((request[key] for key in _OUTPUT if request.get(key)), 0)
        if tokens + output <= window:
            return tokens
        maximum = f"This model's maximum context length is {window} tokens. However,"
        if self.format == "openai-responses":
            message = WINDOW
        elif self.format == "anthropic" and tokens > window:
            message = f"prompt is too long: {tokens} tokens > {window} maximum"
        elif self.format == "anthropic":
            message = (
                f"input length and `max_tokens` exceed context limit: {tokens} + {output} > "
                f"{window}, decrease input length or `max_tokens` and try again"
            )
        elif tokens > window:
            message = f"{maximum} your messages resulted in {tokens} tokens."
        else:
            message = (
                f"{maximum} you requested {tokens + output} tokens "
                f"({tokens} in the messages, {output} in the completion)."
            )
        return self._refuse("overflow", message, "context_length_exceeded")

    def _completed(self, said, request, tokens, bound_to):
        number = len(self.requests)
        thinking = said.thinking
        if thinking is None and self.thinks:
            thinking = f"Thinking about request {number}."
        output = self._tokens([said.text, thinking, *(call.text for call in said.calls)])
        return replace(
            said,
            id=f"reply_{number}",
            model=request.get("model", said.model),
            thinking=thinking,
            signature=_signature(bound_to or str(number), thinking or ""),
            usage=Usage(tokens, output),
        )

    def _refuse(self, outcome, message, code=None, status=400):
        self.outcomes.append(outcome)
        if self.format == "anthropic":
            body = given = anthropic_error(message, *([code] if status == 413 else []))
            kind = anthropic.APIStatusError if status == 413 else anthropic.BadRequestError
        else:
            body = openai_error(message, code, self._field)
            given = body["error"]
            kind = openai.APIStatusError if status == 413 else openai.BadRequestError
        response = httpx2.Response(
            status, json=body, request=httpx2.Request("POST", "http://127.0.0.1/v1")
        )
        raise kind(f"Error code: {status} - {body}", response=response, body=given)


def _is_transport(key, value):
    omitted = anthropic.Omit | anthropic.NotGiven | openai.Omit | openai.NotGiven
    return key in _TRANSPORT or isinstance(value, omitted)


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _canonical(value):
    return json.dumps(_unmarked(value), sort_keys=True).encode()


def _unmarked(value):
    """Cache marks move from request to request, and are no part of what the model read."""
    if isinstance(value, dict):
        return {key: _unmarked(item) for key, item in value.items() if key != "cache_control"}
    return [_unmarked(item) for item in value] if isinstance(value, list) else value


def _signature(bound_to, thinking):
    return f"{bound_to}.{hashlib.sha256(_canonical([bound_to, thinking])).hexdigest()[:24]}"
