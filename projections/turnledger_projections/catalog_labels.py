"""The catalog's index of labels. It holds digests, as a label may be too long for an index."""

from collections.abc import Mapping

from sqlalchemy import Column, ColumnElement, Connection, Index, LargeBinary, exists, select

from turnledger_domain.streams import StreamId
from turnledger_projections.columns import AnyText, digest, insert
from turnledger_projections.projection import Projection

_FEW = 500


class LabelIndex:
    def __init__(self, catalog: Projection) -> None:
        self._table = catalog.table(
            "labels",
            Column("stream", AnyText, primary_key=True),
            Column("name", LargeBinary, primary_key=True),
            Column("value", LargeBinary, nullable=False),
            Index(None, "name", "value"),
            sqlite_with_rowid=False,
        )

    def save(self, connection: Connection, labels: Mapping[StreamId, Mapping[str, str]]) -> None:
        """Replace all the labels of these sessions."""
        if not labels:
            return
        names = [stream.name for stream in labels]
        connection.execute(self._table.delete().where(self._table.c.stream.in_(names)))
        rows = [
            {"stream": s.name, "name": digest(s.tenant, name), "value": digest(s.tenant, value)}
            for s, pairs in labels.items()
            for name, value in pairs.items()
        ]
        insert(connection, self._table, rows)

    def few_with(
        self, connection: Connection, tenant: str, labels: Mapping[str, str]
    ) -> list[str] | None:
        """The streams that have the first of these labels that is rare. None if all are common."""
        for label in labels.items():
            having = select(self._table.c.stream).where(*self._is(tenant, *label))
            if len(streams := list(connection.scalars(having.limit(_FEW + 1)))) <= _FEW:
                return streams
        return None

    def match(
        self, stream: ColumnElement[str], tenant: str, labels: Mapping[str, str]
    ) -> list[ColumnElement[bool]]:
        its_own = self._table.c.stream == stream
        return [exists().where(its_own, *self._is(tenant, *label)) for label in labels.items()]

    def _is(self, tenant: str, name: str, value: str) -> list[ColumnElement[bool]]:
        """A name that is asked for with no value matches whatever value it has."""
        c = self._table.c
        named = c.name == digest(tenant, name)
        return [named, c.value == digest(tenant, value)] if value else [named]
