"""A scripted Pydantic AI agent on a ledger."""

from pydantic_ai import (
    Agent,
    DeferredToolRequests,
)
from pydantic_ai import messages as m
from pydantic_ai.conversation import Conversation
from pydantic_ai.models.function import FunctionModel

from turnledger.integrations.pydantic_ai import LedgerCapability, LedgerConversationStore


def lookup(order: int):
    return {"status": f"order-{order}-is-late"}


def call(name, order=17, id="c1"):
    return m.ToolCallPart(name, {"order": order}, id)


class Support:
    """An agent whose model gives these replies, and notes what it was sent."""

    def __init__(
        self, ledger, *replies, tools=(lookup,), capabilities=(), wait=0, lease=60, **options
    ):
        self.store = LedgerConversationStore(ledger, wait=wait, lease=lease)
        self.ledger, self.sent, replies = ledger, [], iter(replies)

        def model(messages, info):
            self.sent.append([part for message in messages for part in message.parts])
            if isinstance(reply := next(replies), Exception):
                raise reply
            return m.ModelResponse([m.TextPart(reply)] if isinstance(reply, str) else reply)

        self.agent = Agent(
            FunctionModel(model),
            instructions="Be kind.",
            tools=tools,
            capabilities=[LedgerCapability(self.store), *capabilities],
            **{"output_type": [str, DeferredToolRequests], **options},
        )

    async def turn(self, prompt, scope="alice", **options):
        loaded = await self.store.load("s", scope=scope) or Conversation(conversation_id="s")
        result = await self.agent.run(prompt, conversation=loaded, **options)
        await self.store.save(result, scope=scope)
        return result


def in_turn(support, prompt, **options):
    return support.store.run(support.agent, prompt, conversation_id="s", scope="alice", **options)
