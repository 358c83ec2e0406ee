"""What a commit does about events that quote other streams."""

from collections.abc import Sequence
from functools import cache

from msgspec.structs import replace

from turnledger.core.eraser import Targets
from turnledger.core.scope import Scope
from turnledger_domain.errors import Erased
from turnledger_domain.events import Event, Source, is_built_in
from turnledger_domain.messages import Quoting
from turnledger_domain.session.events import Appended, Created
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.aliases import alias_of
from turnledger_infrastructure.record.ownership import owner_of


def require_unerased(scope: Scope, events: Sequence[Event]) -> None:
    """A briefing may have been made some time ago."""
    store = scope.log.store
    for source in (source for event in events for source in event._briefed()):
        stream, holders = StreamId.parse(source.stream), Targets(store).holders
        if stream is None or stream.tenant != scope.tenant:
            continue
        for holder, first, last in (p for run in source.versions for p in holders(stream, *run)):
            if any(row[4] is None for row in store.read(holder.name, first, last)):
                raise Erased(
                    "Part of that briefing has been erased since it was made. Ask for a new one."
                )


def concealed(
    scope: Scope, stream: StreamId, user: str | None, events: Sequence[Event]
) -> Sequence[Event]:
    """Sharing a fact does not share where it was said, so another user's stream gets an alias."""
    if events and isinstance(events[0], Created):
        user = events[0].user
    if user is None or not any(source.stream for event in events for source in event.sources()):
        return events
    store = scope.log.store

    @cache
    def shown(name: str) -> str:
        other = StreamId.parse(name)
        if other is None or other == stream or other.tenant != stream.tenant:
            return name
        return name if owner_of(store, other)[0] in (None, user) else alias_of(store, other)

    def renamed(sources: tuple[Source, ...]) -> tuple[Source, ...]:
        return tuple(replace(source, stream=shown(source.stream)) for source in sources)

    def conceal(event: Event) -> Event:
        if isinstance(event, Appended) and isinstance(message := event.message, Quoting):
            return replace(event, message=replace(message, quotes=renamed(message.quotes)))
        sources = getattr(event, "made_from", None)
        if isinstance(sources, tuple) and is_built_in(event.event_type):
            return replace(event, made_from=renamed(sources))
        return event

    return list(map(conceal, events))
