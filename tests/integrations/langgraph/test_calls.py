"""Whatever the shape of the graph, a call waits only while it cannot run, and is otherwise held."""

import asyncio
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from support import graphs
from support.graphs import (
    CONFIG,
    a_task_for_each_call,
    agent,
    calls,
    chain,
    consulting,
    live,
    model,
    say,
    texts,
)
from turnledger.integrations.langgraph import LedgerSaver


def side_by_side(saver, *nodes):
    builder = StateGraph(MessagesState)
    for number, node in enumerate(nodes):
        builder.add_node(f"n{number}", node).add_edge(START, f"n{number}")
    return builder.compile(checkpointer=saver)


class Notes(TypedDict):
    notes: Annotated[list, add_messages]


def under_another_key(saver):
    builder = StateGraph(Notes).add_edge(START, "model").add_edge("model", "tools")
    builder.add_node("model", lambda s: {"notes": model({"messages": s["notes"]})["messages"]})
    builder.add_node("tools", ToolNode([graphs.cancel], messages_key="notes"))
    inner = builder.add_edge("tools", END).compile()
    return chain(saver, lambda _: inner.invoke({"notes": [("user", "cancel 17")]}) and None)


SHAPES = {
    "agent": agent,
    "tasks": lambda saver: agent(saver, route=a_task_for_each_call),
    "subgraph": lambda saver: chain(saver, agent()),
    "nested subgraph": lambda saver: chain(saver, chain(None, agent())),
    "own history": lambda saver: chain(saver, consulting(agent())),
    "nested own history": lambda saver: chain(saver, chain(None, consulting(agent()))),
    "lasting own history": lambda saver: chain(saver, consulting(agent(True))),
    "another key": under_another_key,
}


@pytest.fixture
def saver(ledger):
    """Some of these run with durability="exit"."""
    return LedgerSaver(ledger, accept_unrecorded_calls=True)


@pytest.fixture
def seen(ledger, monkeypatch):
    """The open calls at the moment that each tool acts, which is what a kill would leave."""
    seen = []
    monkeypatch.setattr(graphs, "acting", lambda: seen.append(calls(ledger)))
    return seen


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("shape", SHAPES)
def test_an_interrupted_call_waits_and_once_resumed_may_have_run(ledger, saver, shape, durability):
    graph = SHAPES[shape](saver)
    say(graph, "cancel 17", durability=durability)
    assert (ledger.info("t").status, calls(ledger)) == ("waiting", {"cancel": "waiting"})
    with pytest.raises(KeyboardInterrupt):
        graph.invoke(Command(resume="fail"), CONFIG, durability=durability)
    assert ledger.info("t").status == "held"
    assert not ledger.events(session_id="t", type="call_decided")


@pytest.mark.parametrize("shape", SHAPES)
def test_a_resume_by_id_ends_the_wait_before_the_tool_runs(ledger, saver, seen, shape):
    say(SHAPES[shape](saver), "cancel 17")
    graph = SHAPES[shape](LedgerSaver(ledger))
    [asked] = graph.get_state(CONFIG, subgraphs=True).interrupts
    assert calls(ledger) == {"cancel": "waiting"}
    said = graph.invoke(Command(resume={asked.id: "yes"}), CONFIG)["messages"]
    assert seen == [{"cancel": "started"}]
    assert (live(ledger), calls(ledger)) == (texts(said), {})


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_call_that_a_resume_leaves_out_waits_again(ledger, saver, durability):
    def twice(state):
        made = [{"name": "cancel", "args": {"order": id}, "id": id} for id in "ab"]
        return {"messages": [AIMessage("", tool_calls=made)]}

    builder = StateGraph(MessagesState).add_node("model", twice).add_edge(START, "model")
    builder.add_node("tools", ToolNode([graphs.cancel]))
    graph = builder.add_conditional_edges("model", a_task_for_each_call).compile(checkpointer=saver)
    say(graph, "Hello")
    first, _ = graph.get_state(CONFIG).interrupts
    graph.invoke(Command(resume={first.id: "yes"}), CONFIG, durability=durability)
    assert [(call.id, call.state) for call in ledger.session("t").open_calls] == [("b", "waiting")]


def test_of_calls_run_as_tasks_only_the_interrupted_one_waits(ledger, saver):
    graph = agent(saver, route=a_task_for_each_call)
    say(graph, "cancel and lookup 17")
    assert calls(ledger) == {"cancel": "waiting"}
    asked = ledger.events(session_id="t", type="approval_requested")
    assert {event.data.call[1] for event in asked} == {0}
    graph = agent(LedgerSaver(ledger), route=a_task_for_each_call)
    messages = graph.invoke(Command(resume="yes"), CONFIG)["messages"]
    assert texts(messages)[2:4] == ["the answer was yes", "found"]
    assert (live(ledger), ledger.info("t").status) == (texts(messages), "active")


def test_the_callers_resume_ends_the_wait_where_no_run_announces_itself(ledger, saver):
    say(graph := agent(saver), "cancel 17")
    caller = "00000000-0000-0000-0000-000000000000"
    saver.put_writes(graph.get_state(CONFIG).config, [("__resume__", "yes")], caller)
    assert calls(ledger) == {"cancel": "requested"}


def test_a_subgraph_with_its_own_history_is_live_only_while_it_has_a_call_open(ledger, saver, seen):
    graph = chain(saver, consulting(agent(route=a_task_for_each_call)))
    say(graph, "lookup and cancel 17")
    assert live(ledger) == ["lookup and cancel 17", "", "found"]
    assert calls(ledger) == {"cancel": "waiting"}
    graph.invoke(Command(resume="yes"), CONFIG)
    assert live(ledger) == ["lookup and cancel 17", "Reply 4"]
    assert not ledger.resume("t").unknown_calls


@pytest.mark.parametrize("second", [agent(), consulting(agent())], ids=["shared", "own"])
def test_one_subgraphs_interrupt_does_not_hide_the_call_of_another(
    ledger, saver, monkeypatch, second
):
    monkeypatch.setattr(graphs, "acting", lambda: 1 / 0)
    graph = side_by_side(saver, consulting(agent(), "cancel 17"), second)
    with pytest.raises(ZeroDivisionError):
        say(graph, "refund 17")
    assert calls(ledger)["refund"] == "started"
    ledger.session("t").resolve("refund", result="It was paid.")
    graph.invoke(None, CONFIG)
    assert calls(ledger) == {"cancel": "waiting"}


def test_a_result_given_to_a_subgraph_ends_its_hold_without_running_the_tool(
    ledger, saver, monkeypatch
):
    monkeypatch.setattr(graphs, "acting", lambda: 1 / 0)
    inner = agent()
    graph = chain(saver, lambda _: inner.invoke({"messages": [("user", "refund 17")]}) and None)
    with pytest.raises(ZeroDivisionError):
        say(graph, "Hello")
    [task] = graph.get_state(CONFIG, subgraphs=True).tasks
    result = ToolMessage("Outcome unknown.", tool_call_id="refund")
    graph.update_state(task.state.config, {"messages": [result]}, as_node="tools")
    assert calls(ledger) == {}
    assert texts(graph.invoke(None, CONFIG)["messages"]) == live(ledger) == ["Hello"]


PAUSING = {
    "before": lambda saver: agent(saver, interrupt_before=["tools"]),
    "after": lambda saver: agent(saver, interrupt_after=["model"]),
    "subgraph": lambda saver: chain(saver, agent(interrupt_before=["tools"])),
    "own history": lambda saver: chain(saver, consulting(agent(interrupt_before=["tools"]))),
}


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("shape", PAUSING)
def test_a_paused_call_waits_until_any_run_goes_on(ledger, saver, seen, shape, durability):
    graph = PAUSING[shape](saver)
    say(graph, "refund 17", durability=durability)
    assert (ledger.info("t").status, calls(ledger)) == ("waiting", {"refund": "waiting"})
    PAUSING[shape](LedgerSaver(ledger)).invoke(None, CONFIG)
    assert (seen, calls(ledger)) == ([{"refund": "started"}], {})


def test_a_call_that_is_edited_during_a_pause_still_waits(ledger, saver, seen):
    graph = PAUSING["before"](saver)
    reply = asyncio.run(graph.ainvoke({"messages": ["refund 17"]}, CONFIG))["messages"][-1]
    reply.tool_calls[0]["args"] = {"order": "18"}
    graph.update_state(CONFIG, {"messages": [reply]})
    [call] = ledger.session("t").open_calls
    assert (call.arguments, call.state) == ('{"order":"18"}', "waiting")
    asyncio.run(graph.ainvoke(None, CONFIG))
    assert seen == [{"refund": "started"}]


def test_the_callback_that_a_graph_once_needed_changes_nothing(ledger, saver, seen):
    graph = PAUSING["before"](saver).with_config(callbacks=[saver.callback])
    say(graph, "refund 17")
    assert calls(ledger) == {"refund": "waiting"}
    graph.invoke(None, CONFIG)
    assert seen == [{"refund": "started"}]


def test_a_rejection_written_into_the_state_ends_the_wait_and_answers_the_call(ledger, saver):
    say(graph := agent(saver), "cancel 17")
    rejection = ToolMessage("Not allowed", tool_call_id="cancel")
    graph.update_state(CONFIG, {"messages": [rejection]}, as_node="tools")
    assert len(ledger.events(type="wait_ended")) == 1 and not calls(ledger)
    assert texts(graph.invoke(None, CONFIG)["messages"]) == live(ledger)
    assert not any(message.misfit for message in ledger.session("t").history())
