"""Finds each conversation's entries in whatever a file wraps them in, and tells their format."""

from collections.abc import Iterator
from typing import Any

import msgspec

from turnledger_domain.errors import InvalidMessage
from turnledger_domain.values import clean_json
from turnledger_infrastructure.importers.codex.reader import ENVELOPES
from turnledger_infrastructure.importers.conversation import BadLine
from turnledger_infrastructure.importers.records import Record

# A request body, a SWE-agent trajectory and a tau-bench run.
_LIST_KEYS = ("messages", "history", "traj")
# Where a log of requests keeps the answer.
_REPLY_KEYS = ("choices", "response", "completion", "reply")

_CHAT_ROLES = ("tool", "function", "developer")
_CHAT_KEYS = ("tool_calls", "tool_call_id", "function_call")
_CHAT_PARTS = ("image_url", "input_audio", "file", "refusal")
_ANTHROPIC_BLOCKS = ("thinking", "redacted_thinking", "compaction", "container_upload")
_RESPONSES_PARTS = ("input_text", "output_text", "input_image", "input_file")
_RESPONSES_ITEMS = ("reasoning", "function_call", "function_call_output", "custom_tool_call")
_CLAUDE_CODE_KEYS = (
    {"uuid", "parentUuid", "message"},
    {"uuid", "parentUuid", "sessionId"},
    {"summary", "leafUuid"},
    {"snapshot", "messageId"},
)
_AS_WRITTEN = "Import it as the agent wrote it: a file of its own, with one record on each line."


class Body(msgspec.Struct, frozen=True):
    """One conversation, not yet read: its messages or events, and a top-level `system`."""

    line: int
    entries: list[Record]
    system: Record | None = None


def unwrap(records: list[Record]) -> Iterator[Body]:
    if not _are_conversations(records):
        yield Body(records[0].line, records)
        return
    for record in records:
        if not isinstance(record.value, list):
            yield _body(record)
        elif _are_conversations(items := record.items()):
            yield from map(_body, items)
        else:
            yield Body(record.line, items)


def checked_json(record: Record) -> Any:
    """The value within the ledger's limits. What lies outside the entries is not held to them."""
    try:
        return clean_json(record.value)
    except InvalidMessage as error:
        raise BadLine(record.line, str(error)) from None


def _are_conversations(records: list[Record]) -> bool:
    # The first record decides, so that an error names the odd one out.
    return bool(records) and _is_conversation(records[0].value)


def _is_conversation(value: object) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, list)
    is_entry = "role" in value or ("type" in value and "content" in value)
    return not is_entry and any(key in value for key in _LIST_KEYS)


def _body(record: Record) -> Body:
    value = record.value
    if not _is_conversation(value):
        raise BadLine(
            record.line,
            'Expected a conversation like those before it: an array, or an object with "messages".',
        )
    if isinstance(value, list):
        return Body(record.line, record.items())
    keys = [key for key in _LIST_KEYS if key in value]
    key, *others = [key for key in keys if value[key]] or keys[:1]
    for other in others:
        if value[other] != value[key]:
            raise BadLine(record.line, f'"{key}" and "{other}" differ. Keep the one to import.')
    entries = record.field(key)
    if not isinstance(entries.value, list):
        raise BadLine(entries.line, f'"{key}" must be an array of messages.')
    last = entries.value[-1] if entries.value else None
    is_unanswered = isinstance(last, dict) and spelling(last.get("role")) in ("user", "tool")
    if is_unanswered and (reply := next(filter(value.get, _REPLY_KEYS), None)):
        raise BadLine(record.line, f'The reply in "{reply}" would be lost. Add it to "{key}".')
    system = None if value.get("system") is None else record.field("system")
    return Body(record.line, entries.items(), system)


def spelling(value: object) -> str:
    """A role or an event type, without the differences of case and padding that mean nothing."""
    return value.strip().lower() if isinstance(value, str) else ""


def refuse_agent_session(record: Record) -> None:
    """Stop at a coding agent's own file, whose lines would pass for events and lose their tree."""
    value = record.value
    if not isinstance(value, dict):
        return
    is_old_rollout = value.keys() >= {"id", "timestamp", "instructions"} and not (
        value.keys() & {"type", "role", "messages"}
    )
    if is_old_rollout or ("payload" in value and value.get("type") in ENVELOPES):
        raise BadLine(record.line, f"This is a Codex rollout. {_AS_WRITTEN}")
    if any(value.keys() >= keys for keys in _CLAUDE_CODE_KEYS):
        raise BadLine(record.line, f"This is a Claude Code session. {_AS_WRITTEN}")


def detect_format(body: Body) -> str:
    """The provider of a message list. Plain text suits both, and counts as `openai-chat`."""
    lines = {"anthropic": body.system.line} if body.system else {}
    for entry in body.entries:
        for mark in _marks(entry.value):
            lines.setdefault(mark, entry.line)
    if "openai-responses" in lines:
        raise BadLine(
            lines["openai-responses"],
            "This is an OpenAI Responses item, which cannot be imported from a file. "
            'Read the list with Message.parse("openai-responses", items).',
        )
    if "anthropic" in lines and "openai-chat" in lines:
        raise BadLine(
            max(lines["anthropic"], lines["openai-chat"]),
            f"The conversation mixes Anthropic's format (line {lines['anthropic']}) with OpenAI "
            f"Chat's (line {lines['openai-chat']}). Convert it to one of them.",
        )
    return "anthropic" if lines and "openai-chat" not in lines else "openai-chat"


def _marks(message: Any) -> Iterator[str]:
    if not isinstance(message, dict):
        return
    if "role" not in message and message.get("type") in _RESPONSES_ITEMS:
        yield "openai-responses"
    if spelling(message.get("role")) in _CHAT_ROLES or any(map(message.get, _CHAT_KEYS)):
        yield "openai-chat"
    if "stop_reason" in message:
        yield "anthropic-like"
    content = message.get("content")
    for block in content if isinstance(content, list) else ():
        if isinstance(block, dict) and isinstance(block.get("type"), str):
            yield from _block_marks(block["type"], block)


def _block_marks(kind: str, block: dict[str, Any]) -> Iterator[str]:
    has_source = kind in ("image", "document", "search_result") and "source" in block
    if kind in _RESPONSES_PARTS:
        yield "openai-responses"
    elif kind in _CHAT_PARTS:
        yield "openai-chat"
    elif has_source or kind in _ANTHROPIC_BLOCKS or kind.endswith(("tool_use", "tool_result")):
        yield "anthropic"
    elif "cache_control" in block or "citations" in block:
        # Gateways carry these in Chat requests too, so they decide only when nothing else does.
        yield "anthropic-like"
