"""The fixed words that stand in for what cannot be sent as it is.

Models read these, and prompt caches and replayed requests depend on them: a change of wording is
a change of rendering.
"""

from turnledger_domain.blocks import Media, ToolCall, ToolResult

OPENING = "[The conversation begins.]"
SUMMARY = "[This summarises the earlier conversation.]"
SYSTEM = "[System message]"
ERROR = "Error:"
SILENT_ERROR = "Error: the tool failed and gave no output."
NO_RESULT = "No result was recorded for this call. It may or may not have run."
MEDIA_FOLLOWS = "[Attached to the next user message.]"


def unanswered(call: ToolCall) -> str:
    return f"[Tool call: {call.name}({call.arguments}). {NO_RESULT}]"


def stray(result: ToolResult, tool: str | None) -> str:
    what = "error" if result.is_error else "result"
    call = f"tool call {result.call_id}" + (f" ({tool})" if tool else "")
    if result.outcome == "late":
        return f"[Correction: the outcome of {call} was reported as unknown. Its {what} came late:]"
    return f"[The {what} of {call}, which is not shown in this conversation:]"


def media_of(call: ToolCall) -> str:
    return f"[From the result of tool call {call.id}:]"


def omitted(media: Media) -> str:
    name = media.filename or media.media_type
    if not name and media.url and not media.url.startswith("data:"):
        name = media.url
    return f"[{media.kind.capitalize()} omitted" + (f": {name[:200]}]" if name else "]")
