import asyncio
import operator
from typing import Annotated

import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command

from support import replaying
from support.replaying import exported, scripted
from turnledger import Ledger
from turnledger.integrations.langgraph import RecordedModel, recorded_tools, with_ledger
from turnledger.testing import Diverged, Recording, rerun

PROMPTS = ["Where are 17 and 18?", "And 19?"]
CONFIG = {"configurable": {"thread_id": "s"}}


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools):
        return self.bind(tools=list(map(convert_to_openai_tool, tools)))


def model(*replies, id="c"):
    calls = [{"name": "track", "args": {"order": n}, "id": f"{id}{n}"} for n in (17, 18, 19)]
    first, second = (AIMessage("", tool_calls=each) for each in (calls[:2], calls[2:]))
    return Scripted(messages=iter(replies or [first, "Late.", second, "Lost."]))


def tools(word="late"):
    def track(order: int, verbose: bool = False) -> str:
        """Find an order."""
        assert word, "The tool ran."
        return f"Order {order} is {word if order == 19 else 'here'}."

    return [track]


def run(model, tools, prompts=PROMPTS, *, ledger=None, system="Be kind.", awaits=False):
    def agent(state):
        return {
            "messages": [
                model.bind_tools(tools).invoke([SystemMessage(system), *state["messages"]])
            ]
        }

    builder = StateGraph(MessagesState).add_node(agent).add_edge(START, "agent")
    builder.add_node("tools", ToolNode(tools, handle_tool_errors=True)).add_edge("tools", "agent")
    builder.add_conditional_edges("agent", tools_condition)
    graph = with_ledger(builder.compile(), ledger or Ledger("memory://"))
    invoke = (lambda *given: asyncio.run(graph.ainvoke(*given))) if awaits else graph.invoke
    return [invoke({"messages": [("user", text)]}, CONFIG)["messages"][-1].text for text in prompts]


@pytest.fixture
def recording(ledger, tmp_path):
    run(model(), tools(), ledger=ledger)
    return Recording.load(exported(ledger, "s", tmp_path))


@pytest.mark.parametrize("awaits", [False, True])
def test_a_run_replays_with_no_model_and_no_tool(recording, awaits):
    stand_ins = RecordedModel(recording), recorded_tools(recording, tools(None))
    prompts = [message.text for message in recording.prompts]
    assert run(*stand_ins, prompts, awaits=awaits) == ["Late.", "Lost."]
    recording.check()


@pytest.mark.parametrize(
    ("change", "call"),
    [
        ({"system": "Be curt."}, 1),
        ({"prompts": [PROMPTS[0], "Or 19?"]}, 3),
        ({"tools": tools("lost")}, 4),
    ],
)
def test_a_changed_word_is_named_at_its_call(recording, change, call):
    with pytest.raises(Diverged, match=r"\+ .*(curt|Or 19|lost)") as raised:
        run(RecordedModel(recording), **{"tools": tools()} | change)
    assert raised.value.call == call


def test_a_changed_description_of_a_tool_is_named(recording):
    (track,) = tools()
    track.__doc__ = "Lose an order."
    with pytest.raises(Diverged, match=r"tools\[0\].description"):
        run(RecordedModel(recording), [track])


def test_a_live_model_gets_the_recorded_results(recording):
    run(
        model(id="new"),
        recorded_tools(recording, tools(None)),
        ledger=(again := Ledger("memory://")),
    )
    recording.check()
    result = again.session("s").context()[-2].result
    assert (result.call_id, result.text) == ("new19", "Order 19 is late.")


def test_a_divergence_that_a_tool_node_handles_still_fails_the_check(recording):
    wrong = AIMessage("", tool_calls=[{"name": "track", "args": {"order": 99}, "id": "x"}])
    assert run(model(wrong, "Sorry."), recorded_tools(recording, tools(None)), PROMPTS[:1]) == [
        "Sorry."
    ]
    with pytest.raises(Diverged, match=r"\+ 99"):
        recording.check()


def test_nodes_that_call_the_model_side_by_side_each_get_their_own_reply(ledger):
    class Echo(Scripted):
        def _generate(self, messages, *arguments, **named):
            name = messages[0].text
            reply = AIMessage(f"From {name}.", response_metadata={"id": f"reply-{name}"})
            return Scripted(messages=iter([reply]))._generate(messages)

    def fan_out(model, ledger, names):
        builder = StateGraph(MessagesState)
        for name in names:

            def node(state, name=name):
                return {"messages": [model.invoke([SystemMessage(name), *state["messages"]])]}

            builder.add_node(name, node).add_edge(START, name)
        graph = with_ledger(builder.compile(), ledger)
        state = graph.invoke({"messages": ["Hello"]}, CONFIG | {"max_concurrency": 2})
        return [message.text for message in state["messages"][1:]]

    said = fan_out(Echo(messages=iter([])), ledger, "abcd")
    for _ in range(5):
        recording = Recording(ledger, "s")
        assert fan_out(RecordedModel(recording), Ledger("memory://"), "dcba") == said
        recording.check()


def test_a_reply_that_the_graph_never_stored_is_given_again_until_it_is_erased(ledger):
    def routed(model, ledger):
        def node(state):
            return {"messages": [model.invoke(f"Answer as {model.invoke('Which desk?').text}")]}

        builder = StateGraph(MessagesState).add_node(node).add_edge(START, "node")
        state = with_ledger(builder.compile(), ledger).invoke({"messages": ["Hello"]}, CONFIG)
        return [message.text for message in state["messages"]]

    said = routed(model("the billing desk", "Hi."), ledger)
    assert [[m.text for m in ledger.call("s", n).reply] for n in (1, 2)] == [
        ["the billing desk"],
        [],
    ]
    recording = Recording(ledger, "s")
    assert routed(RecordedModel(recording), Ledger("memory://")) == said == ["Hello", "Hi."]
    recording.check()

    ledger.erase(session_id="s", versions=[ledger.session("s").history()[0].version])
    assert b"billing" not in b"".join(ledger.export(session_id="s"))
    assert ledger.call("s", 1).outcome == "erased"


@pytest.mark.parametrize("stands_in", [False, True])
def test_a_model_call_within_a_tool_is_made_only_if_the_tool_runs(ledger, stands_in):
    def asking(model):
        def track(order: int) -> str:
            """Find an order."""
            return model.invoke(f"Guess about {order}").text

        return [track]

    call = AIMessage("", tool_calls=[{"name": "track", "args": {"order": 17}, "id": "c"}])
    run(live := model(call, "In Lyon.", "Late."), asking(live), PROMPTS[:1], ledger=ledger)
    recorded = RecordedModel(recording := Recording(ledger, "s"))
    given = recorded_tools(recording, asking(None)) if stands_in else asking(recorded)
    assert run(recorded, given, PROMPTS[:1]) == ["Late."]
    recording.check()


def test_the_guard_replays_its_session_and_sends_a_call_again(recording, ledger):
    assert replaying.Agent().replay(recording).context()[-1].text == "Lost."
    result = rerun(ledger, "s", 4, scripted("anthropic", "Again."), format="anthropic", model="m")
    assert (result.request["system"], result.request["tools"][0]["name"]) == ("Be kind.", "track")
    assert (len(result.request["messages"]), result.recorded.reply[0].text) == (7, "Lost.")


class Desk(MessagesState):
    seen: Annotated[list[int], operator.add]


def commanding(ran):
    def track(order: int, id: Annotated[str, InjectedToolCallId]) -> Command:
        """Find an order."""
        ran.append(order)
        update = {"messages": [ToolMessage("Here.", tool_call_id=id)], "seen": [order]}
        return Command(update=update, goto="close" if order == 19 else "agent")

    return [track]


def desk(model, tools, ledger):
    def agent(state):
        prompt = SystemMessage(f"Seen: {state['seen']}")
        return {"messages": [model.bind_tools(tools).invoke([prompt, *state["messages"]])]}

    builder = StateGraph(Desk).add_node(agent).add_edge(START, "agent")
    builder.add_node("tools", ToolNode(tools)).add_node("close", lambda _: {"seen": [0]})
    graph = with_ledger(builder.add_conditional_edges("agent", tools_condition).compile(), ledger)
    return [graph.invoke({"messages": [("user", text)]}, CONFIG)["seen"] for text in PROMPTS]


def test_a_stand_in_makes_the_recorded_commands_update_and_goes_where_it_went(ledger):
    seen = desk(model(), commanding([]), ledger)
    recording, ran = Recording(ledger, "s"), []
    stand_ins = RecordedModel(recording), recorded_tools(recording, commanding(ran))
    assert desk(*stand_ins, Ledger("memory://")) == seen == [[17, 18], [17, 18, 19, 0]]
    recording.check()
    assert ran == []


def test_some_tools_can_be_left_live(ledger):
    def pay() -> str:
        """Pay."""
        return "Paid."

    run(model(), [*tools(), pay], ledger=ledger)
    recording = Recording(ledger, "s")
    mixed = [*tools(), *recorded_tools(recording, [pay])]
    assert run(RecordedModel(recording), mixed) == ["Late.", "Lost."]
    recording.check()


def test_a_first_tool_is_a_difference(ledger):
    def chat(model, ledger):
        builder = StateGraph(MessagesState).add_edge(START, "agent")
        builder.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
        with_ledger(builder.compile(), ledger).invoke({"messages": ["Hello"]}, CONFIG)

    chat(model("Hi."), ledger)
    chat(RecordedModel(Recording(ledger, "s")), Ledger("memory://"))
    with pytest.raises(Diverged, match=r"tools\[0\]"):
        chat(RecordedModel(Recording(ledger, "s")).bind_tools(tools()), Ledger("memory://"))
