"""The limits on what may be stored, checked before anything is written."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, TypeAlias, TypeVar

import msgspec

from turnledger_domain.errors import InvalidArgument, InvalidMessage

T = TypeVar("T")

MAX_BYTES = 64 * 1024 * 1024
MAX_DEPTH = 200
MAX_ID_LENGTH = 256
MAX_LABELS = 256
MAX_LABEL_LENGTH = 16_384
MAX_FORK_DEPTH = 2_000

Labels: TypeAlias = Mapping[str, str] | Iterable[str]
"""Names with values, or bare names, whose value is the empty string."""


def clean_text(text: str) -> str:
    """Replace each lone surrogate, which UTF-8 cannot hold, with U+FFFD."""
    if type(text) is not str:
        text = str.__str__(text)  # msgspec will not encode a subclass, such as a Summary.
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def clean_json(value: Any, depth: int = 0) -> Any:
    """Copy a JSON value with its text cleaned, and refuse what JSON would silently alter."""
    if isinstance(value, str):
        return clean_text(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidMessage(f"JSON has no {value}. Use a string or None in its place.")
        return value
    if depth >= MAX_DEPTH:
        raise InvalidMessage(
            f"JSON is nested over {MAX_DEPTH} deep. Flatten it or send it as text."
        )
    if isinstance(value, (list, tuple)):
        return [item if type(item) is int else clean_json(item, depth + 1) for item in value]
    if isinstance(value, (dict, Mapping)):  # Asking the abstract class alone is slow.
        cleaned = {}
        for key, item in value.items():  # Most keys and values are ASCII, and need no call.
            if type(key) is not str or not key.isascii():
                key = _json_key(key)
            plain = type(item) is str and item.isascii()
            cleaned[key] = item if plain else clean_json(item, depth + 1)
        return cleaned
    if isinstance(value, bytes | bytearray | memoryview):
        raise InvalidMessage("JSON has no bytes. Decode them to text or encode them as base64.")
    raise InvalidMessage(f"JSON has no {type(value).__name__}. Convert it to plain values first.")


copy_json = msgspec.to_builtins
"""Copies a value that is already clean. Its texts are shared, so their length costs nothing."""


def _json_key(key: object) -> str:
    if not isinstance(key, str):
        raise InvalidMessage(f"JSON keys are text, not {type(key).__name__}. Convert them first.")
    return clean_text(key)


def checked_text(value: object, what: str) -> str:
    """Refuse all but text, naming it `what`. A lone surrogate becomes U+FFFD."""
    if not isinstance(value, str):
        raise InvalidArgument(f"The {what} must be text, not {type(value).__name__}.")
    return clean_text(value)


def checked_id(value: object, what: str) -> str:
    """Any text of 1 to 256 characters is an id."""
    text = checked_text(value, what)
    if not 0 < len(text) <= MAX_ID_LENGTH:
        raise InvalidArgument(
            f"The {what} must have 1 to {MAX_ID_LENGTH} characters, and this one has {len(text)}."
        )
    return text


def checked_count(value: object, what: str, *, least: int = 0) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value < 2**62:
        raise InvalidArgument(f"{what} must be a whole number from {least} up, not {value!r}.")
    return value


def checked_list(items: Iterable[T]) -> list[T]:
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | dict):
        raise InvalidArgument(f"Expected a list, not {type(items).__name__}.")
    return list(items)


def checked_labels(labels: Labels | None) -> dict[str, str]:
    if labels is None:
        return {}
    if isinstance(labels, str):
        labels = [labels]
    if not isinstance(labels, Iterable):
        raise InvalidArgument("Labels are a mapping of names to values, or a list of names.")
    pairs = labels.items() if isinstance(labels, Mapping) else ((name, "") for name in labels)
    checked = {}
    for name, value in pairs:
        checked[checked_id(name, "label name")] = checked_text(value, f"value of label {name!r}")
        if len(checked) > MAX_LABELS:
            raise InvalidArgument(f"Over {MAX_LABELS} labels were given at once. Give fewer.")
    return checked


def require_room_for(added: Mapping[str, str], had: int, will_have: int) -> None:
    """A session that is already past a limit keeps what it has, and cannot go further."""
    if will_have > max(had, MAX_LABELS):
        raise InvalidArgument(
            f"A session can have {MAX_LABELS} labels, and this would make {will_have}. "
            "Remove some, or keep the data in an event of your own."
        )
    for name, value in added.items():
        if len(value) > MAX_LABEL_LENGTH:
            raise InvalidArgument(
                f"The value of label {name!r} has {len(value):,} characters, over the limit of "
                f"{MAX_LABEL_LENGTH:,}. Keep it in a message or an event of your own."
            )


def checked_time(value: object, what: str) -> datetime:
    """Take a datetime or ISO 8601 text. One with no zone is read as UTC."""
    if type(value) is datetime and value.tzinfo is UTC:
        return value
    try:
        time = datetime.fromisoformat(value) if isinstance(value, str) else value
        if isinstance(time, datetime):
            return time.replace(tzinfo=UTC) if time.tzinfo is None else time.astimezone(UTC)
    except (ValueError, OverflowError):
        pass
    raise InvalidArgument(f"{what} must be a time such as 2026-03-01T14:00:00Z, not {value!r}.")


def refuse_oversized(value: msgspec.Struct | bytes, what: str) -> None:
    size = len(value if isinstance(value, bytes) else msgspec.json.encode(value))
    if size > MAX_BYTES:
        raise InvalidMessage(
            f"{what} of {size / 2**20:.1f} MiB is over the limit of {MAX_BYTES // 2**20} MiB. "
            "Store the content elsewhere and refer to it."
        )


def checked_choices(
    value: str | Iterable[str] | None, what: str, known: Sequence[str]
) -> list[str]:
    """One choice or several. None chooses nothing."""
    chosen = [] if value is None else [value] if isinstance(value, str) else checked_list(value)
    for choice in chosen:
        if choice not in known:
            raise InvalidArgument(f"There is no {what} {choice!r}. Use one of: {', '.join(known)}.")
    return chosen
