"""LangGraph graphs with a scripted model."""

import re
from base64 import b64decode
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Send, interrupt

CONFIG = {"configurable": {"thread_id": "t"}}


def add_all(messages, updates):
    for update in updates:
        messages = add_messages(messages, update)
    return messages


class Delta(TypedDict):
    messages: Annotated[list, DeltaChannel(add_all, snapshot_frequency=4)]


def acting():
    """Stands for the effect of a tool that has one."""


def lookup(order: str) -> str:
    """Find an order."""
    return "found"


def refund(order: str) -> str:
    """Refund an order."""
    acting()
    return "refunded"


def cancel(order: str) -> str:
    """Cancel an order, if a person agrees."""
    answer = interrupt(f"May I cancel {order}?")
    if answer == "fail":
        raise KeyboardInterrupt
    acting()
    return f"the answer was {answer}"


def model(state):
    """Calls each tool that the user names, with the user's words as its argument."""
    last = state["messages"][-1]
    named = [word for word in last.text.split() if word in ("lookup", "refund", "cancel")]
    if last.type != "human" or not named:
        return {"messages": [AIMessage(f"Reply {len(state['messages'])}")]}
    calls = [{"name": name, "args": {"order": last.text[::-1]}, "id": name} for name in named]
    return {"messages": [AIMessage("", tool_calls=calls)]}


def a_task_for_each_call(state):
    """As LangChain's own agents route, with the whole state in each `Send`."""
    context = {"__type": "tool_call_with_context", "state": state}
    calls = state["messages"][-1].tool_calls
    return [Send("tools", context | {"tool_call": call}) for call in calls] or END


def agent(saver=None, *, route=tools_condition, state=MessagesState, **options):
    builder = StateGraph(state).add_node("model", model)
    builder.add_node("tools", ToolNode([lookup, refund, cancel]))
    builder.add_edge(START, "model").add_conditional_edges("model", route)
    return builder.add_edge("tools", "model").compile(checkpointer=saver, **options)


def chain(saver, *nodes, state=MessagesState):
    builder = StateGraph(state).add_sequence([(f"n{n}", node) for n, node in enumerate(nodes)])
    return builder.add_edge(START, "n0").compile(checkpointer=saver)


def consulting(graph, text=None):
    """A node that runs a graph with a history of its own, and keeps only its last word."""

    def consult(state):
        own = graph.invoke({"messages": [("user", text or state["messages"][-1].text + " now")]})
        return {"messages": [AIMessage(own["messages"][-1].text)]}

    return consult


def say(graph, text, config=CONFIG, durability=None):
    return graph.invoke({"messages": [("user", text)]}, config, durability=durability)["messages"]


def texts(messages):
    return [str(message.text) for message in messages]


def live(ledger):
    return texts(ledger.session("t").context())


def holds(ledger, text):
    """Whether any event has the text, even inside a serialized value."""
    log = repr([event.data for event in ledger.events()])
    blobs = map(b64decode, re.findall(r"'msgpack', '([^']*)'", log))
    return text in log or any(text.encode() in blob for blob in blobs)


def calls(ledger):
    return {call.name: call.state for call in ledger.session("t").open_calls}
