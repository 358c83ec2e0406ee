"""The SDK's items as messages, one each, and any message as items."""

from turnledger import Media, Message
from turnledger.extend import original_of
from turnledger.integrations._shared import told
from turnledger_infrastructure.formats.openai_agents import FORMAT, Item, to_message

__all__ = ["FORMAT", "Item", "to_items", "to_message"]


def to_items(message: Message) -> list[Item]:
    """What the host stored, or else the nearest thing that its model can be sent."""
    if (original := original_of(message)) is not None:
        return [original]
    result = message.result
    if result and result.outcome != "late":
        return [{"type": "function_call_output", "call_id": result.call_id, "output": result.text}]
    calls = [
        {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
        for c in message.tool_calls
    ]
    if (calls and message.erased) or not (content := _content(message)):
        return calls
    role = message.role if message.role in ("system", "assistant") else "user"
    return [{"role": role, "content": content}, *calls]


def _content(message: Message) -> str | list[Item]:
    urls = [
        block.url or f"data:{block.media_type};base64,{block.data}"
        for block in message.content
        if isinstance(block, Media) and block.kind == "image" and message.role == "user"
    ]
    if not urls:
        return told(message)
    images = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in urls]
    return [{"type": "input_text", "text": told(message)}, *images]
