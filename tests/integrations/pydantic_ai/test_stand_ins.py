import asyncio

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ModelHTTPError, ModelRetry
from pydantic_ai import messages as m
from pydantic_ai.models.function import FunctionModel

from support import replaying
from support.replaying import exported, scripted
from turnledger import Ledger
from turnledger.integrations.pydantic_ai import (
    LedgerConversationStore,
    RecordedModel,
    RecordedTools,
)
from turnledger.testing import Diverged, Recording, rerun

PROMPTS = ["Where are 17 and 18?", "And 19?"]


def model(*replies, id="c"):
    calls = [m.ToolCallPart("track", {"order": n}, f"{id}{n}") for n in (17, 18, 19)]
    left = iter(replies or [calls[:2], [m.TextPart("Late.")], calls[2:], [m.TextPart("Lost.")]])

    def answer(messages, info):
        if isinstance(reply := next(left), Exception):
            raise reply
        return m.ModelResponse(reply)

    return FunctionModel(answer)


def run(model, *capabilities, prompts=PROMPTS, word="late", ledger=None, streams=False, **options):
    def track(order: int, verbose: bool = False):
        assert word, "The tool ran."
        if order == 18:
            raise ModelRetry("Ask later.")
        return {"order": order, "state": word if order == 19 else "here"}

    agent = Agent(
        model, tools=[track], capabilities=capabilities, **{"instructions": "Be kind."} | options
    )
    store = LedgerConversationStore(ledger or Ledger("memory://"))

    async def turn(text):
        if not streams:
            return (await store.run(agent, text, conversation_id="s", scope="alice")).output
        async with (
            store.turn("s", scope="alice") as given,
            agent.run_stream(text, **given) as result,
        ):
            return await result.get_output()

    return [asyncio.run(turn(text)) for text in prompts]


@pytest.fixture
def recording(ledger, tmp_path):
    run(model(), ledger=ledger)
    return Recording.load(exported(ledger, "s", tmp_path))


@pytest.mark.parametrize("streams", [False, True])
def test_a_run_replays_with_no_model_and_no_tool(recording, streams):
    stand_ins = RecordedModel(recording), RecordedTools(recording)
    prompts = [message.text for message in recording.prompts]
    assert run(*stand_ins, prompts=prompts, word=None, streams=streams) == ["Late.", "Lost."]
    recording.check()


@pytest.mark.parametrize(
    ("change", "call"),
    [
        ({"instructions": "Be curt."}, 1),
        ({"prompts": [PROMPTS[0], "Or 19?"]}, 3),
        ({"word": "lost"}, 4),
    ],
)
def test_a_changed_word_is_named_at_its_call(recording, change, call):
    with pytest.raises(Diverged, match=r"\+ .*(curt|Or 19|lost)") as raised:
        run(RecordedModel(recording), **change)
    assert raised.value.call == call


def test_a_live_model_gets_the_recorded_results(recording):
    run(model(id="new"), RecordedTools(recording), word=None, ledger=(again := Ledger("memory://")))
    recording.check()
    assert again.session("s").context()[-2].text == '{"order":19,"state":"late"}'


def test_a_live_model_that_calls_otherwise_diverges(recording):
    with pytest.raises(Diverged):
        run(model([m.ToolCallPart("track", {"order": 99})]), RecordedTools(recording), word=None)
    with pytest.raises(Diverged, match=r"\+ 99"):
        recording.check()


def test_structured_output_and_its_retries_replay(ledger):
    class Order(BaseModel):
        number: int

    outputs = [[m.ToolCallPart("final_result", {"number": n})] for n in ("many", 17)]
    options = {"prompts": PROMPTS[:1], "output_type": Order, "retries": 3}
    run(model([m.TextPart("17")], *outputs), ledger=ledger, **options)
    recording = Recording(ledger, "s")
    assert run(RecordedModel(recording), RecordedTools(recording), **options) == [Order(number=17)]
    recording.check()


def test_a_failed_call_fails_again(ledger):
    with pytest.raises(ModelHTTPError):
        run(model(ModelHTTPError(418, "m")), ledger=ledger)
    with pytest.raises(ModelHTTPError) as raised:
        run(RecordedModel(Recording(ledger, "s")))
    assert raised.value.status_code == 418


def test_the_guard_replays_its_session_and_sends_a_call_again(recording, ledger):
    assert replaying.Agent().replay(recording).context()[-1].text == "Lost."
    result = rerun(ledger, "s", 4, scripted("anthropic", "Again."), format="anthropic", model="m")
    assert (result.request["system"], result.request["tools"][0]["name"]) == ("Be kind.", "track")
    assert (len(result.request["messages"]), result.recorded.reply[0].text) == (7, "Lost.")
