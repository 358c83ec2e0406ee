"""The promises, in what only a graph can do: parallel calls, its own tool nodes, time travel."""

import asyncio
import operator
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from langchain_core.callbacks import CallbackManager
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Overwrite, interrupt

from support import graphs
from support.graphs import (
    CONFIG,
    Delta,
    a_task_for_each_call,
    agent,
    calls,
    chain,
    consulting,
    holds,
    live,
    model,
    say,
    texts,
)
from turnledger import (
    CallConflict,
    CallUnrecorded,
    InvalidArgument,
    Ledger,
    SessionBusy,
    SessionErased,
    SessionHeld,
    SessionNotFound,
    TurnLost,
)
from turnledger.integrations.langgraph import LedgerSaver, callbacks, with_ledger
from turnledger.integrations.langgraph.run import GraphRun


class Plain(TypedDict):
    messages: Annotated[list, operator.add]


class Counting(MessagesState):
    count: object


@pytest.fixture(params=["with_ledger", "bare"])
def adopt(request, ledger):
    """Each graph gets a saver of its own, as in another process."""
    if request.param == "bare":
        return lambda graph, **given: graph.copy({"checkpointer": LedgerSaver(ledger, **given)})
    return lambda graph, **given: with_ledger(graph, ledger, **given)


@pytest.fixture
def acts(ledger, monkeypatch):
    """The open calls at each moment that a tool acts."""
    acts = []
    monkeypatch.setattr(graphs, "acting", lambda: acts.append(calls(ledger)))
    return acts


def with_tools(tools, state=MessagesState, **options):
    builder = StateGraph(state).add_node("model", model).add_node("tools", tools)
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition)
    return builder.add_edge("tools", "model").compile(**options)


def own_tool_node(state):
    made = [message for message in state["messages"] if message.type == "ai"][-1].tool_calls
    return {"messages": [ToolMessage(graphs.refund("17"), tool_call_id=c["id"]) for c in made]}


def elsewhere(work):
    """In a node's own thread, LangGraph would take it for a part of that run."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).exception()


PAUSE = {"interrupt_before": ["tools"]}
PAUSING = {
    "one task": lambda: agent(**PAUSE),
    "tasks": lambda: agent(route=a_task_for_each_call, **PAUSE),
    "no ids": lambda: agent(state=Plain, **PAUSE),
    "delta": lambda: agent(state=Delta, **PAUSE),
    "subgraph": lambda: chain(None, agent(**PAUSE)),
    "own history": lambda: chain(None, consulting(agent(**PAUSE))),
}


@pytest.mark.parametrize("denied", [["refund"], ["lookup", "refund"]], ids=["one", "both"])
@pytest.mark.parametrize("shape", PAUSING)
def test_of_parallel_calls_only_those_not_denied_run(ledger, adopt, acts, shape, denied):
    ask = {"messages": [HumanMessage("lookup refund")]}
    adopt(PAUSING[shape]()).invoke(ask, CONFIG)
    for call in denied:
        ledger.session("t").decide(call, approved=False)
    said = adopt(PAUSING[shape]()).invoke(None, CONFIG)["messages"]
    assert (acts, said[-1].text, live(ledger)) == ([], "Reply 4", texts(said))
    results = [m.result for m in ledger.session("t").history() if m.result]
    assert sorted(r.call_id for r in results if r.outcome == "denied") == denied
    assert (len(results), ledger.session("t").unknown_calls) == (2, [])


def test_a_stream_shows_no_error_for_a_call_that_was_resolved(ledger, adopt, acts):
    say(graph := adopt(agent(**PAUSE)), "lookup refund")
    ledger.session("t").decide("refund", approved=True)
    ledger.session("t").resolve("refund", result="Paid by hand")

    async def stream():
        return [m.text async for m, _ in graph.astream(None, CONFIG, stream_mode="messages")]

    assert (asyncio.run(stream()), acts) == (["found", "Reply 4"], [])


def test_a_call_that_is_denied_while_the_run_goes_on_is_not_run(ledger, adopt, acts):
    def deny(state):
        ledger.session("t").decide("refund", approved=False, reason="Fraud")

    said = say(adopt(chain(None, model, deny, ToolNode([graphs.refund]))), "refund")
    assert ("Fraud" in said[-1].text, acts, live(ledger)) == (True, [], texts(said))


@pytest.mark.parametrize("run", ["sync", "async"])
@pytest.mark.parametrize(
    "tools", [own_tool_node, ToolNode([graphs.refund], handle_tool_errors=False)]
)
def test_any_tool_node_is_passed_over_once_its_calls_have_results(ledger, adopt, acts, tools, run):
    say(graph := adopt(with_tools(tools, **PAUSE)), "refund")
    ledger.session("t").decide("refund", approved=False)
    said = graph.invoke(None, CONFIG) if run == "sync" else asyncio.run(graph.ainvoke(None, CONFIG))
    assert (said["messages"][-1].text, acts) == ("Reply 3", [])


def test_a_node_of_the_hosts_own_does_not_run_a_call_denied_before_it(ledger, adopt, acts):
    def review(state):
        interrupt("May I?")

    say(graph := adopt(chain(None, model, review, own_tool_node, model)), "refund")
    ledger.session("t").decide("refund", approved=False)
    for _ in range(2):
        with pytest.raises(CallConflict, match="as_node"):
            graph.invoke(Command(resume="yes"), CONFIG)
    denial = graph.get_state(CONFIG).values["messages"][-1]
    graph.update_state(CONFIG, {"messages": [denial]}, as_node="n2")
    assert (graph.invoke(None, CONFIG)["messages"][-1].text, acts) == ("Reply 3", [])


def test_a_node_of_the_hosts_own_does_not_run_a_call_denied_as_it_is_saved(
    ledger, adopt, acts, monkeypatch
):
    def deny(run, *arguments, note_saved=GraphRun.note_saved):
        for call in ledger.session("t").open_calls:
            ledger.session("t").decide(call.id, approved=False)
        note_saved(run, *arguments)

    monkeypatch.setattr(GraphRun, "note_saved", deny)
    graph = adopt(with_tools(own_tool_node))
    with pytest.raises(CallConflict, match="Resume it"):
        say(graph, "refund")
    assert (graph.invoke(None, CONFIG)["messages"][-1].text, acts) == ("Reply 3", [])


@pytest.mark.parametrize("run", ["invoke", "ainvoke", "invoke in a coroutine"])
def test_a_node_waits_for_the_save_of_the_calls_that_it_may_run(ledger, acts, run):
    has_acted = threading.Event()

    class Slow(LedgerSaver):
        def put(self, config, checkpoint, metadata, new_versions):
            has_acted.wait(0.05)
            return super().put(config, checkpoint, metadata, new_versions)

    def tools(state):
        result = own_tool_node(state)
        has_acted.set()
        return result

    graph, given = chain(Slow(ledger), with_tools(tools)), ({"messages": "refund"}, CONFIG)

    async def main():
        return await graph.ainvoke(*given) if run == "ainvoke" else graph.invoke(*given)

    graph.invoke(*given) if run == "invoke" else asyncio.run(main())
    assert acts == [{"refund": "requested"}]


def test_more_tasks_than_an_event_loop_has_threads_do_not_starve_their_save(ledger, adopt, acts):
    made = [{"name": "refund", "args": {"order": "1"}, "id": f"c{n}"} for n in range(4)]
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([graphs.refund]))
    builder.add_node("model", lambda _: {"messages": [AIMessage("", tool_calls=made)]})
    builder.add_edge(START, "model").add_conditional_edges("model", a_task_for_each_call)

    async def run():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        await adopt(builder.compile()).ainvoke({"messages": "Go"}, CONFIG)

    asyncio.run(run())
    assert (len(acts), calls(ledger)) == (4, {})


@pytest.mark.parametrize("shape", [agent, lambda: chain(None, consulting(agent()))])
def test_a_call_that_ran_beside_an_interrupted_one_is_not_run_again(ledger, adopt, acts, shape):
    say(adopt(shape()), "refund cancel")
    assert (len(acts), calls(ledger)) == (1, {"cancel": "waiting"})
    said = adopt(shape()).invoke(Command(resume="yes"), CONFIG)["messages"]
    assert (len(acts), said[-1].text, live(ledger)) == (2, "Reply 4", texts(said))
    assert texts(ledger.session("t").history()).count("refunded") == 1


def test_an_approval_is_spent_by_a_run_that_fails_in_a_node_of_its_own(ledger, adopt, monkeypatch):
    say(graph := adopt(with_tools(own_tool_node, **PAUSE)), "refund")
    ledger.session("t").decide("refund", approved=True)
    monkeypatch.setattr(graphs, "acting", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        graph.invoke(None, CONFIG)
    with pytest.raises(SessionHeld):
        graph.invoke(None, CONFIG)


def test_a_result_that_follows_unknown_is_told_to_the_graph(ledger, adopt, monkeypatch):
    monkeypatch.setattr(graphs, "acting", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        say(adopt(agent()), "refund")
    adopt(agent(), unanswered="unknown").invoke(None, CONFIG)
    ledger.session("t").resolve("refund", result="It was paid.")
    say(adopt(agent()), "Well?")
    told = [m.type for m in say(adopt(agent()), "Thanks") if "It was paid." in m.text]
    assert (told, ledger.session("t").unknown_calls) == (["human"], [])


def test_a_host_may_run_the_tools_itself_and_bring_their_results(ledger, adopt):
    say(graph := adopt(chain(None, model)), "refund")
    assert calls(ledger) == {"refund": "waiting"}
    graph.invoke({"messages": [ToolMessage("Paid", tool_call_id="refund")]}, CONFIG)
    assert live(ledger) == ["refund", "", "Paid", "Reply 3"]


def test_a_stream_that_is_left_before_its_tool_frees_the_session(ledger, adopt, acts):
    stream = (graph := adopt(agent())).stream({"messages": "refund"}, CONFIG, stream_mode="values")
    next(state for state in stream if len(state["messages"]) == 2)
    stream.close()
    assert (ledger.info("t").status, acts) == ("waiting", [])
    graph.invoke(None, CONFIG)
    assert len(acts) == 1


@pytest.mark.parametrize(
    ("graph", "durability"),
    [(agent(), "exit"), (with_tools(own_tool_node), "exit"), (chain(None, agent(False)), None)],
)
def test_a_call_that_is_never_saved_runs_only_if_the_host_accepts_it(
    ledger, adopt, acts, graph, durability
):
    with pytest.raises(CallUnrecorded, match="accept_unrecorded_calls"):
        say(adopt(graph), "refund", durability=durability)
    assert acts == []
    ledger.erase(session_id="t")
    say(adopt(graph, accept_unrecorded_calls=True), "refund", durability=durability)
    assert len(acts) == 1


def test_a_callback_manager_cannot_hide_a_runs_tools(adopt, acts):
    say(adopt(agent()), "refund", CONFIG | {"callbacks": CallbackManager([])})
    assert acts == [{"refund": "started"}]


def test_a_node_of_the_hosts_own_is_not_given_a_response_that_is_partly_denied(ledger, adopt, acts):
    say(graph := adopt(with_tools(own_tool_node, **PAUSE)), "lookup refund")
    ledger.session("t").decide("refund", approved=False)
    with pytest.raises(CallConflict, match="no ToolNode"):
        graph.invoke(None, CONFIG)
    assert calls(ledger) == {"lookup": "waiting"}
    ledger.session("t").decide("lookup", approved=False)
    assert (graph.invoke(None, CONFIG)["messages"][-1].text, acts) == ("Reply 4", [])


@pytest.mark.parametrize("update", [{"messages": [("user", "B")]}, {"count": 2}])
def test_a_bare_run_that_is_overtaken_is_refused_and_undoes_nothing(ledger, update):
    other = chain(LedgerSaver(ledger), lambda _: None, state=Counting)

    def slow(state):
        assert elsewhere(lambda: other.invoke(update, CONFIG)) is None
        return {"count": 1}

    with pytest.raises(SessionBusy):
        say(chain(LedgerSaver(ledger), slow, state=Counting), "A")
    state = other.get_state(CONFIG).values
    assert (state.get("count"), texts(state["messages"])) in [(None, ["A", "B"]), (2, ["A"])]


def test_a_run_that_was_taken_over_in_its_tool_is_lost_but_reports_the_result(clock, monkeypatch):
    def outlive_the_lease():
        clock.advance(61)
        other = with_ledger(agent(), ledger, unanswered="unknown")
        assert elsewhere(lambda: say(other, "Well?")) is None

    monkeypatch.setattr(graphs, "acting", outlive_the_lease)
    with Ledger("memory://", clock=clock) as ledger:
        with pytest.raises(TurnLost):
            say(graph := with_ledger(agent(), ledger), "refund")
        assert ledger.session("t").unknown_calls == []
        assert any("refunded" in text for text in texts(say(graph, "And now?")))


def test_a_bare_saver_does_not_pass_for_one_that_heeds_a_key(saver):
    with pytest.raises(InvalidArgument, match="with_ledger"):
        say(agent(saver), "Hi", {"configurable": {"thread_id": "t", "turn_key": "k"}})


def test_a_replay_runs_its_tool_again_but_a_repeated_resume_does_not(ledger, adopt, acts):
    say(graph := adopt(agent()), "refund")
    before_tools = next(s for s in graph.get_state_history(CONFIG) if s.next == ("tools",))
    assert texts(graph.invoke(None, before_tools.config)["messages"]) == live(ledger)
    assert acts == [{"refund": "started"}] * 2
    say(graph, "cancel")
    asking = graph.get_state(CONFIG).config
    for _ in range(2):
        said = graph.invoke(Command(resume="yes"), asking)["messages"]
    assert (len(acts), said[-2].text) == (3, "the answer was yes")


def test_a_replay_goes_through_a_subgraph(ledger, adopt):
    said = say(graph := adopt(chain(None, agent())), "lookup")
    before = next(state for state in graph.get_state_history(CONFIG) if state.next == ("n0",))
    assert texts(graph.invoke(None, before.config)["messages"]) == texts(said) == live(ledger)


def test_an_update_does_not_bring_back_a_thread_that_was_erased_as_it_was_read(ledger, saver):
    class Erasing(TypedDict):
        messages: Annotated[list, add_messages]
        last: Annotated[str, lambda _, new: ledger.erase(session_id="t") and new]

    say(graph := chain(saver, model, state=Erasing), "My card is 4111")
    with pytest.raises(SessionErased):
        graph.update_state(CONFIG, {"last": "word"})
    assert not holds(ledger, "4111")


def test_the_config_names_the_user_and_keeps_others_out(ledger, adopt):
    alice, bob = ({"configurable": {"thread_id": "t", "user_id": id}} for id in (1, 2))
    say(graph := adopt(agent()), "Hello", alice)
    for attempt in (lambda: say(graph, "Hi", bob), lambda: graph.get_state(bob)):
        with pytest.raises(SessionNotFound):
            attempt()
    assert ledger.info("t").user == "1"
    assert len(say(adopt(agent(), user_key=None), "Hi", bob)) == 4


@pytest.mark.parametrize(
    "removal",
    [
        lambda said, new: [*(RemoveMessage(message.id) for message in said), *new],
        lambda _, new: [RemoveMessage(REMOVE_ALL_MESSAGES), *new],
        lambda _, new: Overwrite(new),
    ],
)
def test_removing_every_message_clears_them_and_not_what_replaces_them(ledger, saver, removal):
    said = say(graph := agent(saver), "doormat")
    graph.update_state(CONFIG, {"messages": [RemoveMessage(said.pop().id)]})
    assert ledger.search("doormat")
    graph.update_state(CONFIG, {"messages": removal(said, [HumanMessage("afresh")])})
    assert (live(ledger), len(ledger.search("afresh"))) == (["afresh"], 1)
    assert not ledger.search("doormat")


def test_an_empty_list_clears_a_conversation_that_has_no_reducer(ledger, saver):
    graph = chain(saver, lambda _: None, state=TypedDict("Whole", {"messages": list}))
    graph.invoke({"messages": [HumanMessage("doormat")]}, CONFIG)
    graph.update_state(CONFIG, {"messages": []})
    assert (live(ledger), list(ledger.search("doormat"))) == ([], [])


class Flipping(JsonPlusSerializer):
    """A host's own cipher, which is no `EncryptedSerializer`."""

    def dumps_typed(self, obj):
        kind, data = super().dumps_typed(obj)
        return kind, bytes(byte ^ 255 for byte in data)

    def loads_typed(self, data):
        return super().loads_typed((data[0], bytes(byte ^ 255 for byte in data[1])))


@pytest.mark.parametrize(
    "serde", [EncryptedSerializer.from_pycryptodome_aes(key=bytes(16)), Flipping()]
)
def test_an_encrypted_thread_works_as_a_plain_one_with_no_text_stored(ledger, acts, serde):
    def graph():
        return with_ledger(agent(route=a_task_for_each_call, state=Counting), ledger, serde=serde)

    config = CONFIG | {"metadata": {"topic": "doormat"}}
    ask = {"role": "user", "content": "refund cancel doormat", "name": "doormat"}
    graph().invoke({"messages": [ask], "count": {"doormat": 1}}, config)
    assert calls(ledger) == {"cancel": "waiting"}
    state = graph().invoke(Command(resume="doormat"), config)
    assert graph().get_state(CONFIG).values == state and len(acts) == 2
    assert list(graph().get_state_history(CONFIG, filter={"topic": "doormat"}))
    assert texts(ledger.session("t").history()) == ["[encrypted]"] * 5
    assert not any(holds(ledger, text) for text in ("doormat", "refunded"))
    assert "tamrood" not in repr([event.data for event in ledger.events()])


def test_a_subgraphs_model_call_is_recorded_and_erased_with_its_message(ledger):
    usage = {"input_tokens": 5, "output_tokens": 2, "total_tokens": 7}

    def ask(state):
        reply = AIMessage("Noted", usage_metadata=usage)
        return {
            "messages": [GenericFakeChatModel(messages=iter([reply])).invoke(state["messages"])]
        }

    say(with_ledger(chain(None, consulting(chain(None, ask), "doormat")), ledger), "Hello")
    assert ([call.outcome for call in ledger.calls("t")], ledger.info("t").tokens) == (
        ["replied"],
        7,
    )
    ledger.erase(session_id="t", versions=[ledger.session("t").history()[1].version])
    assert not holds(ledger, "doormat")


def test_a_run_leaves_nothing_behind_in_the_process(ledger, adopt, monkeypatch):
    before = len(callbacks._parts), len(callbacks._work)
    say(graph := adopt(chain(None, agent())), "lookup cancel")
    monkeypatch.setattr(graphs, "acting", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(graph.ainvoke(Command(resume="yes"), CONFIG))
    assert (len(callbacks._parts), len(callbacks._work)) == before
    assert not graph.checkpointer._runs
