"""Whose a session is, when it shares its text with others.

A session's user is also the user of its forks, and of the sessions before and after it in one
conversation. A claim records that in each of them, so that every reader has only one stream to ask.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from turnledger.core.commit import Stream
from turnledger.core.scope import Scope
from turnledger_domain.errors import SessionErased, SessionQuarantined
from turnledger_domain.events import Event
from turnledger_domain.folds import Owned
from turnledger_domain.session.aggregate import Session, not_theirs
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.ownership import owner_of
from turnledger_infrastructure.stores.base import FIRST, LAST
from turnledger_projections.catalog import Catalog, CatalogQuery, Entry


def may_claim(scope: Scope, stream: StreamId, user: str) -> bool:
    """Not if any session that the claim would take, or any that those came from, is another's."""
    family = _Family(scope)
    taken = family.reach([stream], family.heirs)
    return all(family.owner(each) in (None, user) for each in family.reach(taken, family.sources))


def claim(stream: Stream[Session], user: str) -> None:
    if not may_claim(stream.scope, stream.id, user):
        raise not_theirs(stream.id.id)
    family = _Family(stream.scope)
    taken = family.reach([stream.id], family.heirs)
    # Rivals write in the same order, so they meet at the first session that both would take.
    for each in sorted(taken, key=family.began, reverse=True):
        if each == stream.id:
            stream.commit(lambda session: session.claim(user))
        else:
            family.give(each, user)
    finish_claim(stream, user)  # A fork may have been made meanwhile.


@contextmanager
def recording(stream: Stream[Session]) -> Iterator[Callable[[Sequence[Event]], None]]:
    """For a commit of a host's own events, which it passes to the check that this gives.

    An `Owned` among them is a claim like any other.
    """
    named: list[str] = []

    def check(events: Sequence[Event]) -> None:
        stream.state.require_one_user(events)
        named[:] = (event.user for event in events if isinstance(event, Owned))
        if named and not may_claim(stream.scope, stream.id, named[0]):
            raise not_theirs(stream.id.id)

    yield check
    if named and stream.state.user == named[0]:
        finish_claim(stream, named[0])


def finish_claim(stream: Stream[Session], user: str) -> None:
    """Give the user each heir of their session that still has none."""
    family = _Family(stream.scope)
    for each in family.reach([stream.id], family.heirs) - {stream.id}:
        if family.owner(each) is None:
            family.give(each, user)


class _Family:
    """The log links a session only to earlier ones, so the catalog finds the later ones."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._view = scope, scope.runner.view(Catalog)

    def reach(
        self, start: Collection[StreamId], step: Callable[[StreamId], Iterator[StreamId]]
    ) -> set[StreamId]:
        found, pending = set(start), list(start)
        while pending:
            new = set(step(pending.pop())) - found
            found |= new
            pending += new
        return found

    def heirs(self, stream: StreamId) -> Iterator[StreamId]:
        """A fork's parent is not one: several users may each fork a session that they share."""
        scope, catalog = self._scope, self._view.projection
        yield from self._view.query(lambda db: catalog.forks(db, stream))
        yield from self._predecessor(stream)
        query = CatalogQuery(tenant=scope.tenant, labels={scope.log.continues: stream.id})
        for entry in self._view.query(lambda db: catalog.find(db, query)):
            later = StreamId(stream.tenant, stream.kind, entry.id, entry.generation)
            if stream in self._predecessor(later):
                yield later

    def sources(self, stream: StreamId) -> Iterator[StreamId]:
        if (entry := self._entry(stream)) and (parent := entry.parent_in(stream.tenant)):
            yield parent
        yield from self._predecessor(stream)

    def owner(self, stream: StreamId) -> str | None:
        return owner_of(self._scope.log.store, stream)[0]

    def began(self, stream: StreamId) -> int:
        rows = self._scope.log.store.read(stream.name, FIRST, LAST, 1)
        return rows[0][0] if rows else 0

    def give(self, stream: StreamId, user: str) -> None:
        # A damaged session takes no event. Its relatives still keep other users from it.
        with suppress(SessionQuarantined, SessionErased):
            if (entry := self._entry(stream)) and not entry.erased:
                loaded = Stream(self._scope, stream, Session, self._scope.head(stream))
                loaded.commit(lambda session: session.claim(user))

    def _predecessor(self, stream: StreamId) -> Iterator[StreamId]:
        """A fork only inherits the label, and the id in it may have been erased and used again."""
        entry = self._entry(stream)
        if entry and not entry.parent and (id := entry.labels.get(self._scope.log.continues)):
            earlier = self._scope.stream(id)
            found = self._entry(earlier)
            if found and found.archived and self.began(earlier) < self.began(stream):
                yield earlier

    def _entry(self, stream: StreamId) -> Entry | None:
        return self._view.query(lambda db: self._view.projection.get(db, stream))
