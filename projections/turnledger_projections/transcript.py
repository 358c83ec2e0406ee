"""Which events make up each session's history, and which edit replaced which message.

It holds no text. A page is read from the log and checked against the hashes kept here.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import BigInteger, Boolean, Column, Connection, LargeBinary, select

from turnledger_domain.events import Recorded
from turnledger_domain.runs import Runs
from turnledger_domain.session.events import Appended, Compacted, Placed, Retracted, Rewritten
from turnledger_domain.streams import StreamId
from turnledger_projections.columns import AnyText, insert, of_sessions, row_limit
from turnledger_projections.projection import Projection


class Line(NamedTuple):
    version: int
    hash: bytes
    replaced_by: int | None


class Transcript(Projection):
    name = "transcript"
    version = 2

    def __init__(self) -> None:
        self._lines = self.table(
            "lines",
            Column("stream", AnyText, primary_key=True),
            Column("version", BigInteger, primary_key=True),
            Column("hash", LargeBinary, nullable=False),
            sqlite_with_rowid=False,
        )
        # These are keyed by the stream that made the edit: a fork and its parent can each replace
        # the same message. A row that is `undone` says that an edit put those messages back.
        self._replaced = self.table(
            "replaced",
            Column("stream", AnyText, primary_key=True),
            Column("last", BigInteger, primary_key=True),
            Column("first", BigInteger, nullable=False),
            Column("by", BigInteger, primary_key=True),
            Column("undone", Boolean, nullable=False),
            sqlite_with_rowid=False,
        )

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        lines, replaced = [], []
        for event in of_sessions(events):
            stream, data = event.stream.name, event.data
            if not isinstance(data, Appended | Compacted | Rewritten | Retracted | Placed):
                continue
            if not isinstance(data, Placed) or data.replaced:
                lines.append({"stream": stream, "version": event.version, "hash": event.hash})
            if not isinstance(data, Appended):
                edit = {"stream": stream, "by": event.version}
                placed = data.placed if isinstance(data, Placed) else ()
                replaced += [
                    {**edit, "first": first, "last": last, "undone": undone}
                    for undone, runs in ((False, data.replaced), (True, placed))
                    for first, last in runs
                ]
        insert(connection, self._lines, lines)
        insert(connection, self._replaced, replaced)

    def erase(self, connection: Connection, erased: Mapping[StreamId, Runs]) -> bool:
        return True  # Every row comes from a header.

    def page(
        self,
        connection: Connection,
        lineage: Sequence[tuple[str, int]],
        start: int,
        limit: int | None,
    ) -> list[Line]:
        """`lineage` gives each stream of the history, oldest first, with its last version there."""
        c, r = self._lines.c, self._replaced.c
        hashes: dict[int, bytes] = {}
        for stream, last in lineage:
            query = select(c.version, c.hash).where(
                c.stream == stream, c.version.between(start, last)
            )
            room = None if limit is None else limit - len(hashes)
            hashes.update(
                connection.execute(query.order_by(c.version).limit(row_limit(room))).all()
            )
        if not hashes:
            return []
        low, high = min(hashes), max(hashes)
        replaced_by: dict[int, int | None] = {}
        for stream, last in lineage:
            edits = select(r.first, r.last, r.by, r.undone).where(
                r.stream == stream, r.last >= low, r.first <= high, r.by <= last
            )
            for first, end, by, undone in connection.execute(edits.order_by(r.by)):
                versions = range(max(first, low), min(end, high) + 1)
                replaced_by.update(dict.fromkeys(versions, None if undone else by))
        return [Line(version, hash, replaced_by.get(version)) for version, hash in hashes.items()]
