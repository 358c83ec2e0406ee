"""An event in words, some of which lead somewhere."""

from collections.abc import Iterable
from typing import Self, TypeAlias

import msgspec

from turnledger_domain.runs import Runs


class Link(msgspec.Struct, frozen=True):
    """Words that lead to a session, a `version` or a model `call` of one, a work or knowledge.

    With no `session_id`, a version or a call is in the event's own history.
    """

    text: str
    session_id: str | None = None
    version: int | None = None
    call: int | None = None
    work: str | None = None
    knowledge: str | None = None


Part: TypeAlias = str | Link | None


class Caption(str):
    """Text, joined from `parts` that are words or links. A part that is empty is left out."""

    parts: tuple[str | Link, ...]

    def __new__(cls, *given: Part) -> Self:
        nested = (each.parts if isinstance(each, Caption) else [each] for each in given)
        parts = tuple(part for several in nested for part in several if part)
        caption = super().__new__(cls, "".join(p if isinstance(p, str) else p.text for p in parts))
        caption.parts = parts
        return caption


_MOST_LISTED = 20


def listed(parts: Iterable[Part], between: str = ", ") -> Caption:
    kept = [part for part in parts if part]
    return Caption(*[each for part in kept for each in (between, part)][1:])


def version_link(version: int) -> Link:
    return Link(f"version {version}", version=version)


def version_links(runs: Runs, session_id: str | None = None) -> Caption:
    """Each run leads to its first version."""
    if not runs:
        return Caption("nothing")
    links = listed(
        Link(str(first) if first == last else f"{first}-{last}", session_id, first)
        for first, last in runs[:_MOST_LISTED]
    )
    more = sum(last - first + 1 for first, last in runs[_MOST_LISTED:])
    is_one = len(runs) == 1 and runs[0][0] == runs[0][1]
    return Caption("version " if is_one else "versions ", links, f" and {more} more" * bool(more))


def saying(text: str | None) -> str:
    """A reason or the like, to end a caption with if there is one."""
    return f": {text}" if text else ""
