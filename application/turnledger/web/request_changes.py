"""Lines up the messages of two requests, so that a page can show every one that differs."""

import json
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from turnledger.text.request_diff import Difference, compare_values


class Change(NamedTuple):
    """A run of `kept` messages, or those that went and came there, each with its number from 1."""

    kept: int
    removed: list[tuple[int, Any]]
    added: list[tuple[int, Any]]

    @property
    def edits(self) -> list[tuple[int, Difference]]:
        """Where each differs, if as many came as went."""
        pairs = zip(self.removed, self.added, strict=False)
        found = ((number, compare_values(old, new)) for (_, old), (number, new) in pairs)
        is_even = len(self.removed) == len(self.added)
        return [(number, difference) for number, difference in found if difference and is_even]


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[Change]:
    old, new = (list(enumerate(_conversation(request), 1)) for request in (before, after))
    keys = [[json.dumps(message, sort_keys=True) for _, message in side] for side in (old, new)]
    for kind, start, end, other_start, other_end in SequenceMatcher(
        None, keys[0], keys[1]
    ).get_opcodes():
        if kind == "equal":
            yield Change(end - start, [], [])
        else:
            yield Change(0, old[start:end], new[other_start:other_end])


def _conversation(request: Mapping[str, Any]) -> list[Any]:
    found = request.get("messages") or request.get("input")
    return found if isinstance(found, list) else []
