"""Reads text as a run of JSON values, each knowing the line on which it starts.

Line breaks mean nothing between values, so JSONL, a pretty-printed document and anything between
the two are one case. Only U+000A counts as a line break.
"""

import json
import re
import reprlib
import sys
from collections.abc import Iterator
from typing import Any

import msgspec

from turnledger_domain.values import MAX_DEPTH
from turnledger_infrastructure.importers.conversation import BadLine

_TOKEN = re.compile(
    r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*+:)?|(?P<number>\d[\d.eE+-]*+)|[][{}]'
)
_TOO_DEEP = f"JSON is nested over {MAX_DEPTH} deep. Flatten it."


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object, where the decoder alone would silently let a key's last value win."""
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("repeated key")
    return value


def explain(error: ValueError | RecursionError, text: str, start: int) -> BadLine:
    """The fault in the record that begins at `start`."""
    if isinstance(error, json.JSONDecodeError):
        offset, cause = _bad_syntax(error, text, start)
    else:
        offset, cause = _refused_token(text, start)
    return BadLine(text.count("\n", 0, offset) + 1, cause)


def _bad_syntax(error: json.JSONDecodeError, text: str, start: int) -> tuple[int, str]:
    # The decoder reads past the end of a torn line, and fails on a later one that is sound.
    ran_on = text[start] == "{" and error.pos > start and text.startswith("\n{", error.pos - 1)
    if ran_on or error.pos == len(text):
        return start, "The JSON that starts here is cut short. Complete it or remove it."
    if error.msg.startswith("Unterminated") or text[error.pos] in "\r\n":
        return error.pos, "The line is cut short. Complete it or remove it."
    if text.startswith("```", error.pos):
        return error.pos, "A Markdown code fence is not JSON. Remove it."
    if text.startswith(("//", "/*", "#"), error.pos):
        return error.pos, "JSON has no comments. Remove this one."
    # Python 3.13 points at the comma, and earlier versions at the bracket.
    before = text[: error.pos + 1].removesuffix("]").removesuffix("}").rstrip()
    if "trailing comma" in error.msg or (before.endswith(",") and text[error.pos] in "]}"):
        return len(before) - 1, "JSON allows no comma before a closing bracket. Remove it."
    reason = error.msg.removesuffix(" at")
    return error.pos, f"This is not valid JSON. {reason} at column {error.colno}."


def _refused_token(text: str, start: int) -> tuple[int, str]:
    """Find what the decoder refused without giving a position."""
    keys: list[set[str]] = []
    for token in _TOKEN.finditer(text, start):
        if token[0] in ("[", "{"):
            keys.append(set())
            if len(keys) > MAX_DEPTH:
                return token.start(), _TOO_DEEP
        elif token[0] in ("]", "}"):
            keys.pop()
        elif token["colon"]:
            key = json.loads(token["string"])
            if key in keys[-1]:
                return token.start(), f"The key {reprlib.repr(key)} is repeated. Keep one."
            keys[-1].add(key)
        elif token[0].isdecimal() and 0 < sys.get_int_max_str_digits() < len(token[0]):
            return token.start(), "A number has too many digits. Write it as a string."
        if not keys:
            break
    return start, _TOO_DEEP


# Files that were joined with `cat` have a byte-order mark at each seam.
_BETWEEN_RECORDS = re.compile(r"[ \t\r\n\ufeff]*")
_BETWEEN_CHILDREN = re.compile(r"[ \t\r\n,:]*")
_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


class Record(msgspec.Struct, frozen=True):
    """A JSON value and its place in the file's text."""

    value: Any
    line: int
    offset: int
    text: str

    def items(self) -> list["Record"]:
        """The items of an array."""
        return list(self._children())

    def field(self, name: str) -> "Record":
        """The value that an object has for `name`."""
        children = self._children()
        pairs = zip(children, children, strict=True)
        return next(value for key, value in pairs if key.value == name)

    def _children(self) -> Iterator["Record"]:
        # The decoder keeps no positions, so the children are decoded again, one at a time.
        return _scan(self.text, self.offset + 1, self.line, _BETWEEN_CHILDREN, closers="]}")


def read_records(text: str) -> Iterator[Record]:
    """The values at the top level. Raises `BadLine` on reaching one that is not JSON."""
    return _scan(text, 0, 1, _BETWEEN_RECORDS, closers="")


def _scan(text: str, end: int, line: int, gap: re.Pattern[str], closers: str) -> Iterator[Record]:
    counted = end
    while (skipped := gap.match(text, end)) and (start := skipped.end()) < len(text):
        if text[start] in closers:
            return
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise explain(error, text, start) from None
        yield Record(value, line, start, text)
