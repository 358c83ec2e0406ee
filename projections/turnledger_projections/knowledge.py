"""Every record of knowledge, by who may read it. They are consolidated when they are read."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Index,
    select,
    true,
    union,
)

from turnledger_domain.events import Recorded
from turnledger_domain.folds import Owned
from turnledger_domain.memory.knowledge import Record, Remembered
from turnledger_domain.ports import Batch, Problem
from turnledger_domain.runs import Runs, includes
from turnledger_domain.session.events import Cleared, ContentErased
from turnledger_domain.streams import StreamId
from turnledger_projections.columns import (
    AnyText,
    SecretBytes,
    SecretText,
    digest,
    insert,
    of_sessions,
)
from turnledger_projections.projection import BadRows, Projection

_decoder = msgspec.json.Decoder(Record)

# Stands for the user of an erased claim, until the erasure's own event names them again.
_SOMEONE = ""


class KnowledgeView(Projection):
    name = "knowledge"
    version = 5
    per_tenant = True
    events = (Remembered, Owned, Cleared, ContentErased)

    def __init__(self) -> None:
        self._records = self.table(
            "records",
            Column("position", BigInteger, primary_key=True, autoincrement=False),
            Column("tenant", AnyText, nullable=False),
            Column("user", SecretText),
            Column("shared", Boolean, nullable=False),
            Column("stream", AnyText, nullable=False),
            Column("version", BigInteger, nullable=False),
            Column("identity", SecretBytes(comparable=True), nullable=False),
            Column("key", SecretBytes(comparable=True)),
            Column("supersedes", Boolean, nullable=False),
            Column("record", SecretBytes, nullable=False),
            Index(None, "tenant", "user", "supersedes"),
            Index(None, "tenant", "shared", "supersedes"),
            Index(None, "identity"),
            Index(None, "key", "user"),
            Index(None, "key", "shared"),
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
                "identity": digest(event.tenant, data.identity),
                "key": digest(event.tenant, data.key) if data.key else None,
                "supersedes": bool(data.supersedes),
                "record": msgspec.json.encode(
                    Record(event.stream, event.version, event.time, data)
                ),
            }
            for event in of_sessions(events)
            if isinstance(data := event.data, Remembered)
        ]
        insert(connection, self._records, rows)
        for event in of_sessions(events):
            if _is_erased_claim(event):
                unowned = self._records.update().filter_by(stream=event.stream.name, user=None)
                connection.execute(unowned, {"user": _SOMEONE})
            if isinstance(event.data, Owned | ContentErased) and event.data.user:
                self._give(connection, event.stream, event.data.user)
            if isinstance(event.data, ContentErased) and event.data.retired:
                self._retire(connection, event.tenant, set(event.data.retired))
            if isinstance(event.data, Cleared):
                self._clear(connection, event)

    def _clear(self, connection: Connection, clearing: Recorded) -> None:
        for record in self._read(connection, self._records.c.stream == clearing.stream.name):
            if _is_cleared_by(clearing, record):
                at = {"stream": record.stream.name, "version": record.version}
                connection.execute(self._records.delete().filter_by(**at))

    def _retire(self, connection: Connection, tenant: str, ids: set[str]) -> None:
        for record in self._read(connection, self._records.c.tenant == tenant):
            if record.data.id in ids:
                at = {"stream": record.stream.name, "version": record.version}
                retired = msgspec.json.encode(record._replace(retired=True))
                connection.execute(self._records.update().filter_by(**at), {"record": retired})

    def _give(self, connection: Connection, stream: StreamId, user: str) -> None:
        """What a session recorded before it was claimed is its user's too."""
        c = self._records.c
        unowned = c.user.is_(None) | (c.user == _SOMEONE)
        for record in self._read(connection, (c.stream == stream.name) & unowned):
            data = msgspec.structs.replace(record.data, user=user)
            connection.execute(
                self._records.update().filter_by(stream=stream.name, version=record.version),
                {
                    "user": user,
                    "identity": digest(stream.tenant, data.identity),
                    "record": msgspec.json.encode(record._replace(data=data)),
                },
            )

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
        ours = c.tenant == tenant
        if everyone:
            return self._read(connection, ours & c.user.is_distinct_from(_SOMEONE))
        return self._read(
            connection, self._any(ours & (c.user == user), ours & (c.shared == true()))
        )

    def around(self, connection: Connection, tenant: str, new: Remembered) -> list[Record]:
        """Enough to consolidate one more: its repeats, its rivals, and all that supersede."""
        c = self._records.c
        same = c.identity == digest(tenant, new.identity)
        # A repeat need not give the key again.
        keys = {*connection.scalars(select(c.key).where(same).distinct())} - {None}
        keys |= {digest(tenant, new.key)} if new.key else set()
        mine, shared, keyed = c.user == new.user, c.shared == true(), c.key.in_(keys)
        rivals = union(
            *(select(c.identity).where(keyed & w).correlate(None) for w in (mine, shared))
        )
        superseding = (c.tenant == tenant) & (c.supersedes == true())
        wanted = same, c.identity.in_(rivals), superseding & mine, superseding & shared
        return self._read(connection, self._any(*wanted))

    def _any(self, *conditions: ColumnElement[bool]) -> ColumnElement[bool]:
        """Unlike OR, this has each looked up in its own index."""
        at = self._records.c.position
        return at.in_(union(*(select(at).where(each).correlate(None) for each in conditions)))

    def _read(self, connection: Connection, where: ColumnElement[bool]) -> list[Record]:
        c = self._records.c
        rows = connection.scalars(select(c.record).where(where).order_by(c.position))
        try:
            return list(map(_decoder.decode, rows))
        except (ValueError, TypeError):
            raise BadRows("The knowledge view has a row that cannot be read. Rebuild it.") from None


def _is_erased_claim(event: Recorded) -> bool:
    return event.erased and event.type == Owned.event_type


def _is_cleared_by(clearing: Recorded, record: Record) -> bool:
    is_earlier = record.stream == clearing.stream and record.version < clearing.version
    return is_earlier and record.data.extracted


def brought_up_to_date(
    records: Iterable[Record], erased: Mapping[StreamId, Runs], batches: Iterable[Batch]
) -> list[Record]:
    """What the view would hold after that erasure and those batches."""
    found = [r for r in records if not includes(erased.get(r.stream, ()), r.version)]
    owners, stops = dict[StreamId, str](), dict[StreamId | None, int]()
    claimed = set[StreamId]()
    for batch in batches:
        for problem in batch.damage:
            stops.setdefault(problem.stream, problem.version or 0)
        for event in of_sessions(batch.events):
            if isinstance(data := event.data, Remembered):
                found.append(Record(event.stream, event.version, event.time, data))
            elif isinstance(data, Cleared):
                found = [record for record in found if not _is_cleared_by(event, record)]
            elif _is_erased_claim(event):
                claimed.add(event.stream)
            elif isinstance(data, Owned | ContentErased) and data.user:
                owners.setdefault(event.stream, data.user)
            if isinstance(data, ContentErased) and data.retired:
                found = [r._replace(retired=r.retired or r.data.id in data.retired) for r in found]
    return [
        r._replace(data=msgspec.structs.replace(r.data, user=r.data.user or owners.get(r.stream)))
        for r in found
        if r.version < stops.get(r.stream, r.version + 1)
        and (r.data.user or r.stream in owners or r.stream not in claimed)
    ]
