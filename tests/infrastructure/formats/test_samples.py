"""Real conversations. They belong to others, so they are read from beside the repository."""

import json
from pathlib import Path

import pytest

from support.rendering import stored
from support.validators import problems
from turnledger_infrastructure.formats import FORMATS, parse, render
from turnledger_infrastructure.formats.arrangement import OPENING

SAMPLES = Path(__file__).resolve().parents[4] / "shared" / "samples"
SWE_AGENT_KEYS = {"agent", "thought", "action", "message_type", "tool_call_ids"}
FILES = [path for format in FORMATS for path in sorted(SAMPLES.glob(f"{format}/*.json*"))]

each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)


def requests_in(path):
    data = path.read_bytes()
    for value in map(json.loads, data.splitlines() if path.suffix == ".jsonl" else [data]):
        if isinstance(value, list):
            yield {"messages": value}
        elif "history" in value:
            yield {"messages": value["history"]}
        else:
            yield {key: value[key] for key in ("system", "messages") if key in value}


def as_sent(message):
    sent = {key: value for key, value in message.items() if key not in SWE_AGENT_KEYS}
    if "tool_call_ids" in message:
        sent["tool_call_id"] = message["tool_call_ids"][0]
    return sent


@each_file
def test_a_real_conversation_goes_back_to_its_provider_as_it_came(path):
    format = path.parent.name
    for request in requests_in(path):
        expected = request | {"messages": [as_sent(message) for message in request["messages"]]}
        if path.stem == "server-compaction":  # The server reads nothing before its summary.
            expected["messages"][0] = {"role": "user", "content": OPENING}
        assert render(format, stored(parse(format, request))) == expected


@each_file
def test_a_real_conversation_is_valid_for_every_provider(path):
    for request in requests_in(path):
        messages = stored(parse(path.parent.name, request))
        for format in FORMATS:
            assert problems(format, render(format, messages)) == []
