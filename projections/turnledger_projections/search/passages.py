"""What search sees of an event."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, TypeAlias

import msgspec
from sqlalchemy import Column, Connection, Integer, LargeBinary, select

from turnledger_domain.events import Event, Recorded, Searchable, UnknownEvent
from turnledger_domain.session.events import Appended
from turnledger_domain.values import clean_text
from turnledger_projections.columns import AnyText, digest, insert
from turnledger_projections.projection import BadRows, Projection

EventTypes: TypeAlias = Callable[[str], type[Event] | None]

FACT = "fact"


class UnreadTypes:
    def __init__(self, projection: Projection) -> None:
        self._table = projection.table(
            "unread",
            Column("tenant", LargeBinary, primary_key=True),
            Column("type", AnyText, primary_key=True),
            Column("schema_known", Integer, primary_key=True, autoincrement=False),
        )

    def apply(self, connection: Connection, events: Sequence[Recorded], known: EventTypes) -> None:
        met = {
            # Another thread may have registered the type since the batch was read.
            (
                digest(e.tenant, ""),
                e.type,
                0 if e.data.problem.endswith(e.data._NO_CLASS) else _schema(known(e.type)),
            )
            for e in events
            if isinstance(e.data, UnknownEvent) and not e.erased
        }
        if met:
            theirs = select(self._table).where(self._table.c.tenant.in_({row[0] for row in met}))
            new = met - {tuple(row) for row in connection.execute(theirs)}
            names = self._table.c.keys()
            insert(connection, self._table, [dict(zip(names, row, strict=True)) for row in new])

    def require_none_searchable(
        self, connection: Connection, tenant: str, known: EventTypes
    ) -> None:
        """Have the view rebuilt if this process can find text in what was passed over."""
        theirs = select(self._table).filter_by(tenant=digest(tenant, ""))
        for _, name, schema in connection.execute(theirs).all():
            if _schema(known(name)) > schema:
                raise BadRows(f"The search index was built without {name} events. Rebuild it.")


def _schema(cls: type[Event] | None) -> int:
    """The newest that this process can search, or 0."""
    return cls.schema_version if cls and cls.searchable is not Event.searchable else 0


class Passage(NamedTuple):
    text: str
    role: str
    time: datetime
    speaker: str | None = None
    fact: Searchable | None = None


@dataclass(frozen=True)
class Coverage:
    """`known` gives the class that this process has for an event type."""

    known: EventTypes
    tool_output: bool = False

    def has_place(self, event: Recorded) -> bool:
        """Whether it is a message of a covered role. An erased or empty one keeps its place."""
        if not isinstance(event.data, Appended):
            return False
        role = event.data.message.role
        return role in ("user", "assistant") or (role == "tool" and self.tool_output)

    def passage_of(self, event: Recorded) -> Passage | None:
        data = event.data
        if data is None or event.erased:
            return None
        if not isinstance(data, Appended):
            return _fact(data, event.time)
        message = data.message
        if message.erased or not self.has_place(event):
            return None
        calls = [f"{call.name}({_unescaped(call.arguments)})" for call in message.tool_calls]
        text = "\n".join(filter(None, [message.text, *calls]))
        time = message.sent_at or event.time
        return Passage(text, message.role, time, message.name) if text else None


def _fact(data: Event, time: datetime) -> Passage | None:
    if (fact := data.searchable()) is None:
        return None
    if not isinstance(fact, Searchable):
        raise TypeError(f"{type(data).__name__}.searchable() must return a Searchable or None")
    return Passage(clean_text(fact.text), FACT, time, fact=fact)


def _unescaped(arguments: str) -> str:
    if "\\" not in arguments:
        return arguments
    try:
        spelled_out = msgspec.json.encode(msgspec.json.decode(arguments)).decode()
    except (msgspec.DecodeError, RecursionError):
        return arguments
    return re.sub(r"\\(.)", lambda found: " " if found[1] in "nrt" else found[1], spelled_out)
