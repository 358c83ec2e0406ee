"""How a reply in each format says why it ended, or that it failed."""

from collections.abc import Callable
from typing import NamedTuple

from turnledger_domain.blocks import ToolCall
from turnledger_domain.values import clean_text
from turnledger_infrastructure.formats.fields import Fields
from turnledger_infrastructure.formats.spelling import Json
from turnledger_infrastructure.models.attributes import at, fields_at, is_object, list_at, text_at

OUT_OF_WINDOW = "model_context_window_exceeded"
_ANTHROPIC_EARLY = {
    *("max_tokens", OUT_OF_WINDOW, "refusal", "server_timeout", "schema_enforcement_failed")
}
# After OpenAI's two come those of Mistral, vLLM, DeepSeek and OpenRouter.
_CHAT_EARLY = {
    *("length", "content_filter"),
    *("model_length", "abort", "insufficient_system_resource", "error"),
}


class Ending(NamedTuple):
    """`said` is the reply's content, in the form that `parse` reads.

    `early` means that the model was stopped before it chose to stop. `left_out` holds the calls
    that the provider kept out of `said` as unfinished, and is None if it kept nothing out.
    """

    said: Json
    reason: str | None = None
    early: bool = False
    error: Json | None = None
    left_out: tuple[ToolCall, ...] | None = None


def error_in(body: object) -> Json | None:
    """The error that a body or an event holds or is, whether nested, flat or bare text."""
    error = at(body, "error")
    if not error and "error" in (at(body, "type"), at(body, "object")):
        error = body
    if not error:
        return None
    return Fields(error, "error").whole() if is_object(error) else {"message": str(error)}


def unexplained() -> Json:
    return {"message": "The reply failed, and the provider gave no cause."}


def _anthropic(body: Json) -> Ending:
    reason = text_at(body, "stop_reason") or None
    left_out = None
    if incomplete := list_at(body, "incomplete_content"):
        left_out = tuple(
            ToolCall(*(clean_text(text_at(b, k)) for k in ("tool_use_id", "name", "partial_json")))
            for b in incomplete
            if at(b, "type") == "incomplete_tool_use"
        )
    said = {"role": "assistant", "content": body.get("content") or []}
    return Ending(said, reason, reason in _ANTHROPIC_EARLY, error_in(body), left_out)


def _chat(body: Json) -> Ending:
    choices = body.get("choices") or [{"message": {"role": "assistant"}}]
    choice = choices[0] if isinstance(choices, list | tuple) else None
    reason = text_at(choice, "finish_reason") or None
    error = error_in(body) or error_in(choice)
    if reason == "error":
        error = error or unexplained()
    if is_object(at(choice, "message")) or (error and choice):
        choices = [{"message": {"role": "assistant"} | fields_at(choice, "message")}]
    return Ending({"choices": choices}, reason, reason in _CHAT_EARLY, error)


def _responses(body: Json) -> Ending:
    status = text_at(body, "status") or None
    error = error_in(body)
    if status == "failed":
        error = error or unexplained()
    reason = text_at(body, "incomplete_details", "reason") or status
    said = {"output": body.get("output") or []}
    return Ending(said, reason, status not in (None, "completed"), error)


class Shape(NamedTuple):
    """`field` is the one that every reply in the format has."""

    field: str
    ending: Callable[[Json], Ending]


SHAPES = {
    "anthropic": Shape("content", _anthropic),
    "openai-chat": Shape("choices", _chat),
    "openai-responses": Shape("output", _responses),
}
