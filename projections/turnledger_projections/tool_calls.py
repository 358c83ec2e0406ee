"""Which session called which tool, and how the call ended. It holds no arguments or results."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, TypeAlias

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Index,
    LargeBinary,
    Select,
    bindparam,
    select,
    tuple_,
)

from turnledger_domain.blocks import ToolResult
from turnledger_domain.events import Recorded
from turnledger_domain.exchange import CallRef
from turnledger_domain.messages import STAND_IN
from turnledger_domain.runs import Runs
from turnledger_domain.session import events as ev
from turnledger_domain.session.billing import is_copy
from turnledger_domain.streams import StreamId
from turnledger_domain.values import MAX_ID_LENGTH
from turnledger_projections.columns import (
    AnyText,
    SecretText,
    digest,
    insert,
    keep_to_indexes,
    microseconds,
    of_sessions,
    row_limit,
)
from turnledger_projections.owners import Owners, Period
from turnledger_projections.projection import Projection

State: TypeAlias = Literal[
    "requested", "waiting", "started", "succeeded", "failed", "denied", "unknown", "erased"
]
Place: TypeAlias = tuple[int, int, int]

_OPEN = ("requested", "waiting", "started")
_AT_A_TIME = 500
_STEPS = ev.CallStarted | ev.ApprovalRequested | ev.WaitEnded | ev.CallDecided


class ToolCallInfo(msgspec.Struct, frozen=True):
    """One tool call. It is number `index`, from 0, of those that the message at `version` made."""

    session_id: str
    version: int
    index: int
    name: str
    state: State
    time: datetime
    user: str | None


class _Call(msgspec.Struct):
    """`key` stands for its stream and id. A copy is not `listed`, but may be given results."""

    stream: str
    version: int
    index: int
    key: bytes
    tenant: str
    session: str
    position: int
    time: int
    name: str | None
    state: State
    listed: bool
    stands_in: bool
    answered_at: int | None = None


class _Calls:
    """Follows calls by id, as a framework may store a call and its result outside the context."""

    def __init__(self, calls: Iterable[_Call] = ()) -> None:
        self.by_ref: dict[tuple[str, CallRef], _Call] = {}
        self._by_key: dict[bytes, list[_Call]] = {}
        for call in sorted(calls, key=lambda call: (call.version, call.index)):
            self._add(call)

    def apply(self, event: Recorded) -> None:
        data, stream = event.data, event.stream.name
        if isinstance(data, ev.Appended):
            if result := data.message.result:
                self._answer(event, result, data.corrects)
            for index, made in enumerate(data.message.tool_calls):
                self._make(event, index, made.id, made.name, data.message.origin == STAND_IN)
        elif isinstance(data, _STEPS) and (call := self.by_ref.get((stream, data.call))):
            call.listed = call.name is not None
            if isinstance(data, ev.CallStarted | ev.ApprovalRequested):
                call.state = "started" if isinstance(data, ev.CallStarted) else "waiting"
            else:
                is_denied = isinstance(data, ev.CallDecided) and not data.approved
                call.state = "denied" if is_denied else "requested"

    def _make(self, event: Recorded, index: int, id: str, name: str, stands_in: bool) -> None:
        key, kept = _key(event, id), None if event.erased else name[:MAX_ID_LENGTH]
        where = event.stream.name, event.version, index, key, event.tenant, event.session_id
        when = event.position, microseconds(event.time)
        call = _Call(*where, *when, kept, "requested", not is_copy(event), stands_in)
        before = self._by_key.get(key, [])[-1:]
        for earlier in before:
            # The same call, now with its arguments or with edited ones.
            is_edit = is_copy(event) and earlier.state in _OPEN
            if is_edit or (earlier.stands_in and not stands_in):
                call.listed, earlier.listed = earlier.listed, False
                call.state = earlier.state if earlier.state in (*_OPEN, "denied") else "started"
        call.listed = call.listed and kept is not None
        self._add(call)

    def _answer(self, event: Recorded, result: ToolResult, corrects: CallRef | None) -> None:
        same_id = self._by_key.get(_key(event, result.call_id), [])
        latest = [call for call in same_id if call.version == same_id[-1].version]
        call = self.by_ref.get((event.stream.name, corrects)) if corrects else None
        for states in (_OPEN, ("unknown",)):
            call = call or next((each for each in latest if each.state in states), None)
        if call is None:
            return
        if result.outcome == "unknown" or result.outcome == "denied":
            call.state = result.outcome
        else:
            call.state = "erased" if event.erased else "failed" if result.is_error else "succeeded"
            call.answered_at = event.version

    def _add(self, call: _Call) -> None:
        self.by_ref[call.stream, (call.version, call.index)] = call
        self._by_key.setdefault(call.key, []).append(call)


def _key(event: Recorded, id: str) -> bytes:
    return digest(event.stream.name, id)


class ToolCallView(Projection):
    name = "tool_calls"
    version = 1
    per_tenant = True

    def __init__(self) -> None:
        self._calls = self.table(
            "calls",
            Column("stream", AnyText, primary_key=True),
            Column("version", BigInteger, primary_key=True),
            Column("index", BigInteger, primary_key=True),
            Column("key", LargeBinary, nullable=False),
            Column("tenant", AnyText, nullable=False),
            Column("session", AnyText, nullable=False),
            Column("position", BigInteger, nullable=False),
            Column("time", BigInteger, nullable=False),
            Column("name", SecretText),
            Column("state", AnyText, nullable=False),
            Column("listed", Boolean, nullable=False),
            Column("stands_in", Boolean, nullable=False),
            Column("answered_at", BigInteger),
            Column("user", SecretText),
            Index(None, "key", "version"),
            *(
                Index(self.table_name(f"by_{label}"), "tenant", *first, "time", "position", "index")
                for label, first in (("time", ()), ("name", ("name",)), ("user", ("user",)))
            ),
        )
        self._owners = Owners(self, self._calls)

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        events, c = of_sessions(events), self._calls.c
        keep_to_indexes(connection)
        calls = _Calls(self._concerned(connection, events))
        for event in events:
            calls.apply(event)
        self._owners.advance(connection, events, ())
        self._save(connection, list(calls.by_ref.values()))
        if ended := self._owners.end(connection, events):
            connection.execute(self._calls.delete().where(c.stream.in_(ended)))

    def _concerned(self, connection: Connection, events: Sequence[Recorded]) -> Iterable[_Call]:
        """The latest stored calls with the ids that these events use, and those that they name."""
        keys, refs, c = set[bytes](), set[tuple[str, int]](), self._calls.c
        for event in events:
            if isinstance(data := event.data, ev.Appended):
                keys.update(_key(event, call.id) for call in data.message.tool_calls)
                if result := data.message.result:
                    keys.add(_key(event, result.call_id))
                if data.corrects:
                    refs.add((event.stream.name, data.corrects[0]))
            elif isinstance(data, _STEPS):
                refs.add((event.stream.name, data.call[0]))
        columns, ordered = select(*(c[name] for name in _Call.__struct_fields__)), list(keys)
        other = self._calls.alias().c
        newest = select(other.version).where(other.key == c.key).order_by(other.version.desc())
        is_newest = c.version == newest.limit(1).scalar_subquery()
        queries = [
            columns.where(c.key.in_(ordered[first : first + _AT_A_TIME]), is_newest)
            for first in range(0, len(ordered), _AT_A_TIME)
        ]
        # A call that is made in this batch has no row yet.
        refs -= {(event.stream.name, event.version) for event in events}
        queries += [columns.filter_by(stream=stream, version=version) for stream, version in refs]
        found = (_Call(*row) for query in queries for row in connection.execute(query))
        return {(call.stream, call.version, call.index): call for call in found}.values()

    def _save(self, connection: Connection, calls: Sequence[_Call]) -> None:
        if not calls:
            return
        streams = {call.stream: StreamId.parse(call.stream) for call in calls}
        users = self._owners.users(connection, [s for s in streams.values() if s])
        named = {stream.name: user for stream, user in users.items()}
        rows = [msgspec.structs.asdict(call) | {"user": named[call.stream]} for call in calls]
        own = self._calls.delete().filter_by(stream=bindparam("s"), version=bindparam("v"))
        keys = [{"s": call.stream, "v": call.version, "i": call.index} for call in calls]
        connection.execute(own.filter_by(index=bindparam("i")), keys)
        insert(connection, self._calls, rows)

    def erase(self, connection: Connection, erased: Mapping[StreamId, Runs]) -> bool:
        c = self._calls.c
        first, last = bindparam("a", type_=BigInteger), bindparam("z", type_=BigInteger)
        self._owners.erase(connection, erased)
        if runs := [{"s": s.name, "a": a, "z": z} for s, runs in erased.items() for a, z in runs]:
            own = self._calls.update().filter_by(stream=bindparam("s"))
            made = own.where(c.version.between(first, last))
            connection.execute(made.values(name=None, listed=False, stands_in=False), runs)
            answered = own.where(c.answered_at.between(first, last))
            connection.execute(answered.values(state="erased"), runs)
        return True

    def find(
        self,
        connection: Connection,
        period: Period,
        name: str | None,
        before: Place | None,
        limit: int | None,
    ) -> list[tuple[Place, ToolCallInfo]]:
        keep_to_indexes(connection)
        rows = connection.execute(self._newest(period, name, before, limit)).mappings()
        return [((row["time"], row["position"], row["index"]), _info(row)) for row in rows]

    def _newest(
        self, period: Period, name: str | None, before: Place | None, limit: int | None
    ) -> Select[*tuple[Any, ...]]:
        c = self._calls.c
        order = c.time, c.position, c["index"]
        where = [*period.of(self._calls), c.listed]
        where += [] if name is None else [c.name == name[:MAX_ID_LENGTH]]
        where += [] if before is None else [tuple_(*order) < before]
        newest = select(self._calls).where(*where).order_by(*(each.desc() for each in order))
        return newest.limit(row_limit(limit))


def _info(row: Mapping[Any, Any]) -> ToolCallInfo:
    time = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=row["time"])
    where = row["session"], row["version"], row["index"]
    return ToolCallInfo(*where, row["name"], row["state"], time, row["user"])
