"""Keeps the `user` of a view's rows true, as sessions are claimed and erased."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import BigInteger, Column, ColumnElement, Connection, Table, bindparam, select

from turnledger_domain.events import Recorded
from turnledger_domain.folds import Owned
from turnledger_domain.runs import Runs, includes
from turnledger_domain.session.events import ContentErased, Created, Forked
from turnledger_domain.streams import StreamId
from turnledger_projections.columns import AnyText, SecretText, insert, microseconds
from turnledger_projections.projection import Projection

_AT_A_TIME = 500


class Period(NamedTuple):
    """A tenant's rows, or one user's, from `since` to just before `until`."""

    tenant: str
    user: str | None
    since: datetime | None
    until: datetime | None

    def of(self, table: Table) -> list[ColumnElement[bool]]:
        c = table.c
        where = [c.tenant == self.tenant]
        where += [] if self.user is None else [c.user == self.user]
        where += [c.time >= microseconds(self.since)] if self.since else []
        return where + ([c.time < microseconds(self.until)] if self.until else [])


class Owners:
    """`rows` has the columns `stream` and `user`, and an index that starts with `stream`."""

    def __init__(self, projection: Projection, rows: Table) -> None:
        self._rows = rows
        self._table = projection.table(
            "owners",
            Column("stream", AnyText, primary_key=True),
            Column("user", SecretText, nullable=False),
            Column("named_at", BigInteger, nullable=False),
            sqlite_with_rowid=False,
        )

    def advance(
        self, connection: Connection, events: Sequence[Recorded], wanted: Collection[StreamId]
    ) -> dict[StreamId, str | None]:
        """Take in the users that these events name. Return those of the `wanted` sessions."""
        named = {
            event.stream.name: {
                "stream": event.stream.name,
                "user": user,
                "named_at": event.version,
            }
            for event in events
            if isinstance(event.data, Created | Forked | Owned | ContentErased)
            and (user := event.data.user)
        }
        self._set(connection, {stream: row["user"] for stream, row in named.items()})
        insert(connection, self._table, list(named.values()))
        return self.users(connection, wanted)

    def users(
        self, connection: Connection, streams: Collection[StreamId]
    ) -> dict[StreamId, str | None]:
        found = self._load(connection, streams)
        return {s: found[s.name][0] if s.name in found else None for s in streams}

    def end(self, connection: Connection, events: Sequence[Recorded]) -> list[str]:
        """Forget the sessions that these events erase whole, and return their streams."""
        ends = (e for e in events if isinstance(e.data, ContentErased) and e.data.whole)
        ended = [event.stream.name for event in ends]
        self._set(connection, dict.fromkeys(ended))
        return ended

    def erase(self, connection: Connection, erased: Mapping[StreamId, Runs]) -> None:
        found = self._load(connection, erased)
        unnamed = (
            stream.name
            for stream, runs in erased.items()
            if stream.name in found and includes(runs, found[stream.name][1])
        )
        self._set(connection, dict.fromkeys(unnamed))

    def _load(
        self, connection: Connection, streams: Collection[StreamId]
    ) -> dict[str, tuple[str, int]]:
        c, names = self._table.c, [stream.name for stream in streams]
        some = (names[first : first + _AT_A_TIME] for first in range(0, len(names), _AT_A_TIME))
        queries = (select(self._table).where(c.stream.in_(each)) for each in some)
        return {s: (user, at) for query in queries for s, user, at in connection.execute(query)}

    def _set(self, connection: Connection, users: Mapping[str, object]) -> None:
        """Give the sessions' rows these users, and forget those that they had."""
        if changes := [{"s": stream, "u": user} for stream, user in users.items()]:
            connection.execute(self._table.delete().filter_by(stream=bindparam("s")), changes)
            rows = self._rows.update().filter_by(stream=bindparam("s"))
            connection.execute(rows.values(user=bindparam("u")), changes)
