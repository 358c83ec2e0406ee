"""Model calls and their tokens, by time, model, purpose, user and session."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any, Literal, TypeAlias

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Index,
    Select,
    bindparam,
    func,
    literal_column,
    select,
)

from turnledger_domain.charges import Charge, Purpose, Usage
from turnledger_domain.events import Recorded
from turnledger_domain.runs import Runs
from turnledger_domain.session.billing import charge_of
from turnledger_domain.streams import SESSION, StreamId
from turnledger_projections.columns import (
    AnyText,
    SecretText,
    insert,
    microseconds,
    of_sessions,
    position_key,
)
from turnledger_projections.owners import Owners, Period
from turnledger_projections.projection import Projection

Grouping: TypeAlias = Literal["day", "model", "user", "session", "purpose"]

_COUNTS = ("calls", *Usage.__struct_fields__)
_MICROSECONDS_A_DAY = 86_400_000_000


class UsageRow(msgspec.Struct, frozen=True, kw_only=True):
    """The model calls of one group. `day` is in UTC, and a field not grouped by is None.

    `user` and `session` are also None for what has been erased.
    """

    day: date | None = None
    model: str | None = None
    user: str | None = None
    session: str | None = None
    purpose: Purpose | None = None
    calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int

    @property
    def total(self) -> int:
        """The four counts of tokens together."""
        return sum(getattr(self, name) for name in Usage.__struct_fields__)


class UsageView(Projection):
    name = "usage"
    version = 1
    per_tenant = True

    def __init__(self) -> None:
        self._charges = self.table(
            "charges",
            position_key(),
            Column("tenant", AnyText, nullable=False),
            Column("time", BigInteger, nullable=False),
            Column("purpose", AnyText, nullable=False),
            Column("model", SecretText),
            *(Column(name, BigInteger, nullable=False) for name in _COUNTS),
            Column("user", SecretText),
            Column("stream", AnyText),
            Column("session", AnyText),
            Column("version", BigInteger),
            Column("attempt", BigInteger),
            # Format 1 has its counts in the body, so they go when that is erased.
            Column("erasable", Boolean, nullable=False),
            Index(None, "tenant", "time"),
            Index(None, "tenant", "user", "time"),
            Index(None, "stream", "attempt"),
        )
        self._owners = Owners(self, self._charges)

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        charged = [(e, charge) for e in events if (charge := charge_of(e, imports=True))]
        events, table = of_sessions(events), self._charges
        users = self._owners.advance(connection, events, {event.stream for event, _ in charged})
        insert(connection, table, [_row(e, charge, users[e.stream]) for e, charge in charged])
        # A call belongs with its tokens, under the model that answered.
        answered = [
            {"s": event.stream.name, "a": charge.attempt, "m": charge.model}
            for event, charge in charged
            if charge.model and not charge.calls
        ]
        if answered:
            begun = table.update().filter_by(stream=bindparam("s"), attempt=bindparam("a"))
            connection.execute(begun.values(model=bindparam("m")), answered)
        if ended := self._owners.end(connection, events):
            unknown = dict.fromkeys(("user", "stream", "session", "version", "attempt"))
            theirs = table.update().where(table.c.stream.in_(ended))
            connection.execute(theirs.filter_by(purpose="import").values(model=None))
            connection.execute(theirs.values(unknown))

    def erase(self, connection: Connection, erased: Mapping[StreamId, Runs]) -> bool:
        c = self._charges.c
        self._owners.erase(connection, erased)
        runs = [{"s": s.name, "a": a, "z": z} for s, runs in erased.items() for a, z in runs]
        if runs:
            within = c.stream == bindparam("s"), c.version.between(bindparam("a"), bindparam("z"))
            connection.execute(self._charges.delete().where(*within, c.erasable), runs)
            imported = self._charges.update().where(*within, c.purpose == "import")
            connection.execute(imported.values(model=None), runs)
        return True

    def totals(
        self, connection: Connection, period: Period, by: Sequence[Grouping], imports: bool
    ) -> list[UsageRow]:
        summed = self._summed(period, by)
        summed = summed if imports else summed.where(self._charges.c.purpose != "import")
        rows = [_total(row) for row in connection.execute(summed).mappings()]

        def order(row: UsageRow) -> list[tuple[bool, Any]]:
            return [(getattr(row, name) is None, getattr(row, name)) for name in by]

        return sorted(rows, key=order)

    def _summed(self, period: Period, by: Sequence[Grouping]) -> Select[*tuple[Any, ...]]:
        c = self._charges.c
        # As a parameter, the divisor would make PostgreSQL see two different expressions.
        day = c.time // literal_column(str(_MICROSECONDS_A_DAY), BigInteger)
        groups = [day.label("day") if name == "day" else c[name] for name in by]
        sums = (func.coalesce(func.sum(c[name]), 0).label(name) for name in _COUNTS)
        return select(*groups, *sums).where(*period.of(self._charges)).group_by(*groups)


def _row(event: Recorded, charge: Charge, user: str | None) -> dict[str, Any]:
    return {
        "position": event.position,
        "tenant": event.tenant,
        "time": microseconds(event.time),
        "purpose": charge.purpose,
        "model": charge.model,
        "calls": charge.calls,
        **msgspec.structs.asdict(charge.usage),
        "user": user,
        "stream": event.stream.name,
        "session": event.session_id if event.stream.kind == SESSION else None,
        "version": event.version,
        "attempt": charge.attempt,
        "erasable": event._verdict is None,
    }


def _total(row: Mapping[Any, Any]) -> UsageRow:
    fields: dict[str, Any] = {**row, **{name: int(row[name]) for name in _COUNTS}}
    if "day" in fields:
        fields["day"] = date(1970, 1, 1) + timedelta(days=fields["day"])
    return UsageRow(**fields)
