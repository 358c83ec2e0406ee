"""Messages, edits and events in words, for the terminal and for Markdown alike."""

from collections.abc import Iterator

import msgspec

from turnledger.operations.erase import ErasedPart
from turnledger.queries.transcript import TranscriptEntry
from turnledger_domain.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.events import Recorded, UnknownEvent
from turnledger_domain.messages import Message
from turnledger_domain.preservation import Preservation
from turnledger_domain.runs import describe_runs, to_runs
from turnledger_domain.session import events as ev

_OUTCOMES = {"unknown": "outcome unknown", "denied": "denied", "late": "late result"}


def parts(message: Message) -> Iterator[tuple[str, str]]:
    """A caption and a text for each block. Plain speech has no caption."""
    for block in message.content:
        yield _part(block)


def _part(block: Block) -> tuple[str, str]:
    match block:
        case Text():
            return "", block.text
        case ToolCall():
            return f"calls {block.name} ({block.id})", block.arguments
        case ToolResult():
            kind = _OUTCOMES.get(block.outcome or "", "error" if block.is_error else "result")
            inner = (
                f"[{caption}]" if caption else text for caption, text in map(_part, block.content)
            )
            return f"{kind} for {block.call_id}", "\n".join(inner)
        case Reasoning():
            return "reasoning" if block.text else "reasoning, not readable", block.text
        case Media():
            return " ".join(
                filter(None, [block.kind, block.filename or block.media_type])
            ), block.url or ""
        case Opaque():
            return f"{block.value.get('type', 'provider')} block", block.text


def remarks(entry: TranscriptEntry) -> list[str]:
    notes = []
    if entry.kind != "message":
        notes.append(f"replaced {describe_runs(to_runs(entry.replaced)) or 'nothing'}")
    if entry.note:
        notes.append(f"written by: {entry.note}" if entry.message else entry.note)
    if entry.message and entry.message.misfit:
        notes.append(entry.message.misfit)
    if entry.replaced_by:
        notes.append(f"replaced by {entry.replaced_by}")
    return notes


def describe_event(event: Recorded) -> str:
    match data := event.data:
        case None:
            return "erased"
        case ev.Appended(message=message):
            said = (f"{caption}: {text}" if caption else text for caption, text in parts(message))
            return f"{message.role}: {' '.join(said)}"
        case ev.Compacted() | ev.Rewritten() | ev.Retracted():
            return f"replaced {describe_runs(data.replaced) or 'nothing'}"
        case ev.Placed():
            replaced = describe_runs(data.replaced) or "nothing"
            return f"{describe_runs(data.placed)}, replacing {replaced}"
        case ev.Clipped():
            return f"version {data.version}"
        case ev.ContentErased():
            what = "everything" if data.whole else describe_runs(data.versions)
            return f"{what} {data.reason}"
        case ev.Forked():
            return f"from {data.parent} at version {event.version - 1}"
        case ev.CallStarted() | ev.LeaseRenewed():
            return f"{_call(data.call)}, leased until {data.lease_until:%H:%M:%S}"
        case ev.ApprovalRequested():
            return f"{_call(data.call)} {data.reason}"
        case ev.TurnStarted() | ev.TurnRenewed():
            return f"leased until {data.lease_until:%H:%M:%S}"
        case ev.TurnEnded():
            return data.outcome
        case ev.WaitEnded():
            return _call(data.call)
        case ev.CallDecided():
            return f"{_call(data.call)} {'approved' if data.approved else 'denied'} {data.reason}"
    fields = data.fields if isinstance(data, UnknownEvent) else msgspec.to_builtins(data)
    # A briefing's sources may be another user's sessions, which sharing a fact does not reveal.
    return " ".join(f"{name}={value!r}" for name, value in fields.items() if name != "made_from")


def _call(call: tuple[int, int]) -> str:
    return f"call {call[1] + 1} of version {call[0]}"


def describe_scope(order: Preservation) -> str:
    if order.unreadable:
        return "unreadable" if order.released_at else "everything, as its record is unreadable"
    named = {"user": order.user, "session": order.session_id, "work": order.work}
    return next((f"{kind} {id}" for kind, id in named.items() if id is not None), "everything")


def describe_erased(part: ErasedPart) -> str:
    extent = "whole" if part.whole else f"versions {describe_runs(part.versions)}"
    return f"{part.kind} {part.id}: {extent}"
