"""One page of a longer answer."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from turnledger_domain.errors import InvalidArgument
from turnledger_domain.values import checked_count

T = TypeVar("T")


class Page(list[T], Generic[T]):
    """A list. Pass its `cursor` back to get the next page; it is None on the last."""

    def __init__(self, items: Iterable[T] = (), cursor: str | None = None) -> None:
        super().__init__(items)
        self.cursor = cursor


def one_more_than(limit: int | None) -> int | None:
    """Reading one past the limit shows whether there is another page."""
    return None if limit is None else checked_count(limit, "limit", least=1) + 1


def versions_between(start: int | None, before: int | None, last: int) -> range:
    """From `start` to just `before` another version. Either may lie beyond the history."""
    first = 1 if start is None else checked_count(start, "start", least=1)
    stop = last + 1 if before is None else checked_count(before, "before")
    return range(min(first, last + 1), min(stop, last + 1))


def number_in(cursor: object) -> int:
    if not (isinstance(cursor, str) and cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        raise InvalidArgument("That is not a cursor. Pass the `cursor` of the previous page.")
    return int(cursor)
