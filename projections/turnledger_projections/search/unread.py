"""The event types that a view had to pass over, as the process that fed it did not know them."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from sqlalchemy import Column, Connection, Integer, select

from turnledger_domain.events import Event, Recorded, UnknownEvent
from turnledger_projections.columns import AnyText, insert
from turnledger_projections.projection import BadRows, Projection

EventTypes: TypeAlias = Callable[[str], type[Event] | None]


class UnreadTypes:
    def __init__(self, projection: Projection, known: EventTypes) -> None:
        self._known = known
        self._table = projection.table(
            "unread",
            Column("type", AnyText, primary_key=True),
            Column("schema_known", Integer, primary_key=True, autoincrement=False),
        )

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        met = {
            # Another thread may have registered the type since the batch was read.
            (e.type, 0 if e.data.problem.endswith(e.data._NO_CLASS) else self._schema(e.type))
            for e in events
            if isinstance(e.data, UnknownEvent) and not e.erased
        }
        if met:
            new = met - {tuple(row) for row in connection.execute(select(self._table))}
            insert(connection, self._table, [{"type": t, "schema_known": s} for t, s in new])

    def require_none_searchable(self, connection: Connection) -> None:
        """Have the view rebuilt if this process can find text in what was passed over."""
        for name, schema in connection.execute(select(self._table)).all():
            if self._schema(name) > schema:
                raise BadRows(f"The search index was built without {name} events. Rebuild it.")

    def _schema(self, name: str) -> int:
        """The newest that this process can search, or 0."""
        cls = self._known(name)
        return cls.schema_version if cls and cls.searchable is not Event.searchable else 0
