"""The state of a store and its views, for monitoring."""

from contextlib import suppress

import msgspec

from turnledger.core import eraser, telemetry
from turnledger.core.scope import Scope
from turnledger_domain.errors import ProjectionFailed
from turnledger_infrastructure.encryption.store import EncryptedStore
from turnledger_projections.runner.runner import ViewStatus


class Health(msgspec.Struct, frozen=True):
    """`head` is the position of the log's last event. Lag alone is no fault: views catch up."""

    schema_version: int
    head: int
    views: list[ViewStatus]
    unfinished_erasures: int
    warnings: list[str]

    @property
    def ok(self) -> bool:
        return not self.unfinished_erasures and not any(view.error for view in self.views)


def health(scope: Scope) -> Health:
    if isinstance(store := scope.log.store, EncryptedStore):
        store.keys.probe()  # Cached keys would hide a keyring that no new session can use.
    unfinished = eraser.latest(scope)[1] is not None
    head, warnings = scope.log.feed.last_position(), scope.runner.notices()
    every = views(scope) + scope.runner.of_others()
    return Health(scope.log.store.schema_version, head, every, int(unfinished), warnings)


def views(scope: Scope) -> list[ViewStatus]:
    telemetry.wake()
    runner = scope.runner
    return [runner.status(projection) for projection in runner.projections.values()]


def project(scope: Scope) -> list[ViewStatus]:
    runner = scope.runner
    for projection in runner.projections.values():
        with suppress(ProjectionFailed):  # Its status has the error.
            runner.catch_up(projection)
    return views(scope)
