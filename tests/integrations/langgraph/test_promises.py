"""The cases that every adapter must pass, in each way that a graph can be built and run."""

import asyncio
import json

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.prebuilt import ToolNode, tools_condition

from support.graphs import a_task_for_each_call, chain
from support.telemetry import TracedRuns
from turnledger.integrations.langgraph import LedgerSaver, with_ledger
from turnledger.testing import AdapterConformance, Scene

CONFIG = {"configurable": {"thread_id": Scene.id, "user_id": Scene.user}}
USAGE = {"input_tokens": 11, "output_tokens": 7, "total_tokens": 18}


class Scripted(BaseChatModel):
    scene: object
    _llm_type = "scripted"

    def _generate(self, messages, stop=None, run_manager=None):
        reply = self.scene.reply(messages)
        if isinstance(reply, str):
            message = AIMessage(reply, usage_metadata=USAGE)
        else:
            call = {"id": reply.id, "name": reply.name, "args": json.loads(reply.arguments)}
            message = AIMessage("", tool_calls=[call], usage_metadata=USAGE)
        return ChatResult(generations=[ChatGeneration(message=message)])


class State(MessagesState):
    kept: object


class TestGraph(AdapterConformance, TracedRuns):
    route = staticmethod(tools_condition)

    def tools(self, scene):
        return ToolNode([StructuredTool.from_function(scene.refund, description="Refund.")])

    def graph(self, scene):
        model = Scripted(scene=scene)
        builder = StateGraph(State).add_node("tools", self.tools(scene)).add_edge("tools", "model")
        builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        builder.add_edge(START, "model").add_conditional_edges("model", self.route)
        return builder.compile(interrupt_before=["tools"] if scene.needs_approval else None)

    def drive(self, graph, input, config=CONFIG):
        return graph.invoke(input, config)

    def adopted(self, scene, **options):
        return with_ledger(self.graph(scene), scene.ledger, **scene.options, **options)

    def run(self, scene, prompt):
        config = {"configurable": CONFIG["configurable"] | {"turn_key": scene.key}}
        return self.drive(self.adopted(scene), {"messages": [("user", prompt)]}, config)

    def resume(self, scene, paused):
        return self.drive(self.adopted(scene), None)

    approve = resume

    def run_bare(self, scene, prompt):
        graph = self.graph(scene).copy({"checkpointer": LedgerSaver(scene.ledger)})
        return self.drive(graph, {"messages": [("user", prompt)]})

    def run_encrypted(self, scene, prompt):
        graph = self.adopted(scene, serde=EncryptedSerializer.from_pycryptodome_aes(key=bytes(16)))
        self.drive(graph, {"messages": [("user", prompt)], "kept": {prompt: [prompt]}})

    def clear(self, scene):
        removal = {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES)]}
        self.adopted(scene).update_state(CONFIG, removal, as_node=START)

    def stored_and_loaded(self, scene, value, *, stock):
        graph = chain(InMemorySaver(), lambda _: {"kept": value}, state=State)
        graph = graph if stock else with_ledger(graph, scene.ledger)
        self.drive(graph, {"messages": []})
        return graph.get_state(CONFIG).values["kept"]


class TestAsyncStreamOfASubgraphWithATaskForEachCall(TestGraph):
    route = staticmethod(a_task_for_each_call)

    def graph(self, scene):
        return chain(None, super().graph(scene), state=State)

    def drive(self, graph, input, config=CONFIG):
        async def stream():
            modes = {"stream_mode": ["messages", "updates"], "subgraphs": True}
            return [chunk async for chunk in graph.astream(input, config, **modes)]

        return asyncio.run(stream())
