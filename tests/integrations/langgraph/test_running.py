"""Real graphs: the session follows the conversation, and tells the truth about calls."""

import asyncio
import operator
import os
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import InjectedState, create_react_agent
from langgraph.types import Command

from support import graphs
from support.adapters import SEEDS, die
from support.graphs import (
    CONFIG,
    Delta,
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
from support.validators import problems
from turnledger import Ledger, SessionHeld
from turnledger.integrations.langgraph import LedgerSaver
from turnledger.testing.workers import Worker


class Wrapped(TypedDict):
    messages: Annotated[list, lambda old, new: add_messages(old, new)]


class Plain(TypedDict):
    messages: Annotated[list, operator.add]


GRAPHS = {
    "agent": agent,
    "tasks": lambda saver: agent(saver, route=a_task_for_each_call),
    "subgraph": lambda saver: chain(saver, agent()),
    "nested subgraph": lambda saver: chain(saver, chain(None, agent())),
    "delta": lambda saver: agent(saver, state=Delta),
    "own reducer": lambda saver: agent(saver, state=Wrapped),
}


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("build", GRAPHS.values(), ids=GRAPHS)
def test_a_run_gives_what_it_does_on_the_stock_saver_with_each_message_once(
    ledger, build, durability
):
    stock = build(InMemorySaver())
    for text in ("Hello", "lookup and refund 17", "Hello"):
        graph = build(LedgerSaver(ledger, accept_unrecorded_calls=durability == "exit"))
        said = say(graph, text, durability=durability)
        assert texts(said) == texts(say(stock, text, durability=durability))
        assert live(ledger) == texts(said)
    ours, theirs = (
        [(texts(s.values["messages"]), s.next) for s in each.get_state_history(CONFIG)]
        for each in (graph, stock)
    )
    assert ours == theirs
    if build is not GRAPHS["delta"]:  # It makes up an id for a pair on every read.
        assert list(map(vars, graph.get_state(CONFIG).values["messages"])) == list(map(vars, said))
    session = ledger.resume("t")
    assert len(session.history()) == len(said)
    for format in ("anthropic", "openai-chat", "openai-responses"):
        assert problems(format, session.render(format)) == []


@pytest.mark.parametrize("seed", SEEDS)
def test_random_runs_edits_and_time_travel_go_as_on_the_stock_saver(ledger, seed):
    def play(saver):
        choose, graph = random.Random(seed), agent(saver, route=a_task_for_each_call)
        say(graph, "Hello")
        for step in range(10):
            history = list(graph.get_state_history(CONFIG))
            past = choose.choice([state for state in history if not state.next])
            target = choose.choice(past.values["messages"])
            if history[0].interrupts:
                graph.invoke(Command(resume=step), CONFIG)
            elif choose.random() < 0.3 and target.type == "human":
                edit = choose.choice([RemoveMessage(target.id), HumanMessage("Oh", id=target.id)])
                graph.update_state(past.config, {"messages": [edit]}, as_node="model")
            else:
                text = choose.choice(["Hello", "lookup refund", "cancel lookup"])
                say(graph, text, choose.choice([CONFIG, past.config]), "async")
            state = graph.get_state(CONFIG)
            yield texts(state.values["messages"]), "waiting" if state.interrupts else "active"

    for expected, found in zip(play(InMemorySaver()), play(LedgerSaver(ledger)), strict=True):
        assert found == expected == (live(ledger), ledger.session("t").status)


@pytest.mark.filterwarnings("ignore:create_react_agent")
@pytest.mark.parametrize("nested", [False, True])
def test_a_call_is_stored_before_its_tool_runs_even_if_the_tool_is_an_agent(ledger, saver, nested):
    class Scripted(FakeMessagesListChatModel):
        def bind_tools(self, tools, **options):
            return self

    def delegate(state: Annotated[dict, InjectedState]) -> str:
        """Ask another agent."""
        inner = chain(None, model, lambda _: seen.append(calls(ledger)))
        return inner.invoke({"messages": [*state["messages"], ("user", "Go")]})["messages"][-1].text

    call, seen = {"name": "delegate", "args": {}, "id": "c1"}, []
    scripted = Scripted(responses=[AIMessage("", tool_calls=[call]), AIMessage("Done")])
    graph = create_react_agent(scripted, [delegate], checkpointer=None if nested else saver)
    said = say(chain(saver, graph) if nested else graph, "Hello")
    assert seen == [{"delegate": "started"}]
    assert live(ledger) == texts(said) == ["Hello", "", "Reply 3", "Done"]


def test_subgraphs_that_run_side_by_side_end_in_the_order_of_the_state(ledger, saver):
    builder = StateGraph(MessagesState)
    for name in "abc":
        builder.add_node(name, agent()).add_edge(START, name)
    said = say(builder.compile(checkpointer=saver), "lookup 17")
    assert live(ledger) == texts(said)
    assert (len(ledger.session("t").history()), calls(ledger)) == (len(said), {})


def test_the_functional_api_stores_each_message_once(ledger, saver):
    @entrypoint(checkpointer=saver)
    def chat(message, *, previous=None):
        messages = [*(previous or []), message]
        return messages + task(model)({"messages": messages}).result()["messages"]

    for text in ("One", "Two"):
        said = chat.invoke(HumanMessage(text), CONFIG)
    assert sorted(texts(ledger.session("t").history())) == sorted(texts(said))


def killed_in(tool, url):
    def work(report):
        graphs.acting, saver = die, LedgerSaver(Ledger(url))
        graph = agent(saver) if tool == "refund" else chain(saver, consulting(agent()))
        say(graph, "lookup 17")
        say(graph, f"{tool} 17")
        graph.invoke(Command(resume={graph.get_state(CONFIG).interrupts[0].id: "yes"}), CONFIG)
        report("It was not killed.")

    with Worker(work) as worker:
        assert list(worker.reports()) == []


@pytest.mark.parametrize("store", ["sqlite_url", "postgres_url"])
def test_a_run_killed_in_a_tool_is_held_and_goes_on_after_a_restart(request, store, cli):
    url = request.getfixturevalue(store)
    killed_in("refund", url)
    with Ledger(url) as ledger:
        with pytest.raises(SessionHeld, match="refund"):
            ledger.resume("t")
        assert [(s["id"], s["status"]) for s in cli("list", "--json", store=url).json] == [
            ("t", "held")
        ]
        graph = agent(LedgerSaver(ledger))
        with pytest.raises(SessionHeld):
            graph.invoke(None, CONFIG)
        cli("resolve", "t", "refund", "--result", "It was paid.", store=url)
        assert texts(graph.invoke(None, CONFIG)["messages"])[-2:] == ["It was paid.", "Reply 7"]
        assert texts(say(graph, "Thanks")) == texts(ledger.resume("t").history())
        assert "Reply 7" in cli("show", "t", store=url).out
        assert ledger.search("thanks")[0].session_id == "t"
        assert ledger.verify().ok


def test_a_subgraph_that_is_resumed_by_id_and_killed_in_its_tool_is_held(url):
    killed_in("cancel", url)
    with Ledger(url) as ledger, pytest.raises(SessionHeld, match=r"cancel.*may have run"):
        ledger.resume("t")


def test_a_result_given_to_the_graph_ends_a_hold_without_running_the_tool(ledger, saver):
    graph = agent(saver, interrupt_before=["tools"])
    say(graph, "refund 17")
    ledger.session("t").decide("refund", approved=True)
    ledger.session("t").resolve("refund")
    result = ToolMessage("refunded by hand", tool_call_id="refund")
    graph.update_state(CONFIG, {"messages": [result]}, as_node="tools")
    messages = graph.invoke(None, CONFIG)["messages"]
    assert live(ledger) == texts(messages) == ["refund 17", "", "refunded by hand", "Reply 3"]


def test_time_travel_moves_the_session_between_branches_and_copies_nothing(ledger, saver):
    graph = agent(saver)
    say(graph, "One")
    fork = graph.get_state(CONFIG).config
    say(graph, "lookup two")
    first = say(graph, "Three")
    end = graph.get_state(CONFIG).config
    assert (
        texts(say(graph, "Other", fork)) == live(ledger) == ["One", "Reply 1", "Other", "Reply 3"]
    )
    assert say(agent(LedgerSaver(ledger)), "Four", end)[:-2] == first
    assert live(ledger) == [*texts(first), "Four", "Reply 9"]
    entries = [entry for entry in ledger.transcript("t") if entry.message]
    assert len(entries) == 12
    assert [entry.message.text for entry in entries if entry.replaced_by] == ["Other", "Reply 3"]


def test_edits_and_removals_change_the_live_context_and_keep_the_history(ledger, saver):
    graph = agent(saver)
    say(graph, "One")
    one, reply, *_ = said = say(graph, "Two")
    before = graph.get_state(CONFIG).config
    graph.update_state(CONFIG, {"messages": [HumanMessage("Uno", id=one.id)]})
    graph.update_state(CONFIG, {"messages": [RemoveMessage(reply.id)]})
    assert live(ledger) == ["Uno", "Two", "Reply 3"]
    assert texts(ledger.session("t").history()) == [*texts(said), "Uno"]
    assert graph.get_state(before).values["messages"] == said


def test_messages_without_ids_may_repeat(ledger, saver):
    graph = chain(saver, lambda state: {"messages": [AIMessage("Sure?", id=None)]}, state=Plain)
    for _ in range(3):
        said = graph.invoke({"messages": [HumanMessage("yes", id=None)]}, CONFIG)["messages"]
    assert live(ledger) == texts(said) == ["yes", "Sure?"] * 3
    assert {message.id for message in graph.get_state(CONFIG).values["messages"]} == {None}


def test_a_conversation_of_plain_dicts_is_a_conversation_too(ledger, saver):
    yes, sure = {"role": "user", "content": "yes"}, {"role": "assistant", "content": "Sure?"}
    graph = chain(saver, lambda state: {"messages": [sure]}, state=Plain)
    for _ in range(3):
        graph.invoke({"messages": [yes]}, CONFIG)
    assert graph.get_state(CONFIG).values["messages"] == [yes, sure] * 3
    assert live(ledger) == texts(ledger.session("t").history()) == ["yes", "Sure?"] * 3


def test_plain_dicts_come_back_as_given_and_late_checkpoints_are_no_larger(ledger, saver):
    reply = {"content": [{"type": "text", "text": "Noted."}], "role": "ai", "mood": "calm"}
    graph, said = chain(saver, lambda _: {"messages": [dict(reply)]}, state=Plain), []
    for number in range(12):
        said += [{"role": "user", "content": f"Question {number}"}, reply]
        graph.invoke({"messages": said[-2:-1]}, CONFIG, durability="sync")
    assert repr(LedgerSaver(ledger).get(CONFIG)["channel_values"]["messages"]) == repr(said)
    stored = ledger.events(session_id="t", type="turnledger.langgraph.checkpointed")
    assert len(repr(stored[-1].data.values)) < len(repr(stored[2].data.values)) + 10


def test_a_subgraph_with_its_own_history_stays_out_of_the_live_context(ledger, saver):
    helper, seen = chain(None, model), []

    def consult(state):
        helper.invoke({"messages": [("user", "An aside")]})
        seen.append(live(ledger))
        return model(state)

    for _ in range(8):
        said = say(chain(saver, consult), "Hello")
    assert "An aside" not in [text for context in seen for text in context]
    assert ledger.search("aside")
    assert LedgerSaver(ledger).get(CONFIG)["channel_values"]["messages"] == said
    assert ledger.events(session_id="t", type="turnledger.langgraph.listed")


def test_writes_that_overtake_their_checkpoint_count_once_it_arrives(ledger, saver):
    checkpoint = empty_checkpoint()
    config = {"configurable": {"thread_id": "t", "checkpoint_id": checkpoint["id"]}}
    asked = [HumanMessage("cancel and lookup", id="h")]
    checkpoint["channel_values"] = {"messages": asked + model({"messages": asked})["messages"]}
    saver.put_writes(config, [("messages", ToolMessage("found", tool_call_id="lookup"))], "a")
    saver.put_writes(config, [("__interrupt__", "May I?")], "b")
    assert saver.get(CONFIG) is None
    saver.put(CONFIG, checkpoint, {}, {})
    assert (live(ledger), calls(ledger)) == ([asked[0].text, "", "found"], {"cancel": "waiting"})


def test_an_async_graph_uses_the_same_threads(ledger, saver):
    async def run():
        graph = agent(saver, route=a_task_for_each_call)
        await graph.ainvoke({"messages": [("user", "cancel and refund 17")]}, CONFIG)
        return await graph.ainvoke(Command(resume="yes"), CONFIG)

    assert texts(asyncio.run(run())["messages"]) == live(ledger)
    assert len(say(agent(saver), "Thanks")) == 7


def test_no_write_is_lost_when_savers_and_threads_race(on_disk):
    savers = [LedgerSaver(on_disk), LedgerSaver(on_disk)]
    config = savers[0].put(CONFIG, empty_checkpoint(), {}, {})
    writes = [(f"{n:02}", "messages", AIMessage(f"Part {n}", id=str(n))) for n in range(24)]

    def write(n):
        savers[n % 2].put_writes(config, [writes[n][1:]], writes[n][0])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, list(range(24)) * 2))
    assert savers[1].get_tuple(CONFIG).pending_writes == writes
    assert len(on_disk.session("t").history()) == len(live(on_disk)) == 24


def test_late_turns_write_and_read_no_more_than_early_ones(on_disk, monkeypatch):
    store, rows = on_disk._scope.log.store, []
    read = store.read
    monkeypatch.setattr(store, "read", lambda *a, **k: rows.extend(got := read(*a, **k)) or got)
    graph, totals = chain(LedgerSaver(on_disk), model), []
    for _ in range(3):
        rows.clear()
        for _ in range(10):
            say(graph, os.urandom(500).hex())
        totals.append((len(rows), sum(map(len, on_disk.export(session_id="t")))))
    (_, first), (reads, second), (late_reads, third) = totals
    assert third - second < first * 1.1 < 10 * 8000
    assert late_reads <= reads * 1.2
