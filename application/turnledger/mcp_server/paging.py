"""Keeps each result small enough for a model's context, and loses nothing by it."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from typing import Annotated, Generic, NamedTuple, TypeVar
from zlib import crc32

from pydantic import BaseModel, Field

from turnledger import InvalidArgument

M = TypeVar("M", bound=BaseModel)

ROOM = 20_000
"""Bytes of JSON for a page's items. Claude Code refuses a result of over 25,000 tokens."""

NextCursor = Annotated[str | None, Field(description="Pass it as cursor. Null on the last page.")]


class Piece(BaseModel):
    """An item whose text may be too long for one page."""

    text: str
    continues: bool = Field(default=False, description="The rest of the text is on the next page.")


P = TypeVar("P", bound=Piece)


class Results(BaseModel, Generic[M]):
    items: list[M]
    next_cursor: NextCursor = None


class Document(BaseModel):
    text: str
    next_cursor: NextCursor = None


class Place(NamedTuple):
    """An item's number, and how many characters of its text have been sent."""

    number: int
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.number}:{self.offset}"


def place_of(cursor: str | None, *, first: int = 0) -> Place:
    if not cursor:
        return Place(first)
    if not (found := re.fullmatch(r"([0-9]{1,15}):([0-9]{1,15})", cursor)):
        raise InvalidArgument("That is not a cursor. Pass the next_cursor of the last result.")
    return Place(int(found[1]), int(found[2]))


def size(*items: BaseModel) -> int:
    return sum(len(item.model_dump_json().encode()) + len(",") for item in items)


def page_of(numbered: Iterable[tuple[int, M]], start: Place, limit: int) -> Results[M]:
    """Take items while they fit. A `Piece` that alone does not fit is sent in parts."""
    items: list[M] = []
    for number, item in numbered:
        offset = start.offset if number == start.number else 0
        if isinstance(item, Piece):
            # More than this cannot fit, and a giant text is slow to measure.
            item = item.model_copy(update={"text": item.text[offset : offset + ROOM]})
        if len(items) < limit and size(*items, item) <= ROOM:
            items.append(item)
        elif items:
            return Results(items=items, next_cursor=str(Place(number)))
        else:
            assert isinstance(item, Piece), "Only a piece's text is unbounded."
            part = _start_of(item)
            return Results(items=[part], next_cursor=str(Place(number, offset + len(part.text))))
    return Results(items=items)


def document(text: str, cursor: str | None) -> Document:
    """Its number is a checksum, so that pages of two different texts are never joined."""
    checksum = crc32(text.encode())
    start = place_of(cursor, first=checksum)
    if start.number != checksum:
        raise InvalidArgument("The text has changed since that cursor. Ask again with no cursor.")
    page = page_of([(checksum, Piece(text=text))], start, 1)
    return Document(text=page.items[0].text, next_cursor=page.next_cursor)


def _start_of(piece: P) -> P:
    def cut(length: int) -> P:
        return piece.model_copy(update={"text": piece.text[:length], "continues": True})

    return cut(bisect_right(range(1, len(piece.text)), ROOM, key=lambda n: size(cut(n))))


PROJECT = "cwd"
"""The label that names a session's project. Imports of coding agents' sessions set it too."""

Name = Annotated[str, Field(min_length=1, max_length=256)]
Prose = Annotated[str, Field(max_length=4000)]
Cursor = Annotated[
    str | None,
    Field(
        max_length=4000,
        description="The next_cursor of the last result. Keep the other arguments the same.",
    ),
]
Limit = Annotated[int, Field(ge=1, le=100, description="The most to return. Fewer may fit.")]
ThisProject = Annotated[
    bool, Field(description="Only sessions of the project that this server was started for.")
]


def in_project(project: str, wanted: bool) -> dict[str, str]:
    return {PROJECT: project} if wanted else {}
