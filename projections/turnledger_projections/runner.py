"""The one runner: it brings a view up to date, rebuilds it when it must, and queries it."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from turnledger_domain.errors import InvalidArgument, ProjectionFailed
from turnledger_domain.events import Recorded, UnknownEvent
from turnledger_domain.ports import Feed, Logger, Problem
from turnledger_projections import positions, storage
from turnledger_projections.access import ViewAccess, ViewDatabase
from turnledger_projections.positions import Position
from turnledger_projections.projection import Projection

T = TypeVar("T")

_BATCH = 500
_NAME = re.compile(r"[a-z][a-z0-9_]{0,23}")


class ViewStatus(msgspec.Struct, frozen=True):
    """`lag` is how many events the view has still to read."""

    name: str
    version: int
    position: int
    lag: int
    error: str | None = None


class Runner:
    def __init__(
        self, feed: Feed, views: ViewDatabase, projections: Iterable[Projection], log: Logger
    ) -> None:
        self._feed, self._log = feed, log
        self._views = ViewAccess(views, log)
        self.projections: dict[str, Projection] = {}
        for projection in projections:
            name = getattr(projection, "name", "")
            if not isinstance(projection, Projection) or not _NAME.fullmatch(name):
                raise InvalidArgument(
                    f"{projection!r} must be an instance of Projection whose `name` has up to 24 "
                    "lower-case letters, digits and underscores."
                )
            if self.projections.setdefault(name, projection) is not projection:
                raise InvalidArgument(f"Two projections are named {name!r}. Rename yours.")

    def query(
        self, projection: Projection, query: Callable[[Connection], T], *, catch_up: bool = True
    ) -> T:
        """Run `query` on a whole view: one being rebuilt is finished first, even if not asked."""

        def attempt() -> T:
            target = self._feed.last_position() if catch_up else 0
            while True:
                with self._views.reading() as connection:
                    at = positions.read(connection, projection)
                    if at and at.built and at.cursor.position >= target and self._holds(at):
                        return query(connection)
                target = min(target, self._catch_up(projection))

        return self._views.mending(attempt, projection)

    def rebuild(self, projection: Projection) -> None:
        def attempt() -> None:
            with self._views.writing(projection) as connection:
                self._reset(connection, projection, positions.read(connection, projection))
            self._catch_up(projection)

        self._views.mending(attempt)

    def forget(self, projection: Projection) -> None:
        """Have the next query rebuild the view."""
        self._views.write(lambda connection: positions.forget(connection, projection), projection)

    def catch_up(self, projection: Projection) -> None:
        self.query(projection, lambda _: None)

    def purge(self) -> None:
        """After an erasure: any row may hold erased text, so every view starts over."""
        for notice in self.notices():
            self._views.write(partial(positions.save_notice, text=notice))
        self._views.write(storage.empty_every_view)
        self._views.scrub()

    def unmigrated(self) -> list[str]:
        """The views whose tables are missing. Nothing is changed."""

        def survey(connection: Connection) -> list[str]:
            tracked = positions.exist(connection)
            return [
                name
                for name, projection in self.projections.items()
                if not (tracked and storage.is_ready(connection, projection))
            ]

        return self._views.read(survey)

    def migrate(self) -> list[str]:
        """Make the missing tables, after which no DDL is needed. Return the views' names."""

        def create(connection: Connection) -> None:
            positions.create(connection)
            for projection in self.projections.values():
                if not storage.is_ready(connection, projection):
                    positions.forget(connection, projection)
                    storage.recreate(connection, projection)

        if missing := self.unmigrated():
            self._views.write(create)
        return missing

    def status(self, projection: Projection) -> ViewStatus:
        at = self._views.read(lambda connection: positions.read(connection, projection))
        position = at.cursor.position if at and self._holds(at) else 0
        lag = self._feed.last_position() - position
        return ViewStatus(projection.name, projection.version, position, lag, at and at.error)

    def notices(self) -> list[str]:
        """Every sign that the log was replaced or set back, seen now or since the last clearing."""

        def collect(connection: Connection) -> list[str]:
            found = (positions.read(connection, p) for p in self.projections.values())
            doubts = {doubt for at in found if at and (doubt := self._doubt(at))}
            return sorted(doubts.union(positions.notices(connection)))

        return self._views.read(collect)

    def clear_notices(self, texts: Sequence[str]) -> None:
        self._views.write(lambda connection: positions.clear_notices(connection, texts))

    def damaged(self, projection: Projection) -> dict[str, int]:
        return self._views.read(lambda connection: positions.damaged(connection, projection))

    def mark_damaged(self, problems: Sequence[Problem]) -> None:
        """Pass on damage found behind the views' positions, as far as the views will take it."""
        for projection in self.projections.values():

            def mark(connection: Connection, projection: Projection = projection) -> None:
                if positions.read(connection, projection):
                    self._mark(connection, projection, problems)

            with suppress(Exception):
                self._views.write(mark, projection)

    def _catch_up(self, projection: Projection) -> int:
        target = self._feed.last_position()
        while True:
            with self._views.writing(projection) as connection:
                at = positions.read(connection, projection)
                if at is None or not self._holds(at):
                    self._reset(connection, projection, at)
                    continue
                batch = self._feed.read(at.cursor.position, _BATCH)
                cursor = batch.cursor if batch else at.cursor
                done = batch is None or cursor.position >= target
                try:
                    with connection.begin_nested():
                        if batch:
                            self._apply(connection, projection, batch.events, batch.damage)
                except Exception as error:
                    failure = self._failed(connection, projection, at, error)
                else:
                    positions.save(connection, projection, cursor, at.built or done)
                    if done:
                        return cursor.position
                    continue
            raise failure

    def _apply(
        self,
        connection: Connection,
        projection: Projection,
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
        projection.apply(connection, events)
        self._mark(connection, projection, damage)

    def _mark(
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

    def _holds(self, at: Position) -> bool:
        return at.erasures == self._feed.erasures() and not self._doubt(at)

    def _doubt(self, at: Position) -> str | None:
        if at.log_id != self._feed.log_id:
            return "The views were built from another log. The store may have been replaced."
        if self._feed.cursor_at(at.cursor.position) != at.cursor:
            return (
                f"The views had read an event at position {at.cursor.position} that the log no "
                "longer has. The store may have been cut short, edited or restored from a backup."
            )
        return None

    def _reset(self, connection: Connection, projection: Projection, at: Position | None) -> None:
        if doubt := at and self._doubt(at):
            positions.save_notice(connection, doubt)
            self._log.warning("view_disagrees_with_log", view=projection.name, detail=doubt)
        storage.empty(connection, projection)
        positions.restart(connection, projection, self._feed.log_id, self._feed.erasures())
