"""Real conversations, which are read from beside the repository."""

from itertools import groupby
from pathlib import Path

import pytest

from support.replaying import Agent, exported
from turnledger import ContextGuard, Ledger, Message
from turnledger.testing import Diverged, Recording
from turnledger_domain.exchange import pair
from turnledger_infrastructure.formats import render

SAMPLES = Path(__file__).resolve().parents[4] / "shared" / "samples"
FORMATS = {"claude-code": "anthropic", "codex": "openai-responses"}
FILES = [
    path
    for folder in ("anthropic", "openai-chat", *FORMATS)
    for path in sorted(SAMPLES.glob(f"{folder}/*.json*"))
]
GUARD = ContextGuard(10_000_000)


def with_tool_calls(path):
    """Each conversation as its runs of messages, without the calls that were never answered."""
    ledger = Ledger("memory://")
    for imported in ledger.import_file(path):
        messages = [m for m in ledger.session(imported.id).history() if m.role != "summary"]
        pairing = pair(messages)
        left_out = {index for index, _ in pairing.unanswered} | {*pairing.strays}
        if pairing.results:
            kept = [m for index, m in enumerate(messages) if index not in left_out]
            yield [list(run) for _, run in groupby(kept, lambda m: m.role == "assistant")]


def provider(format, runs):
    """Answers with the sample's own replies, written by the renderer and not by the recording."""
    replies = (run for run in runs if run[0].role == "assistant")

    def send(**request):
        run = next(replies)
        results = [Message.tool_result(c.id, "") for m in run for c in m.tool_calls]
        written = render(format, [Message.user("?"), *run, *results, Message.user("?")])
        if format == "openai-responses":
            made = [i for i in written["input"] if i.get("role") != "user"]
            return {"output": [i for i in made if not i.get("type", "").endswith("call_output")]}
        own = [m for m in written["messages"] if m["role"] == "assistant"]
        if format == "openai-chat":
            return {"choices": [{"message": own[-1]}]}
        return {"role": "assistant", "content": [b for m in own for b in blocks(m["content"])]}

    return send


def blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def host(session, format, runs, send, run_tool=None, change=None):
    """Goes through a conversation. It changes one word of the message `change`, if it is given."""
    for run in runs:
        if run[0].role == "assistant":
            GUARD.call(session, send, format=format, model="m", system="Be brief.")
            continue
        for message in run:
            calls = [
                c for c in session.open_calls if message.result and c.id == message.result.call_id
            ]
            if message is change:
                text = f"Not {message.text}"
                message = Message.tool_result(calls[0].id, text) if calls else Message.user(text)
            elif calls and run_tool:
                message = Message.tool_result(calls[0].id, run_tool(calls[0]))
            session.adopt([message])
    return session


@pytest.mark.long
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_sample_run_through_the_guard_replays_and_a_changed_word_is_named(path, tmp_path):
    format = FORMATS.get(path.parent.name, path.parent.name)
    for place, runs in enumerate(with_tool_calls(path)):
        ledger = Ledger("memory://")
        original = host(ledger.create("s"), format, runs, provider(format, runs))
        recording = Recording.load(export := exported(ledger, "s", tmp_path))
        again = host(ledger.create(), format, runs, recording.send, recording.tool)
        recording.check()
        assert [m.content for m in again.history()] == [m.content for m in original.history()]

        asked = [run for run in runs[:-1] if run[0].role != "assistant"]
        for role in ("user", "tool") if place == 0 else ():
            found = [(n, m) for n, run in enumerate(asked, 1) for m in run if m.role == role]
            for number, message in found[:2][-1:]:
                with pytest.raises(Diverged, match="Not ") as raised:
                    host(ledger.create(), format, runs, Recording.load(export).send, change=message)
                assert raised.value.call == number + (runs[0][0].role == "assistant")


@pytest.mark.parametrize(
    "path", sorted(SAMPLES.glob("openai-chat/tau-airline-[er]*")), ids=lambda p: p.name
)
def test_an_imported_sample_replays_by_its_messages(path):
    recording = Recording.load(path)
    (runs,) = with_tool_calls(path)
    session, agent = Ledger("memory://").create(), Agent(params={"system": runs[0][0].text})
    for message in recording.prompts:
        agent(session, message, send=recording.send, run_tool=recording.tool)
    recording.check()
    calls = [call.name for run in runs for message in run for call in message.tool_calls]
    assert [call.name for m in session.history() for call in m.tool_calls] == calls
