"""LangGraph's checkpointers, under a real graph that saves each step before the next."""

import sqlite3
from abc import abstractmethod
from collections.abc import Callable
from contextlib import closing
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, RemoveMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import StateSnapshot

from turnledger import Ledger
from turnledger.integrations.langgraph import LedgerSaver

from ..store import REQUEST, SESSION, Fault, Store, Tool, is_from_user
from .ledger import fill_views

THREAD: RunnableConfig = {"configurable": {"thread_id": SESSION}}


class GraphStore(Store):
    @abstractmethod
    def connect(self) -> BaseCheckpointSaver[Any]: ...

    def open(self) -> None:
        self.saver = self.connect()

    def read(self) -> list[str]:
        return _texts(self._graph().get_state(THREAD))

    def append(self, number: int, text: str) -> None:
        # The reducer replaces a message that has the same id, which makes a retry harmless.
        kind = HumanMessage if is_from_user(number) else AIMessage
        message = kind(text, id=f"message-{number}")
        self._graph().update_state(THREAD, {"messages": [message]}, as_node="model")

    def reply(self, compose: Callable[[], str]) -> None:
        graph = self._graph(lambda: AIMessage(compose()))
        graph.invoke({"messages": []}, THREAD, durability="sync")

    def run_agent(self, refund: Tool) -> None:
        call = AIMessage("", tool_calls=[{"name": "refund", "args": {}, "id": "c1"}])
        graph = self._graph(lambda: call, refund)
        graph.invoke({"messages": [HumanMessage(REQUEST)]}, THREAD, durability="sync")

    def recorded_calls(self) -> list[str]:
        messages = _messages(self._graph().get_state(THREAD))
        replies = [message for message in messages if isinstance(message, AIMessage)]
        return [call["name"] for reply in replies for call in reply.tool_calls]

    def resume_agent(self, refund: Tool) -> None:
        self._graph(refund=refund).invoke(None, THREAD, durability="sync")

    def compact(self, summary: str) -> None:
        edit = [RemoveMessage(REMOVE_ALL_MESSAGES), AIMessage(summary)]
        self._graph().update_state(THREAD, {"messages": edit}, as_node="model")

    def past_views(self) -> list[list[str]]:
        return [_texts(state) for state in self._graph().get_state_history(THREAD)]

    def erase(self) -> None:
        self.saver.delete_thread(SESSION)

    def _graph(
        self,
        answer: Callable[[], AIMessage] = lambda: AIMessage("Done."),
        refund: Tool = lambda: "refunded",
    ) -> CompiledStateGraph[MessagesState]:
        def model(state: MessagesState) -> MessagesState:
            return {"messages": [answer()]}

        tool = StructuredTool.from_function(refund, name="refund", description="Refunds an order.")
        builder = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([tool]))
        builder.add_edge(START, "model").add_edge("tools", "model")
        builder.add_conditional_edges("model", tools_condition)
        return builder.compile(checkpointer=self.saver)


class SqliteSaverStore(GraphStore):
    title = "LangGraph `SqliteSaver`"
    promises = frozenset({Fault.COMPACTION})
    can_encrypt = True

    def connect(self) -> BaseCheckpointSaver[Any]:
        connection = sqlite3.connect(self.path, check_same_thread=False)
        self.cleanup.enter_context(closing(connection))
        connection.execute("PRAGMA secure_delete=ON")
        serde = EncryptedSerializer.from_pycryptodome_aes(key=bytes(32)) if self.encrypted else None
        return SqliteSaver(connection, serde=serde)


class LedgerSaverStore(GraphStore):
    title = "Turnledger `LedgerSaver`"
    promises = frozenset(Fault)

    def connect(self) -> BaseCheckpointSaver[Any]:
        self.ledger = self.cleanup.enter_context(Ledger(f"sqlite:///{self.path}"))
        return LedgerSaver(self.ledger)

    def erase(self) -> None:
        fill_views(self.ledger)
        super().erase()


def _messages(state: StateSnapshot) -> list[AnyMessage]:
    return list(state.values.get("messages", []))


def _texts(state: StateSnapshot) -> list[str]:
    return [str(message.content) for message in _messages(state)]
