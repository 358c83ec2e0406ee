"""What a search index knows of each session: its user, its labels and its length."""

from collections.abc import Callable, Sequence

from sqlalchemy import BigInteger, Boolean, Column, Connection, Index, bindparam, select

from turnledger_domain.events import Recorded
from turnledger_domain.session.events import ContentErased, Created, Forked
from turnledger_domain.streams import StreamId
from turnledger_projections.columns import AnyText, LabelTable, insert
from turnledger_projections.projection import Projection


class SessionTables:
    def __init__(self, projection: Projection) -> None:
        self.table = projection.table(
            "sessions",
            Column("stream", AnyText, primary_key=True),
            Column("tenant", AnyText, nullable=False),
            Column("user", AnyText),
            Column("places", BigInteger, nullable=False, default=0),
            Column("damaged", Boolean, nullable=False, default=False),
            Index(None, "tenant", "user"),
            sqlite_with_rowid=False,
        )
        self.labels = LabelTable(projection)

    def apply(
        self,
        connection: Connection,
        events: Sequence[Recorded],
        has_place: Callable[[Recorded], bool],
    ) -> dict[int, int]:
        """Return the place in its stream of each event that has one, by position."""
        opened = [
            {"stream": event.stream.name, "tenant": event.tenant, "user": event.data.user}
            for event in events
            if isinstance(event.data, Created | Forked)
        ]
        insert(connection, self.table, opened)
        for event in events:
            if isinstance(event.data, ContentErased) and event.data.user:
                owned = self.table.update().filter_by(stream=event.stream.name)
                connection.execute(owned, {"user": event.data.user})
        self.labels.apply(connection, events)
        return self._number(connection, list(filter(has_place, events)))

    def mark_damaged(self, connection: Connection, stream: StreamId) -> None:
        connection.execute(self.table.update().filter_by(stream=stream.name), {"damaged": True})

    def _number(self, connection: Connection, events: Sequence[Recorded]) -> dict[int, int]:
        if not events:
            return {}
        c, places = self.table.c, {}
        counts = dict.fromkeys((event.stream.name for event in events), 0)
        counts.update(
            connection.execute(select(c.stream, c.places).where(c.stream.in_(counts))).all()
        )
        for event in events:
            counts[event.stream.name] += 1
            places[event.position] = counts[event.stream.name]
        counted = self.table.update().filter_by(stream=bindparam("s"))
        connection.execute(counted, [{"s": name, "places": n} for name, n in counts.items()])
        return places
