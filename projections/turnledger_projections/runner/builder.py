"""Feeds a view from the log, a batch at a time, and starts it over when it must.

The log is never read inside a view's transaction: behind a pooler, those waiting for the view could
hold every connection. So each step reads first, and is dropped if the view has moved meanwhile.

A view that is kept per tenant is fed either one tenant's events or the whole log's. Both move the
same cursor of each tenant, so an event counts once whichever way it comes.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from turnledger_domain.erasure import versions_by_stream
from turnledger_domain.errors import ProjectionFailed
from turnledger_domain.events import Recorded, UnknownEvent
from turnledger_domain.ports import Batch, Cursor, Logger, Problem
from turnledger_domain.runs import Runs
from turnledger_domain.streams import StreamId
from turnledger_projections.projection import Apply, Erase, Overtaken, Projection, StreamFeed
from turnledger_projections.runner import positions
from turnledger_projections.runner.access import ViewAccess
from turnledger_projections.runner.positions import Position, Progress

T = TypeVar("T")

_BATCH = 500
# So many tenants do not fail on their own events. The projection or its embedder is broken.
_MOST_FAILURES_IN_A_ROW = 10


class Builder:
    """`found` is told of damage that one view meets, which the others may have read past."""

    def __init__(
        self,
        feed: StreamFeed,
        views: ViewAccess,
        log: Logger,
        found: Callable[[Sequence[Problem]], None],
    ) -> None:
        self._feed, self._views, self._log, self._found = feed, views, log, found

    def catch_up(self, projection: Projection, tenant: str | None = None) -> int:
        """Read one tenant's events, or the whole log. Return the position reached."""
        target = self._feed.last_position(tenant)
        while True:
            with self._views.turn(projection, tenant):
                with self._views.reading() as connection:
                    # A log that was set back has given other tenants' positions to new events.
                    whole = positions.furthest(connection, projection)
                    at = positions.read(connection, projection, tenant)
                if at is None or whole is None or not self.holds(whole):
                    if not self.erase(projection, whole):
                        self._reset(projection, whole, even_if_moved=False)
                    # The erasure's own events say again whose a session is.
                    target = self._feed.last_position(tenant)
                elif at.cursor != whole.cursor and self.doubt(at):
                    self._reset(projection, whole._replace(cursor=at.cursor), even_if_moved=False)
                elif at.cursor.position >= target and (at.built or tenant is not None):
                    return at.cursor.position
                else:
                    batch = self._feed.read(at.cursor.position, _BATCH, tenant)
                    reached = self._advance(projection, tenant, at, batch, target)
                    self._found(batch.damage if batch else ())
                    if reached is not None:
                        return reached

    def catch_up_all(self, projection: Projection) -> None:
        """A tenant on whose events the view fails holds up no other."""
        if projection.per_tenant:
            with suppress(ProjectionFailed):
                self.catch_up(projection)
                return
            self._catch_up_each(projection)
        self.catch_up(projection)

    def _catch_up_each(self, projection: Projection) -> None:
        failure, in_a_row = None, 0
        for tenant in self._feed.tenants():
            try:
                self.catch_up(projection, tenant)
                in_a_row = 0
            except ProjectionFailed as error:
                failure, in_a_row = failure or error, in_a_row + 1
            if in_a_row == _MOST_FAILURES_IN_A_ROW:
                break
        if failure:
            raise failure

    def restart(self, projection: Projection) -> None:
        self._reset(projection, self.furthest(projection), even_if_moved=True)

    def advance_together(self, projections: Sequence[Projection]) -> dict[str, ProjectionFailed]:
        """Feed views that have just started over from one reading of the log.

        Return the failures. A view that someone else moves meanwhile is left for `catch_up`.
        """
        target, after, failures = self._feed.last_position(), 0, dict[str, ProjectionFailed]()
        while after < target:
            found = ((p, self._position(p)) for p in projections if p.name not in failures)
            in_step = [
                (p, at) for p, at in found if at and at.cursor.position == after and self.holds(at)
            ]
            if not in_step:
                break
            batch = self._feed.read(after, _BATCH)
            for projection, at in in_step:
                try:
                    with self._views.turn(projection, None):
                        self._advance(projection, None, at, batch, target)
                except ProjectionFailed as failure:
                    failures[projection.name] = failure
            self._found(batch.damage if batch else ())
            after = batch.cursor.position if batch else target
        return failures

    def erase(self, projection: Projection, at: Position | None) -> bool:
        """Have the view remove what was erased since it last did. False if it must start over.

        `at` is its furthest position. Whoever gets there first does the work for all.
        """
        # The count comes before the targets, so that it never vouches for any that were not read.
        erasures = self._feed.erasures()
        while at and not self.doubt(at):
            if at.erasures == erasures:
                return True
            if (targets := self._feed.targets_since(at.erasures)) is None:
                return False
            erased = versions_by_stream(targets)
            erase = _prepared(projection._prepare_erasure, erased, self._views.reading, self._feed)
            with self._views.writing(projection) as connection, suppress(Overtaken):
                now = positions.read(connection, projection)
                if now and now.build == at.build:
                    done = now._replace(erasures=erasures)
                    return self._erase(connection, projection, erase, erased, done)
            at, erasures = self.furthest(projection), self._feed.erasures()
        return False

    def _erase(
        self,
        connection: Connection,
        projection: Projection,
        erase: Erase,
        erased: Mapping[StreamId, Runs],
        done: Position,
    ) -> bool:
        # Blanking a tampered body makes its stream sound again, which only a rebuild finds out.
        stops = positions.damaged(connection, projection)
        if any(stream.name in stops for stream in erased):
            return False
        try:
            with connection.begin_nested():
                if erased and erase(connection, erased) is not True:
                    return False
        except Exception as error:  # Starting over erases just as well, and cannot be refused.
            if isinstance(error, Overtaken) or self._views.is_passing(error):
                raise
            self._log.warning("projection_failed", view=projection.name, error=type(error).__name__)
            return False
        positions.save_erasure(connection, projection, done, {stream.tenant for stream in erased})
        return True

    def holds(self, at: Position) -> bool:
        return at.erasures == self._feed.erasures() and not self.doubt(at)

    def doubt(self, at: Position) -> str | None:
        if at.log_id != self._feed.log_id:
            return "The views were built from another log. The store may have been replaced."
        if self._feed.cursor_at(at.cursor.position) != at.cursor:
            return (
                f"The views had read an event at position {at.cursor.position} that the log no "
                "longer has. The store may have been cut short, edited or restored from a backup."
            )
        return None

    def furthest(self, projection: Projection) -> Position | None:
        with self._views.reading() as connection:
            return positions.furthest(connection, projection)

    def _position(self, projection: Projection) -> Position | None:
        with self._views.reading() as connection:
            return positions.read(connection, projection)

    def _reset(self, projection: Projection, at: Position | None, *, even_if_moved: bool) -> None:
        doubt, erasures = at and self.doubt(at), self._feed.erasures()
        if self._views.cipher:
            self._clear_other_logs()
        with self._views.writing(projection) as connection:
            now = positions.read(connection, projection)
            if not even_if_moved and now and not (at and at.build == now.build):
                return
            if doubt:
                positions.save_notice(connection, doubt)
                self._log.warning("view_disagrees_with_log", view=projection.name, detail=doubt)
            positions.empty(connection, projection)
            positions.restart(connection, projection, self._feed.log_id, erasures)
            breaches = positions.breaches(connection, self._feed.log_id)
            problems = [
                Problem(StreamId.parse(name), breach.damaged_at, "it differs from an anchor")
                for name, breach in breaches.items()
            ]
            self.mark(connection, projection, problems)
        cause = "log_changed" if doubt else "erasure" if at and at.erasures != erasures else "new"
        self._log.info(
            "view_rebuilding", view=projection.name, cause="requested" if even_if_moved else cause
        )

    def _clear_other_logs(self) -> None:
        """A plain store's views may be handed on to its encrypted copy, with all their text."""
        with self._views.reading() as connection:
            if positions.log_ids(connection) <= {self._feed.log_id}:
                return
        with self._views.writing() as connection:
            positions.empty_every_view(connection, ())
        self._views.scrub()

    def _advance(
        self,
        projection: Projection,
        tenant: str | None,
        at: Position,
        batch: Batch | None,
        target: int,
    ) -> int | None:
        """Apply one batch. If it was the last that is needed, return the position reached."""
        done = batch is None or batch.cursor.position >= target
        batch = batch or Batch((), (), at.cursor)
        events, tenants = batch.events, set[str]()
        met = [*((e.tenant, Cursor(e.position, e.hash)) for e in events), *batch.left_out]
        if tenant is not None:
            tenants = {tenant}
        elif projection.per_tenant:
            damaged = (problem.stream.tenant for problem in batch.damage if problem.stream)
            tenants = {"", *damaged, *(name for name, _ in met)}
            with self._views.reading() as connection:
                events = _unread(events, positions.progress(connection, projection, tenants))
        apply = _prepared(projection._prepare, events)
        with self._views.writing(projection, tenants) as connection:
            if positions.read(connection, projection, tenant) != at:
                return None
            progress = positions.progress(connection, projection, tenants)
            events = _unread(events, progress) if progress else events
            try:
                with connection.begin_nested():
                    if events or batch.damage:
                        self._apply(connection, projection, apply, events, batch.damage)
            except Exception as error:
                failure = self._failed(connection, projection, tenant, at, error)
            else:
                _count(progress, met)
                if tenant is not None:
                    progress[tenant] = Progress(
                        batch.cursor, progress[tenant].events, at.built or done
                    )
                else:
                    positions.save(connection, projection, batch.cursor, at.built or done)
                if "" in progress:
                    lost = batch.cursor.position - at.cursor.position - len(met)
                    progress[""] = Progress(events=progress[""].events + lost)
                if progress:
                    positions.save_progress(connection, projection, progress)
                return batch.cursor.position if done else None
        raise failure

    def _apply(
        self,
        connection: Connection,
        projection: Projection,
        apply: Apply,
        events: Sequence[Recorded],
        damage: Sequence[Problem],
    ) -> None:
        if stops := positions.damaged(connection, projection):
            events = [e for e in events if e.version < stops.get(e.stream.name, e.version + 1)]
        needed = {cls.event_type for cls in projection.events}
        for event in events if needed else ():
            if event.type in needed and isinstance(event.data, UnknownEvent):
                raise ProjectionFailed(
                    f"{event.stream}, version {event.version}: {event.data.problem}"
                )
        apply(connection, events)
        # A view that was told of damage before it read the stream had no row to mark.
        for stream in {event.stream for event in events if event.stream.name in stops}:
            problem = Problem(stream, stops[stream.name], "a read found it damaged")
            projection.mark_damaged(connection, problem)
        self.mark(connection, projection, damage)

    def mark(
        self, connection: Connection, projection: Projection, damage: Sequence[Problem]
    ) -> None:
        stops = positions.damaged(connection, projection) if damage else {}
        for problem in damage:
            stream, version = problem.stream, problem.version or 0
            if stream and version < stops.get(stream.name, version + 1):
                positions.save_damage(connection, projection, stream.name, version)
                projection.mark_damaged(connection, problem)

    def _failed(
        self,
        connection: Connection,
        projection: Projection,
        tenant: str | None,
        at: Position,
        error: Exception,
    ) -> ProjectionFailed:
        if self._views.is_at_fault(error, connection, projection):
            raise error
        # The exception's own text may quote a message, so only its type is stored and logged.
        kind, position = type(error).__name__, at.cursor.position
        positions.save_error(connection, projection, tenant, f"{kind} after position {position}")
        self._log.warning("projection_failed", view=projection.name, after=position, error=kind)
        # A database's error goes on to quote the row, so it is cut short and is not chained.
        from_database = isinstance(error, DBAPIError)
        said = str(error).partition("\n")[0] if from_database else str(error)
        failure = ProjectionFailed(
            f"The {projection.name} view failed on an event after position {position} "
            f"({kind}: {said}). The log is unharmed: fix the projection and query again."
        )
        failure.__cause__ = None if from_database else error
        return failure


def _unread(events: Sequence[Recorded], progress: Mapping[str, Progress]) -> list[Recorded]:
    """The journal of erasures is no tenant's, and is left out."""
    return [e for e in events if e.tenant and e.position > progress[e.tenant].cursor.position]


def _count(progress: dict[str, Progress], met: Sequence[tuple[str, Cursor]]) -> None:
    """Move each tenant's cursor past those of its events that are new to it."""
    for tenant, cursor in sorted(met, key=lambda each: each[1].position):
        if tenant and (before := progress.get(tenant)) and cursor.position > before.cursor.position:
            progress[tenant] = Progress(cursor, before.events + 1, before.built)


def _prepared(prepare: Callable[..., Callable[..., T]], *arguments: object) -> Callable[..., T]:
    """A failure is put off until the transaction, which deals with it as the view's own."""
    try:
        return prepare(*arguments)
    except Exception as error:
        failure = error

    def fail(*_: object) -> T:
        raise failure

    return fail
