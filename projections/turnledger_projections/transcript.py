"""Which events make up each session's history, and what replaced or clipped each message.

It holds no text. A page is read from the log and checked against the hashes kept here.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import BigInteger, Boolean, Column, Connection, LargeBinary, select

from turnledger_domain.events import Recorded
from turnledger_domain.runs import Runs
from turnledger_domain.session.events import (
    Appended,
    Clipped,
    Compacted,
    Placed,
    Retracted,
    Rewritten,
)
from turnledger_domain.streams import StreamId
from turnledger_projections.columns import AnyText, in_history, insert, of_sessions, row_limit
from turnledger_projections.projection import Projection


class Line(NamedTuple):
    version: int
    hash: bytes
    replaced_by: int | None
    clipped_by: int | None


class Transcript(Projection):
    name = "transcript"
    version = 4
    per_tenant = True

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
        self._clipped = self.table(
            "clipped",
            Column("stream", AnyText, primary_key=True),
            Column("version", BigInteger, primary_key=True),
            Column("by", BigInteger, primary_key=True),
            sqlite_with_rowid=False,
        )

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        lines, replaced, clipped = [], [], []
        for event in of_sessions(events):
            stream, data = event.stream.name, event.data
            if isinstance(data, Clipped):
                clipped.append({"stream": stream, "version": data.version, "by": event.version})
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
        insert(connection, self._clipped, clipped)
        insert(connection, self._replaced, replaced)

    def erase(self, connection: Connection, erased: Mapping[StreamId, Runs]) -> bool:
        return True  # Every row comes from a header.

    def page(
        self,
        connection: Connection,
        lineage: Sequence[tuple[str, int]],
        versions: range,
        limit: int | None,
    ) -> list[Line]:
        """The first lines among `versions`, in its order, which may run backwards.

        `lineage` gives each stream of the history, oldest first, with its last version there.
        """
        if not versions:
            return []
        c, backwards = self._lines.c, versions.step < 0
        low, high = sorted((versions[0], versions[-1]))
        hashes: dict[int, bytes] = {}
        befores = [0, *(last for _, last in lineage)]
        holding = [
            (stream, last)
            for (stream, last), before in zip(lineage, befores, strict=False)
            if last >= low and before < high
        ]
        for stream, last in reversed(holding) if backwards else holding:
            if len(hashes) == limit:
                break
            query = select(c.version, c.hash).where(
                c.stream == stream, c.version.between(low, min(high, last))
            )
            query = query.order_by(c.version.desc() if backwards else c.version)
            room = None if limit is None else limit - len(hashes)
            hashes.update(connection.execute(query.limit(row_limit(room))).all())
        if not hashes:
            return []
        replaced_by, clipped_by = self._edits(connection, lineage, min(hashes), max(hashes))
        return [Line(v, hash, replaced_by.get(v), clipped_by.get(v)) for v, hash in hashes.items()]

    def _edits(
        self, connection: Connection, lineage: Sequence[tuple[str, int]], low: int, high: int
    ) -> tuple[dict[int, int | None], dict[int, int]]:
        r, c = self._replaced.c, self._clipped.c
        replaced_by: dict[int, int | None] = {}
        later = [(stream, last) for stream, last in lineage if last >= low]
        edits = select(r.first, r.last, r.by, r.undone).where(
            in_history(self._replaced, "by", later), r.last >= low, r.first <= high
        )
        for first, end, by, undone in connection.execute(edits.order_by(r.by)):
            versions = range(max(first, low), min(end, high) + 1)
            replaced_by.update(dict.fromkeys(versions, None if undone else by))
        clips = select(c.version, c.by).where(
            in_history(self._clipped, "by", later), c.version.between(low, high)
        )
        return replaced_by, dict(connection.execute(clips.order_by(c.version, c.by)).all())
