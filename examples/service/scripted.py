"""Stand-ins for a model and a shop, so that the service runs with no key and no network."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncIterator
from typing import Any

from turnledger import estimate_tokens

from .agent import Job


async def track(job: Job) -> str:
    return f"Order {job.order} has shipped."


async def refund(job: Job) -> str:
    return f"Order {job.order} is refunded."


TOOLS = {"track": track, "refund": refund}


async def send(*, messages: list[Any], model: str, **_: object) -> AsyncIterator[dict[str, Any]]:
    """Streams as Anthropic does. It calls a tool for "track order 17" or "refund order 17"."""
    content = messages[-1]["content"]
    last = {"text": content} if isinstance(content, str) else content[-1]
    asked = re.search(r"(track|refund)\D{0,40}(\d{1,9})", last.get("text", "").lower())
    if asked:
        id = f"call_{secrets.token_hex(8)}"
        block: dict[str, Any] = {"type": "tool_use", "id": id, "name": asked[1], "input": {}}
        arguments = json.dumps({"order": int(asked[2])})
        deltas = [{"type": "input_json_delta", "partial_json": arguments}]
    else:
        block = {"type": "text", "text": ""}
        text = last.get("content") or "Ask me to track order 17, or to refund it."
        deltas = [{"type": "text_delta", "text": word} for word in re.findall(r"\S+\s*", text)]
    usage = {"input_tokens": estimate_tokens(json.dumps(messages)), "output_tokens": len(deltas)}
    yield {"type": "message_start", "message": {"model": model, "usage": usage}}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    for delta in deltas:
        await asyncio.sleep(0.03)
        yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "tool_use" if asked else "end_turn"}}
    yield {"type": "message_stop"}
