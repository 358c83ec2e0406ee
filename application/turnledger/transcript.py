"""A session's whole history, a page at a time, with what each edit replaced."""

from datetime import datetime
from typing import Literal

import msgspec

from turnledger.paging import Page, number_in, one_more_than
from turnledger.pointers import follow, rebuilding_once
from turnledger.scope import Scope
from turnledger_domain.events import Recorded
from turnledger_domain.messages import Message
from turnledger_domain.runs import versions_in
from turnledger_domain.session.events import Compacted, Placed, Retracted, Rewritten, message_of
from turnledger_domain.streams import require_version
from turnledger_domain.values import checked_count


class TranscriptEntry(msgspec.Struct, frozen=True):
    """A message, or an edit of the live context. A compaction's `message` is its summary.

    `replaced` lists the versions that an edit took out, and `replaced_by` is the edit that took
    this message out. `note` is an edit's reason, or who wrote a summary.
    """

    version: int
    kind: Literal["message", "compaction", "rewrite", "retraction"]
    time: datetime
    actor: str | None
    message: Message | None
    replaced: tuple[int, ...] = ()
    replaced_by: int | None = None
    note: str = ""


def transcript(
    scope: Scope,
    session_id: str,
    *,
    start: int,
    version: int | None,
    limit: int | None,
    cursor: str | None,
    catch_up: bool,
) -> Page[TranscriptEntry]:
    stream, head = scope.find(session_id)
    last = head.version if version is None else checked_count(version, "version", least=1)
    require_version(stream, last, head.version)
    start = checked_count(start, "start", least=1) if cursor is None else number_in(cursor)
    count = one_more_than(limit)
    view, lineage = scope.parts.transcript, scope.lineage(stream, last)

    def read() -> Page[TranscriptEntry]:
        runner = scope.parts.runner
        lines = runner.query(
            view, lambda db: view.page(db, lineage, start, count), catch_up=catch_up
        )
        page = lines[:limit]
        events = follow(scope, stream, {line.version: line.hash for line in page})
        if len(lines) > len(page):
            following = str(lines[len(page)].version)
        else:
            # The view stops at damage, and a history that was cut short must not look whole.
            stops, following = runner.damaged(view), None
            if any(stops.get(name, upto + 1) <= upto for name, upto in lineage):
                raise scope.parts.reader.damage(stream)
        entries = (
            _entry(event, line.replaced_by) for event, line in zip(events, page, strict=True)
        )
        return Page(entries, following)

    return rebuilding_once(scope, view, read)


def _entry(event: Recorded, replaced_by: int | None) -> TranscriptEntry:
    entry = TranscriptEntry(
        event.version, "message", event.time, event.actor, message_of(event), (), replaced_by
    )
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
