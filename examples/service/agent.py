"""One turn of a support agent: call the model, run its tools, and stop for an approval."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from turnledger import AsyncSessionHandle, ContextGuard, Message, OpenCall, text_delta, to_public

SYSTEM = "You are a shop's support agent."
MOST_MODEL_CALLS = 10

guard = ContextGuard(window=200_000, needs_approval=lambda call: call.name == "refund")


class Order(BaseModel):
    order: int


@dataclass(frozen=True)
class Job:
    """The model chose `order`, so a tool must check that it is this user's.

    `key` is unique to the call. Give it to any outside system as the idempotency key.
    """

    tenant: str
    user: str | None
    order: int
    key: str


@dataclass(frozen=True)
class Agent:
    send: Callable[..., Any]
    model: str
    tools: Mapping[str, Callable[[Job], Awaitable[str]]]
    wait: float = 20

    async def turn(
        self, tenant: str, chat: AsyncSessionHandle, *said: Message, key: str | None = None
    ) -> AsyncIterator[dict[str, Any]]:
        """With nothing `said`, it goes on with the last turn."""
        async with chat.turn(*said, key=key, wait=self.wait) as turn:
            yield {"type": "accepted"}
            if not turn.answered:
                async with aclosing(self._reply(tenant, chat)) as words:
                    async for text in words:
                        yield {"type": "delta", "text": text}
        yield {
            "type": "done",
            "replies": [to_public(reply) for reply in turn.replies],
            "waiting": [] if turn.answered else [to_public(call) for call in chat.open_calls],
        }

    async def _reply(self, tenant: str, chat: AsyncSessionHandle) -> AsyncGenerator[str, None]:
        tools = [{"name": name, "input_schema": Order.model_json_schema()} for name in self.tools]
        params = {"model": self.model, "max_tokens": 1024, "system": SYSTEM, "tools": tools}
        for calls_left in reversed(range(MOST_MODEL_CALLS)):
            for call in chat.open_calls:
                if call.state != "waiting":
                    await self._run(tenant, chat, call)
            if chat.open_calls:
                return  # Nothing is held while a person decides.
            params["tool_choice"] = {"type": "auto" if calls_left else "none"}
            events = guard.astream(chat, self.send, format="anthropic", **params)
            async with aclosing(events):
                async for event in events:
                    if text := text_delta(event):
                        yield text
            if not chat.open_calls:
                return

    async def _run(self, tenant: str, chat: AsyncSessionHandle, call: OpenCall) -> None:
        try:
            tool, given = self.tools[call.name], Order.model_validate_json(call.arguments)
        except (KeyError, ValidationError):
            await chat.resolve(call, result="No tool has that name and input.", is_error=True)
            return
        # From here, a crash or an exception holds the chat until staff say what happened.
        await chat.start_call(call)
        await chat.resolve(call, result=await tool(Job(tenant, chat.user, given.order, call.key)))
