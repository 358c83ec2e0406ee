"""The one runner: it brings a view up to date, rebuilds it when it must, and queries it."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import msgspec
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from turnledger_domain.errors import InvalidArgument, ProjectionFailed
from turnledger_domain.ports import Logger, Problem
from turnledger_projections.projection import BadRows, Projection, StreamFeed
from turnledger_projections.runner import positions
from turnledger_projections.runner.access import ViewAccess, ViewDatabase
from turnledger_projections.runner.builder import Builder

P = TypeVar("P", bound=Projection)
T = TypeVar("T")

_NAME = re.compile(r"[a-z][a-z0-9_]{0,23}")


class ViewStatus(msgspec.Struct, frozen=True):
    """`lag` is how many events the view has still to read."""

    name: str
    version: int
    position: int
    lag: int
    error: str | None = None


@dataclass(frozen=True)
class View(Generic[P]):
    """A projection, with the runner that keeps its tables."""

    projection: P
    runner: "Runner"

    def query(self, read: Callable[[Connection], T], *, catch_up: bool = True) -> T:
        return self.runner.query(self.projection, read, catch_up=catch_up)


class Runner:
    def __init__(
        self, feed: StreamFeed, views: ViewDatabase, projections: Iterable[Projection], log: Logger
    ) -> None:
        self._feed = feed
        self._views = ViewAccess(views, log)
        self._builder = Builder(feed, self._views, log)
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

    def named(self, name: str) -> Projection:
        if name not in self.projections:
            raise InvalidArgument(
                f"This ledger has no view {name!r}, only {', '.join(self.projections)}. "
                "Add your own with Ledger(projections=[...])."
            )
        return self.projections[name]

    def view(self, kind: type[P]) -> View[P]:
        """The view of the first projection of a class."""
        return View(next(p for p in self.projections.values() if isinstance(p, kind)), self)

    def query(
        self, projection: Projection, query: Callable[[Connection], T], *, catch_up: bool = True
    ) -> T:
        """Run `query` on a whole view: one being rebuilt is finished first, even if not asked.

        It is run again if the view turns out to need mending.
        """

        def attempt() -> T:
            target = self._feed.last_position() if catch_up else 0
            while True:
                source = self._feed.log_id, self._feed.erasures()
                with self._views.reading() as connection:
                    at = positions.read(connection, projection)
                    answers = [query(connection)] if at and at.covers(*source, target) else []
                if at and answers and not self._builder.doubt(at):
                    return answers[0]
                target = min(target, self._builder.catch_up(projection))

        return self._views.mending(attempt, projection)

    def rebuild(self, *projections: Projection) -> None:
        """If one fails, that is raised once the others are built."""
        for projection in projections:
            self._views.mending(partial(self._builder.restart, projection))
        failures = {}
        with suppress(DBAPIError, BadRows):  # Catching up meets it again, and mends it.
            failures = self._builder.advance_together(projections)
        for projection in projections:
            try:
                if projection.name not in failures:
                    self.catch_up(projection)
            except ProjectionFailed as failure:
                failures[projection.name] = failure
        if failures:
            raise next(iter(failures.values()))

    def forget(self, projection: Projection) -> None:
        """Have the next query rebuild the view."""
        self._views.write(lambda connection: positions.forget(connection, projection), projection)

    def catch_up(self, projection: Projection) -> None:
        self.query(projection, lambda _: None)

    def purge(self, *, sparing: bool = False) -> None:
        """Any row may hold erased text, so every view starts over.

        With `sparing`, one that can remove what the journal says was erased does only that.
        """
        for notice in self.notices():
            self._views.write(partial(positions.save_notice, text=notice))
        spared = [
            projection
            for projection in self.projections.values()
            if sparing and self._views.mending(partial(self._builder.erase, projection), projection)
        ]
        self._views.write(partial(positions.empty_every_view, spared=spared))
        self._views.scrub()

    def unmigrated(self) -> list[str]:
        """The views whose tables are missing. Nothing is changed."""

        def survey(connection: Connection) -> list[str]:
            tracked = positions.exist(connection)
            return [
                name
                for name, projection in self.projections.items()
                if not (tracked and positions.is_ready(connection, projection))
            ]

        return self._views.read(survey)

    def migrate(self) -> list[str]:
        """Make the missing tables, after which no DDL is needed. Return the views' names."""

        def create(connection: Connection) -> None:
            positions.create(connection)
            for projection in self.projections.values():
                if not positions.is_ready(connection, projection):
                    positions.forget(connection, projection)
                    positions.recreate(connection, projection)

        if missing := self.unmigrated():
            self._views.write(create)
        return missing

    def is_built(self, projection: Projection) -> bool:
        """Whether a query that does not catch up would be answered without a rebuild."""
        at = self._views.read(lambda connection: positions.read(connection, projection))
        return bool(at and at.built and self._builder.holds(at))

    def status(self, projection: Projection) -> ViewStatus:
        at = self._views.read(lambda connection: positions.read(connection, projection))
        position = at.cursor.position if at and self._builder.holds(at) else 0
        lag = self._feed.last_position() - position
        return ViewStatus(projection.name, projection.version, position, lag, at and at.error)

    def notices(self) -> list[str]:
        """Every sign that the log was replaced or set back, seen now or since the last clearing."""

        def collect(connection: Connection) -> tuple[list[positions.Position | None], list[str]]:
            found = [positions.read(connection, p) for p in self.projections.values()]
            return found, positions.notices(connection)

        found, saved = self._views.read(collect)
        return sorted(
            {doubt for at in found if at and (doubt := self._builder.doubt(at))}.union(saved)
        )

    def clear_notices(self, texts: Sequence[str]) -> None:
        self._views.write(lambda connection: positions.clear_notices(connection, texts))

    def damaged(self, projection: Projection) -> dict[str, int]:
        return self._views.read(lambda connection: positions.damaged(connection, projection))

    def mark_damaged(self, problems: Sequence[Problem]) -> None:
        """Pass on damage found behind the views' positions, as far as the views will take it."""
        for projection in self.projections.values():

            def mark(connection: Connection, projection: Projection = projection) -> None:
                if positions.read(connection, projection):
                    self._builder.mark(connection, projection, problems)

            with suppress(Exception):
                self._views.write(mark, projection)
