"""The one place where concrete parts are chosen."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, NamedTuple

from turnledger.agent_import.events import FileRead
from turnledger.memory.events import EVENTS as MEMORY_EVENTS
from turnledger.model_calls.events import EVENTS as MODEL_CALL_EVENTS
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Event
from turnledger_domain.messages import Message
from turnledger_domain.ports import Embedder
from turnledger_infrastructure import formats
from turnledger_infrastructure.embedding import require_semantic_extra
from turnledger_infrastructure.forks import ForkSafeLock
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


class _Declared(NamedTuple):
    catalog: Catalog
    transcript: Transcript
    memory: MemoryIndex
    knowledge: KnowledgeView
    runner: Runner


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
        self._added = list(projections)
        self.clock = clock or _now
        self.registry = Registry([*_built_in_events(), *events])
        for projection in self._added:
            self.registry.register(getattr(projection, "events", ()))
        self._coverage = Coverage(self.registry.class_of, bool(search_tool_output))
        self.vectors = None if embedder is None else _vector_index(self._coverage, embedder)
        named_views = None if views is None else open_views(views)
        self.store = url if isinstance(url, Store) else open_store(url, create=create)
        self._views = named_views or self.store._default_views()
        self._views.like = self.store._file()
        mapper = RecordMapper(self.registry)
        self.reader = Reader(self.store, mapper)
        self.writer = Writer(self.store, mapper)
        self.feed = LogFeed(self.store, mapper)
        self._declared: _Declared | None = None
        self._declaring = ForkSafeLock()
        try:
            _require_apart(self.store, self._views)
            if self._added:  # A bad one is refused now, and not at the first query.
                self._declare()
        except InvalidArgument:
            self.close()
            raise

    @property
    def catalog(self) -> Catalog:
        return self._declare().catalog

    @property
    def transcript(self) -> Transcript:
        return self._declare().transcript

    @property
    def memory(self) -> MemoryIndex:
        return self._declare().memory

    @property
    def knowledge(self) -> KnowledgeView:
        return self._declare().knowledge

    @property
    def runner(self) -> Runner:
        return self._declare().runner

    def _declare(self) -> _Declared:
        """Declaring the views' tables would be most of the cost of opening a ledger."""
        with self._declaring:
            if self._declared is None:
                built_in = Catalog(), Transcript(), MemoryIndex(self._coverage), KnowledgeView()
                every = [*built_in, *self._added, *([self.vectors] if self.vectors else [])]
                self._declared = _Declared(*built_in, Runner(self.feed, self._views, every, log))
            return self._declared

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
