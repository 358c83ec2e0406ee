"""Names the well-known formats that are not read, and that might pass for one that is."""

from collections.abc import Callable
from typing import Any

from turnledger_infrastructure.importers.conversation import BadLine
from turnledger_infrastructure.importers.records import Record

_Json = dict[str, Any]

_CONVERT = "Convert it to an OpenAI Chat or Anthropic message list, or to event lines."


def _has(*keys: str, **values: tuple[str, ...]) -> Callable[[_Json], bool]:
    def test(value: _Json) -> bool:
        return all(key in value for key in keys) and all(
            value.get(key) in allowed for key, allowed in values.items()
        )

    return test


def _holds(key: str, test: Callable[[_Json], bool]) -> Callable[[_Json], bool]:
    def holds(value: _Json) -> bool:
        inner = value.get(key)
        items = inner if isinstance(inner, list) else [inner]
        return any(isinstance(item, dict) and test(item) for item in items)

    return holds


def _untyped(*keys: str) -> Callable[[_Json], bool]:
    return lambda part: "type" not in part and any(key in part for key in keys)


def _lacking_content(test: Callable[[_Json], bool]) -> Callable[[_Json], bool]:
    return lambda value: "content" not in value and test(value)


_GEMINI_TURN = _holds("parts", _untyped("text", "functionCall", "functionResponse", "inlineData"))
_is_request = _holds("messages", _has("role", "content"))
_LANGCHAIN_TYPES = ("human", "ai", "system", "tool")

# The first that matches is named, so the more exact marks come first.
_FORMATS: dict[str, list[Callable[[_Json], bool]]] = {
    "a Gemini CLI session": [_has("sessionId", "projectHash"), _has(type=("gemini",))],
    "an OpenCode session": [
        _lacking_content(_has("sessionID", "id")),
        _has("id", "projectID", "time"),
        _holds("info", _has("sessionID")),
        _holds("info", _has("projectID")),
    ],
    "a ChatGPT data export": [_has("mapping", "current_node"), _has("mapping", "create_time")],
    "a Claude.ai data export": [_has("chat_messages")],
    "a ShareGPT conversation": [_holds("conversations", _has("from")), _has("from", "value")],
    "a GitHub Copilot CLI session": [_has("data", type=("session.start", "user.message"))],
    "a VS Code chat export": [_has("requests", "responderUsername")],
    "a Cline or Roo Code task's display log": [_has("ts", type=("say", "ask"))],
    "a pi or OpenClaw session": [_has("message", "parentId", type=("message",))],
    "an OpenHands trajectory": [_has("source", "action", "args"), _has("source", "observation")],
    "an ATIF trajectory": [_has("schema_version", "steps", "agent")],
    "the output of `codex exec --json`": [_has("thread_id", type=("thread.started",))],
    "the output of `claude --output-format stream-json`": [
        _has("message", "session_id", "parent_tool_use_id"),
        _has("session_id", type=("system",), subtype=("init",)),
    ],
    "a Cursor agent transcript": [
        lambda value: value.keys() == {"role", "message"} and isinstance(value["message"], dict)
    ],
    "a LangChain message list": [
        _has("lc", "kwargs"),
        lambda value: _has(type=_LANGCHAIN_TYPES)(value) and _holds("data", _has("content"))(value),
        _has("additional_kwargs", type=_LANGCHAIN_TYPES),
    ],
    "a Pydantic AI message list": [_holds("parts", _has("part_kind"))],
    "a Gemini API conversation": [_lacking_content(_GEMINI_TURN), _holds("contents", _GEMINI_TURN)],
    "a Vercel AI SDK message list": [
        _lacking_content(_holds("parts", _has("type"))),
        _holds("content", _has("toolCallId", type=("tool-call", "tool-result"))),
        _has("role", "toolInvocations"),
    ],
    "an Amazon Bedrock Converse message list": [
        _holds("content", _untyped("toolUse", "toolResult", "reasoningContent"))
    ],
}  # fmt: skip


def refuse_foreign_format(record: Record) -> None:
    values = record.value[:2] if isinstance(record.value, list) else [record.value]
    if any(isinstance(value, dict) and "turnledger_export" in value for value in values):
        raise BadLine(
            record.line,
            "This is a Turnledger export that has been reformatted. Import the file as "
            "`turnledger export --record` wrote it, with one record on each line.",
        )
    # A data set may give each conversation twice, once in a form that is read.
    if isinstance(record.value, dict) and not _is_request(record.value):
        for name, marks in _FORMATS.items():
            if any(mark(record.value) for mark in marks):
                raise BadLine(record.line, f"This is {name}, which cannot be imported. {_CONVERT}")
