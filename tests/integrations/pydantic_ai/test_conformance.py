import asyncio
import json
import os

from pydantic_ai import Agent, Conversation, DeferredToolRequests, RequestUsage, Tool
from pydantic_ai import messages as m
from pydantic_ai.models.function import FunctionModel

from support.telemetry import TracedRuns
from turnledger.integrations.pydantic_ai import LedgerConversationStore
from turnledger.testing import AdapterConformance


def agent_for(scene):
    def model(messages, info):
        reply = scene.reply(messages)
        if isinstance(reply, str):
            part = m.TextPart(reply)
        else:
            part = m.ToolCallPart(reply.name, json.loads(reply.arguments), reply.id)
        counts = {"input_tokens": scene.usage.input_tokens}
        usage = RequestUsage(**counts, output_tokens=scene.usage.output_tokens)
        return m.ModelResponse([part], usage=usage)

    def refund(order: int):
        return scene.refund(order)

    tool = Tool(refund, requires_approval=scene.needs_approval)
    return Agent(FunctionModel(model), tools=[tool], output_type=[str, DeferredToolRequests])


class TestStoreRun(AdapterConformance, TracedRuns):
    lacks = {"encryption": "Pydantic AI has no store that encrypts."}

    def store(self, scene):
        return LedgerConversationStore(scene.ledger, **scene.options)

    def run(self, scene, prompt, **options):
        options |= {"conversation_id": scene.id, "scope": scene.user, "key": scene.key}
        return asyncio.run(self.store(scene).run(agent_for(scene), prompt, **options)).output

    def resume(self, scene, paused):
        return self.run(scene, None)

    def approve(self, scene, paused):
        return self.run(scene, None, deferred_tool_results=paused.build_results(approve_all=True))

    def run_bare(self, scene, prompt):
        result = agent_for(scene).run(prompt, conversation=Conversation(conversation_id=scene.id))
        return asyncio.run(self.store(scene).save(asyncio.run(result), scope=scene.user))

    def clear(self, scene):
        conversation = asyncio.run(self.store(scene).load(scene.id))
        conversation.messages = []
        asyncio.run(self.store(scene).save(conversation))

    def stored_and_loaded(self, scene, value, *, stock):
        messages = [m.ModelRequest([m.UserPromptPart("Hi")], metadata={"kept": value})]
        if stock:  # Its stores keep each message as this JSON.
            codec = m.ModelMessagesTypeAdapter
            return codec.validate_json(codec.dump_json(messages))[0].metadata["kept"]
        store = self.store(scene)
        asyncio.run(store.save(Conversation(conversation_id=scene.id, messages=messages)))
        return asyncio.run(store.load(scene.id)).messages[0].metadata["kept"]


class TestWhereThereIsNoFork:
    stage = AdapterConformance.stage

    def test_the_kit_still_kills_a_run(self, stage, monkeypatch):
        monkeypatch.delattr(os, "fork")
        TestStoreRun().test_a_tool_is_on_disk_as_started_before_it_runs(stage)
