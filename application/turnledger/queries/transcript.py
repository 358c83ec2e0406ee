"""A session's whole history, a page at a time, with what each edit replaced."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

import msgspec

from turnledger.core.cache import Kept
from turnledger.core.scope import Scope
from turnledger.queries.page import Page, number_in, one_more_than, versions_between
from turnledger.queries.pointers import follow, rebuilding_once
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Recorded
from turnledger_domain.messages import Message
from turnledger_domain.runs import versions_in
from turnledger_domain.session.events import Compacted, Placed, Retracted, Rewritten, message_of
from turnledger_domain.streams import StreamId, require_version
from turnledger_domain.values import checked_count
from turnledger_infrastructure.record.reader import Segment
from turnledger_projections.transcript import Line, Transcript

_FIRST_REACH = 4  # Versions to look at for each line, as not every event is one.
_WORTH_KEEPING, _BYTES_A_SEGMENT = 8, 400


class TranscriptEntry(msgspec.Struct, frozen=True):
    """A message, or an edit of the live context. A compaction's `message` is its summary.

    `replaced` lists the versions that an edit took out, and `replaced_by` is the edit that took
    this message out. `note` is an edit's reason, or who wrote a summary. `clipped_by` is the
    latest clip of a message, which is whole here.
    """

    version: int
    kind: Literal["message", "compaction", "rewrite", "retraction"]
    time: datetime
    actor: str | None
    message: Message | None
    replaced: tuple[int, ...] = ()
    replaced_by: int | None = None
    note: str = ""
    clipped_by: int | None = None


class _Lineage:
    """The streams that hold a history, newest first, read only as far back as they are needed.

    A long one is kept in the cache, tied to the hash of the first event of its newest stream.
    That hash covers the link to the parent, and so every earlier link.
    """

    def __init__(self, scope: Scope, stream: StreamId, last: int) -> None:
        self._log, self._unread = scope.log, scope.log.reader.segments(stream, last)
        self._read = [next(self._unread)]

    def down_to(self, version: int) -> list[Segment]:
        if self._read[-1].first > version:
            self._climb(version)
        return [self._read[0], *(each for each in self._read[1:] if each.last >= version)]

    def _climb(self, version: int) -> None:
        log, newest = self._log, self._read[0]
        opening = log.reader.tip(newest.stream, newest.first)
        kept = log.cache.get(newest.stream, Segment)
        if kept and kept.head == opening and kept.value[-1].first <= version:
            self._read[1:] = kept.value
            oldest = self._read[-1]
            self._unread = log.reader.segments(oldest.stream, oldest.first - 1)
            return
        while self._read[-1].first > version and (segment := next(self._unread, None)):
            self._read.append(segment)
        if len(earlier := tuple(self._read[1:])) >= _WORTH_KEEPING:
            size = _BYTES_A_SEGMENT * len(earlier)
            log.cache.put(Kept(newest.stream, opening, log.feed.erasures(), earlier, size), Segment)


def transcript(
    scope: Scope,
    session_id: str,
    *,
    start: int | None,
    version: int | None,
    before: int | None,
    last: int | None,
    limit: int | None,
    cursor: str | None,
    catch_up: bool,
) -> Page[TranscriptEntry]:
    if last is not None and limit is not None:
        raise InvalidArgument("Give `last` or `limit`, not both. Each is the size of a page.")
    limit = limit if last is None else checked_count(last, "last", least=1)
    stream, head = scope.find(session_id)
    newest = head.version if version is None else checked_count(version, "version", least=1)
    require_version(stream, newest, head.version)
    span, count = versions_between(start, before, newest), one_more_than(limit)
    backwards = last is not None or (before is not None and start is None)
    if cursor is not None and backwards:
        span = range(span.start, min(span.stop, number_in(cursor) + 1))
    elif cursor is not None:
        span = range(max(span.start, number_in(cursor)), span.stop)
    wanted = span[::-1] if backwards else span
    view, lineage = scope.runner.view(Transcript), _Lineage(scope, stream, newest)

    def lines_of(versions: range, streams: Sequence[Segment]) -> list[Line]:
        named = [(segment.stream.name, segment.last) for segment in reversed(streams)]
        return view.query(
            lambda db: view.projection.page(db, named, versions, count), catch_up=catch_up
        )

    def find() -> list[Line]:
        """Backwards, it climbs only as many forks as it takes to fill the page."""
        reach = _FIRST_REACH * count if backwards and count else newest
        while True:
            low = max(span.start, span.stop - reach)
            lines = lines_of(wanted, lineage.down_to(low))
            if low == span.start or len(lines) == count:
                return lines
            reach *= 4

    def read() -> Page[TranscriptEntry]:
        lines = find()
        page = sorted(lines[:limit])
        hashes = {line.version: line.hash for line in page}
        holder = lineage.down_to(page[-1].version)[-1].stream if page else stream
        events = follow(scope, stream, hashes, holder=holder)
        following = str(lines[len(page)].version) if len(lines) > len(page) else None
        if backwards or not following:
            # The view stops at damage, and a history that was cut short must not look whole.
            stops, end = scope.runner.damaged(view.projection), span.stop - 1
            held = lineage.down_to(1) if stops else ()
            if any(stops.get(s.stream.name, s.last + 1) <= min(s.last, end) for s in held):
                raise scope.log.reader.damage(stream)
        return Page(map(_entry, events, page), following)

    return rebuilding_once(scope, view.projection, read)


def _entry(event: Recorded, line: Line) -> TranscriptEntry:
    entry = TranscriptEntry(event.version, "message", event.time, event.actor, message_of(event))
    entry = msgspec.structs.replace(entry, replaced_by=line.replaced_by, clipped_by=line.clipped_by)
    match data := event.data:
        case Compacted():
            kind, note = "compaction", data.origin
        case Rewritten() | Placed():
            kind, note = "rewrite", data.reason
        case Retracted():
            kind, note = "retraction", data.reason
        case _:
            return entry
    replaced = tuple(versions_in(data.replaced))
    return msgspec.structs.replace(entry, kind=kind, replaced=replaced, note=note)
