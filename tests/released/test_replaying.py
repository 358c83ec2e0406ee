"""What a release recorded replays against today's guard and today's adapters."""

import asyncio
from contextlib import suppress

import agents
import pytest

from released import frameworks, stores
from released.stories.model_calls import _PARAMETERS
from turnledger import ContextGuard, Erased, Ledger, Message, ReplyIncomplete
from turnledger.integrations.openai_agents import RecordedModel, recorded_tools
from turnledger.testing import Diverged, Recording


@pytest.fixture
def old(release, tmp_path):
    with stores.open_later(stores.copy_files(release, "sqlite", tmp_path), create=False) as ledger:
        yield ledger


def converse(recording, format, last_system):
    """The story's own steps, with the recording in place of its server and its tool."""
    session, prompts = Ledger("memory://").create(), iter(recording.prompts)
    settings = {"summarizer": recording.summarizer, "keep_turns": 1, "max_result_tokens": 100}
    guard, eager = ContextGuard(2000, **settings), ContextGuard(2000, threshold=0.05, **settings)
    options = {"format": format, "model": "m", "system": "Be kind.", **_PARAMETERS[format]}
    session.append(next(prompts))
    guard.call(session, recording.send, **options)
    (call,) = session.open_calls
    session.append(Message.tool_result(call.id, recording.tool(call)))
    guard.call(session, recording.send, **options)
    session.append(next(prompts))
    guard.call(session, recording.send, **options)
    session.append(next(prompts))
    eager.call(session, recording.send, **options | {"system": last_system})
    session.append(next(prompts))
    for _ in range(2):
        with suppress(ReplyIncomplete):
            list(guard.stream(session, recording.send, **options))
    recording.check()
    return session.context()[-1].text


@pytest.mark.parametrize("format", _PARAMETERS)
def test_the_guards_calls_replay(old, format):
    id = f"calls-{format}"
    assert converse(Recording(old, id), format, "Be brief.") == "It has not left yet."
    with pytest.raises(Diverged, match="model call 5"):
        converse(Recording(old, id), format, "Be quick.")


def test_a_frameworks_calls_replay(old):
    recording = Recording(old, "openai")
    tools = recorded_tools(recording, [agents.function_tool(frameworks.track)])
    agent = agents.Agent("S", instructions="Be kind.", model=RecordedModel(recording), tools=tools)
    untraced = agents.RunConfig(tracing_disabled=True)
    result = asyncio.run(agents.Runner.run(agent, recording.prompts[0].text, run_config=untraced))
    recording.check()
    assert result.final_output == "Lyon."


def test_an_export_with_an_erased_stretch_says_so(release):
    with pytest.raises(Erased):
        recording = Recording.load(release / "exports" / "redacted.jsonl")
        assert recording.prompts
        recording.check()
