"""Reads text as a run of JSON values, each knowing the line on which it starts.

Line breaks mean nothing between values, so JSONL, a pretty-printed document and anything between
the two are one case. Only U+000A counts as a line break.
"""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from turnledger_domain.values import MAX_DEPTH
from turnledger_infrastructure.importers.conversation import BadLine

# Files that were joined with `cat` have a byte-order mark at each seam.
_BETWEEN_RECORDS = re.compile(r"[ \t\r\n\ufeff]*")
_BETWEEN_CHILDREN = re.compile(r"[ \t\r\n,:]*")


class _RepeatedKey(Exception):
    """The decoder alone would silently let the key's last value win."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise _RepeatedKey(f"The key {reprlib.repr(key)} is repeated in this record. Keep one.")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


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
        except json.JSONDecodeError as error:
            # A torn line is noticed only on a later one, so both are named.
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise BadLine(line, f"This record is not valid JSON. {cause}.") from None
        except _RepeatedKey as error:
            raise BadLine(line, str(error)) from None
        except RecursionError:
            raise BadLine(line, f"JSON is nested over {MAX_DEPTH} deep. Flatten it.") from None
        except ValueError:
            raise BadLine(line, "A number has too many digits. Write it as a string.") from None
        yield Record(value, line, start, text)
