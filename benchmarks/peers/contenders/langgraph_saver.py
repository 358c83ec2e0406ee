"""LangGraph's savers, with the messages in a delta channel.

An append is the least that a graph asks of its saver for one step: the step's writes, then a
checkpoint. No graph runs and no snapshot is written, and both omissions favour the saver's writes.
A real graph does the reading, which shows that what was written is a valid thread.
"""

from collections.abc import AsyncIterator, Sequence, Sized
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, TypedDict
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph

from benchmarks.peers.conversation import Conversation, Place
from benchmarks.peers.workload import Said


def _extended(old: list[BaseMessage], writes: Sequence[list[BaseMessage]]) -> list[BaseMessage]:
    return [*old, *(message for write in writes for message in write)]


class State(TypedDict):
    messages: Annotated[list[BaseMessage], DeltaChannel(_extended)]


GRAPH = StateGraph(State).add_node("agent", lambda state: {}).add_edge(START, "agent")


def message(said: Said) -> BaseMessage:
    match said.kind:
        case "question":
            return HumanMessage(said.text)
        case "call":
            call = {"id": said.call_id, "name": "search", "args": {"query": said.text}}
            return AIMessage("", tool_calls=[call])
        case "result":
            return ToolMessage(said.text, tool_call_id=said.call_id)
        case "answer":
            return AIMessage(said.text)


@asynccontextmanager
async def delta(place: Place, name: str) -> AsyncIterator[Conversation]:
    kind = SqliteSaver if isinstance(place, Path) else PostgresSaver
    with kind.from_conn_string(str(place)) as saver:
        saver.setup()
        thread: RunnableConfig = {"configurable": {"thread_id": name, "checkpoint_ns": ""}}
        tip, step, version = thread, -1, None

        async def append(batch: Sequence[Said]) -> None:
            nonlocal tip, step, version
            if tip is thread:
                tip = saver.put(thread, empty_checkpoint(), {"source": "input", "step": step}, {})
            saver.put_writes(tip, [("messages", [message(said) for said in batch])], str(uuid4()))
            step, version = step + 1, saver.get_next_version(version, None)
            checkpoint = empty_checkpoint()
            checkpoint["channel_versions"] = {"messages": version}
            tip = saver.put(tip, checkpoint, {"source": "loop", "step": step}, {})

        async def read() -> Sized:
            found: list[BaseMessage] = GRAPH.compile(saver).get_state(thread).values["messages"]
            return found

        yield Conversation(append, read)
