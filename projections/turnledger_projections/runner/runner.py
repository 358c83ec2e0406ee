"""The one runner: it brings a view up to date, rebuilds it when it must, and queries it."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

import msgspec
from sqlalchemy import Connection, Select, true
from sqlalchemy.exc import DBAPIError

from turnledger_domain.erasure import versions_by_stream
from turnledger_domain.errors import InvalidArgument, ProjectionFailed, StoreError
from turnledger_domain.events import Recorded
from turnledger_domain.ports import Batch, Cursor, Logger, Problem
from turnledger_domain.runs import Runs
from turnledger_domain.streams import StreamId
from turnledger_projections.cipher import Cipher
from turnledger_projections.projection import BadRows, Projection, StreamFeed
from turnledger_projections.runner import positions
from turnledger_projections.runner.access import ViewAccess, ViewDatabase, waiting_at_most
from turnledger_projections.runner.builder import Builder
from turnledger_projections.runner.positions import Position

P = TypeVar("P", bound=Projection)
T = TypeVar("T")

_NAME = re.compile(r"[a-z][a-z0-9_]{0,23}")
_BATCH = 500


class ViewStatus(msgspec.Struct, frozen=True):
    """`position` is how many of the log's events the view has read, and `lag` how many remain."""

    name: str
    version: int
    position: int
    lag: int
    error: str | None = None


class Behind(NamedTuple, Generic[T]):
    """An answer from a view as it stands, or None from one of no use, and what the view lacks."""

    answer: T | None
    erased: Mapping[StreamId, Runs]
    batches: Iterator[Batch]


@dataclass(frozen=True)
class View(Generic[P]):
    """A projection, with the runner that keeps its tables."""

    projection: P
    runner: "Runner"

    def query(self, read: Callable[[Connection], T], *, catch_up: bool = True) -> T:
        return self.runner.query(self.projection, read, catch_up=catch_up)


class _Unknown(Projection):
    """All that is needed to read a view's position."""

    @classmethod
    def named(cls, name: str, version: int) -> Projection:
        view: Projection = type(name, (cls,), {"name": name, "version": version})()
        return view

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        raise NotImplementedError


class Runner:
    """One that is `for_tenant` catches up only that tenant to answer a query, where a view may."""

    def __init__(
        self,
        feed: StreamFeed,
        views: ViewDatabase,
        projections: Iterable[Projection],
        log: Logger,
        cipher: Cipher | None = None,
    ) -> None:
        self._feed = feed
        self._tenant: str | None = None
        self._views = ViewAccess(views, log, cipher)
        self._builder = Builder(feed, self._views, log, partial(self.mark_damaged, wait=1))
        self.unmarked: dict[StreamId, Problem] = {}
        """Damage that this process found and could not write, to busy or read-only views."""
        self.projections: dict[str, Projection] = {}
        for projection in projections:
            if isinstance(projection, type) and issubclass(projection, Projection):
                raise InvalidArgument(
                    f"Pass an instance of the projection, as in [{projection.__name__}()]."
                )
            name = getattr(projection, "name", "")
            if not isinstance(projection, Projection) or not _NAME.fullmatch(name):
                raise InvalidArgument(
                    f"{projection!r} must be an instance of Projection whose `name` has up to 24 "
                    "lower-case letters, digits and underscores."
                )
            if self.projections.setdefault(name, projection) is not projection:
                raise InvalidArgument(f"Two projections are named {name!r}. Rename yours.")

    def for_tenant(self, tenant: str) -> Self:
        runner = copy.copy(self)
        runner._tenant = tenant
        return runner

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
        tenant = self._part_of(projection)

        def attempt() -> T:
            target = self._feed.last_position(tenant)
            while True:
                source = self._feed.log_id, self._feed.erasures()
                with self._views.reading() as connection:
                    at = positions.read(connection, projection, tenant)
                    ready = at and (at.log_id, at.erasures) == source and is_enough(at, target)
                    answers = [query(connection)] if ready else []
                if at and answers and not self._builder.doubt(at):
                    return answers[0]
                target = min(target, self._builder.catch_up(projection, tenant))

        def is_enough(at: Position, target: int) -> bool:
            if at.cursor.position >= target:
                return at.built or tenant is not None
            return at.built and not catch_up

        return self._views.mending(attempt, projection)

    def glance(self, projection: Projection, rows: Select[*tuple[Any, ...]]) -> list[Any] | None:
        """One column, in no order, for one statement and two reads of the log.

        None unless the view is up to date for this tenant: `query` is then the way.
        """
        if (tenant := self._part_of(projection)) is None:
            return None
        chosen = rows.subquery()
        asked = positions.OF_TENANT.add_columns(*chosen.c).outerjoin(chosen, true())
        names = positions.naming(projection, tenant)
        found = self._views.glance(lambda connection: connection.execute(asked, names).all())
        if not found or not (at := positions.position_in(found[0])):
            return None
        if not self._feed.ends_at(at.cursor, tenant):
            return None
        if (at.log_id, at.erasures) != (self._feed.log_id, self._feed.erasures()):
            return None
        return [row[-1] for row in found if row[-1] is not None]

    def behind(self, projection: Projection, query: Callable[[Connection], T]) -> Behind[T]:
        """For a caller that cannot wait for the view's writer. Nothing is written."""
        tenant, at, answer = self._part_of(projection), None, None
        with suppress(DBAPIError, BadRows), self._views.reading() as connection:
            at = positions.read(connection, projection, tenant)
            answer = query(connection) if at else None
        targets = None
        if at and answer is not None and not self._builder.doubt(at):
            is_current = at.erasures == self._feed.erasures()
            targets = [] if is_current else self._feed.targets_since(at.erasures)
        if at is None or targets is None:
            return Behind(None, {}, self._batches(0, tenant))
        return Behind(
            answer, versions_by_stream(targets), self._batches(at.cursor.position, tenant)
        )

    def _batches(self, after: int, tenant: str | None) -> Iterator[Batch]:
        target = self._feed.last_position(tenant)
        while after < target and (batch := self._feed.read(after, _BATCH, tenant)):
            yield batch
            after = batch.cursor.position

    def _part_of(self, projection: Projection) -> str | None:
        return self._tenant if projection.per_tenant else None

    def rebuild(self, *projections: Projection) -> None:
        """If one fails, that is raised once the others are built."""
        for projection in projections:
            self._views.mending(partial(self._builder.restart, projection))
        failures = {}
        with suppress(DBAPIError, BadRows):  # Catching up meets it again, and mends it.
            failures = self._builder.advance_together(projections)
        for projection in projections:
            try:
                if projection.per_tenant or projection.name not in failures:
                    self.catch_up(projection)
            except ProjectionFailed as failure:
                failures[projection.name] = failure
        if failures:
            raise next(iter(failures.values()))

    def forget(self, projection: Projection) -> None:
        """Have the next query rebuild the view."""
        self._views.write(lambda connection: positions.forget(connection, projection), projection)

    def catch_up(self, projection: Projection) -> None:
        """For every tenant."""
        self._views.mending(partial(self._builder.catch_up_all, projection), projection)

    def purge(self, *, sparing: bool = False) -> None:
        """Any row may hold erased text, so every view starts over.

        With `sparing`, one that can remove what the journal says was erased does only that.
        """
        for notice in self.notices():
            self._views.write(partial(positions.save_notice, notice=notice))
        spared, unbuilt = list[Projection](), list[Projection]()
        if sparing:
            self._views.write(partial(positions.owe_erasure, erasures=self._feed.erasures()))

        def erase(projection: Projection) -> None:
            if (at := self._builder.furthest(projection)) is None:
                unbuilt.append(projection)
            elif self._builder.erase(projection, at):
                spared.append(projection)

        def empty(connection: Connection) -> None:
            # What was started after the bodies were blanked has never held them.
            late = [view for view in self._known(connection) if view.name not in asked]
            started = [view for view in (*unbuilt, *late) if positions.read(connection, view)]
            positions.empty_every_view(connection, [*spared, *started] if sparing else ())

        asked = {view.name: view for view in self._views.read(self._known)}
        for projection in asked.values() if sparing else ():
            self._views.mending(partial(erase, projection), projection)
        self._views.write(empty)
        self._views.write(positions.stop_every_sampling)
        self._views.scrub()

    def _known(self, connection: Connection) -> list[Projection]:
        """With stand-ins for the built-in views that ledgers with other options keep here."""
        ours, keys = list(self.projections.values()), positions.keys(connection)
        names = {key.partition("/")[0] for key in keys} - self.projections.keys()
        others = (view._stand_in(name) for name in names for view in ours)
        return [*ours, *(view for view in others if view and positions.key_of(view) in keys)]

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
            positions.identify_every_row(connection)
            for projection in self.projections.values():
                if not positions.is_ready(connection, projection):
                    positions.forget(connection, projection)
                    positions.recreate(connection, projection)

        if missing := self.unmigrated():
            self._views.write(create)
        return missing

    def is_built(self, projection: Projection) -> bool:
        """Whether a query that does not catch up would be answered without a rebuild."""
        tenant = self._part_of(projection)
        at = self._views.read(lambda connection: positions.read(connection, projection, tenant))
        if at is None or self._builder.doubt(at):
            return False
        return at.built or 0 < self._feed.last_position(tenant) <= at.cursor.position

    def status(self, projection: Projection) -> ViewStatus:
        def look(connection: Connection) -> tuple[Position | None, Position | None, int, Any]:
            return (
                positions.read(connection, projection),
                positions.furthest(connection, projection),
                *positions.of_all_tenants(connection, projection),
            )

        at, furthest, events, error = self._views.read(look)
        head, read = self._feed.last_position(), 0
        if at and furthest and not self._builder.doubt(furthest):
            # A view hears of the journal's events by acting on them.
            read = max(at.cursor.position, events + at.erasures if events else 0)
        read = min(read, head)
        if at and not projection.per_tenant:
            error = at.error or error
        return ViewStatus(projection.name, projection.version, read, head - read, error)

    def of_others(self) -> list[ViewStatus]:
        """The latest version of each view that is kept here by processes with other projections."""
        keys = (key.partition("/") for key in self._views.read(positions.keys))
        found = sorted((name, int(version)) for name, _, version in keys if version.isdigit())
        others = {name: version for name, version in found if name not in self.projections}
        return [self.status(_Unknown.named(name, version)) for name, version in others.items()]

    def notices(self) -> list[str]:
        """Every sign that the log was replaced or set back, seen now or since the last clearing."""

        def collect(connection: Connection) -> tuple[list[Position | None], list[str]]:
            found = [positions.furthest(connection, p) for p in self.projections.values()]
            return found, positions.notices(connection)

        found, saved = self._views.read(collect)
        return sorted(
            {doubt for at in found if at and (doubt := self._builder.doubt(at))}.union(saved)
        )

    def clear_notices(self, texts: Sequence[str]) -> None:
        self._views.write(lambda connection: positions.clear_notices(connection, texts))

    def damaged(self, projection: Projection) -> dict[str, int]:
        return self._views.read(lambda connection: positions.damaged(connection, projection))

    def mark_damaged(self, problems: Sequence[Problem], *, wait: float | None = None) -> None:
        """Pass on damage found behind the views' positions, as far as the views will take it."""
        with nullcontext() if wait is None else waiting_at_most(wait):
            taken = self._mark(problems)
        for problem in problems:
            if problem.stream and taken:
                self.unmarked.pop(problem.stream, None)
            elif problem.stream:
                self.unmarked[problem.stream] = problem

    def _mark(self, problems: Sequence[Problem]) -> bool:
        taken = True
        for projection in self.projections.values() if problems else ():

            def mark(connection: Connection, projection: Projection = projection) -> None:
                if positions.read(connection, projection):
                    self._builder.mark(connection, projection, problems)

            with suppress(Exception):  # A team's own view may raise anything.
                try:
                    self._views.write(mark, projection)
                except StoreError as error:
                    taken = False
                    if error.retryable:  # The next view would wait as long.
                        break
        return taken

    def breaches(self) -> dict[str, positions.Breach]:
        return self._views.read(partial(positions.breaches, log_id=self._feed.log_id))

    def note_breaches(self, found: Mapping[str, positions.Breach | None]) -> None:
        """A view that starts over takes these streams to be damaged."""
        if found:
            log_id = self._feed.log_id
            self._views.write(partial(positions.save_breaches, log_id=log_id, found=found))

    def note_verification(self, time: datetime, end: Cursor, problems: Mapping[str, int]) -> None:
        """`problems` has a count for each tenant that was verified, when the log had this `end`."""
        note = positions.Verified(self._feed.log_id, end, time, 0)
        notes = {tenant: note._replace(problems=count) for tenant, count in problems.items()}
        self._views.write(partial(positions.save_verifications, notes=notes))

    def last_verification(self, tenant: str) -> tuple[datetime, int] | None:
        """It says nothing of a log that has since been replaced or set back."""
        note = self._views.read(partial(positions.verification, tenant=tenant))
        if note is None or note.log_id != self._feed.log_id:
            return None
        is_same_log = self._feed.cursor_at(note.end.position) == note.end
        return (note.time, note.problems) if is_same_log else None
