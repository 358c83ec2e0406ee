"""Feeds a view from the log, a batch at a time, and starts it over when it must.

The log is never read inside a view's transaction: behind a pooler, those waiting for the view could
hold every connection. So each step reads first, and is dropped if the view has moved meanwhile.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from turnledger_domain.erasure import versions_by_stream
from turnledger_domain.errors import ProjectionFailed
from turnledger_domain.events import Recorded, UnknownEvent
from turnledger_domain.ports import Batch, Logger, Problem
from turnledger_domain.runs import Runs
from turnledger_domain.streams import StreamId
from turnledger_projections.projection import Apply, Erase, Projection, StreamFeed
from turnledger_projections.runner import positions
from turnledger_projections.runner.access import ViewAccess
from turnledger_projections.runner.positions import Position

T = TypeVar("T")

_BATCH = 500


class Builder:
    def __init__(self, feed: StreamFeed, views: ViewAccess, log: Logger) -> None:
        self._feed, self._views, self._log = feed, views, log
        # Threads take turns, or each would decode the same batch and all but one in vain.
        self._turns = defaultdict[str, AbstractContextManager[None]](views.new_lock)

    def catch_up(self, projection: Projection) -> int:
        """Return the position reached."""
        target = self._feed.last_position()
        while True:
            with self._turns[projection.name]:
                at = self._position(projection)
                if at is None or not self.holds(at):
                    if not self.erase(projection):
                        self._reset(projection, at, even_if_moved=False)
                elif at.built and at.cursor.position >= target:
                    return at.cursor.position
                else:
                    batch = self._feed.read(at.cursor.position, _BATCH)
                    if (reached := self._advance(projection, at, batch, target)) is not None:
                        return reached

    def restart(self, projection: Projection) -> None:
        self._reset(projection, self._position(projection), even_if_moved=True)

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
                    with self._turns[projection.name]:
                        self._advance(projection, at, batch, target)
                except ProjectionFailed as failure:
                    failures[projection.name] = failure
            after = batch.cursor.position if batch else target
        return failures

    def erase(self, projection: Projection) -> bool:
        """Have the view remove what was erased since it last did. False if it must start over."""
        while True:
            # The count comes first, so that it never vouches for targets that were not read.
            at, erasures = self._position(projection), self._feed.erasures()
            targets = at and not self.doubt(at) and self._feed.targets_since(at.erasures)
            if not at or not targets:
                return False
            erased = versions_by_stream(targets)
            erase = _prepared(projection._prepare_erasure, erased, self._views.reading, self._feed)
            with self._views.writing(projection) as connection:
                now = positions.read(connection, projection)
                if now and now.build == at.build:
                    return self._erase(connection, projection, erase, erased, erasures)

    def _erase(
        self,
        connection: Connection,
        projection: Projection,
        erase: Erase,
        erased: Mapping[StreamId, Runs],
        erasures: int,
    ) -> bool:
        # Blanking a tampered body makes its stream sound again, which only a rebuild finds out.
        stops = positions.damaged(connection, projection)
        if any(stream.name in stops for stream in erased):
            return False
        try:
            with connection.begin_nested():
                if erase(connection, erased) is not True:
                    return False
        except Exception as error:  # Starting over erases just as well, and cannot be refused.
            self._log.warning("projection_failed", view=projection.name, error=type(error).__name__)
            return False
        positions.save_erasure(connection, projection, erasures)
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

    def _position(self, projection: Projection) -> Position | None:
        with self._views.reading() as connection:
            return positions.read(connection, projection)

    def _reset(self, projection: Projection, at: Position | None, *, even_if_moved: bool) -> None:
        doubt, erasures = at and self.doubt(at), self._feed.erasures()
        with self._views.writing(projection) as connection:
            if not even_if_moved and positions.read(connection, projection) != at:
                return
            if doubt:
                positions.save_notice(connection, doubt)
                self._log.warning("view_disagrees_with_log", view=projection.name, detail=doubt)
            positions.empty(connection, projection)
            positions.restart(connection, projection, self._feed.log_id, erasures)

    def _advance(
        self, projection: Projection, at: Position, batch: Batch | None, target: int
    ) -> int | None:
        """Apply one batch. If it was the last that is needed, return the position reached."""
        cursor = batch.cursor if batch else at.cursor
        done = batch is None or cursor.position >= target
        apply = _prepared(projection._prepare, batch.events if batch else ())
        with self._views.writing(projection) as connection:
            if positions.read(connection, projection) != at:
                return None
            try:
                with connection.begin_nested():
                    if batch:
                        self._apply(connection, projection, apply, batch.events, batch.damage)
            except Exception as error:
                failure = self._failed(connection, projection, at, error)
            else:
                positions.save(connection, projection, cursor, at.built or done)
                return cursor.position if done else None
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
        self, connection: Connection, projection: Projection, at: Position, error: Exception
    ) -> ProjectionFailed:
        if self._views.is_at_fault(error, connection, projection):
            raise error
        # The exception's own text may quote a message, so only its type is stored and logged.
        kind, position = type(error).__name__, at.cursor.position
        positions.save_error(connection, projection, f"{kind} after position {position}")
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


def _prepared(prepare: Callable[..., Callable[..., T]], *arguments: object) -> Callable[..., T]:
    """A failure is put off until the transaction, which deals with it as the view's own."""
    try:
        return prepare(*arguments)
    except Exception as error:
        failure = error

    def fail(*_: object) -> T:
        raise failure

    return fail
