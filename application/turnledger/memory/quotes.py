"""Text that knows which events it came from, so that erasure can follow it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Self, TypeAlias

from turnledger.scope import Scope
from turnledger_domain.errors import Erased, LogRewound, SessionQuarantined
from turnledger_domain.events import Recorded, Source
from turnledger_domain.runs import versions_in
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.logs import log

Place: TypeAlias = tuple[StreamId, int]


class Quote(NamedTuple):
    text: str
    places: tuple[Place, ...] = ()


class Briefing(str):
    """Text for `session.inject`. Erasing what it quotes then erases it too, unless you edit it."""

    sources: tuple[Source, ...]

    def __new__(cls, text: str, sources: Iterable[Source] = ()) -> Self:
        briefing = super().__new__(cls, text)
        briefing.sources = tuple(sources)
        return briefing


def quote(text: str, event: Recorded) -> Quote:
    return Quote(text, ((event.stream, event.version),))


def as_sources(places: Iterable[Place]) -> tuple[Source, ...]:
    versions = defaultdict[StreamId, list[int]](list)
    for stream, version in places:
        versions[stream].append(version)
    return tuple(Source.of(*found, stream=stream) for stream, found in versions.items())


def as_places(sources: Iterable[Source]) -> list[Place]:
    named = ((StreamId.parse(source.stream), source.versions) for source in sources)
    return [(stream, version) for stream, runs in named if stream for version in versions_in(runs)]


def still_quotable(scope: Scope, text: object) -> tuple[Source, ...]:
    """The sources of a briefing, which may have been made some time ago."""
    events = read_sound(scope, text.sources) if isinstance(text, Briefing) else []
    if any(event.erased for event in events):
        raise Erased("Part of that briefing has been erased since it was made. Ask for a new one.")
    return as_sources((event.stream, event.version) for event in events)


def read_sound(scope: Scope, sources: Iterable[Source]) -> list[Recorded]:
    """Events of other sessions. One that is damaged, or not in this store, stops no other."""
    found, unsound = [], set()
    for stream, version in as_places(sources):
        if stream.tenant == scope.tenant and stream not in unsound:
            try:
                found.append(scope.parts.reader.at(stream, version))
            except (SessionQuarantined, LogRewound):
                unsound.add(stream)
                detail = f"{stream} is damaged or missing, so not all of it can be quoted."
                log.warning("source_unreadable", session=stream.id, detail=detail)
    return found
