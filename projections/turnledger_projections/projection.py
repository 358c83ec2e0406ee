"""The base of every view."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self, TypeAlias

from sqlalchemy import Connection, MetaData, Table
from sqlalchemy.schema import SchemaItem

from turnledger_domain.errors import StoreError
from turnledger_domain.events import Event, Recorded
from turnledger_domain.ports import Cursor, Feed, Problem
from turnledger_domain.runs import Runs
from turnledger_domain.streams import StreamId

PREFIX = "turnledger_view_"

_FIRST: dict[Hashable, Any] = {}

Apply: TypeAlias = Callable[[Connection, Sequence[Recorded]], None]
Erase: TypeAlias = Callable[[Connection, Mapping[StreamId, Runs]], bool]
Reading: TypeAlias = Callable[[], AbstractContextManager[Connection]]


class StreamFeed(Feed, Protocol):
    def tenants(self) -> list[str]:
        """Every tenant that has a stream. The journal of erasures is no tenant's."""

    def ends_at(self, cursor: Cursor, tenant: str) -> bool:
        """Whether the tenant's last event is the cursor's, asked in one read."""

    def events_of(self, stream: StreamId, first: int, last: int) -> Iterator[Recorded]:
        """Those versions of one stream, verified, as they stand now."""


class BadRows(StoreError):
    """Raised by a view that finds its own rows damaged, to have itself rebuilt."""


class Overtaken(Exception):
    """Raised by a view whose rows have changed since it prepared an erasure, to prepare again."""


class Projection(ABC):
    """Turns the events of every tenant into rows, and keeps no state anywhere else.

    Raise `version` when the tables or the logic change: the new view is built beside the old one.
    Name your own event types in `events`. The core types are always known.

    With `per_tenant`, a query catches up only its own tenant. Each tenant's events still come in
    order, but two tenants' may come in any order or at once, so no row may depend on both.

    Pass an instance in `Ledger(projections=[…])`, and read it with `ledger.query`, whose function
    may run more than once. An old version's tables stay until the views are deleted or something is
    erased. Adding `per_tenant` needs a new `version`.

    `apply` must accept an erased event, whose `data` may be None. If it raises, queries raise
    `ProjectionFailed`, and the view goes on from the same batch once it is fixed. An erasure
    rebuilds the view for all tenants, unless `erase` returns True.

    In an encrypted store, `apply` gets plain events, and only `SecretText` and `SecretBytes`
    columns are encrypted. Raw SQL goes round them. On PostgreSQL, only the views' schema is on the
    search path, and a table's whole name must fit in 63 bytes.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1
    events: ClassVar[Sequence[type[Event]]] = ()
    per_tenant: ClassVar[bool] = False

    @classmethod
    def _declared(cls, *arguments: Hashable) -> Self:
        """With one set of tables for the process, so that its ledgers share compiled SQL too.

        They share all else that `__init__` makes, so nothing of a ledger's own may be among it.
        """
        key = cls, cls.version, arguments
        first: Self = _FIRST.get(key) or _FIRST.setdefault(key, cls(*arguments))
        return copy(first)

    @cached_property
    def metadata(self) -> MetaData:
        return MetaData(naming_convention={"ix": "%(table_name)s_by_%(column_0_N_name)s"})

    def table(self, name: str, *columns: SchemaItem, **options: Any) -> Table:
        """Declare a table, in `__init__`. Its stored name includes the projection's version."""
        return Table(self.table_name(name), self.metadata, *columns, **options)

    def table_name(self, name: str) -> str:
        """A table's name in the database, which has the projection's name and version."""
        return f"{PREFIX}{self.name}_v{self.version}_{name}"

    @abstractmethod
    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        """Write the rows for a batch. They commit with the cursor, so each event counts once."""

    def _prepare(self, events: Sequence[Recorded]) -> Apply:
        """Do slow work for a batch before its transaction, where it holds up no other view."""
        return self.apply

    def erase(self, connection: Connection, erased: Mapping[StreamId, Runs]) -> bool:
        """Override this to be spared a rebuild after each erasure, and return True.

        Leave the rows as if those versions, given as (first, last) ranges, had come with no body.
        It may be told of a version twice, or of one that it has not seen.
        """
        return False

    def _prepare_erasure(
        self, erased: Mapping[StreamId, Runs], reading: Reading, feed: StreamFeed
    ) -> Erase:
        """Read what an erasure needs from the log, which no view's transaction may do."""
        return self.erase

    def _stand_in(self, name: str) -> "Projection | None":
        """What can erase from the view of that name, which a ledger with other options keeps."""
        return None

    def mark_damaged(self, connection: Connection, problem: Problem) -> None:  # noqa: B027
        """Hear that a stream is damaged. Its events from that version on will not be sent."""

    def create(self, connection: Connection) -> None:
        """Override this and `drop` for anything that `table` cannot declare.

        Name a table with `table_name` and leave it empty: a rebuild may only delete its rows.
        """
        self.metadata.create_all(connection)

    def drop(self, connection: Connection) -> None:
        """Remove all that `create` made."""
        self.metadata.drop_all(connection)

    def probe(self, connection: Connection) -> None:
        """Raise a database error if a table or a column has gone."""
        for table in self.metadata.tables.values():
            connection.execute(table.select().limit(0))
