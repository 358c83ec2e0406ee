"""Every record of knowledge, by who may read it. They are consolidated when they are read."""

from collections.abc import Mapping, Sequence

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Index,
    LargeBinary,
    or_,
    select,
)

from turnledger_domain.events import Recorded
from turnledger_domain.knowledge import Record, Remembered
from turnledger_domain.ports import Problem
from turnledger_domain.runs import Runs
from turnledger_domain.streams import StreamId
from turnledger_projections.columns import AnyText, insert, of_sessions
from turnledger_projections.projection import BadRows, Projection

_decoder = msgspec.json.Decoder(Record)


class KnowledgeView(Projection):
    name = "knowledge"
    events = (Remembered,)

    def __init__(self) -> None:
        self._records = self.table(
            "records",
            Column("position", BigInteger, primary_key=True, autoincrement=False),
            Column("tenant", AnyText, nullable=False),
            Column("user", AnyText),
            Column("shared", Boolean, nullable=False),
            Column("stream", AnyText, nullable=False),
            Column("version", BigInteger, nullable=False),
            Column("record", LargeBinary, nullable=False),
            Index(None, "tenant", "user"),
            Index(None, "tenant", "shared"),
            Index(None, "stream"),
        )

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        rows = [
            {
                "position": event.position,
                "tenant": event.tenant,
                "user": data.user,
                "shared": data.shared,
                "stream": event.stream.name,
                "version": event.version,
                "record": msgspec.json.encode(
                    Record(event.stream, event.version, event.time, data)
                ),
            }
            for event in of_sessions(events)
            if isinstance(data := event.data, Remembered)
        ]
        insert(connection, self._records, rows)

    def erase(self, connection: Connection, erased: Mapping[StreamId, Runs]) -> bool:
        c = self._records.c
        for stream, runs in erased.items():
            for run in runs:
                gone = c.stream == stream.name, c.version.between(*run)
                connection.execute(self._records.delete().where(*gone))
        return True

    def mark_damaged(self, connection: Connection, problem: Problem) -> None:
        if problem.stream:
            c = self._records.c
            unsound = c.stream == problem.stream.name, c.version >= (problem.version or 0)
            connection.execute(self._records.delete().where(*unsound))

    def records(
        self, connection: Connection, tenant: str, user: str | None, *, everyone: bool
    ) -> list[Record]:
        """Those of one user, or of sessions that have none, with the shared ones."""
        c = self._records.c
        query = select(c.record).where(c.tenant == tenant).order_by(c.position)
        if not everyone:
            query = query.where(or_(c.user == user, c.shared))
        try:
            return list(map(_decoder.decode, connection.scalars(query)))
        except (ValueError, TypeError):
            raise BadRows("The knowledge view has a row that cannot be read. Rebuild it.") from None
