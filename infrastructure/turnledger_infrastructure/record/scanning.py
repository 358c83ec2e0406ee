"""Reads any number of rows in little memory. A page has fewer rows when they are large."""

from collections.abc import Iterable, Iterator, Sequence

from eventsourcing.persistence import Notification

from turnledger_infrastructure.stores.base import FIRST, LAST, Row, Store

_FIRST_ROWS, _MOST_ROWS, _MOST_BYTES = 16, 128, 8 * 2**20


def in_log_order(
    store: Store, after: int = 0, *, count: int = LAST, topics: Sequence[str] = ()
) -> Iterator[Notification]:
    limit = min(_FIRST_ROWS, count)
    while limit and (page := store.select_notifications(after + 1, limit, topics=topics)):
        yield from page
        if len(page) < limit:
            return
        after, count = page[-1].id, count - len(page)
        limit = min(_next_limit(limit, (len(found.state) for found in page)), count)
        del page  # Or it would still be held while the next is read.


def rows_of(store: Store, stream: str, first: int = FIRST, *, desc: bool = False) -> Iterator[Row]:
    last, limit = LAST, _FIRST_ROWS
    while rows := store.read(stream, first, last, limit, desc=desc):
        yield from rows
        if len(rows) < limit:
            return
        first, last = (first, rows[-1][1] - 1) if desc else (rows[-1][1] + 1, last)
        limit = _next_limit(limit, map(_size, rows))
        del rows


def _size(row: Row) -> int:
    return len(row[3]) + len(row[4] or b"")


def _next_limit(limit: int, sizes: Iterable[int]) -> int:
    """A store counts rows and not bytes, so the last page has to speak for the next."""
    return max(1, min(limit * 2, _MOST_ROWS, _MOST_BYTES // (max(sizes) + 1)))
