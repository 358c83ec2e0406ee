"""Takes foreign JSON apart, naming the place of any fault and keeping its own spelling.

A reader notes only what differs from the writer's habit, since every byte is stored. A host may
build or edit messages by hand, so a writer takes a note as a wish and never as a fact.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn, TypeAlias

from turnledger_domain.blocks import Block
from turnledger_domain.errors import InvalidMessage
from turnledger_domain.messages import Message, Usage
from turnledger_domain.values import MAX_DEPTH, clean_json, clean_text

Json: TypeAlias = dict[str, Any]

# These hold the caller's own classes, and repeat what the text or the arguments already say.
_ADDED_BY_AN_SDK = frozenset({"parsed", "parsed_arguments", "parsed_output"})
_KINDS = {
    type(None): "null",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}

_HOLDS_WORDS = ("title", "url", "text", "source", "content", "output", "stdout", "stderr")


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


class Fields:
    """One object, given as a mapping or an SDK's model. Reading a field takes it out.

    `rest` is then whatever the reader does not model. `replied` says that the object is a
    provider's reply or part of one, where a null means no more than an absent field.
    """

    def __init__(self, value: object, place: str, *, replied: bool = False) -> None:
        self.place = place
        self.replied = replied or is_model(value)
        fields = self._dumped(value)
        if not isinstance(fields, Mapping):
            self.refuse(f"must be an object, not {_kind(value)}")
        self.left: Json = {key: item for key, item in fields.items() if key not in _ADDED_BY_AN_SDK}

    def __contains__(self, key: str) -> bool:
        return key in self.left

    def refuse(self, cause: str, key: str | None = None) -> NoReturn:
        place = self.place if key is None else f"{self.place}.{key}".lstrip(".")
        raise InvalidMessage(f"{place or 'The value'} {cause}.") from None

    def expected(self, key: str, wanted: str) -> NoReturn:
        if key not in self.left:
            self.refuse(f"is missing: it must be {wanted}", key)
        self.refuse(f"must be {wanted}, not {_kind(self.left[key])}", key)

    def peek(self, key: str) -> Any:
        return self.left.get(key)

    def drop(self, key: str) -> None:
        self.left.pop(key, None)

    def text(self, key: str) -> str:
        if not isinstance(self.peek(key), str):
            self.expected(key, "text")
        return clean_text(self.left.pop(key))

    def optional_text(self, key: str) -> str | None:
        """A null stays behind, so that it goes back as it came."""
        return None if self.peek(key) is None else self.text(key)

    def kind(self, default: str | None = None) -> str:
        """The `type` field, which stays in place."""
        kind = self.left.get("type", default)
        if not isinstance(kind, str) or not kind.strip():
            self.expected("type", "the name of a type")
        return kind

    def role(self, *roles: str) -> str:
        role = self.text("role")
        if role.lower() not in roles:
            self.refuse(f"must be one of {', '.join(roles)}, not {role[:40]!r}", "role")
        return role.lower()

    def count(self, key: str) -> int:
        count = 0 if self.peek(key) is None else self.left[key]
        if type(count) is not int or not 0 <= count < 2**40:
            self.refuse("must be a count of tokens", key)
        return count

    def json_text(self, key: str) -> str:
        """A field's value, written as JSON."""
        value = self._clean(self.left.pop(key, {}), key)
        try:
            return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        except ValueError:
            self.refuse("holds a number that is too long for JSON", key)

    def child(self, key: str) -> "Fields":
        if key not in self.left:
            self.expected(key, "an object")
        return Fields(self.left.pop(key), f"{self.place}.{key}".lstrip("."), replied=self.replied)

    def optional_child(self, key: str) -> "Fields | None":
        return None if self.peek(key) is None else self.child(key)

    def children(self, key: str, wanted: str = "a list") -> Iterator["Fields"]:
        if not isinstance(self.peek(key), list | tuple):
            self.expected(key, wanted)
        place = f"{self.place}.{key}".lstrip(".")
        return (
            Fields(item, f"{place}[{index}]", replied=self.replied)
            for index, item in enumerate(self.left.pop(key))
        )

    def rest(self, *without: str, **nested: "Fields") -> Json | None:
        """A copy of the unread fields, with those of each `nested` child under its name."""
        rest = {
            key: item
            for key, item in self.left.items()
            if key not in without and not (item is None and self.replied)
        }
        rest |= {key: left for key, child in nested.items() if (left := child.rest())}
        return self._clean(rest) if rest else None

    def whole(self) -> Json:
        """A copy of the unread fields, nulls included."""
        whole: Json = self._clean(self.left)
        return whole

    def _clean(self, value: object, key: str | None = None) -> Any:
        try:
            return clean_json(self._plain(value, 0))
        except InvalidMessage as error:
            self.refuse(f"cannot be stored: {str(error).removesuffix('.')}", key)

    def _plain(self, value: object, depth: int) -> object:
        if isinstance(value, str) or depth > MAX_DEPTH:
            return value
        if isinstance(value, list | tuple):
            return [self._plain(item, depth + 1) for item in value]
        value = self._dumped(value)
        if isinstance(value, Mapping):
            return {key: self._plain(item, depth + 1) for key, item in value.items()}
        return value

    def _dumped(self, value: Any) -> object:
        if not is_model(value):
            return value
        try:
            return value.model_dump(by_alias=True, exclude_unset=True, warnings=False)
        except (TypeError, ValueError) as error:
            self.refuse(f"holds a {type(value).__name__} that cannot be read: {error}")


def envelope(value: object, key: str) -> Fields:
    """Open what `parse` was given. A bare list is read as a request that holds it under `key`."""
    if isinstance(value, list | tuple):
        return Fields({key: value}, "")
    if not isinstance(value, Mapping) and not is_model(value):
        raise InvalidMessage(
            f"Expected a request, a reply, a list of messages or one message, not {_kind(value)}. "
            "Pass dicts, lists or the SDK's own objects."
        )
    return Fields(value, "")


def is_model(value: object) -> bool:
    return hasattr(type(value), "model_dump")


def _kind(value: object) -> str:
    return _KINDS.get(type(value), type(value).__name__)


def readable_text(block: Json) -> str:
    """Titles, addresses and output. Calls, ids and encrypted or encoded data have none."""
    return "\n".join(_words(block))


def _words(value: object) -> list[str]:
    if isinstance(value, str):
        return [value] if value and not value.startswith("data:") else []
    if isinstance(value, list):
        return [words for item in value for words in _words(item)]
    if not isinstance(value, dict):
        return []
    keys = (*_HOLDS_WORDS, "data") if value.get("type") == "text" else _HOLDS_WORDS
    return [words for key in keys if key in value for words in _words(value[key])]


def read_usage(reply: Fields, input_key: str, output_key: str) -> Usage | None:
    """OpenAI counts cached tokens as part of the input, and `Usage` keeps them apart."""
    usage = reply.optional_child("usage")
    if usage is None:
        return None
    details = usage.optional_child(f"{input_key}_details")
    read = details.count("cached_tokens") if details else 0
    written = details.count("cache_write_tokens") if details else 0
    uncached = max(usage.count(input_key) - read - written, 0)
    return Usage(uncached, usage.count(output_key), read, written)
