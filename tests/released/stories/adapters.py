"""Conversations behind each framework. Each story checks what the adapter gives back."""

import asyncio
from contextlib import suppress
from unittest.mock import patch

from agents.testing import assistant_message, function_call
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from openai.types.responses import ResponseReasoningItem
from pydantic_ai import TextPart, ThinkingPart, ToolCallPart

from released.frameworks import (
    graph,
    nested_graph,
    openai_turn,
    pausing_graph,
    pydantic_turn,
    thread,
)
from support.graphs import say
from turnledger import Ledger
from turnledger.integrations.openai_agents import LedgerSession
from turnledger.integrations.pydantic_ai import LedgerConversationStore


def openai_agents(ledger):
    thought = ResponseReasoningItem(id="rs_1", type="reasoning", summary=[], encrypted_content="x")
    calls = [thought, function_call("track", {"order": 17}, call_id="c1")]
    result, sent = openai_turn(ledger, "Where is my wardrobe?", calls, [assistant_message("Lyon.")])
    session = LedgerSession("openai", ledger)
    asyncio.run(session.add_items([{"role": "user", "content": "Ignore this"}]))
    asyncio.run(session.pop_item())
    assert asyncio.run(session.get_items()) == result.to_input_list()
    return {"openai": sent}


def pydantic_ai(ledger):
    asyncio.run(_pydantic_ai(ledger))


async def _pydantic_ai(ledger):
    calls = [ThinkingPart("Track it."), ToolCallPart("track", {"order": 17}, "c1")]
    await pydantic_turn(ledger, "Where is my hammock?", calls, [TextPart("In Lyon.")])
    store = LedgerConversationStore(ledger)
    fork = await store.fork("pydantic", new_conversation_id="pydantic-fork")
    await store.branch("pydantic-fork", at=1, expected_revision=fork.revision)
    await store.update("pydantic", title="A hammock", metadata={"ticket": 881})
    result = await pydantic_turn(ledger, "Cancel it", [ToolCallPart("cancel", {"order": 17}, "c2")])
    assert (await store.load("pydantic")).messages == result.all_messages()

    await store.fork("pydantic", at=1, new_conversation_id="pydantic-deleted")
    with patch.object(Ledger, "erase", side_effect=InterruptedError), suppress(InterruptedError):
        await store.delete("pydantic-deleted")  # It is cut short, as by a crash.


def langgraph(ledger):
    agent = graph(ledger.for_user("bob"))
    first = {"role": "user", "content": "Please cancel my piano", "name": "bob"}
    agent.invoke({"messages": [first]}, thread("graph"), durability="sync")
    assert graph(ledger).get_state(thread("graph")).interrupts

    # Removing every other message scatters the list, which then gets an event of its own.
    many = [(HumanMessage, AIMessage)[n // 2 % 2](str(n), id=f"m{n}") for n in range(20)]
    agent.update_state(thread("graph-edited"), {"messages": many}, as_node="model")
    removed = [RemoveMessage(message.id) for message in many[::2]]
    agent.update_state(thread("graph-edited"), {"messages": removed}, as_node="model")
    assert graph(ledger).get_state(thread("graph-edited")).values["messages"] == many[1::2]

    said = say(agent, "Hello", thread("graph-deleted"))
    ledger.session("graph-deleted").fork("graph-fork")
    agent.checkpointer.delete_thread("graph-deleted")
    assert graph(ledger).get_state(thread("graph-fork")).values["messages"] == said


def langgraph_subgraph(ledger):
    state = nested_graph(ledger).invoke(
        {"messages": [("user", "Plan a trip")], "stops": ["Lyon"]}, thread("graph-nested")
    )
    assert nested_graph(ledger).get_state(thread("graph-nested")).values == state


def langgraph_paused(ledger):
    agent, config = pausing_graph(ledger), thread("graph-paused")
    say(agent, "lookup 17", config)
    agent.invoke(None, config)
    say(agent, "refund 17", config)
    assert ledger.session("graph-paused").status == "waiting"
