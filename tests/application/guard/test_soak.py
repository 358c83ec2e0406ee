"""A long, hostile conversation with a provider that forgives nothing."""

import json
import os
import random
from collections import Counter

import msgspec
import pytest

from support.conversation import FORMATS, result, system
from support.guarding import ask, image, prose, screenshot
from support.provider_server import Call, Said
from support.strict_provider import StrictProvider
from turnledger import ContextGuard, Message, Text

TOOLS = [{"name": "look", "description": prose(200), "input_schema": {"type": "object"}}]
FULL = os.environ.get("TURNLEDGER_TEST_FAULTS") == "full"


class Conversation:
    def __init__(self, ledger, format):
        self.ledger, self.session = ledger, ledger.create("s")
        self.random = random.Random(format)
        self.provider = StrictProvider(format, 8000, self.reply, thinks=format != "openai-chat")
        self.guard = ContextGuard(8000, summarizer=self.summarize)

    def reply(self, request):
        count = self.random.choice([0, 0, 0, 0, 0, 0, 1, 3])
        calls = [Call(f"call_{n}", "look", {"page": n}) for n in range(count)]
        return Said(self.text(40), calls)

    def summarize(self, request):
        luck = self.random.random()
        if luck < 0.2:
            raise TimeoutError
        return "" if luck < 0.3 else self.text(5000 if luck < 0.4 else 200)

    def text(self, most):
        size, seed = self.random.randint(1, most), self.random.random()
        dense = json.dumps([random.Random(seed).random() for _ in range(size // 10)])
        return self.random.choice(
            [prose(size, seed)] * 3 + [dense, "退款訂單已處理" * (size // 7 + 1)]
        )

    def turn(self, number):
        notice = system(f"Turn {number}.", turn_only=True) if number % 2 else system("Be brief.")
        photo = [image(seed=number)] if self.random.random() < 0.04 else []
        self.session.append(notice, Message("user", (Text(self.text(120)), *photo)))
        while self.session.interrupted:
            ask(self.guard, self.session, self.provider, output=500, tools=TOOLS)
            for call in self.session.open_calls:
                luck = self.random.random()
                answer = result(call.id, self.text(30_000 if luck < 0.04 else 300))
                self.session.append(screenshot(call.id, seed=number) if luck > 0.92 else answer)
        if number % 97 == 0:
            self.session = self.ledger.resume("s")

    def log_and_content(self):
        log = sum(map(len, self.ledger.export(session_id="s")))
        said = [message for message in self.session.history() if message.role != "summary"]
        return log, len(msgspec.json.encode([message.content for message in said]))


@pytest.mark.long
@pytest.mark.parametrize("format", FORMATS)
def test_a_long_session_never_dies_and_every_call_replays(memory, format):
    turns = 2000 if FULL else 300
    talk, sizes = Conversation(memory, format), []
    for number in range(1, turns + 1):
        talk.turn(number)
        if number % (turns // 2) == 0:
            sizes.append(talk.log_and_content())

    provider, outcomes = talk.provider, Counter(talk.provider.outcomes)
    assert provider.violations == []
    assert set(outcomes) <= {"ok", "overflow"} and outcomes["overflow"] < turns / 20
    assert [memory.request("s", n + 1) for n in range(len(provider.requests))] == provider.requests
    origins = {event.data.origin for event in memory.events(type="compacted")}
    assert origins == {"summarizer", "fallback"} or turns < 2000
    assert memory.events(type="clipped", limit=1)
    (half_log, half_content), (log, content) = sizes
    assert log < 4 * content
    assert (log - half_log) - (content - half_content) < 1.3 * (half_log - half_content)
    assert memory.verify().ok
