"""What becomes of damage that a read finds: the views mark it, so every process can list it."""

from collections.abc import Iterable

from turnledger.core.cache import Cache
from turnledger_domain.ports import Problem
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.record.verification import with_origin
from turnledger_infrastructure.stores.base import Store
from turnledger_projections.runner.runner import Runner


def mark(store: Store, cache: Cache, runner: Runner, problems: Iterable[Problem]) -> None:
    """The reader is about to raise or move on, so it does not wait long for a busy view."""
    found = [each for problem in problems for each in with_origin(store, problem)]
    for problem in found:
        if stream := problem.stream:
            where = {"tenant": stream.tenant, "session": stream.id, "version": problem.version}
            log.warning("quarantined", **where)
    cache.clear()
    runner.mark_damaged(found, wait=1)
