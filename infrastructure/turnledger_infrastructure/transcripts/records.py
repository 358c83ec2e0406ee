"""Reads text as a run of JSON values, each knowing the line on which it starts.

Line breaks mean nothing between values, so JSONL, a pretty-printed document and anything between
the two are one case. Only U+000A counts as a line break.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from turnledger_infrastructure.transcripts.json_faults import explain, unique_keys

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
