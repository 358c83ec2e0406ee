"""Arranges messages, edits and model calls as the rows of a transcript."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from turnledger import Message, ModelCall, TranscriptEntry
from turnledger.web.subject import Subject

PAGE = 50
_LEAD = 8
_FURTHEST_CALL = 2000


class Row(NamedTuple):
    """A message or an edit, or alone a `call` that added no message. `tool` gave this result."""

    version: int
    message: Message | None = None
    entry: TranscriptEntry | None = None
    call: ModelCall | None = None
    tool: str | None = None


class Window(NamedTuple):
    """`earlier` and `later` are the versions to page on from, if there is more that way."""

    rows: list[Row]
    earlier: int | None = None
    later: int | None = None


def window(subject: Subject, after: int | None, before: int | None, around: int | None) -> Window:
    """One page of the transcript. With nothing asked for, it is the last."""
    ledger, id, last = subject.ledger, subject.id, subject.last
    if not last:
        return Window([])

    def read(limit: int, **bound: int) -> list[TranscriptEntry]:
        start, before = bound.get("start"), bound.get("before")
        return ledger.transcript(id, version=last, start=start, before=before, limit=limit)

    if around is not None:
        entries = read(_LEAD, before=around) + read(PAGE - _LEAD, start=max(around, 1))
    elif after is not None:
        entries = read(PAGE, start=after + 1)
    else:
        entries = read(PAGE, before=last + 1 if before is None else before)
    if not entries:
        return Window([])
    first, final = entries[0].version, entries[-1].version
    previous, following = read(1, before=first), read(1, start=final + 1)
    end = final if following else last
    start = max(previous[0].version if previous else 0, end - _FURTHEST_CALL)
    rows = of_entries(entries, ledger.calls(id, start=start + 1, before=end + 1))
    return Window(rows, first if previous else None, final if following else None)


def of_entries(entries: Sequence[TranscriptEntry], calls: Sequence[ModelCall] = ()) -> list[Row]:
    replies = {call.versions[0]: call for call in calls if call.versions}
    rows = [Row(e.version, e.message, e, replies.get(e.version)) for e in entries]
    rows += [Row(call.version, call=call) for call in calls if call.number and not call.versions]
    return _with_tools(sorted(rows, key=lambda row: row.version))


def of_messages(messages: Iterable[Message]) -> list[Row]:
    return _with_tools([Row(message.version, message) for message in messages])


def _with_tools(rows: list[Row]) -> list[Row]:
    names: dict[str, str] = {}
    for index, row in enumerate(rows):
        if row.message:
            names |= {call.id: call.name for call in row.message.tool_calls}
            if result := row.message.result:
                rows[index] = row._replace(tool=names.get(result.call_id))
    return rows
