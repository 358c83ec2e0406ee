"""However a server cuts a reply into chunks, the stream reads as the whole reply does."""

import json
from itertools import pairwise
from random import Random

import pytest

from support import provider_events
from support.provider_server import Call, Said, events_of, reply_body
from turnledger_infrastructure.llm.replies import read_reply
from turnledger_infrastructure.llm.streams import assembler

CHAT = "openai-chat"
SEEDS = range(400)
TEXTS = ["", " ", "Hi.", "aaaa", '{"a": {}} }{', "注文 \U0001f600\n\nnext"]
ARGUMENTS = [{}, {"door": "shed"}, {"a": {"b": {}}, "c": "}{"}]
PADDING = {
    "content": "",
    "refusal": "",
    "function_call": {"name": "", "arguments": ""},
    "audio": {"id": "", "data": "", "transcript": "", "expires_at": 0},
    "tool_calls": [],
}


def cut(random, text):
    """One piece or more, some of which may be empty."""
    places = sorted(random.choices(range(len(text or "") + 1), k=random.randrange(5)))
    return [(text or "")[start:end] for start, end in pairwise([0, *places, None])]


def streamed(format, events):
    stream = assembler(format)
    for event in events:
        stream.take(event)
    return stream.reply()


def chunks(deltas, reason="tool_calls"):
    choices = [*({"delta": delta} for delta in deltas), {"finish_reason": reason}]
    return [{"choices": [choice]} for choice in choices]


@pytest.mark.parametrize("format", ["anthropic", CHAT, "openai-responses"])
def test_a_providers_own_stream(format, monkeypatch):
    for seed in SEEDS:
        random = Random(seed)
        monkeypatch.setattr(
            provider_events, "_pieces", lambda t, r=random: [] if t is None else cut(r, t)
        )
        calls = [Call(f"c{n}", "f", random.choice(ARGUMENTS)) for n in range(random.randrange(3))]
        thinking, stop = random.choice([None, *TEXTS]), random.choice([None, "length", "filter"])
        body = reply_body(format, Said(random.choice(TEXTS), calls, thinking, stop=stop))
        assert streamed(format, events_of(format, body)) == read_reply(format, body), seed


def test_a_compatible_servers_stream():
    for seed in SEEDS:
        random, message, deltas = Random(seed), {}, []
        for add in (add_texts, add_thinking_blocks, add_calls):
            deltas += add(random, message)
        if random.random() < 0.3:
            deltas = [PADDING | delta for delta in deltas]
        if random.random() < 0.3:
            message = PADDING | message
        reason = random.choice(["stop", "tool_calls", "length", "content_filter"])
        body = {"choices": [{"message": message, "finish_reason": reason}]}
        assert streamed(CHAT, chunks(deltas, reason)) == read_reply(CHAT, body), seed


def add_texts(random, message):
    for key in ("reasoning_content", "reasoning", "content"):
        if random.random() < 0.6:
            message[key] = random.choice(TEXTS)
            yield from ({key: piece} for piece in cut(random, message[key]))


def add_thinking_blocks(random, message):
    for number in range(random.randrange(4)):
        block = {"type": "thinking", "thinking": random.choice(TEXTS), "signature": f"s{number}"}
        pieces = [block | {"thinking": t, "signature": ""} for t in cut(random, block["thinking"])]
        pieces += [block | {"thinking": ""}] if random.random() < 0.5 else []
        pieces[-1]["signature"] = block["signature"]
        if random.random() < 0.2:
            pieces = [block := {"type": "redacted_thinking", "data": "secret"}]
        message.setdefault("thinking_blocks", []).append(block)
        yield from ({"thinking_blocks": [piece]} for piece in pieces)


def add_calls(random, message):
    numbering, has_ids = random.choice(["own", "zero", "none"]), random.random() < 0.5
    repeats = random.random() < 0.3
    for number in range(random.randrange(4)):
        name, arguments = random.choice(["lock", "dim"]), json.dumps(random.choice(ARGUMENTS))
        call = {"id": f"c{number}" if has_ids else "", "type": "function"}
        whole = call | {"function": {"name": name, "arguments": arguments}}
        message.setdefault("tool_calls", []).append(whole)
        index = {"own": {"index": number}, "zero": {"index": 0}, "none": {}}[numbering]
        names = cut(random, name) if numbering == "own" and not repeats else [name]
        first, *rest = filter(None, names)
        yield {"tool_calls": [index | call | {"function": {"name": first}}]}
        yield from ({"tool_calls": [index | {"function": {"name": piece}}]} for piece in rest)
        for piece in cut(random, arguments):
            again, named = (call, {"name": name}) if repeats else ({}, {})
            yield {"tool_calls": [index | again | {"function": named | {"arguments": piece}}]}


def test_what_a_model_needs_back_survives_and_padding_does_not():
    [message] = streamed(
        CHAT, chunks([PADDING | {"reasoning_content": "", "content": "Hi"}])
    ).messages
    assert (message.extra, message.tool_calls) == ({"reasoning_content": ""}, [])


@pytest.mark.parametrize(("second", "count"), [('{"n":1}', 1), ('{"n":2}', 2)])
def test_a_call_that_is_sent_again_under_its_id_opens_once(second, count):
    deltas = [
        {"tool_calls": [{"index": 0, "id": "c", "function": {"name": "pay", "arguments": text}}]}
        for text in ('{"n":1}', second)
    ]
    calls = streamed(CHAT, chunks(deltas)).messages[0].tool_calls
    assert [call.arguments for call in calls] == ['{"n":1}', second][:count]
