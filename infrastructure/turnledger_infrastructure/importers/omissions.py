"""Finds what would be left out of a conversation unnoticed, so that the file is refused instead."""

import re
import reprlib
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from turnledger_infrastructure.importers.containers import spelling
from turnledger_infrastructure.importers.conversation import BadLine

# The names under which programs keep what was said, and what tools were given or gave.
_WORDS = re.compile(
    r"(?:tool|function)?(?:contents?|texts?|parts|messages?|msg|body|value|prompt|query|question"
    r"|answer|reply|response|completion|utterance|blocks|segments|inputs?|arg(?:ument)?s|params"
    r"|outputs?|results?|stdout|stderr|observation|command|delta)"
)
_CALLS = re.compile(r"(?:tool|function)(?:calls?|uses?|invocations|requests|results|responses)")
_ACTORS = re.compile(
    r"human|ai|bot|model|agent|llm|(?:user|assistant|agent)(?:message|msg|turn)"
    r"|(?:tool|function)(?:call|use|result|response|output)?"
)
_WRAPPERS = ("data", "payload", "item", "event")
_BOOKKEEPING = re.compile(
    r"log|debug|trace|info|warn(?:ing)?|error|status|progress|heartbeat|ping|meta(?:data)?|usage"
    r"|metrics?|telemetry|title|summary|note|comment|config|checkpoint|thinking|reasoning"
    r"|(?:session|run|turn|step)?(?:start(?:ed)?|end(?:ed)?|init|meta|info)"
)
_BLOCK_TYPES = (
    *("text", "image", "document", "thinking", "redacted_thinking", "tool_use", "tool_result"),
    *("image_url", "input_audio", "file", "refusal"),
)
_SERVER_BLOCK = re.compile(
    r"\w+_tool_(?:use|result)|compaction|container_upload|search_result|tool_reference|fallback"
)
_BLOCK_SPELLINGS = {kind.replace("_", ""): kind for kind in _BLOCK_TYPES}


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def unread_key(fields: dict[str, Any]) -> str | None:
    """A key that seems to hold part of the conversation."""
    for key, value in fields.items():
        if value and isinstance(value, str | list | dict):
            is_wrapper = key in _WRAPPERS and (not isinstance(value, dict) or unread_key(value))
            if is_wrapper or _WORDS.fullmatch(_bare(key)):
                return key
    return unread_calls(fields)


def unread_calls(fields: dict[str, Any]) -> str | None:
    calls = (key for key, value in fields.items() if value and isinstance(value, list | dict))
    return next((key for key in calls if _CALLS.fullmatch(_bare(key))), None)


def require_bookkeeping(line: int, kind: str, fields: dict[str, Any]) -> None:
    """An event of an unknown type may be skipped only if nobody speaks or acts in it."""
    if _BOOKKEEPING.fullmatch(_bare(kind)) and "role" not in fields:
        return
    texts = (key for key, value in fields.items() if key != "type" and _has_prose(value))
    acts = _ACTORS.fullmatch(_bare(kind)) and next((key for key in fields if key != "type"), None)
    if key := unread_key(fields) or next(texts, None) or acts:
        raise BadLine(
            line,
            f"An event of unknown type {reprlib.repr(kind)} has {reprlib.repr(key)}, which would "
            "be lost. Use the type system, user, assistant, tool_use or tool_result.",
        )


def _has_prose(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_prose, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and sum(word.isalpha() for word in value[:500].split()) >= 4


def respelt(content: object) -> object:
    """Blocks, without the differences of case and punctuation in their types that mean nothing."""
    if not isinstance(content, list):
        return content
    blocks = []
    for block in content:
        kind = isinstance(block, dict) and _BLOCK_SPELLINGS.get(_bare(spelling(block.get("type"))))
        inner = {"content": respelt(block.get("content"))} if kind == "tool_result" else {}
        blocks.append(
            {**block, "type": kind, **(inner if "content" in block else {})} if kind else block
        )
    return blocks


def require_understood(line: int, message: dict[str, Any]) -> None:
    """A message's words must be in its `content`, and its calls where its format has them."""
    others = {
        k: v for k, v in message.items() if k not in ("content", "tool_calls", "function_call")
    }
    is_silent = not any(map(message.get, ("content", "tool_calls", "function_call")))
    calls = (
        None
        if message.get("tool_calls") or message["role"] != "assistant"
        else unread_calls(others)
    )
    if key := calls or (is_silent and unread_key(others)):
        raise BadLine(
            line,
            f"This message has {reprlib.repr(key)}, which is not read and would be lost. Put its "
            'words in "content", and its calls in "tool_calls" or tool_use blocks.',
        )
    require_readable_blocks(line, message.get("content"))


def require_readable_blocks(line: int, content: object) -> None:
    for block in _unknown(content):
        kind = block["type"]
        meant = get_close_matches(kind.lower(), _BLOCK_TYPES, 1, 0.75)
        if meant or unread_key(block):
            advice = f"Was {meant[0]!r} meant?" if meant else "Give it a known type, or remove it."
            raise BadLine(
                line,
                f"A block has the unknown type {reprlib.repr(kind)} and is not read. {advice}",
            )


def unknown_types(content: object) -> list[str]:
    return [block["type"] for block in _unknown(content)]


def _unknown(content: object) -> Iterator[dict[str, Any]]:
    for block in content if isinstance(content, list) else ():
        kind = block.get("type") if isinstance(block, dict) else None
        if kind == "tool_result":
            yield from _unknown(block.get("content"))
        elif isinstance(kind, str) and not (kind in _BLOCK_TYPES or _SERVER_BLOCK.fullmatch(kind)):
            yield block
