"""The one place where concrete parts are chosen."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path

from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Event
from turnledger_domain.messages import Message
from turnledger_infrastructure import formats
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.record.feed import LogFeed
from turnledger_infrastructure.record.mapper import RecordMapper
from turnledger_infrastructure.record.reader import Reader
from turnledger_infrastructure.record.registry import Registry
from turnledger_infrastructure.record.writer import Writer
from turnledger_infrastructure.stores.base import Store
from turnledger_infrastructure.stores.memory import MemoryStore
from turnledger_infrastructure.stores.sqlite import SqliteStore
from turnledger_infrastructure.urls import sqlite_path
from turnledger_infrastructure.view_database import SqliteViews
from turnledger_projections.catalog import Catalog
from turnledger_projections.memory_index import MemoryIndex
from turnledger_projections.projection import Projection
from turnledger_projections.runner import Runner
from turnledger_projections.transcript import Transcript

Message._parser = formats.parse


class Parts:
    """What a ledger shares with every ledger that is scoped from it."""

    def __init__(
        self,
        url: str,
        *,
        views: str | None,
        create: bool,
        events: Iterable[type[Event]],
        projections: Iterable[Projection],
        clock: Callable[[], datetime] | None,
    ) -> None:
        path, projections = sqlite_path(url), list(projections)
        self.clock = clock or _now
        self.registry = Registry(events)
        for projection in projections:
            self.registry.register(getattr(projection, "events", ()))
        self._views = _views(path, views)
        self.store: Store = SqliteStore(path, create=create) if path else MemoryStore()
        mapper = RecordMapper(self.registry)
        self.reader = Reader(self.store, mapper)
        self.writer = Writer(self.store, mapper)
        self.feed = LogFeed(self.store, mapper)
        self.catalog, self.transcript, self.memory = Catalog(), Transcript(), MemoryIndex()
        try:
            every = [self.catalog, self.transcript, self.memory, *projections]
            self.runner = Runner(self.feed, self._views, every, log)
        except InvalidArgument:
            self.close()
            raise

    def close(self) -> None:
        self._views.close()
        self.store.close()


def _views(store: Path | None, url: str | None) -> SqliteViews:
    if url is None:
        return SqliteViews(store and store.with_name(f"{store.name}.views"))
    path = sqlite_path(url)
    if path and store and path.resolve() == store.resolve():
        raise InvalidArgument("Views live apart from the log. Give them another file.")
    return SqliteViews(path, ours=False)


def _now() -> datetime:
    return datetime.now(UTC)
