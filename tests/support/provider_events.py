"""Takes a whole reply apart into the events by which its provider would stream it."""

import json

PIECE = 5


def events_of(format, body, arguments=None):
    """`arguments` maps a call's id to the text to stream for it, where the body holds an object."""
    if format == "anthropic":
        return list(_anthropic(body, arguments or {}))
    if format == "openai-chat":
        return list(_chat(body))
    return [event | {"sequence_number": n} for n, event in enumerate(_responses(body))]


def _pieces(text):
    return [text[start : start + PIECE] for start in range(0, len(text or ""), PIECE)]


def _anthropic(body, arguments):
    usage = body["usage"] or {"input_tokens": 0, "output_tokens": 0}
    opening = {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": body | opening}
    yield {"type": "ping"}
    for index, block in enumerate(body["content"]):
        emptied, deltas = _block(block, arguments)
        yield {"type": "content_block_start", "index": index, "content_block": block | emptied}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": body["stop_reason"], "stop_sequence": None},
        "usage": {"input_tokens": None, "output_tokens": usage["output_tokens"]},
    }
    yield {"type": "message_stop"}


def _block(block, arguments):
    """The fields that a block starts without, and the deltas that fill them."""

    def deltas(kind, key, text):
        return [{"type": kind, key: piece} for piece in _pieces(text)]

    if block["type"] == "text":
        cited = [{"type": "citations_delta", "citation": c} for c in block.get("citations") or ()]
        emptied = {"text": "", "citations": []} if cited else {"text": ""}
        return emptied, cited + deltas("text_delta", "text", block["text"])
    if block["type"] == "thinking":
        signed = {"type": "signature_delta", "signature": block["signature"]}
        thought = deltas("thinking_delta", "thinking", block["thinking"])
        return {"thinking": "", "signature": ""}, [*thought, signed]
    if block["type"].endswith("tool_use"):
        text = arguments.get(block["id"], json.dumps(block["input"]))
        written = deltas("input_json_delta", "partial_json", "" if text == "{}" else text)
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": ""}, *written]
    if block["type"] == "compaction":
        return dict.fromkeys(block.keys() - {"type"}), [block | {"type": "compaction_delta"}]
    return {}, []


def _chat(body):
    head = {key: body[key] for key in ("id", "model", "created")}
    head["object"] = "chat.completion.chunk"
    for choice in body["choices"]:
        ending = ({}, choice["finish_reason"])
        for delta, reason in [*((d, None) for d in _chat_deltas(choice["message"])), ending]:
            part = {"index": choice["index"], "delta": delta, "finish_reason": reason}
            yield head | {"choices": [part], "usage": None}
    if body["usage"]:
        yield head | {"choices": [], "usage": body["usage"]}


def _chat_deltas(message):
    yield {"role": "assistant", "content": "", "refusal": None}
    for key in ("reasoning_content", "content", "refusal"):
        yield from ({key: piece} for piece in _pieces(message.get(key)))
    for index, call in enumerate(message.get("tool_calls", ())):
        function = call["function"]
        yield {"tool_calls": [call | {"index": index, "function": function | {"arguments": ""}}]}
        for piece in _pieces(function["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def _responses(body):
    blank = dict.fromkeys(("usage", "error", "incomplete_details"))
    opening = body | blank | {"status": "in_progress", "output": []}
    yield {"type": "response.created", "response": opening}
    yield {"type": "response.in_progress", "response": opening}
    for index, item in enumerate(body["output"]):
        for kind, fields in _item(item):
            yield {"type": f"response.{kind}", "output_index": index, **fields}
    yield {"type": f"response.{body['status']}", "response": body}


def _item(item):
    emptied = {
        "message": {"content": [], "status": "in_progress"},
        "function_call": {"arguments": "", "status": "in_progress"},
        "reasoning": {"summary": [], "encrypted_content": "provisional"},
    }.get(item["type"], {"status": "in_progress"})
    yield "output_item.added", {"item": item | emptied}
    of = {"item_id": item.get("id")}
    if item["type"] == "function_call":
        for piece in _pieces(item["arguments"]):
            yield "function_call_arguments.delta", of | {"delta": piece}
        yield "function_call_arguments.done", of | {"arguments": item["arguments"]}
    for index, part in enumerate(item["content"] if item["type"] == "message" else ()):
        key = "refusal" if part["type"] == "refusal" else "text"
        place = of | {"content_index": index}
        yield "content_part.added", place | {"part": part | {key: ""}}
        for piece in _pieces(part[key]):
            yield f"{part['type']}.delta", place | {"delta": piece, "logprobs": []}
        yield f"{part['type']}.done", place | {key: part[key], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
