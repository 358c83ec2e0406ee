"""The one place where concrete parts are chosen."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from turnledger.agent_import.events import FileRead
from turnledger.memory.events import EVENTS as MEMORY_EVENTS
from turnledger.model_calls.events import EVENTS as MODEL_CALL_EVENTS
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Event
from turnledger_domain.messages import Message
from turnledger_domain.ports import Embedder
from turnledger_infrastructure import formats
from turnledger_infrastructure.embedding import require_semantic_extra
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.record.feed import LogFeed
from turnledger_infrastructure.record.mapper import RecordMapper
from turnledger_infrastructure.record.reader import Reader
from turnledger_infrastructure.record.registry import Registry
from turnledger_infrastructure.record.writer import Writer
from turnledger_infrastructure.stores.base import Store
from turnledger_infrastructure.stores.opening import open_store
from turnledger_infrastructure.views.base import Views
from turnledger_infrastructure.views.opening import open_views
from turnledger_projections.catalog import Catalog
from turnledger_projections.knowledge import KnowledgeView
from turnledger_projections.projection import Projection
from turnledger_projections.runner import Runner
from turnledger_projections.search.memory_index import MemoryIndex
from turnledger_projections.search.passages import Coverage
from turnledger_projections.transcript import Transcript

if TYPE_CHECKING:
    from turnledger_projections.search.vector_index import VectorIndex

Message._parser = formats.parse


class Parts:
    """What a ledger shares with every ledger that is scoped from it."""

    def __init__(
        self,
        url: str | Store,
        *,
        views: str | None,
        create: bool,
        events: Iterable[type[Event]],
        projections: Iterable[Projection],
        clock: Callable[[], datetime] | None,
        embedder: Embedder | None,
        search_tool_output: bool,
    ) -> None:
        projections = list(projections)
        self.clock = clock or _now
        self.registry = Registry([*_built_in_events(), *events])
        for projection in projections:
            self.registry.register(getattr(projection, "events", ()))
        coverage = Coverage(self.registry.class_of, bool(search_tool_output))
        self.vectors = None if embedder is None else _vector_index(coverage, embedder)
        named_views = None if views is None else open_views(views)
        self.store = url if isinstance(url, Store) else open_store(url, create=create)
        self._views = named_views or self.store._default_views()
        mapper = RecordMapper(self.registry)
        self.reader = Reader(self.store, mapper)
        self.writer = Writer(self.store, mapper)
        self.feed = LogFeed(self.store, mapper)
        self.catalog, self.transcript = Catalog(), Transcript()
        self.knowledge = KnowledgeView()
        self.memory = MemoryIndex(coverage)
        try:
            _require_apart(self.store, self._views)
            every = [self.catalog, self.transcript, self.memory, self.knowledge, *projections]
            every += [self.vectors] if self.vectors else []
            self.runner = Runner(self.feed, self._views, every, log)
        except InvalidArgument:
            self.close()
            raise

    def close(self) -> None:
        self._views.close()
        self.store.close()


def _built_in_events() -> Iterable[type[Event]]:
    # Features are built on turnledger.extend, which is built on this module.
    from turnledger.work.events import WORK_EVENTS

    return [*MODEL_CALL_EVENTS, *MEMORY_EVENTS, *WORK_EVENTS, FileRead]


def _vector_index(coverage: Coverage, embedder: Embedder) -> "VectorIndex":
    require_semantic_extra("numpy")
    from turnledger_projections.search.vector_index import VectorIndex

    return VectorIndex(coverage, embedder)


def _require_apart(store: Store, views: Views) -> None:
    files = [getattr(part, "path", None) for part in (store, views)]
    if files[0] and files[1] and files[0].resolve() == files[1].resolve():
        raise InvalidArgument("Views live apart from the log. Give them another file.")


def _now() -> datetime:
    return datetime.now(UTC)
