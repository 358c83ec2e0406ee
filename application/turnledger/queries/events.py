"""Events as they are stored, a page at a time, for an audit."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice

from turnledger.core.scope import Scope
from turnledger.queries.following import note_skipped
from turnledger.queries.page import Page, number_in, one_more_than
from turnledger.queries.tails import LogTail
from turnledger_domain.events import Recorded
from turnledger_domain.ports import Cursor
from turnledger_domain.streams import require_version
from turnledger_domain.values import checked_count, checked_list, checked_time


def events(
    scope: Scope,
    *,
    session_id: str | None,
    type: str | Iterable[str] | None,
    actor: str | None,
    since: datetime | str | None,
    until: datetime | str | None,
    limit: int | None,
    cursor: str | None,
) -> Page[Recorded]:
    types = None if type is None else [type] if isinstance(type, str) else checked_list(type)
    start = None if since is None else checked_time(since, "since")
    end = None if until is None else checked_time(until, "until")
    after = 0 if cursor is None else number_in(cursor)
    source = (
        _of_tenant(scope, after) if session_id is None else _of_session(scope, session_id, after)
    )
    matching = (
        event
        for event in source
        if (types is None or event.type in types)
        and (actor is None or event.actor == actor)
        and (start is None or event.time >= start)
        and (end is None or event.time <= end)
    )
    found = list(islice(matching, one_more_than(limit)))
    page = found[:limit]
    if len(page) == len(found):
        return Page(page)
    return Page(page, str(page[-1].position if session_id is None else page[-1].version))


def event(scope: Scope, session_id: str, version: int) -> Recorded:
    stream, head = scope.find(session_id, even_erased=True)
    require_version(stream, checked_count(version, "version", least=1), head.version)
    return scope.log.reader.at(stream, version)


def _of_session(scope: Scope, session_id: str, after: int) -> Iterator[Recorded]:
    stream, head = scope.find(session_id, even_erased=True)
    first = scope.log.reader.holder(stream, head.version).first
    return scope.log.reader.forward(stream, max(first, after + 1), head)


def _of_tenant(scope: Scope, after: int) -> Iterator[Recorded]:
    tail = LogTail(scope, Cursor(after))
    place = tail.start
    while stretch := tail.read(place, {}):
        for problem in stretch.damage:
            note_skipped(problem)
            scope.runner.mark_damaged([problem], wait=1)
        yield from stretch.events
        place = stretch.place
