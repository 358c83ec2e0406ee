"""A framework may store a reply many times and in many places. It was paid for once."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest
from agents import Agent as OpenAIAgent
from agents import RunConfig, Runner, Usage, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, RemoveMessage
from pydantic_ai import Agent, Conversation, RequestUsage
from pydantic_ai import messages as m
from pydantic_ai.models.function import FunctionModel

import turnledger
from support.graphs import chain
from turnledger.extend import Batch
from turnledger.integrations._run import Run, Terms
from turnledger.integrations._shared import Link
from turnledger.integrations.langgraph import LedgerSaver, with_ledger
from turnledger.integrations.openai_agents import LedgerRunner, LedgerSession
from turnledger.integrations.pydantic_ai import LedgerCapability, LedgerConversationStore


def spent(ledger):
    (row,) = ledger.usage(by=())
    assert sum(info.tokens for info in ledger.sessions()) == row.total
    return row.calls, row.total


@pytest.mark.parametrize("how", ["run", "capability", "bare"])
def test_pydantic_ai_saves_edits_trims_and_moves_a_history(ledger, how):
    store = LedgerConversationStore(ledger)
    usage = RequestUsage(input_tokens=10)
    model = FunctionModel(lambda *_: m.ModelResponse([m.TextPart("ok")], usage=usage))
    agent = Agent(model, capabilities=[LedgerCapability(store)] if how == "capability" else [])

    async def say(id):
        if how == "run":
            return await store.run(agent, "Hi", conversation_id=id, scope=None)
        known = await store.load(id) if ledger.exists(id) else Conversation(conversation_id=id)
        return await store.save(await agent.run("Hi", conversation=known))

    async def change(edit):
        conversation = await store.load("a")
        conversation.messages = edit(conversation.messages)
        await store.save(conversation)

    async def scenario():
        for _ in range(3):
            await say("a")
        assert spent(ledger) == (3, 30)
        await change(lambda said: said)
        await change(lambda said: said[2:])
        await change(lambda said: [said[0], replace(said[1], parts=[m.TextPart("no")]), *said[2:]])
        moved = (await store.load("a")).messages
        await store.save(Conversation(conversation_id="b", messages=moved))
        assert spent(ledger) == (3, 30)
        await say("a")
        await say("b")
        assert spent(ledger) == (5, 50)
        if how == "capability":
            await agent.run("Hi", conversation=Conversation(conversation_id="c", messages=moved))
            assert spent(ledger) == (6, 60)

    asyncio.run(scenario())


@pytest.mark.parametrize("how", ["with_ledger", "bare"])
def test_langgraph_edits_removes_replays_and_moves_a_history(ledger, how):
    usage = {"input_tokens": 10, "output_tokens": 0, "total_tokens": 10}
    model = GenericFakeChatModel(messages=(AIMessage("ok", usage_metadata=usage) for _ in range(9)))
    saver = LedgerSaver(ledger)
    graph = chain(saver, lambda state: {"messages": [model.invoke(state["messages"])]})
    graph = graph if how == "bare" else with_ledger(graph, ledger)
    a, b = ({"configurable": {"thread_id": id}} for id in "ab")
    for _ in range(2):
        said = graph.invoke({"messages": [("user", "Hi")]}, a)["messages"]
    assert spent(ledger) == (2, 20)
    graph.update_state(a, {"messages": [said[1].model_copy(update={"content": "no"})]})
    graph.update_state(a, {"messages": [RemoveMessage(said[3].id)]})
    graph.update_state(a, {"messages": [said[3]]})
    saver.copy_thread("a", "copy")
    graph.update_state({"configurable": {"thread_id": "c"}}, {"messages": said}, as_node="n0")
    assert spent(ledger) == (2, 20)
    graph.invoke({"messages": [*said, ("user", "Hi")]}, b)
    assert spent(ledger) == (3, 30)
    before_the_model = next(state for state in graph.get_state_history(a) if state.next == ("n0",))
    graph.invoke(None, before_the_model.config)
    assert spent(ledger) == (4, 40)


def test_openai_agents_pops_and_adds_back_a_history(ledger):
    @function_tool
    def refund() -> str:
        return "Paid."

    made = [function_call("refund", {}, call_id=id) for id in ("c1", "c2")]
    steps = [made, [assistant_message("Done.")]]
    model = ScriptedModel([ModelStep(items, usage=Usage(1, input_tokens=10)) for items in steps])
    session = LedgerSession("s", ledger)

    async def scenario():
        await LedgerRunner.run(OpenAIAgent("a", model=model, tools=[refund]), "Go", session=session)
        items = await session.get_items()
        await session.add_items([await session.pop_item()])
        await session.clear_session()
        await LedgerSession("s", ledger).add_items(items)

    asyncio.run(scenario())
    assert spent(ledger) == (2, 20)
    assert [call.state for call in ledger.tool_calls()] == ["succeeded"] * 2


def test_openai_agents_adds_back_a_call_beside_new_ones(ledger, monkeypatch):
    def calls(*ids):
        return [{"type": "function_call", "call_id": i, "name": "f", "arguments": ""} for i in ids]

    context, reads = Batch.context, []
    monkeypatch.setattr(Batch, "context", lambda batch: reads.append(1) or context(batch))

    def reads_to_add(session, items):
        asyncio.run(session.add_items(calls("old")))
        asyncio.run(session.pop_item())
        reads.clear()
        asyncio.run(session.add_items(items))
        return len(reads)

    new = [f"c{number}" for number in range(20)]
    few = reads_to_add(LedgerSession("few", ledger), calls("old", "new"))
    assert reads_to_add(LedgerSession("many", ledger), calls("old", *new)) == few
    assert Counter(call.session_id for call in ledger.tool_calls()) == {"few": 2, "many": 21}


@pytest.mark.parametrize("hooks", [False, True])
def test_openai_agents_own_runner_is_counted_once(ledger, hooks):
    @function_tool
    def refund() -> str:
        return "Paid."

    steps = [function_call("refund", {}, call_id="c1"), *map(assistant_message, "AB")]
    model = ScriptedModel([ModelStep([item], usage=Usage(1, input_tokens=10)) for item in steps])
    session = LedgerSession("s", ledger, accept_unrecorded_calls=True)
    agent, config = OpenAIAgent("a", model=model, tools=[refund]), RunConfig(tracing_disabled=True)
    for _ in range(2):
        options = {
            "session": session,
            "run_config": config,
            "hooks": session.hooks if hooks else None,
        }
        asyncio.run(Runner.run(agent, "Go", **options))
    assert spent(ledger) == (3, 30)


def test_a_run_that_is_overtaken_still_pays(ledger):
    run = Run(Link(ledger, "s"), Terms(), user=None, opening=True).unclaimed()
    number = run.begin_model_call("openai-chat", {"model": "m", "messages": []})
    ledger.session("s").append(turnledger.Message.user("Hello?"))
    with pytest.raises(turnledger.SessionBusy):
        run.end_model_call(number, usage=turnledger.Usage(10))
    assert spent(ledger) == (1, 10)
