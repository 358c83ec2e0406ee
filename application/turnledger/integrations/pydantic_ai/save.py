"""Writes a record with its new entries, and makes its history the session's live context."""

from collections.abc import Callable, Container, Iterable, Sequence
from functools import cache
from itertools import islice

from pydantic_ai import DeferredToolRequests
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationEntry,
    ConversationRecord,
)

from turnledger import Message
from turnledger.extend import Batch, as_copy, as_summary
from turnledger.integrations._run import unrecorded
from turnledger.integrations._shared import first_of_each_id, settle
from turnledger.integrations.pydantic_ai import messages
from turnledger.integrations.pydantic_ai.events import CallsDeferred, Described, EntryStored, Saved
from turnledger.integrations.pydantic_ai.load import RECORD, View
from turnledger.integrations.pydantic_ai.messages import to_message

LABEL = "pydantic-ai"
"""Its value is the record's `updated_at`, so that the catalog alone can order conversations."""

_NOT_RUN = ("Final result processed", "Output tool not used", "Tool not executed")
"""How Pydantic AI itself answers an output tool, and the calls that came with it."""


def require_revision(view: View | None, id: str, expected: str | None) -> None:
    if view and view.tree.is_deleted:
        message = f"Conversation {id!r} is being deleted. If that was cut short, delete it again."
        raise ConversationConflict(id, message=message)
    if (view and view.tree.saved and view.tree.saved.revision) != expected:
        raise ConversationConflict(id)


def require_ours(view: View) -> None:
    """A session that has no record yet may still be another program's."""
    session, id = view.session, view.session.id
    if view.tree.is_deleted:
        require_revision(view, id, None)
    if LABEL not in session.labels and view.live and not (view.tree.saved or view.tree.entries):
        message = f"The id {id!r} belongs to a session that Pydantic AI did not write. Use another."
        raise ConversationConflict(id, message=message)


def add_entries(
    view: View,
    batch: Batch,
    head_id: str | None,
    new: Sequence[ConversationEntry],
    placed: Sequence[int] | None,
    is_stored: Callable[[str], bool],
) -> None:
    """`placed` has the messages that lead up to the new ones, if they come from elsewhere.

    `is_stored` says whether the ledger has the conversation with some id.
    """
    is_repeat = _repeats(view, is_stored)
    by_id, on_line, parent_id = {entry.id: entry for entry in new}, [], head_id
    while parent_id in by_id:
        on_line.append(by_id.pop(parent_id))
        parent_id = on_line[-1].parent_id
    if head_id is None and view.tree.saved and view.tree.saved.head_id:
        batch.clear(reason="The host emptied the conversation.")
    before = _leading_to(view, parent_id) if placed is None else placed
    cut = [(entry, *messages.split(entry.message)) for entry in reversed(on_line)]
    pieces = [(envelope, piece) for _, envelope, own in cut for piece in own]
    # What follows an edit comes again. A second copy would outlast the erasure of the first.
    is_branch = pieces and view.tree.saved and parent_id != view.tree.saved.head_id
    again = view.tree.owned.keys() - before if is_branch and placed is None else ()
    wanted = stored_once(view, pieces, is_repeat, again)
    versions = iter(settle(batch, [*before, *wanted], "The host saved.")[len(before) :])
    for entry, envelope, own in cut:
        batch.record(_stored(entry, envelope, islice(versions, len(own))))
    for entry in by_id.values():
        envelope, own = messages.split(entry.message)
        staged = [batch.stage(_message(view, envelope, piece, is_repeat)) for piece in own]
        batch.record(_stored(entry, envelope, staged))


def unseen_tools(
    view: View, batch: Batch, new: Sequence[ConversationEntry], watched: Container[str]
) -> list[str]:
    """The tools that ran in a run with no capability. A history made by hand names no run."""
    ran = [e.message for e in new if e.message.run_id and e.message.run_id not in watched]
    pieces = [(e, piece) for e, own in map(messages.split, ran) for piece in own]
    outside = view.deferred_calls()
    return unrecorded(
        batch,
        (
            message
            for message in stored_once(view, pieces)
            if isinstance(message, Message)
            and not (message.result and message.result.call_id in outside)
            and not (message.result and message.text.startswith(_NOT_RUN))
        ),
    )


def stored_once(
    view: View,
    new: Sequence[tuple[messages.Json, messages.Json]],
    is_repeat: Callable[[messages.Json], bool] = lambda _: False,
    saved: Iterable[int] = (),
) -> list[int | Message]:
    """Each envelope and piece as a message, or as its version if it is recorded or in `saved`."""
    recorded = {view.key_at(v): v for v in sorted(saved)} | (view.recorded() if new else {})
    return [recorded.pop(messages.key_of(p), 0) or _message(view, e, p, is_repeat) for e, p in new]


def _message(
    view: View,
    envelope: messages.Json,
    piece: messages.Json,
    is_repeat: Callable[[messages.Json], bool],
) -> Message:
    message = to_message(envelope, piece)
    if messages.is_summary(piece):
        message = as_summary(message, of=view.session.history())
    return as_copy(message) if message.role == "assistant" and is_repeat(envelope) else message


def _repeats(view: View, is_stored: Callable[[str], bool]) -> Callable[[messages.Json], bool]:
    """A response keeps its time and its conversation, however the host edits or moves it."""

    def stamp(envelope: messages.Json) -> tuple[object, ...]:
        names = "kind", "timestamp", "run_id", "provider_response_id"
        return messages.usage_of(envelope.get("usage", {})), *map(envelope.get, names)

    # Only a response that no capability has recorded is worth a look at every entry.
    stamps = cache(lambda: {stamp(e.stored.envelope or {}) for e in view.tree.entries.values()})
    is_kept_elsewhere = cache(lambda id: id not in (None, view.session.id) and is_stored(id))

    def is_repeat(envelope: messages.Json) -> bool:
        is_seen = stamp(envelope) in stamps()
        stamps().add(stamp(envelope))
        return is_seen or is_kept_elsewhere(envelope.get("conversation_id"))

    return is_repeat


def write_record(view: View, batch: Batch, record: ConversationRecord) -> None:
    fields = messages.as_json(RECORD, record)
    described = Described(fields.pop("title"), fields.pop("metadata"))
    deferred, branches = fields.pop("deferred_tool_requests"), tuple(fields.pop("branches"))
    revision, head_id, time = (fields.pop(name) for name in ("revision", "head_id", "updated_at"))
    del fields["conversation_id"]
    batch.record(Saved(revision, head_id, branches, time, fields))
    batch.label({LABEL: time})
    if view.tree.saved is None:
        describe(view, batch, described)
    if requests := record.deferred_tool_requests:
        ids = {messages.call_id(call) for call in (*requests.calls, *requests.approvals)}
        batch.record(CallsDeferred(deferred, _callers(batch.context(), ids)))
        await_approval(batch, requests, just_asked=False)


def describe(view: View, batch: Batch, described: Described) -> None:
    if described != view.tree.described:
        batch.record(described)
    if described.title != view.tree.described.title:
        batch.retitle(described.title or "")


def await_approval(batch: Batch, requests: DeferredToolRequests, *, just_asked: bool) -> None:
    """Requests that were saved earlier say nothing of a call that has started since."""
    asked = {messages.call_id(call) for call in requests.approvals}
    for call in first_of_each_id(batch.open_calls):
        if call.id in asked and (just_asked or call.state != "started"):
            batch.pause_call(call.id)


def _leading_to(view: View, parent_id: str | None) -> list[int]:
    if view.tree.saved and parent_id == view.tree.saved.head_id:
        # The live context may have been compacted, and an ordinary save leaves it so.
        unsaved = {message.version for message in view.unsaved}
        return [version for version in view.live if version not in unsaved]
    return [version for entry in view.tree.line(parent_id) for version in entry.versions]


def _stored(entry: ConversationEntry, envelope: messages.Json, at: Iterable[int]) -> EntryStored:
    return EntryStored(entry.id, entry.parent_id, entry.message.kind, tuple(at), envelope)


def _callers(live: Sequence[Message], ids: set[str]) -> tuple[int, ...]:
    return tuple(m.version for m in live if any(call.id in ids for call in m.tool_calls))
