"""Messages, edits and events in words, for the terminal and for Markdown alike."""

from collections.abc import Iterator

from turnledger.operations.erase import ErasedPart
from turnledger.queries.damage import Verification
from turnledger.queries.transcript import TranscriptEntry
from turnledger.text.escape import counted
from turnledger_domain.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.messages import Message
from turnledger_domain.preservation import Preservation
from turnledger_domain.runs import describe_runs, to_runs

_OUTCOMES = {"unknown": "outcome unknown", "denied": "denied", "late": "late result"}


def parts(message: Message) -> Iterator[tuple[str, str]]:
    """A caption and a text for each block. Plain speech has no caption."""
    for block in message.content:
        yield part(block)


def part(block: Block) -> tuple[str, str]:
    match block:
        case Text():
            return "", block.text
        case ToolCall():
            return f"calls {block.name} ({block.id})", block.arguments
        case ToolResult():
            kind = _OUTCOMES.get(block.outcome or "", "error" if block.is_error else "result")
            inner = (
                f"[{caption}]" if caption else text for caption, text in map(part, block.content)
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


def describe_scope(order: Preservation) -> str:
    if order.unreadable:
        return "unreadable" if order.released_at else "everything, as its record is unreadable"
    named = {"user": order.user, "session": order.session_id, "work": order.work}
    return next((f"{kind} {id}" for kind, id in named.items() if id is not None), "everything")


def describe_erased(part: ErasedPart) -> str:
    extent = "whole" if part.whole else f"versions {describe_runs(part.versions)}"
    return f"{part.kind} {part.id}: {extent}"


def describe_verification(last: Verification | None) -> str:
    if last is None:
        return "No verification is on record, so damage shows only where a read has met it."
    when = f"Last verified at {last.time:%Y-%m-%d %H:%M:%S} UTC"
    if last.problems is None:
        return f"{when}."
    return f"{when}: {counted(last.problems, 'problem') if last.problems else 'no damage'}."
