"""The size of the SQLite log after 200 and 400 turns of a one-node LangGraph graph."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, MessagesState, StateGraph

from turnledger import Ledger
from turnledger.integrations.langgraph import LedgerSaver

BYTES_A_TURN = 10_000


def reply(state: MessagesState) -> MessagesState:
    return {"messages": [AIMessage("Noted, thank you.")]}


def size_after(turns: int, path: Path) -> int:
    config: RunnableConfig = {"configurable": {"thread_id": str(uuid4())}}
    builder = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
    with Ledger(f"sqlite:///{path}") as ledger:
        graph = builder.compile(checkpointer=LedgerSaver(ledger))
        for _ in range(turns):
            graph.invoke({"messages": [HumanMessage(os.urandom(500).hex())]}, config)
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def main() -> int:
    os.environ["LANGSMITH_TRACING_V2"] = "false"
    with TemporaryDirectory() as folder:
        sizes = {turns: size_after(turns, Path(folder, f"{turns}.db")) for turns in (200, 400)}
    for turns, size in sizes.items():
        print(f"{turns} turns: {size:,} bytes, of {turns * BYTES_A_TURN:,} allowed")
    return any(size > turns * BYTES_A_TURN for turns, size in sizes.items())


if __name__ == "__main__":
    sys.exit(main())
