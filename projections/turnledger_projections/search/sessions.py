"""What a search index knows of each session: its user, its labels and its length."""

from collections.abc import Callable, Sequence

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Index,
    LargeBinary,
    Table,
    and_,
    bindparam,
    select,
)

from turnledger_domain.events import Recorded
from turnledger_domain.folds import Owned
from turnledger_domain.session.events import ContentErased, Created, Forked
from turnledger_domain.streams import StreamId
from turnledger_projections.columns import AnyText, LabelTable, insert, label_changes
from turnledger_projections.projection import Projection


class SessionTables:
    def __init__(self, projection: Projection) -> None:
        self.table = projection.table(
            "sessions",
            Column("stream", AnyText, primary_key=True),
            Column("tenant", AnyText, nullable=False),
            Column("user", AnyText),
            Column("version", BigInteger, nullable=False),  # Of the event that named the user.
            Column("places", BigInteger, nullable=False, default=0),
            Column("damaged", Boolean, nullable=False, default=False),
            Index(None, "tenant", "user"),
            sqlite_with_rowid=False,
        )
        self.labels = LabelTable(projection)
        # Erasing a change brings back the labels from before it.
        self._labelled = projection.table(
            "labelled",
            Column("stream", AnyText, primary_key=True),
            Column("version", BigInteger, primary_key=True),
            Column("changes", LargeBinary, nullable=False),
        )

    def apply(
        self,
        connection: Connection,
        events: Sequence[Recorded],
        has_place: Callable[[Recorded], bool],
    ) -> dict[int, int]:
        """Return the place in its stream of each event that has one, by position."""
        opened, labelled = [], []
        for event in events:
            at = {"stream": event.stream.name, "version": event.version}
            if isinstance(event.data, Created | Forked):
                opened.append({**at, "tenant": event.tenant, "user": event.data.user})
            if changes := label_changes(event):
                labelled.append({**at, "changes": msgspec.json.encode(changes)})
        insert(connection, self.table, opened)
        insert(connection, self._labelled, labelled)
        for event in events:
            if isinstance(event.data, ContentErased | Owned) and event.data.user:
                owned = self.table.update().filter_by(stream=event.stream.name)
                connection.execute(owned, {"user": event.data.user, "version": event.version})
        self.labels.apply(connection, events)
        return self._number(connection, list(filter(has_place, events)))

    def erase(self, connection: Connection, stream: str, first: int, last: int) -> None:
        def erased(table: Table) -> ColumnElement[bool]:
            return and_(table.c.stream == stream, table.c.version.between(first, last))

        connection.execute(self.table.update().where(erased(self.table)), {"user": None})
        if connection.execute(self._labelled.delete().where(erased(self._labelled))).rowcount:
            c = self._labelled.c
            left = connection.scalars(
                select(c.changes).filter_by(stream=stream).order_by(c.version)
            )
            steps = [(stream, msgspec.json.decode(changes)) for changes in left]
            self.labels.clear(connection, stream)
            self.labels.change(connection, steps)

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
