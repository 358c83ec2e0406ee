"""A scripted agent in each framework, to write a conversation and later to carry it on."""

import asyncio

import agents
import pydantic_ai
from agents.testing import ScriptedModel
from langgraph.graph import MessagesState
from pydantic_ai.models.function import FunctionModel

from support import graphs
from turnledger.integrations.langgraph import LedgerSaver
from turnledger.integrations.openai_agents import LedgerSession
from turnledger.integrations.pydantic_ai import LedgerCapability, LedgerConversationStore


def track(order: int) -> str:
    return f"Order {order} is in Lyon."


def cancel(order: int) -> str:
    return f"Order {order} is cancelled."


def openai_turn(ledger, prompt, *replies):
    """Returns the run's result, and the requests that its model got."""
    session, model = LedgerSession("openai", ledger, user="alice"), ScriptedModel(replies)
    agent = agents.Agent("Support", instructions="Be kind.", model=model)
    agent.tools.append(agents.function_tool(track))
    options = {"hooks": session.hooks, "run_config": agents.RunConfig(tracing_disabled=True)}
    result = asyncio.run(agents.Runner.run(agent, prompt, session=session, **options))
    return result, [{"instructions": c.system_instructions, "input": c.input} for c in model.calls]


async def pydantic_turn(ledger, prompt, *replies, **options):
    store, left = LedgerConversationStore(ledger), iter(replies)
    agent = pydantic_ai.Agent(
        FunctionModel(lambda messages, info: pydantic_ai.ModelResponse(next(left))),
        instructions="Be kind.",
        tools=[track, pydantic_ai.Tool(cancel, requires_approval=True)],
        capabilities=[LedgerCapability(store)],
        output_type=[str, pydantic_ai.DeferredToolRequests],
    )
    conversation = await store.load("pydantic", scope="alice")
    conversation = conversation or pydantic_ai.Conversation(conversation_id="pydantic")
    result = await agent.run(prompt, conversation=conversation, **options)
    await store.save(result, scope="alice")
    return result


def graph(ledger):
    return graphs.agent(LedgerSaver(ledger), route=graphs.a_task_for_each_call)


def pausing_graph(ledger):
    """It pauses before the tool of a subgraph that has a history of its own."""
    saver, inner = LedgerSaver(ledger), graphs.agent(interrupt_before=["tools"])
    return graphs.chain(saver, graphs.consulting(inner)).with_config(callbacks=[saver.callback])


class Trip(MessagesState):
    stops: list[str]


def nested_graph(ledger):
    return graphs.chain(LedgerSaver(ledger), graphs.chain(None, graphs.model), state=Trip)


def thread(id):
    return {"configurable": {"thread_id": id}}
