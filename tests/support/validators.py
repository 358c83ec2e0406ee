"""Says why a provider would refuse a rendered request.

Written from the providers' rules and sharing no code with the renderers, so that one mistake is
not made on both sides. Rules that depend on request settings (image limits, thinking at the start
of a tool loop) are left out. A request may be empty, and may end on an assistant message.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

Json = dict[str, Any]
Problems = Iterator[str]

# Providers add block types often and unknown ones must pass through, so a leak is told by what is
# known to belong to someone else.
OWN_TYPES = {
    "anthropic": {
        *("text", "image", "document", "thinking", "redacted_thinking", "compaction"),
        *("tool_use", "tool_result", "server_tool_use", "mcp_tool_use", "mcp_tool_result"),
        *("web_search_tool_result", "search_result", "tool_reference"),
    },
    "openai-chat": {"text", "image_url", "input_audio", "file", "refusal"},
    "openai-responses": {
        *("input_text", "output_text", "input_image", "input_file", "input_audio", "refusal"),
        *("message", "reasoning", "compaction", "web_search_call", "item_reference"),
        *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
    },
    "the ledger": {"media", "opaque", "tool_call"},
}
OWN_FIELDS = {
    "anthropic": {"cache_control", "citations", "signature", "tool_use_id", "is_error"},
    "openai-chat": {"tool_calls", "tool_call_id"},
    "openai-responses": {"annotations", "logprobs", "call_id", "phase"},
    "the ledger": {"extra", "shape", "origin", "misfit"},
    "an SDK": {"parsed", "parsed_arguments", "parsed_output"},
}


def problems(format: str, body: Json, *, reasoned: Collection[str] = ()) -> list[str]:
    """Every rule that `body` breaks, or an empty list.

    A Responses request does not show which items a reasoning item led to once that item is gone.
    Name their ids in `reasoned` to have that rule checked too.
    """
    check, field, optional = {
        "anthropic": (_anthropic, "messages", {"system"}),
        "openai-chat": (_chat, "messages", set()),
        "openai-responses": (lambda body: _responses(body, reasoned), "input", set()),
    }[format]
    found = [*_encoding(body), *_unknown_keys("body", body, {field, *optional})]
    if not _is_objects(body.get(field)):
        return [*found, f"{field} must be a list of objects"]
    return [*found, *check(body)]


def _encoding(body: Json) -> Problems:
    try:
        encoded = json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        yield f"the body is not strict UTF-8 JSON: {error}"
    else:
        if json.loads(encoded) != body:
            yield "the body is not strict UTF-8 JSON: it changes when encoded"


def _is_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _repeats(values: Iterable[object]) -> list[str]:
    return [value for value, count in Counter(map(str, values)).items() if count > 1]


def _unknown_keys(at: str, value: Json, allowed: set[str]) -> Problems:
    for key in sorted(value.keys() - allowed, key=str):
        yield f"{at}: unknown key {key!r}"


def _leaks(at: str, block: Json, format: str) -> Problems:
    kind = block.get("type")
    if not _is_text(kind):
        yield f"{at}: a block needs a type"
    elif kind not in OWN_TYPES[format] and any(kind in own for own in OWN_TYPES.values()):
        yield f"{at}: foreign block {kind!r}"
    for owner, fields in OWN_FIELDS.items():
        if owner != format:
            yield from (f"{at}: foreign field {key!r}" for key in sorted(fields & block.keys()))


def _call_id(at: str, value: object, limit: int) -> Problems:
    if not _is_text(value) or len(value) > limit:
        yield f"{at}: a call id must have 1 to {limit} characters"


def _anthropic(body: Json) -> Problems:
    messages = body["messages"]
    if len(messages) > 100_000:
        yield "there are over 100,000 messages"
    system = _blocks(body.get("system", []))
    if system is None or any(block.get("type") != "text" for block in system):
        yield "system must be a string or text blocks"
        system = []
    for block in system:
        yield from _anthropic_block("system", block, "system")

    for index, message in enumerate(messages):
        yield from _anthropic_message(f"messages[{index}]", message, index == len(messages) - 1)

    # The server joins neighbours with one role, and the rules of order apply to what it joined.
    turns = []
    for role, run in groupby(enumerate(messages), lambda pair: pair[1].get("role")):
        run = list(run)
        blocks = [block for _, message in run for block in _blocks(message.get("content")) or []]
        turns.append((f"messages[{run[0][0]}]", role, blocks))
    yield from _anthropic_order(turns)
    yield from _anthropic_pairing(turns)

    blocks = [*system, *(block for _, _, blocks in turns for block in blocks)]
    calls = [block for block in blocks if str(block.get("type")).endswith("tool_use")]
    for call_id in _repeats(call.get("id") for call in calls):
        yield f"call id {call_id!r} is not unique"
    nested = [part for block in blocks for part in _result_parts(block)]
    if sum(bool(block.get("cache_control")) for block in [*blocks, *nested]) > 4:
        yield "there are over four cache_control marks"


def _blocks(content: object) -> list[Json] | None:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content if _is_objects(content) else None


def _result_parts(block: Json) -> list[Json]:
    content = block.get("content")
    return content if block.get("type") == "tool_result" and _is_objects(content) else []


def _is_server_result(block: Json) -> bool:
    return str(block.get("type")).endswith("_tool_result")


def _anthropic_message(at: str, message: Json, is_last: bool) -> Problems:
    role, blocks = message.get("role"), _blocks(message.get("content"))
    yield from _unknown_keys(at, message, {"role", "content"})
    if role not in ("user", "assistant", "system"):
        yield f"{at}: unknown role {role!r}"
    if blocks is None:
        yield f"{at}: content must be a string or a list of blocks"
        return
    is_prefill = is_last and role == "assistant"
    if not blocks and not is_prefill:
        yield f"{at}: empty message"
    text = blocks[-1].get("text") if blocks else None
    if is_prefill and isinstance(text, str) and text != text.rstrip():
        yield f"{at}: the final assistant message has trailing whitespace"
    for block in blocks:
        yield from _anthropic_block(at, block, role)


def _anthropic_block(at: str, block: Json, role: object) -> Problems:
    yield from _leaks(at, block, "anthropic")
    kind = str(block.get("type"))
    by_model = kind.endswith(("thinking", "tool_use", "_tool_result"))
    by_user = kind in ("tool_result", "image", "document")
    if (by_model and role != "assistant") or (by_user and role != "user"):
        yield f"{at}: {kind} does not belong in a {role} message"
    if kind == "text" and not _is_text(block.get("text")):
        yield f"{at}: blank text"
    if kind in ("image", "document") and not isinstance(block.get("source"), dict):
        yield f"{at}: {kind} needs a source"
    if kind == "thinking" and not isinstance(block.get("thinking"), str):
        yield f"{at}: thinking must be a string"
    if kind == "thinking" and not _is_text(block.get("signature")):
        yield f"{at}: thinking needs its signature"
    if kind == "redacted_thinking" and not _is_text(block.get("data")):
        yield f"{at}: redacted_thinking needs its data"
    if kind == "compaction" and block.get("content") in ("", []):
        yield f"{at}: compaction content may be null but not empty"
    if kind == "compaction" and "content" not in block:
        yield f"{at}: foreign block 'compaction'"
    if kind == "tool_use":
        if not (isinstance(block.get("id"), str) and re.fullmatch(r"[\w-]+", block["id"], re.A)):
            yield f"{at}: call id {block.get('id')!r} does not match the pattern"
        if not _is_text(block.get("name")):
            yield f"{at}: a call needs a name"
        if not isinstance(block.get("input"), dict):
            yield f"{at}: input must be an object"
    if kind == "tool_result":
        content = block.get("content", "")
        if _blocks(content) is None:
            yield f"{at}: a result must be a string or a list of blocks"
        if block.get("is_error") and not (_is_text(content) or _result_parts(block)):
            yield f"{at}: an error result needs content"
        for part in _result_parts(block):
            yield from _anthropic_block(at, part, "user")


def _anthropic_order(turns: list[tuple[str, object, list[Json]]]) -> Problems:
    first = turns[0][2][0] if turns and turns[0][2] else {}
    is_signed_summary = first.get("type") == "compaction" and first.get("signature")
    if turns and turns[0][1] != "user" and not is_signed_summary:
        yield "messages[0]: the first message must be from the user"
    for index, (at, role, _) in enumerate(turns):
        if role != "system" or index == 0:
            continue
        _, before, blocks = turns[index - 1]
        if before != "user" and not (blocks and _is_server_result(blocks[-1])):
            yield f"{at}: system must follow a user message or a server tool result"
        if index + 1 < len(turns) and turns[index + 1][1] != "assistant":
            yield f"{at}: system must precede an assistant message or end the list"


def _anthropic_pairing(turns: list[tuple[str, object, list[Json]]]) -> Problems:
    calls: list[str] = []
    server_calls: set[str] = set()
    for at, _, blocks in [*turns, ("the end", None, [])]:
        results = [str(b.get("tool_use_id")) for b in blocks if b.get("type") == "tool_result"]
        yield from _answers(at, calls, results)
        if any(block.get("type") != "tool_result" for block in blocks[: len(results)]):
            yield f"{at}: results must come first in their message"
        calls = [str(block.get("id")) for block in blocks if block.get("type") == "tool_use"]
        for block in blocks:
            if str(block.get("type")).endswith("_tool_use"):
                server_calls.add(str(block.get("id")))
            elif _is_server_result(block) and str(block.get("tool_use_id")) not in server_calls:
                yield f"{at}: server result {block.get('tool_use_id')!r} answers no call"


def _answers(at: str, calls: list[str], results: list[str]) -> Problems:
    for call_id in sorted(set(calls) - set(results)):
        yield f"{at}: call {call_id!r} has no result"
    for call_id in sorted(set(results) - set(calls)):
        yield f"{at}: result {call_id!r} answers no call"
    for call_id in _repeats(results):
        yield f"{at}: call {call_id!r} has more than one result"


CHAT_KEYS = {
    "system": set(),
    "developer": set(),
    "user": set(),
    "assistant": {"tool_calls", "function_call", "refusal", "audio", "annotations"},
    "tool": {"tool_call_id"},
    "function": set(),
}
CHAT_PARTS = {
    "user": ("text", "image_url", "input_audio", "file"),
    "assistant": ("text", "refusal"),
}


def _chat(body: Json) -> Problems:
    calls: list[str] = []
    results: list[str] = []
    for index, message in enumerate(body["messages"]):
        at = f"messages[{index}]"
        yield from _chat_message(at, message)
        if message.get("role") == "tool":
            results.append(str(message.get("tool_call_id")))
            continue
        yield from _answers(f"before {at}", calls, results)
        made = message.get("tool_calls")
        calls, results = [str(call.get("id")) for call in made] if _is_objects(made) else [], []
        for call_id in _repeats(calls):
            yield f"{at}: call id {call_id!r} is not unique"
    yield from _answers("the end", calls, results)


def _chat_message(at: str, message: Json) -> Problems:
    role, content = str(message.get("role")), message.get("content")
    if role not in CHAT_KEYS:
        yield f"{at}: unknown role {role!r}"
        return
    yield from _unknown_keys(at, message, {"role", "content", "name", *CHAT_KEYS[role]})
    calls = message.get("tool_calls")
    if calls is not None and not (calls and _is_objects(calls)):
        yield f"{at}: tool_calls must be left out or hold calls"
    elif calls:
        for call in calls:
            yield from _chat_call(at, call)

    if content is None:
        excused = calls or message.get("function_call") or message.get("audio")
        if not excused and role != "function":
            yield f"{at}: content is required"
    elif content and _is_objects(content):
        for part in content:
            kind = part.get("type")
            yield from _leaks(at, part, "openai-chat")
            if kind not in CHAT_PARTS.get(role, ("text",)):
                yield f"{at}: {kind} does not belong in a {role} message"
            elif not isinstance(part.get(kind), str if kind in ("text", "refusal") else dict):
                yield f"{at}: the {kind} part lacks its {kind}"
    elif not isinstance(content, str):
        yield f"{at}: content must be a string or a list of one part or more"


def _chat_call(at: str, call: Json) -> Problems:
    yield from _call_id(at, call.get("id"), 40)
    kind = call.get("type")
    if kind not in ("function", "custom") or not isinstance(call.get(kind), dict):
        yield f"{at}: a call must be a function or custom call"
        return
    field = "arguments" if kind == "function" else "input"
    yield from _unknown_keys(at, call, {"id", "type", kind})
    yield from _unknown_keys(at, call[kind], {"name", field})
    if not _is_text(call[kind].get("name")):
        yield f"{at}: a call needs a name"
    if not isinstance(call[kind].get(field), str):
        yield f"{at}: {field} must be a string"


RESPONSES_INPUT_PARTS = ("input_text", "input_image", "input_file", "input_audio")
RESPONSES_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}


def _responses(body: Json, reasoned: Collection[str]) -> Problems:
    items = body["input"]
    for item_id in _repeats(item["id"] for item in items if item.get("id")):
        yield f"item id {item_id!r} is not unique"
    for index, item in enumerate(items):
        yield from _responses_item(f"input[{index}]", item)
    yield from _responses_pairing(items)

    for by_model, run in groupby(enumerate(items), lambda pair: _is_by_model(pair[1])):
        if not by_model:
            continue
        has_reasoning = False
        for index, item in run:
            has_reasoning = has_reasoning or item.get("type") == "reasoning"
            if item.get("id") in reasoned and not has_reasoning:
                yield f"input[{index}]: an item with its server id needs its reasoning item"
        # The rule hangs on the server's id: reasoning that has none may stand alone.
        if item.get("type") == "reasoning" and item.get("id"):
            yield f"input[{index}]: reasoning needs the item that it led to"


def _is_by_model(item: Json) -> bool:
    kind = str(item.get("type", "message"))
    if kind == "message":
        return item.get("role") == "assistant"
    return not kind.endswith(("_output", "_response"))


def _responses_item(at: str, item: Json) -> Problems:
    kind = str(item.get("type", "message"))
    yield from _leaks(at, {"type": kind, **item}, "openai-responses")
    if kind == "message":
        role = item.get("role")
        yield from _unknown_keys(at, item, {"type", "role", "content", "id", "status", "phase"})
        if role not in ("user", "assistant", "system", "developer"):
            yield f"{at}: unknown role {role!r}"
        allowed = ("output_text", "refusal") if role == "assistant" else RESPONSES_INPUT_PARTS
        yield from _responses_parts(at, item.get("content"), allowed, f"a {role} message")
    elif kind == "reasoning":
        if not _is_text(item.get("encrypted_content")):
            yield f"{at}: reasoning needs its encrypted_content"
        if not _is_objects(item.get("summary")):
            yield f"{at}: reasoning needs a summary list"
    elif kind == "compaction" and not _is_text(item.get("encrypted_content")):
        yield f"{at}: compaction needs its encrypted_content"
    elif kind in RESPONSES_CALLS:
        yield from _call_id(at, item.get("call_id"), 64)
        if not _is_text(item.get("name")):
            yield f"{at}: a call needs a name"
        if not isinstance(item.get(RESPONSES_CALLS[kind]), str):
            yield f"{at}: {RESPONSES_CALLS[kind]} must be a string"
    elif kind.removesuffix("_output") in RESPONSES_CALLS:
        yield from _responses_parts(at, item.get("output"), RESPONSES_INPUT_PARTS, "an output")


def _responses_parts(at: str, parts: object, allowed: tuple[str, ...], place: str) -> Problems:
    if isinstance(parts, str):
        return
    if not _is_objects(parts):
        yield f"{at}: {place} must hold a string or a list of parts"
        return
    for part in parts:
        kind = part.get("type")
        yield from _leaks(at, part, "openai-responses")
        if kind not in allowed:
            yield f"{at}: {kind} does not belong in {place}"
        elif kind.endswith("_text") and not isinstance(part.get("text"), str):
            yield f"{at}: the {kind} part lacks its text"


def _responses_pairing(items: list[Json]) -> Problems:
    unanswered: set[str] = set()
    for index, item in enumerate(items):
        kind, call_id = str(item.get("type")), str(item.get("call_id"))
        if kind in RESPONSES_CALLS or kind in ("local_shell_call", "computer_call"):
            if call_id in unanswered:
                yield f"input[{index}]: call id {call_id!r} is not unique among open calls"
            unanswered.add(call_id)
        elif call_id in unanswered and kind.endswith("_call_output"):
            unanswered.remove(call_id)
        elif kind.endswith("_output") and kind.removesuffix("_output") in RESPONSES_CALLS:
            yield f"input[{index}]: result {call_id!r} answers no call"
    for call_id in sorted(unanswered):
        yield f"call {call_id!r} has no result"
