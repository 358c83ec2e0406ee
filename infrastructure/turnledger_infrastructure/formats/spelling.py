"""How a reader notes the way a provider spelled a message, and how a writer spells it again.

A reader notes only what differs from the writer's habit, since every byte is stored. A host may
build or edit messages by hand, so a writer takes a note as a wish and never as a fact.
"""

from collections.abc import Collection
from typing import Any, TypeAlias

from turnledger_domain.blocks import Block
from turnledger_domain.messages import Message
from turnledger_domain.values import clean_json

Json: TypeAlias = dict[str, Any]


def notes(**spelling: object) -> Json | None:
    """A `shape` of the notes that say something."""
    return {key: note for key, note in spelling.items() if note} or None


def noted(owner: Message | Block, key: str) -> Any:
    return owner.shape.get(key) if owner.shape else None


def with_extra(fields: Json, extra: Json | None, *, unsent: Collection[str] = ()) -> Json:
    """Add copies of the provider's unmodelled fields. Modelled ones win, at any depth."""
    if extra:
        for key, value in extra.items():
            if key in unsent:
                continue
            if key not in fields:
                fields[key] = clean_json(value)
            elif isinstance(fields[key], dict) and isinstance(value, dict):
                with_extra(fields[key], value)
    return fields


def bare_text(parts: list[Json]) -> str | None:
    """The one string that says all that these parts do, if there is one."""
    if len(parts) == 1 and len(parts[0]) == 2:
        text = parts[0].get("text")
        if isinstance(text, str) and parts[0].get("type") in ("text", "input_text", "output_text"):
            return text
    return None


def is_blank(text: object) -> bool:
    return not isinstance(text, str) or not text or text.isspace()
