"""The one place where concrete parts are chosen: the store, the views and the features."""

from collections.abc import Callable, Collection, Iterable
from datetime import UTC, datetime

from turnledger.core import damage, telemetry
from turnledger.core.cache import Cache
from turnledger.core.features import Feature, Features
from turnledger.core.scope import Log
from turnledger.core.watcher import Audience
from turnledger.features.importer.feature import Importing
from turnledger.features.memory.feature import Memory
from turnledger.features.model_calls.feature import ModelCalls
from turnledger.features.model_calls.payments import report_usage
from turnledger.features.model_calls.spans import model_calls
from turnledger.features.work.feature import SharedWork
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Event
from turnledger_domain.memory.events import HANDOFF_FROM
from turnledger_domain.ports import Embedder
from turnledger_domain.values import checked_list
from turnledger_infrastructure.embedding import require_semantic_extra
from turnledger_infrastructure.encryption.keyring import Keyring
from turnledger_infrastructure.encryption.opening import encrypted
from turnledger_infrastructure.forks import ForkSafeLock
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.record.encrypted import require_plain
from turnledger_infrastructure.record.feed import LogFeed
from turnledger_infrastructure.record.mapper import RecordMapper
from turnledger_infrastructure.record.reader import Reader
from turnledger_infrastructure.record.registry import Registry
from turnledger_infrastructure.record.writer import Writer
from turnledger_infrastructure.stores.base import Store
from turnledger_infrastructure.stores.opening import open_store, open_views
from turnledger_infrastructure.stores.sqlite.views import SqliteViews
from turnledger_infrastructure.stores.views import Views
from turnledger_projections.catalog import Catalog
from turnledger_projections.projection import Projection
from turnledger_projections.runner.runner import Runner
from turnledger_projections.search.memory_index import MemoryIndex
from turnledger_projections.search.passages import Coverage
from turnledger_projections.tool_calls import ToolCallView
from turnledger_projections.transcript import Transcript
from turnledger_projections.usage import UsageView


def wire(
    url: str | Store,
    *,
    views: str | None,
    keyring: Keyring | None,
    create: bool,
    features: Iterable[Feature],
    events: Iterable[type[Event]],
    projections: Iterable[Projection],
    clock: Callable[[], datetime] | None,
    embedder: Embedder | None,
    search_tool_output: bool,
) -> tuple[Log, Features, Callable[[], None]]:
    """What a ledger shares with every ledger that is scoped from it, and the way to close that."""
    built_in, theirs = [ModelCalls(), Memory(), SharedWork(), Importing()], _checked(features)
    added = [*(view for feature in theirs for view in feature.projections), *projections]
    registry = Registry([*(cls for f in (*built_in, *theirs) for cls in f.events), *events])
    for projection in added:
        registry.register(getattr(projection, "events", ()))
    coverage = Coverage(registry.class_of, bool(search_tool_output))
    vectors = [] if embedder is None else [_vector_index(coverage, embedder)]
    named_views = None if views is None else open_views(views)
    store = url if isinstance(url, Store) else open_store(url, create=create)
    database = named_views or store._default_views() or SqliteViews(None)
    database.like = store._file()
    mapper = RecordMapper(registry)
    cipher = None
    try:
        _require_apart(store, database)
        if keyring is None:
            require_plain(store)
        else:
            store = encrypted(store, database, keyring, mapper, clock or _now)
            cipher = store.view_keys
    except BaseException:
        database.close()
        store.close()
        raise
    feed, made, making = LogFeed(store, mapper), list[Runner](), ForkSafeLock()

    place = url if isinstance(url, str) else id(url)
    cache, audience = Cache(feed), Audience(store._headers(), feed, place)

    def runner() -> Runner:
        """Declaring the views' tables would be most of the cost of opening a ledger."""
        with making:
            if not made:
                core = Catalog._declared(), Transcript._declared(), MemoryIndex.covering(coverage)
                counts = UsageView._declared(), ToolCallView._declared()
                ours = (view for feature in built_in for view in feature.projections)
                every = [*core, *counts, *ours, *added, *vectors]
                made.append(Runner(feed, database, every, log, cipher))
            return made[0]

    def close() -> None:
        audience.close()
        cache.clear()
        database.close()
        store.close()

    try:
        if added:  # A bad one is refused now, and not at the first query.
            runner()
    except InvalidArgument:
        close()
        raise
    reader = Reader(store, mapper, lambda found: damage.mark(store, cache, runner(), found))
    writer = Writer(store, mapper, keyless=keyring is None)
    seam = Features([*built_in, *theirs], report_usage)
    ties = HANDOFF_FROM, seam.part_of, model_calls
    opened = Log(
        store, registry, reader, writer, feed, cache, audience, clock or _now, runner, *ties
    )
    telemetry.watch_views(opened)
    return opened, seam, close


def _checked(features: Iterable[Feature]) -> list[Feature]:
    for feature in (listed := checked_list(features)):
        if isinstance(feature, type) and issubclass(feature, Feature):
            raise InvalidArgument(f"Pass an instance, as in features=[{feature.__name__}()].")
        if not isinstance(feature, Feature):
            raise InvalidArgument(f"{feature!r} is not an instance of turnledger.extend.Feature.")
        for member in ("events", "projections", "kept_labels"):
            if isinstance(value := getattr(feature, member), str) or not isinstance(
                value, Collection
            ):
                raise InvalidArgument(
                    f"{type(feature).__name__}.{member} must be a list or a tuple, even of one."
                )
    return list({id(feature): feature for feature in listed}.values())


def _vector_index(coverage: Coverage, embedder: Embedder) -> Projection:
    require_semantic_extra("numpy")
    from turnledger_projections.search.vector_index import VectorIndex

    return VectorIndex(coverage, embedder)


def _require_apart(store: Store, views: Views) -> None:
    files = [getattr(part, "path", None) for part in (store, views)]
    if files[0] and files[1] and files[0].resolve() == files[1].resolve():
        raise InvalidArgument("Views live apart from the log. Give them another file.")


def _now() -> datetime:
    return datetime.now(UTC)
