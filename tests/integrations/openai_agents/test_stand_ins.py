import asyncio

import pytest
from agents import Agent, RunConfig, Runner, SQLiteSession, WebSearchTool, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

from support import replaying
from support.replaying import exported, scripted
from turnledger import InvalidArgument, Ledger
from turnledger.integrations.openai_agents import (
    LedgerRunner,
    LedgerSession,
    RecordedModel,
    recorded_tools,
)
from turnledger.testing import Diverged, Recording, rerun

PROMPTS = ["Where are 17 and 18?", "And 19?"]


def model(id="c"):
    calls = [function_call("track", {"order": n}, call_id=f"{id}{n}") for n in (17, 18, 19)]
    first = [assistant_message("Looking.", item_id="m0"), *calls[:2]]
    late, lost = (assistant_message(text, item_id=text) for text in ("Late.", "Lost."))
    return ScriptedModel([first, [late], calls[2:], [lost]])


def tools(word="late", ran=None):
    @function_tool
    def track(order: int) -> str:
        [] if ran is None else ran.append(order)
        return f"Order {order} is {word if order == 19 else 'here'}."

    return [track]


def run(model, tools, prompts=PROMPTS, *, ledger=None, instructions="Be kind.", streams=False):
    session = LedgerSession("s", ledger or Ledger("memory://"))
    agent, config = Agent("Support", instructions=instructions, tools=tools), RunConfig(model)

    async def turn(text):
        if not streams:
            return await LedgerRunner.run(agent, text, session=session, run_config=config)
        async with LedgerRunner.run_streamed(
            agent, text, session=session, run_config=config
        ) as result:
            async for _ in result.stream_events():
                pass
        return result

    return [asyncio.run(turn(text)).final_output for text in prompts]


@pytest.fixture
def recording(ledger, tmp_path):
    run(model(), tools(), ledger=ledger)
    return Recording.load(exported(ledger, "s", tmp_path))


@pytest.mark.parametrize("streams", [False, True])
def test_a_run_replays_with_no_model_and_no_tool(recording, streams):
    stand_ins = recorded_tools(recording, tools(ran=(ran := [])))
    prompts = [message.text for message in recording.prompts]
    assert run(RecordedModel(recording), stand_ins, prompts, streams=streams) == ["Late.", "Lost."]
    recording.check()
    assert ran == []


@pytest.mark.parametrize(
    ("change", "call"),
    [
        ({"instructions": "Be curt."}, 1),
        ({"prompts": [PROMPTS[0], "Or 19?"]}, 3),
        ({"tools": tools("lost")}, 4),
    ],
)
def test_a_changed_word_is_named_at_its_call(recording, change, call):
    with pytest.raises(Diverged, match=r"\+ .*(curt|Or 19|lost)") as raised:
        run(RecordedModel(recording), **{"tools": tools()} | change)
    assert raised.value.call == call


def test_a_live_model_gets_the_recorded_results(recording):
    live = model("new")
    run(live, recorded_tools(recording, tools("never run")), instructions="New.")
    recording.check()
    assert live.last_call.input[-1]["output"] == "Order 19 is late."


def test_a_divergence_in_a_tool_is_kept_whatever_the_sdk_makes_of_it(recording):
    live = ScriptedModel([[function_call("track", {"order": 99}, call_id="x")]])
    with pytest.raises(Exception, match="diverged"):
        run(live, recorded_tools(recording, tools()))
    with pytest.raises(Diverged, match=r"\+ 99"):
        recording.check()


def test_a_tool_that_would_run_for_real_is_refused(recording):
    with pytest.raises(InvalidArgument, match="WebSearchTool"):
        recorded_tools(recording, [WebSearchTool()])


def test_a_handoff_replays(ledger):
    def triage(model, tools, ledger):
        agent = Agent("Triage", instructions="Route.", handoffs=[Agent("Orders", tools=tools)])
        options = {"session": LedgerSession("s", ledger), "run_config": RunConfig(model)}
        return asyncio.run(LedgerRunner.run(agent, "Where is 17?", **options)).final_output

    calls = [
        function_call("transfer_to_orders", {}, call_id="h"),
        function_call("track", {"order": 17}, call_id="c"),
    ]
    triage(ScriptedModel([calls[:1], calls[1:], [assistant_message("Here.")]]), tools(), ledger)
    recording = Recording(ledger, "s")
    stand_ins = RecordedModel(recording), recorded_tools(recording, tools())
    assert triage(*stand_ins, Ledger("memory://")) == "Here."
    recording.check()


def test_the_sdks_own_database_replays_once_imported(tmp_path):
    session = SQLiteSession("s", tmp_path / "sdk.db")
    agent = Agent("Support", model=model(), tools=tools())
    for text in PROMPTS:
        asyncio.run(Runner.run(agent, text, session=session))
    session.close()
    recording = Recording.load(tmp_path / "sdk.db")
    assert run(RecordedModel(recording), recorded_tools(recording, tools())) == ["Late.", "Lost."]
    recording.check()


def test_the_guard_and_the_sdk_replay_each_others_sessions(recording, ledger):
    for format in ("openai-responses", "anthropic"):
        again = Recording(ledger, "s")
        assert replaying.Agent(format).replay(again).context()[-1].text == "Lost."
    replaying.Agent().record(
        ledger := Ledger("memory://"), *replaying.REPLIES[:2], prompts=replaying.PROMPTS[:1]
    )
    other = Recording(ledger, "s")
    assert run(RecordedModel(other), recorded_tools(other, tools()), [other.prompts[0].text]) == [
        "17 is late."
    ]
    other.check()


def test_one_of_its_calls_can_be_sent_again(recording, ledger):
    send = scripted("openai-responses", "Again.")
    result = rerun(ledger, "s", 2, send, format="openai-responses", model="m", system="New.")
    assert [m.text for m in (*result.recorded.reply, *result.new.reply)] == ["Late.", "Again."]
    assert result.request["input"] == [
        {"role": "system", "content": "New."},
        *result.request["input"][1:],
    ]
    assert (len(result.request["input"]), "Be kind" in str(result.request)) == (7, False)
