"""What one Responses item in a rollout is, and whose words it holds."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import astuple

from turnledger_domain.messages import Role, Usage
from turnledger_infrastructure.formats.fields import Json, is_blank
from turnledger_infrastructure.importers.agent_content import (
    is_redacted,
    key_of,
    list_of,
    object_of,
    text_of,
)
from turnledger_infrastructure.importers.agent_lines import Place

CALLS = ("function_call", "custom_tool_call", "local_shell_call")
OUTPUTS = ("function_call_output", "custom_tool_call_output")
COMPACTIONS = ("compaction", "compaction_summary")
KNOWN = (
    *("message", "reasoning", "web_search_call", "tool_search_call", "tool_search_output"),
    *("image_generation_call", "agent_message", "ghost_snapshot", *CALLS, *OUTPUTS, *COMPACTIONS),
)
SUMMARY_OPENING = "Another language model started to solve this problem"

_SENDABLE = (*KNOWN, "input_audio", "input_text")
_TAGS = (
    "environment_context|turn_aborted|subagent_notification|skill|permissions instructions"
    "|user_instructions|user_shell_command|user_action|hook_prompt|goal_context"
    "|recommended_plugins|codex_internal_context|collaboration_mode"
)
_OPENINGS = (
    "# AGENTS.md",
    "Warning: apply_patch was requested via ",
    "Warning: The maximum number of unified exec processes",
    "Warning: Your account was flagged for potentially high-risk",
)
_INJECTED = re.compile(rf"\s*(?:<(?:{_TAGS})[\s>]|{'|'.join(map(re.escape, _OPENINGS))})")
_PREAMBLES = "Context from my IDE setup|Files mentioned by the user"
_FROM_THE_IDE = re.compile(rf"\s*# (?:{_PREAMBLES}):.*\n## My request for Codex:\n", re.S)
_IMAGE_TAG = re.compile(r"<image(?: name=[^\n]*)?>|</image>")


def kind_of(item: Json) -> str:
    return text_of(item.get("type")) or ("message" if "role" in item else "")


def is_sendable(value: Json) -> bool:
    """Whether an item or a part that the ledger does not model is one that OpenAI takes back."""
    if kind_of(value) in COMPACTIONS:
        sealed = text_of(value.get("encrypted_content"))
        return not is_blank(sealed) and not is_redacted(sealed)
    return kind_of(value) in _SENDABLE


def is_prompt(item: Json) -> bool:
    return kind_of(item) == "message" and item.get("role") != "assistant"


def parts_of(item: Json) -> list[object]:
    content = item.get("content")
    listed = content if isinstance(content, list) else [] if content is None else [content]
    return [{"type": "input_text", "text": p} if isinstance(p, str) else p for p in listed]


def voiced(item: Json) -> Iterator[tuple[Role, object]]:
    """Each part of a prompt, with whether the user wrote it or the harness did."""
    for part in parts_of(item):
        text = text_of(object_of(part).get("text"))
        if item.get("role") != "user" or is_injected(text):
            yield "context", part
        elif preamble := _FROM_THE_IDE.match(text):
            yield "context", object_of(part) | {"text": preamble[0]}
            yield "user", object_of(part) | {"text": text[preamble.end() :]}
        else:
            yield "user", part


def roles_of(item: Json) -> list[Role]:
    return [role for role, _ in voiced(item)]


def is_injected(text: str) -> bool:
    return _INJECTED.match(text) is not None


def is_image_tag(text: str) -> bool:
    return _IMAGE_TAG.fullmatch(text) is not None


def words_of(item: Json) -> str:
    texts = (text_of(object_of(part).get("text")) for part in parts_of(item))
    return "\n".join(text for text in texts if text and not is_image_tag(text))


def squeezed(text: str) -> str:
    return "".join(text.split())


def likeness(item: Json) -> str:
    """What an item shares with its copy in a compaction, which may have lost images and ids."""
    kind = kind_of(item)
    if kind == "message":
        return key_of(item.get("role"), squeezed(words_of(item)))
    marks = (text_of(item.get(name)) for name in ("call_id", "encrypted_content", "id"))
    return key_of(kind, next(filter(None, marks), ""))


def as_item(event: Json) -> Json:
    """The item that a `user_message` event stands for."""
    images = event.get("images")
    parts = [
        {"type": "input_image", "image_url": url}
        for url in (images if isinstance(images, list) else ())
    ]
    if text := text_of(event.get("message")):
        parts.append({"type": "input_text", "text": text})
    return {"type": "message", "role": "user", "content": parts}


class Item(NamedTuple):
    """An item's place. If it is in a compaction's history, `within` is its index there."""

    key: str
    place: Place
    likeness: str = ""
    within: int | None = None

    def read(self) -> tuple[Json, Json]:
        """The record, and the item."""
        record = self.place.read()
        payload = object_of(record.get("payload", record))
        if self.within is not None:
            return record, object_of(list_of(payload.get("replacement_history"))[self.within])
        return record, as_item(payload) if record.get("type") == "event_msg" else payload


class Unit(msgspec.Struct, eq=False):
    """A prompt, a response with its `outputs`, an output that answers no call, or a summary.

    A prompt's `runs` divide its parts into messages. `before` is the context that a summary ended.
    A response's `counts` each have the index of the item that they were written after.
    """

    kind: Literal["prompt", "response", "stray", "summary"]
    items: list[Item]
    runs: list[tuple[Role, int, int]] = []
    outputs: list[Item] = []
    calls: list[str] = []
    model: str | None = None
    counts: list[tuple[int, Usage]] = []
    before: "list[Unit] | None" = None

    @property
    def opens_a_turn(self) -> bool:
        return any(role == "user" for role, _, _ in self.runs)

    def usage_of(self, wanted: Sequence[int]) -> Usage | None:
        """An earlier import took the counts of the items that it stored."""
        counts = [astuple(usage) for at, usage in self.counts if at in wanted]
        return Usage(*map(sum, zip(*counts, strict=True))) if counts else None
