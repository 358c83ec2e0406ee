"""Where two requests to a model differ, in a few lines that are safe to print."""

import json
from collections.abc import Mapping
from itertools import zip_longest
from os.path import commonprefix
from typing import Any, NamedTuple

from turnledger.text.escape import printable

_CONVERSATIONS = ("messages", "input")
_ABSENT = object()
_CONTEXT = 40
_LONGEST_CHANGE = 200


class Difference(NamedTuple):
    """`where` reads like `message 3 (user), content[0].text` or `temperature`.

    `message` counts from 1, and is None for a parameter. `before` and `after` are one line each.
    """

    where: str
    before: str
    after: str
    message: int | None = None

    def __str__(self) -> str:
        return f"{self.where}\n- {self.before}\n+ {self.after}"


def compare_requests(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Difference]:
    """The first message that differs, then the first difference in each other parameter."""
    found = []
    for name in sorted({**before, **after}, key=lambda name: name not in _CONVERSATIONS):
        old, new = before.get(name, _ABSENT), after.get(name, _ABSENT)
        if name in _CONVERSATIONS and isinstance(old, list) and isinstance(new, list):
            found.append(_first_message(old, new))
        else:
            found.append(compare_values(old, new, name))
    return [difference for difference in found if difference]


def compare_values(before: Any, after: Any, where: str = "") -> Difference | None:
    """The first difference between two JSON values. The order of keys is none."""
    if isinstance(before, dict) and isinstance(after, dict):
        parts = (
            (before.get(key, _ABSENT), after.get(key, _ABSENT), f"{where}.{key}" if where else key)
            for key in before | after
        )
    elif isinstance(before, list) and isinstance(after, list):
        pairs = zip_longest(before, after, fillvalue=_ABSENT)
        parts = ((old, new, f"{where}[{place}]") for place, (old, new) in enumerate(pairs))
    elif before == after and isinstance(before, bool) == isinstance(after, bool):
        return None
    else:
        return Difference(_line(where), *_excerpts(_shown(before), _shown(after)))
    return next(filter(None, (compare_values(*part) for part in parts)), None)


def _first_message(before: list[Any], after: list[Any]) -> Difference | None:
    for number, (old, new) in enumerate(zip_longest(before, after, fillvalue=_ABSENT), 1):
        if found := compare_values(old, new):
            either = new if old is _ABSENT else old
            kind = (either.get("role") or either.get("type")) if isinstance(either, dict) else None
            label = f"message {number}" + (f" ({_line(str(kind))})" if kind else "")
            where = f"{label}, {found.where}" if found.where else label
            return found._replace(where=where, message=number)
    return None


def _shown(value: Any) -> str:
    return "(nothing)" if value is _ABSENT else json.dumps(value, ensure_ascii=False, default=repr)


def _excerpts(before: str, after: str) -> tuple[str, str]:
    """What changed, with a little of what lies on each side of it."""
    start = len(commonprefix([before, after]))  # noqa: RUF071
    tail = len(commonprefix([before[start:][::-1], after[start:][::-1]]))  # noqa: RUF071

    def excerpt(text: str) -> str:
        first = max(start - _CONTEXT, 0)
        last = min(len(text) - tail + _CONTEXT, start + _LONGEST_CHANGE)
        return "…" * (first > 0) + _line(text[first:last]) + "…" * (last < len(text))

    return excerpt(before), excerpt(after)


def _line(text: str) -> str:
    return printable(text[: 2 * _LONGEST_CHANGE]).replace("\n", "\\n")
