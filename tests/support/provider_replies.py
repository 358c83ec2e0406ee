"""Builds what a provider sends, whole or as events, from a plain description of the reply.

    said = Said("On it.", calls=[Call("c1", "refund", {"order": 17})], thinking="Hm.")
    reply_body("anthropic", said)       # the JSON of a whole reply
    reply_events("openai-chat", said)   # the same reply, as the events of a stream
    events_of(format, body)             # the events of any body, such as one written by hand

Wherever a `Said` is taken, a string stands for `Said(text)`.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from support.provider_events import events_of
from turnledger_domain.messages import Usage


class Call(NamedTuple):
    """`arguments` is a dict, or the model's own text, which may be cut off."""

    id: str
    name: str
    arguments: dict | str = "{}"

    @property
    def text(self):
        if isinstance(self.arguments, str):
            return self.arguments
        return json.dumps(self.arguments, ensure_ascii=False, separators=(",", ":"))


@dataclass(frozen=True)
class Said:
    """A reply in no format.

    `stop` is None when the model chose to stop, "length" when its output ran out, "filter" when
    the provider stopped it, or a format's own word. `signature` is Anthropic's signature and
    Responses' encrypted content. `id` also goes into the ids of Responses items, so give each
    reply of a conversation its own.
    """

    text: str = ""
    calls: Sequence[Call] = ()
    thinking: str | None = None
    usage: Usage | None = Usage(10, 5)  # noqa: RUF009
    stop: str | None = None
    signature: str = "signed"
    model: str = "test-model"
    id: str = "reply_1"


def as_said(said):
    return Said(said) if isinstance(said, str) else said


def reply_body(format, said):
    said = as_said(said)
    build = {"anthropic": _anthropic, "openai-chat": _chat, "openai-responses": _responses}[format]
    return {"id": said.id, "model": said.model, **build(said)}


def reply_events(format, said):
    said = as_said(said)
    return events_of(format, reply_body(format, said), {call.id: call.text for call in said.calls})


def _anthropic(said):
    content = []
    if said.thinking is not None:
        content.append({"type": "thinking", "thinking": said.thinking, "signature": said.signature})
    if said.text:
        content.append({"type": "text", "text": said.text})
    for call in said.calls:
        content.append(
            {"type": "tool_use", "id": call.id, "name": call.name, "input": _input(call)}
        )
    chosen = "tool_use" if said.calls else "end_turn"
    stops = {None: chosen, "length": "max_tokens", "filter": "refusal"}
    return {
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": stops.get(said.stop, said.stop),
        "stop_sequence": None,
        "usage": said.usage
        and {
            "input_tokens": said.usage.input_tokens,
            "output_tokens": said.usage.output_tokens,
            "cache_read_input_tokens": said.usage.cache_read_tokens,
            "cache_creation_input_tokens": said.usage.cache_write_tokens,
        },
    }


def _input(call):
    """Cut-off arguments are closed if that makes them parse, which is the dangerous case."""
    for closing in ("", "}", '"}'):
        try:
            return json.loads(call.text + closing)
        except ValueError:
            continue
    return {}


def _chat(said):
    message = {"role": "assistant", "content": said.text or None, "refusal": None}
    if said.thinking is not None:
        message["reasoning_content"] = said.thinking
    if said.calls:
        message["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.text}}
            for c in said.calls
        ]
    stops = {None: "tool_calls" if said.calls else "stop", "filter": "content_filter"}
    choice = {"index": 0, "message": message, "finish_reason": stops.get(said.stop, said.stop)}
    usage = _openai_usage(said.usage, "prompt_tokens", "completion_tokens")
    return {"object": "chat.completion", "created": 1, "choices": [choice], "usage": usage}


def _responses(said):
    output = []
    if said.thinking is not None:
        summary = [{"type": "summary_text", "text": said.thinking}] if said.thinking else []
        reasoning = {"type": "reasoning", "id": f"rs_{said.id}", "summary": summary}
        output.append(reasoning | {"encrypted_content": said.signature})
    if said.text:
        part = {"type": "output_text", "text": said.text, "annotations": []}
        message = {"type": "message", "id": f"msg_{said.id}", "role": "assistant"}
        output.append(message | {"status": "completed", "content": [part]})
    for index, call in enumerate(said.calls):
        item = {"type": "function_call", "id": f"fc_{said.id}_{index}", "status": "completed"}
        output.append(item | {"call_id": call.id, "name": call.name, "arguments": call.text})
    if said.stop and output and "status" in output[-1]:
        output[-1]["status"] = "incomplete"
    reason = {"length": "max_output_tokens", "filter": "content_filter"}.get(said.stop, said.stop)
    return {
        "object": "response",
        "created_at": 1,
        "status": "incomplete" if reason else "completed",
        "error": None,
        "incomplete_details": reason and {"reason": reason},
        "output": output,
        "usage": _openai_usage(said.usage, "input_tokens", "output_tokens"),
    }


def _openai_usage(usage, input_key, output_key):
    return usage and {
        input_key: usage.total - usage.output_tokens,
        output_key: usage.output_tokens,
        "total_tokens": usage.total,
        f"{input_key}_details": {
            "cached_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
    }
