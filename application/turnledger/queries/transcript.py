"""A session's whole history, a page at a time, with what each edit replaced."""

from datetime import datetime
from typing import Literal

import msgspec

from turnledger.core.scope import Scope
from turnledger.queries.page import Page, number_in, one_more_than, versions_between
from turnledger.queries.pointers import follow, rebuilding_once
from turnledger_domain.events import Recorded
from turnledger_domain.messages import Message
from turnledger_domain.runs import versions_in
from turnledger_domain.session.events import Compacted, Placed, Retracted, Rewritten, message_of
from turnledger_domain.streams import require_version
from turnledger_domain.values import checked_count
from turnledger_projections.transcript import Line, Transcript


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


def transcript(
    scope: Scope,
    session_id: str,
    *,
    start: int | None,
    version: int | None,
    before: int | None,
    limit: int | None,
    cursor: str | None,
    catch_up: bool,
) -> Page[TranscriptEntry]:
    stream, head = scope.find(session_id)
    last = head.version if version is None else checked_count(version, "version", least=1)
    require_version(stream, last, head.version)
    span, count = versions_between(start, before, last), one_more_than(limit)
    backwards = before is not None and start is None
    if cursor is not None and backwards:
        span = range(span.start, min(span.stop, number_in(cursor) + 1))
    elif cursor is not None:
        span = range(max(span.start, number_in(cursor)), span.stop)
    wanted = span[::-1] if backwards else span
    view, lineage = scope.runner.view(Transcript), scope.lineage(stream, last)

    def read() -> Page[TranscriptEntry]:
        lines = view.query(
            lambda db: view.projection.page(db, lineage, wanted, count), catch_up=catch_up
        )
        page = sorted(lines[:limit])
        events = follow(scope, stream, {line.version: line.hash for line in page})
        following = str(lines[len(page)].version) if len(lines) > len(page) else None
        if backwards or not following:
            # The view stops at damage, and a history that was cut short must not look whole.
            stops, end = scope.runner.damaged(view.projection), span.stop - 1
            if any(stops.get(name, upto + 1) <= min(upto, end) for name, upto in lineage):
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
