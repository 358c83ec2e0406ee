"""A recorded reply as its provider would send it: whole, as a stream, or as an error."""

import json
import sys
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, Self, get_origin

from msgspec.structs import replace

from turnledger_domain.blocks import Block, ToolCall
from turnledger_domain.messages import Message, Usage
from turnledger_domain.model_calls.history import ModelCall
from turnledger_infrastructure.formats import anthropic, openai_chat, openai_responses
from turnledger_infrastructure.formats.arrangement import portable
from turnledger_infrastructure.formats.fields import Json, noted
from turnledger_infrastructure.llm.faults import Fault, Replayed

# Each format's SDK, and where that keeps the types of a reply and of a stream's event.
_TYPES = {
    "anthropic": ("anthropic", "types", "Message", "RawMessageStreamEvent"),
    "openai-chat": ("openai", "types.chat", "ChatCompletion", "ChatCompletionChunk"),
    "openai-responses": ("openai", "types.responses", "Response", "ResponseStreamEvent"),
}
# A host that catches an error by its class has imported the module that defines it.
_HOMES_OF_ERRORS = ("anthropic", "openai", "pydantic_ai.exceptions", "turnledger", "builtins")
# Each format's word for a reply that is complete, that calls tools, and that was cut off.
_STOPS = {
    "anthropic": ("end_turn", "tool_use", "max_tokens"),
    "openai-chat": ("stop", "tool_calls", "length"),
    "openai-responses": ("completed", "completed", "max_output_tokens"),
}


def played(
    format: str, call: ModelCall, error: Exception | None, request: Mapping[str, Any]
) -> Any:
    """What an SDK's `create` would return or raise. An `error` ends a stream that had begun."""
    body = _body(format, replace(call, model=call.model or request.get("model")))
    has_begun = bool(call.reply or call.dropped) or call.outcome == "cut_off"
    if request.get("stream") is True and (has_begun or not error):
        events = _events(format, body, finished=not error)
        return Stream((_as_the_sdk_gives(format, each, event=True) for each in events), error)
    if error:
        raise error
    _add_parsed(reply := _as_the_sdk_gives(format, body), request)
    return reply


def _body(format: str, call: ModelCall) -> Json:
    """The JSON that reads as `call.reply`, with the calls that were dropped from it."""
    messages = [m if m.origin == format else portable(m) for m in call.reply]
    messages = messages or [Message("assistant", origin=format)]
    messages[-1] = replace(messages[-1], content=(*messages[-1].content, *call.dropped))
    messages = [replace(m, content=tuple(map(_with_whole_id, m.content))) for m in messages]
    done, calls, cut = _STOPS[format]
    usual = calls if any(message.tool_calls for message in messages) else done
    stop = call.stop_reason if call.format == format else None
    stop = stop or (cut if call.outcome == "cut_off" else usual)
    head = {"id": call.response_id or f"recorded_{call.version}", "model": call.model}
    usage = call.usage or Usage()
    if format == "anthropic":
        content = [block for message in messages for block in anthropic.write_reply(message)]
        said = {"role": "assistant", "content": content, "stop_reason": stop}
        return head | said | {"type": "message", "usage": _anthropic_usage(usage)}
    if format == "openai-chat":
        choice = {"index": 0, "message": openai_chat.write_reply(messages), "finish_reason": stop}
        counts = _openai_usage(usage, "prompt_tokens", "completion_tokens")
        when = {"object": "chat.completion", "created": int(call.time.timestamp())}
        return head | when | {"choices": [choice], "usage": counts}
    output = [_as_output(item) for m in messages for item in openai_responses.write_reply(m)]
    return head | {
        "object": "response",
        "created_at": int(call.time.timestamp()),
        "status": "completed" if stop == "completed" else "incomplete",
        "incomplete_details": None if stop == "completed" else {"reason": stop},
        "output": output,
        "usage": _openai_usage(usage, "input_tokens", "output_tokens"),
    }


def _with_whole_id(block: Block) -> Block:
    whole = isinstance(block, ToolCall) and noted(block, "id")
    return replace(block, id=whole) if isinstance(block, ToolCall) and whole else block


def _as_output(item: Json) -> Json:
    """A request may spell the model's message more briefly than a reply does."""
    if not isinstance(text := item.get("content"), str) or item.get("role") != "assistant":
        return item
    part = {"type": "output_text", "text": text, "annotations": []}
    return item | {"type": "message", "content": [part]}


def _anthropic_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read_input_tokens": usage.cache_read_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
    }


def _openai_usage(usage: Usage, input: str, output: str) -> Json:
    cache = {"cached_tokens": usage.cache_read_tokens}
    return {
        input: usage.total - usage.output_tokens,
        output: usage.output_tokens,
        "total_tokens": usage.total,
        f"{input}_details": cache | {"cache_write_tokens": usage.cache_write_tokens},
    }


def _events(format: str, body: Json, *, finished: bool) -> Iterator[Json]:
    """The pieces in which a reply arrived are not recorded, so each text comes as one."""
    write = {"anthropic": _anthropic_events, "openai-chat": _chat_events}
    return write.get(format, _responses_events)(body, finished)


def _anthropic_events(body: Json, finished: bool) -> Iterator[Json]:
    yield {"type": "message_start", "message": body | {"content": [], "stop_reason": None}}
    for index, block in enumerate(body["content"]):
        kind, deltas = block["type"], []
        if kind in ("text", "thinking"):
            deltas = [{"type": f"{kind}_delta", kind: block[kind]}]
            block = block | {kind: ""}
        elif kind.endswith("tool_use"):
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block.get("input"))}]
            block = block | {"input": {}}
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    if finished:
        ending = {"stop_reason": body["stop_reason"]}
        yield {"type": "message_delta", "delta": ending, "usage": body["usage"]}
        yield {"type": "message_stop"}


def _chat_events(body: Json, finished: bool) -> Iterator[Json]:
    (choice,), head = body["choices"], body | {"object": "chat.completion.chunk", "usage": None}
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    if finished:
        ending = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
        yield head | {"choices": [ending], "usage": body["usage"]}


def _responses_events(body: Json, finished: bool) -> Iterator[Json]:
    opening: Json = {"status": "in_progress", "output": []}
    opening |= dict.fromkeys(("incomplete_details", "usage"))
    events: list[tuple[str, Json]] = [("created", {"response": body | opening})]
    for index, item in enumerate(body["output"]):
        at, kind = {"output_index": index}, item.get("type")
        blanks: Json = {"message": {"content": []}, "function_call": {"arguments": ""}}
        events.append(("output_item.added", at | {"item": item | blanks.get(str(kind), {})}))
        of = at | {"item_id": item.get("id")}
        if kind == "function_call":
            events.append(("function_call_arguments.delta", of | {"delta": item["arguments"]}))
            events.append(("function_call_arguments.done", of | {"arguments": item["arguments"]}))
        for place, part in enumerate(item["content"] if kind == "message" else ()):
            within, name = of | {"content_index": place}, "text" if "text" in part else "refusal"
            events.append(("content_part.added", within | {"part": part | {name: ""}}))
            if text := part.get(name):
                events.append((f"{part['type']}.delta", within | {"delta": text, "logprobs": []}))
                events.append((f"{part['type']}.done", within | {name: text, "logprobs": []}))
            events.append(("content_part.done", within | {"part": part}))
        events.append(("output_item.done", at | {"item": item}))
    events += [(body["status"], {"response": body})] if finished else []
    for number, (name, fields) in enumerate(events):
        yield {"type": f"response.{name}", "sequence_number": number, **fields}


def _as_the_sdk_gives(format: str, value: Json, *, event: bool = False) -> Any:
    """The SDK's own object, which can also be read as its JSON. With no SDK, that JSON."""
    sdk, module, reply_type, event_type = _TYPES[format]
    if not _is_installed(sdk):
        return value
    kind = getattr(import_module(f"{sdk}.{module}"), event_type if event else reply_type)
    # As the SDK's client does, this builds the object without validating it.
    made = import_module(f"{sdk}._models").construct_type(type_=kind, value=value)
    if not isinstance(made, Mapping):
        own: Any = type(made)
        object.__setattr__(made, "__class__", _readable_as_json(own))
    return made


@cache
def _is_installed(sdk: str) -> bool:
    return find_spec(sdk) is not None


@cache
def _readable_as_json(kind: Any) -> type:
    """The host's `send` may have been a function of its own, which returned JSON."""

    def get(self: Any, key: str, default: object = None) -> Any:
        return self.to_dict(warnings=False).get(key, default)

    def at(self: Any, key: str) -> Any:
        return self.to_dict(warnings=False)[key]

    return type(kind.__name__, (kind,), {"get": get, "__getitem__": at, "__module__": __name__})


def _add_parsed(reply: Any, request: Mapping[str, Any]) -> None:
    """What an SDK's `parse` adds when it is given a class: the reply's text as one of those."""
    from pydantic import TypeAdapter

    names = ("output_format", "response_format", "text_format")
    given = (request.get(name) for name in names)
    wanted: Any = next((v for v in given if isinstance(v, type) or get_origin(v)), None)
    if wanted is None or isinstance(reply, Mapping):
        return
    if choices := getattr(reply, "choices", None):
        holder, name, text = choices[0].message, "parsed", choices[0].message.content
    elif hasattr(reply, "output_text"):
        holder, name, text = reply, "output_parsed", reply.output_text
    else:
        texts = (block.text for block in reply.content if block.type == "text")
        holder, name, text = reply, "parsed_output", next(texts, None)
    parsed = None
    with suppress(ValueError):  # The model called a tool, or refused.
        parsed = TypeAdapter(wanted).validate_json(text or "")
    vars(holder)[name] = parsed


class Stream:
    """Events, and then perhaps an error, for sync and async readers, with or without `with`."""

    def __init__(self, events: Iterable[Any], then: Exception | None) -> None:
        self._events, self._error = iter(events), then

    def __iter__(self) -> Iterator[Any]:
        yield from self._events
        if self._error:
            raise self._error

    async def __aiter__(self) -> AsyncIterator[Any]:
        for event in self:
            yield event

    def close(self) -> None:
        self._events, self._error = iter(()), None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


def error_of(name: str, text: str, fault: Fault, rules: tuple[str, ...]) -> Exception:
    """An error that the host's own `except` for the class called `name` will catch."""
    found = (vars(sys.modules[home]).get(name) for home in _HOMES_OF_ERRORS if home in sys.modules)
    kinds = [kind for kind in found if isinstance(kind, type) and issubclass(kind, Exception)]
    members = {"__init__": Exception.__init__, "__str__": Exception.__str__}
    error: Exception = type(name, (*kinds, Replayed), members)(text)
    response = SimpleNamespace(status_code=fault.status, headers={})
    facts = {"message": text, "status_code": fault.status, "response": response, "body": None}
    code = {} if hasattr(error, "code") else {"code": fault.code}
    vars(error).update(facts | code, fault=fault, rules=rules)
    return error
