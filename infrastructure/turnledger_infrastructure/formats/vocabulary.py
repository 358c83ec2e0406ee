"""What each stop reason and each type of block means for the tools that a reply asks for.

A test holds these tables against the installed SDKs, so that nothing new goes unjudged.
"""

from enum import Enum, auto


class Stop(Enum):
    CHOSEN = auto()  # The model ended the reply, and its calls open.
    CUT = auto()  # It was interrupted. The calls that it had finished open.
    VOID = auto()  # The provider disowned the reply, and no call opens.
    REFUSED = auto()  # The model ended the reply by refusing, and no call opens.
    PAUSED = auto()  # The server has more to do before any call is due.
    UNKNOWN = auto()  # It may mean any of these, so no call opens.

    @property
    def opens_calls(self) -> bool:
        return self in (Stop.CHOSEN, Stop.CUT)

    @property
    def is_early(self) -> bool:
        return self in (Stop.CUT, Stop.VOID)


OUT_OF_WINDOW = "model_context_window_exceeded"

# Gateways pass one provider's words on in another's format, so one table serves all formats.
_STOPS = {
    Stop.CHOSEN: (
        *("end_turn", "stop_sequence", "tool_use"),
        *("stop", "tool_calls", "function_call", "completed"),
        *("eos", "eos_token", "end", "complete", "finished", "normal", "tool_call"),
    ),
    Stop.CUT: (
        *("max_tokens", OUT_OF_WINDOW, "server_timeout"),
        *("length", "max_output_tokens", "max_messages", "steered", "reasoning_deadline_exceeded"),
        *("incomplete", "in_progress", "queued"),
        *("model_length", "abort", "insufficient_system_resource"),
    ),
    Stop.VOID: (
        *("refusal", "schema_enforcement_failed"),
        *("content_filter", "failed", "cancelled", "error"),
        *("content_filtered", "guardrail_intervened", "sensitive", "safety", "recitation"),
        *("blocklist", "prohibited_content", "spii", "malformed_function_call"),
    ),
    Stop.PAUSED: ("pause_turn", "compaction"),
}
STOPS = {reason: stop for stop, reasons in _STOPS.items() for reason in reasons}


def stop_of(reason: object) -> Stop:
    """Many compatible servers give no reason for an ordinary reply."""
    if not isinstance(reason, str) or not reason.strip():
        return Stop.CHOSEN
    return STOPS.get(reason.lower(), Stop.UNKNOWN)


def stop_of_response(status: object, reason: object) -> Stop:
    """Responses gives a status, and a reason if that is `incomplete`."""
    stop = stop_of(reason or status)
    return Stop.VOID if status == "incomplete" and not stop.is_early else stop


def unusual(stop: Stop) -> Stop | None:
    return None if stop is Stop.CHOSEN else stop


class Kind(Enum):
    CONTENT = auto()  # It asks for nothing.
    CALL = auto()  # It opens a call in the session.
    REQUEST = auto()  # It opens no call, but the host may have to act on it and answer.
    SERVER_CALL = auto()  # The server runs it, and a later block holds the result.
    RESULT = auto()
    BOUNDARY = auto()  # It changes what the blocks before it mean.


_BLOCKS: dict[str, dict[Kind, tuple[str, ...]]] = {
    "anthropic": {
        Kind.CONTENT: (
            *("text", "thinking", "redacted_thinking", "container_upload", "mcp_tool_listing"),
        ),
        Kind.CALL: ("tool_use",),
        Kind.SERVER_CALL: ("server_tool_use", "mcp_tool_use"),
        Kind.RESULT: (
            *("web_search_tool_result", "web_fetch_tool_result", "advisor_tool_result"),
            *("code_execution_tool_result", "bash_code_execution_tool_result", "mcp_tool_result"),
            *("text_editor_code_execution_tool_result", "tool_search_tool_result"),
        ),
        Kind.BOUNDARY: ("compaction", "fallback"),
    },
    "openai-chat": {Kind.CALL: ("function", "custom")},
    "openai-responses": {
        Kind.CONTENT: (
            *("message", "reasoning", "reasoning_deadline", "current_time_reminder"),
            *("additional_tools", "configuration_update", "mcp_list_tools"),
            # Each of these holds its own result.
            *("web_search_call", "file_search_call", "image_generation_call"),
            *("code_interpreter_call", "mcp_call"),
        ),
        Kind.CALL: ("function_call", "custom_tool_call"),
        Kind.REQUEST: (
            *("computer_call", "local_shell_call", "shell_call", "apply_patch_call"),
            *("tool_search_call", "video_metadata_call", "video_read_call", "mcp_approval_request"),
        ),
        Kind.SERVER_CALL: ("program", "clock_call"),
        Kind.RESULT: (
            *("function_call_output", "custom_tool_call_output", "computer_call_output"),
            *("local_shell_call_output", "shell_call_output", "apply_patch_call_output"),
            *("tool_search_output", "video_metadata_call_output", "video_read_call_output"),
            *("mcp_approval_response", "program_output", "clock_call_output"),
        ),
        Kind.BOUNDARY: ("compaction",),
    },
}
BLOCKS = {
    format: {name: kind for kind, names in kinds.items() for name in names}
    for format, kinds in _BLOCKS.items()
}
