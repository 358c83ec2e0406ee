"""One statement that answers the several small reads with which a session is opened.

The first read that it cannot answer ends it, so no answer is ever older than one given before.
"""

from collections.abc import Callable, Sequence
from typing import Any

from turnledger_domain.streams import ERASURES
from turnledger_infrastructure.stores.base import Row

_MOST_ROWS = 128  # The reader's first page.

_LOOK = """
    SELECT stream, NULL, version, NULL, hash, NULL FROM {}.turnledger_stream_heads
    WHERE stream IN (%s, %s)
    UNION ALL (
        SELECT NULL, position, version, topic, header, body FROM {}.turnledger_events
        WHERE stream = %s AND version >= %s ORDER BY version DESC LIMIT %s
    )
"""


class Lookahead:
    """It has every row of the stream from version `_first` on."""

    def __init__(self, stream: str, first: int, execute: Callable[..., list[Any]]) -> None:
        self.stream = stream
        found = execute(_LOOK, stream, ERASURES.name, stream, first, _MOST_ROWS)
        self.heads: dict[str, list[Any]] = {stream: [], ERASURES.name: []}
        self.heads |= {row[0]: [(row[2], row[4])] for row in found if row[0] is not None}
        self._rows = sorted((row[1:] for row in found if row[0] is None), key=lambda row: row[1])
        self._first = first if len(self._rows) < _MOST_ROWS else self._rows[0][1]

    def read(
        self, stream: str, first: int, last: int, limit: int | None, desc: bool
    ) -> Sequence[Row] | None:
        if stream != self.stream or first < self._first:
            return None
        rows = [row for row in self._rows if first <= row[1] <= last]
        if any(row[0] is None for row in rows):
            return None
        return (rows[::-1] if desc else rows)[:limit]
