"""What differs between two lists of events, or between a state and itself a moment later."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from difflib import SequenceMatcher
from enum import Enum
from functools import cached_property
from inspect import getmembers_static
from types import MemberDescriptorType, ModuleType

from turnledger_domain.events import Event

_ABSENT = "nothing"


def picture(value: object, name: str) -> dict[str, str]:
    """Each plain value within it, by path. It works on objects that have no `==` or copy."""
    return dict(_leaves(value, name, ()))


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[tuple[str, str, str]]:
    pairs = ((path, before.get(path, _ABSENT), after.get(path, _ABSENT)) for path in before)
    added = ((path, _ABSENT, value) for path, value in after.items() if path not in before)
    return [(path, old, new) for path, old, new in (*pairs, *added) if old != new]


def between(expected: Sequence[Event], returned: Sequence[Event]) -> str:
    """A diff of the events. Under two of one type, it names the fields that differ."""
    lines = ["(- expected, + returned)"]
    matcher = SequenceMatcher(None, [*map(repr, expected)], [*map(repr, returned)], autojunk=False)
    for tag, start, end, other_start, other_end in matcher.get_opcodes():
        wanted, got = expected[start:end], returned[other_start:other_end]
        if tag == "equal" and list(wanted) == list(got):
            lines += (f"  {event!r}" for event in got)
            continue
        lines += (f"- {event!r}" for event in wanted)
        lines += (f"+ {event!r}" for event in got)
        for one, other in zip(wanted, got, strict=False):
            if type(one) is type(other):
                name = type(one).__name__
                fields = changes(picture(one, name), picture(other, name))
                lines += (f"    {path}: expected {old}, got {new}" for path, old, new in fields)
    return "\n".join(lines)


def _leaves(value: object, path: str, within: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    if id(value) in within:
        yield path, "..."
    elif parts := _parts(value):
        for step, part in parts:
            yield from _leaves(part, path + step, (*within, id(value)))
    elif isinstance(value, AbstractSet):
        yield path, f"{{{', '.join(sorted(map(repr, value)))}}}"
    else:
        yield path, "{}" if isinstance(value, Mapping) else repr(value)


def _parts(value: object) -> list[tuple[str, object]]:
    if isinstance(value, Mapping):
        # Merely reading a defaultdict adds the key, which changes no later decision.
        factory = value.default_factory if isinstance(value, defaultdict) else None
        return [(f"[{k!r}]", v) for k, v in value.items() if not factory or v != factory()]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if type(value).__module__ == "builtins" or isinstance(value, type | ModuleType | Enum):
        return []
    attributes = dict(getattr(value, "__dict__", {}))
    for name, member in getmembers_static(type(value)):
        if isinstance(member, cached_property):
            attributes.pop(name, None)
        elif name.startswith("__"):
            continue
        elif isinstance(member, MemberDescriptorType) and hasattr(value, name):
            attributes[name] = getattr(value, name)
        elif isinstance(member, list | dict | set):  # A default that is set on the class.
            attributes.setdefault(name, member)
    return [(f".{name}", part) for name, part in attributes.items()]
