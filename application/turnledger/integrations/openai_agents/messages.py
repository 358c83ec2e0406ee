"""The SDK's items as messages, one each, and any message as items."""

from collections.abc import Reversible
from itertools import dropwhile

from turnledger import Media, Message, ToolResult
from turnledger.extend import original_of
from turnledger.integrations._shared import told
from turnledger_infrastructure.formats.openai_agents import FORMAT, Item, to_message

__all__ = ["FORMAT", "Item", "is_sealed", "to_items", "to_message"]

_BLANK_SCREEN = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA"
    "60e6kgAAAABJRU5ErkJggg=="
)


def to_items(message: Message, context: Reversible[Message] = ()) -> list[Item]:
    """What the host stored, or else the nearest thing that its model can be sent.

    A result takes the form that its call in `context` asks for.
    """
    if (original := original_of(message)) is not None:
        return [original]
    result = message.result
    if result and result.outcome != "late":
        earlier = dropwhile(lambda other: other is not message, reversed(context))
        callers = (m for m in earlier if any(call.id == result.call_id for call in m.tool_calls))
        call = next(map(original_of, callers), None)
        return _outputs(result, call if isinstance(call, dict) else {})
    calls = [
        {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
        for c in message.tool_calls
    ]
    if (calls and message.erased) or not (content := _content(message)):
        return calls
    role = message.role if message.role in ("system", "assistant") else "user"
    return [{"role": role, "content": content}, *calls]


def is_sealed(item: Item) -> bool:
    """Whether it is the envelope of a wrapper that encrypts: every plain item has one of these."""
    return isinstance(item, dict) and not item.keys() & {"role", "type", "id"}


def _outputs(result: ToolResult, call: Item) -> list[Item]:
    kind, text = call.get("type", "function_call"), result.text
    item: Item = {"type": f"{kind}_output", "call_id": result.call_id, "output": text}
    item |= {"caller": call["caller"]} if call.get("caller") else {}
    match kind:
        case "custom_tool_call" | "local_shell_call":
            return [item]
        case "apply_patch_call":
            return [item | {"status": "failed" if result.is_error else "completed"}]
        case "shell_call":
            out, error = ("", text) if result.is_error else (text, "")
            outcome = {"type": "exit", "exit_code": int(result.is_error)}
            return [item | {"output": [{"stdout": out, "stderr": error, "outcome": outcome}]}]
        case "computer_call":  # Its output can only be a picture, so the words follow it.
            item["output"] = {"type": "computer_screenshot", "image_url": _BLANK_SCREEN}
            said = f"[No screenshot was taken after {result.call_id}. Its outcome:]\n{text}"
            return [item, {"role": "user", "content": said}]
    return [item | {"type": "function_call_output"}]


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
