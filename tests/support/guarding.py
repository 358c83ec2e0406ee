"""Short ways to drive a guard in tests."""

import base64
import json
import random
import struct

from support.conversation import assistant, user
from support.provider_errors import anthropic_error
from support.provider_server import reply_body
from turnledger import Media, Message, Text, ToolResult

_WORDS = [
    "order",
    "refund",
    "parcel",
    "stock",
    "ledger",
    "invoice",
    "customer",
    "address",
    "payment",
    "courier",
    "late",
    "red",
]
OUTPUT = {
    "anthropic": "max_tokens",
    "openai-chat": "max_tokens",
    "openai-responses": "max_output_tokens",
}


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def chat(count, words=100, start=0):
    """That many turns, of about twice as many tokens as `words`."""
    return [
        say(f"{tag}{n} {prose(words, n)}")
        for n in range(start, start + count)
        for say, tag in ((user, "q"), (assistant, "a"))
    ]


def image(size=3000, side=600, seed=0):
    header = b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII", 13, b"IHDR", side, side)
    data = header + random.Random(seed).randbytes(size)
    return Media("image", "image/png", base64.b64encode(data).decode())


def screenshot(call_id, **options):
    return Message("tool", (ToolResult(call_id, (Text("Captured."), image(**options))),))


def ask(guard, session, provider, output=200, **params):
    params = {"model": "m", OUTPUT[provider.format]: output, **params}
    return guard.call(session, provider, format=provider.format, **params)


class Refusal(Exception):
    def __init__(self, message, status=400):
        super().__init__(message)
        self.status_code, self.body = status, anthropic_error(message)


class Scripted:
    """An Anthropic `send` that raises or says each answer in turn, and then "Done."."""

    format = "anthropic"

    def __init__(self, *answers):
        self.answers, self.requests = list(answers), []

    def __call__(self, /, **request):
        self.requests.append(request)
        answer = self.answers.pop(0) if self.answers else "Done."
        if isinstance(answer, BaseException):
            raise answer
        return reply_body(self.format, answer() if callable(answer) else answer)

    @property
    def sizes(self):
        return [len(json.dumps(request)) for request in self.requests]


def too_long():
    """An overflow that gives no figures."""
    return Refusal("Input is too long for requested model")


def edits(ledger, id="s"):
    return [event.type for event in ledger.events(session_id=id, type=["clipped", "compacted"])]


def outcomes(ledger, id="s"):
    return [call.outcome for call in ledger.calls(id) if call.number]


def replays(ledger, id="s"):
    return [ledger.request(id, call.number) for call in ledger.calls(id) if call.number]
