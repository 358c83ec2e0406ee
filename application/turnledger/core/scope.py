"""Who is asking: the tenant, perhaps one user, and the actor that events will name."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec

from turnledger.core.cache import Cache
from turnledger.core.watcher import Audience
from turnledger_domain.errors import (
    AggregateNotFound,
    InvalidArgument,
    LedgerError,
    SessionErased,
    SessionNotFound,
)
from turnledger_domain.streams import ERASURES, SESSION, StreamId
from turnledger_domain.values import checked_id, checked_time
from turnledger_infrastructure.record.erasures import has_ended
from turnledger_infrastructure.record.feed import LogFeed
from turnledger_infrastructure.record.ownership import owner_of
from turnledger_infrastructure.record.reader import Reader
from turnledger_infrastructure.record.registry import Registry
from turnledger_infrastructure.record.writer import Writer
from turnledger_infrastructure.stores.base import FIRST, LAST, Head, Store
from turnledger_projections.runner.runner import Runner

_MOST_ENDED = 10_000


@dataclass(frozen=True)
class Log:
    """One store and the ways to read and write it. `runner` is made when it is first asked for.

    `continues` is the label by which a session names the one that it carries on from.
    `part_of` gives the kind and id of each stream that a session with these labels goes with.
    `model_calls` describes those that a commit ends, for telemetry.
    `ended` has the last erased use of each reused id, so that the earlier ones are read only once.
    """

    store: Store
    registry: Registry
    reader: Reader
    writer: Writer
    feed: LogFeed
    cache: Cache
    audience: Audience
    clock: Callable[[], datetime]
    runner: Callable[[], Runner]
    continues: str
    part_of: Callable[[Mapping[str, str]], Iterable[tuple[str, str]]]
    model_calls: Callable[..., Iterable[Any]]
    ended: dict[StreamId, StreamId] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Scope:
    log: Log
    tenant: str
    user: str | None = None
    actor: str | None = None

    @property
    def runner(self) -> Runner:
        return self.log.runner().for_tenant(self.tenant)

    def now(self) -> datetime:
        return checked_time(self.log.clock(), "What the clock returns")

    def tenants(self) -> list[str]:
        if self.user is not None:
            raise InvalidArgument("This ledger is for one user, and cannot list the tenants.")
        return self.log.feed.tenants()

    def streams(self, kind: str | None = None) -> list[StreamId]:
        """The tenant's, whoever their users are."""
        streams = map(StreamId.parse, self.log.store.streams_of(self.tenant, kind))
        return [stream for stream in streams if stream and stream.tenant == self.tenant]

    def stream(self, id: str, kind: str = SESSION) -> StreamId:
        """The stream that has this id now, which may be one that has not been started."""
        store, stream = self.log.store, StreamId(self.tenant, kind, checked_id(id, f"{kind} id"))
        first, ended = stream, self.log.ended
        if (last := ended.get(first)) and has_ended(store, last):
            stream = msgspec.structs.replace(last, generation=last.generation + 1)
        while has_ended(store, stream):
            if len(ended) >= _MOST_ENDED:
                ended.clear()
            ended[first] = stream
            stream = msgspec.structs.replace(stream, generation=stream.generation + 1)
        return stream

    def locate(
        self, session_id: str, *, even_erased: bool = False, kind: str = SESSION
    ) -> StreamId:
        """The stream of a session that this scope may see, whatever state it is in."""
        stream = self.stream(session_id, kind)
        if not self._is_started(stream):
            if stream.generation == 1 or not even_erased:
                raise self.not_found(stream, erased=stream.generation > 1)
            stream = msgspec.structs.replace(stream, generation=stream.generation - 1)
        if not self.sees(stream):
            raise self.not_found(stream)
        return stream

    def find(self, session_id: str, *, even_erased: bool = False) -> tuple[StreamId, Head]:
        stream = self.locate(session_id, even_erased=even_erased)
        return stream, self.head(stream)

    def head(self, stream: StreamId) -> Head:
        head = self.log.reader.head(stream)
        if head is None:
            raise self.not_found(stream)
        return head

    def last_version(self, stream: StreamId) -> int:
        """Unverified, so that a damaged stream has one too. 0 if it has not been started."""
        return self.log.writer.last_version(stream, self.log.store.head(stream.name))

    def exists(self, session_id: str) -> bool:
        stream = self.stream(session_id)
        return self._is_started(stream) and self.sees(stream)

    def _is_started(self, stream: StreamId) -> bool:
        store = self.log.store
        return bool(store.head(stream.name) or store.read(stream.name, FIRST, LAST, 1))

    def not_found(self, stream: StreamId, *, erased: bool = False) -> LedgerError:
        if erased:
            return SessionErased(f"{stream} was erased. Its id can be used for a new one.")
        if stream.kind != SESSION:
            return AggregateNotFound(
                f"{stream} was not found for this tenant and user. Check the id, or use another."
            )
        return SessionNotFound(
            f"Tenant {self.tenant} has no session {stream.id}. "
            "Check the id with `turnledger list`, or create it."
        )

    def sees(self, stream: StreamId) -> bool:
        """A user sees only their own sessions and aggregates."""
        if stream.tenant != self.tenant or self.user is None:
            return stream.tenant == self.tenant
        return owner_of(self.log.store, stream)[0] == self.user

    def visible(self, all_tenants: bool) -> Callable[[StreamId], bool]:
        if all_tenants and self.user is not None:
            raise InvalidArgument("This ledger is for one user, and cannot reach every tenant.")
        return (lambda stream: stream != ERASURES) if all_tenants else self.sees

    def user_filter(self, user: str | None) -> tuple[str | None, bool]:
        """The user to filter by, and whether anything can match."""
        if user is None:
            return self.user, True
        user = checked_id(user, "user")
        return user, self.user in (None, user)

    def lineage(self, stream: StreamId, last: int) -> list[tuple[str, int]]:
        segments = self.log.reader.lineage(stream, last)
        return [(segment.stream.name, segment.last) for segment in reversed(segments)]
