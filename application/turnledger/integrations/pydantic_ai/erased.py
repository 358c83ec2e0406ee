"""Refuses messages that the host has held since before an erasure."""

from collections.abc import Container, Iterator, Sequence
from datetime import UTC, datetime
from itertools import groupby

from pydantic_ai.conversation_store import ConversationEntry
from pydantic_ai.messages import ModelMessage

from turnledger import Erased, Message
from turnledger.integrations.pydantic_ai.load import View
from turnledger.integrations.pydantic_ai.messages import (
    Json,
    key_of,
    made_up_time,
    split,
    to_message,
)

_LONG_AGO = datetime(1971, 1, 1, tzinfo=UTC)  # Later than any made-up time.


def require_none_saved(view: View, new: Sequence[ConversationEntry], known: Container[int]) -> None:
    """A run's messages may be erased after it ends, while the host still holds them unsaved.

    `known` has the versions that were erased already when this task loaded the conversation.
    """
    if not (held := [entry.message for entry in new]):
        return
    if held[0].run_id and (erased := [message for message in view.unsaved if message.erased]):
        given, erasure = _by_key(held), view.tree.last_erasure
        is_later = erasure and all(_made_at(*each) > erasure for each in given.values())
        if not all(view.key_of(m) in given or (is_later and m.version in known) for m in erased):
            raise Erased(
                f"Part of this run was erased from conversation {view.session.id} before it was "
                "saved, so nothing was written. Load the conversation, and run again."
            )
    # Pydantic AI takes an old copy for an edit of what erasure left, and saves it as a branch.
    if view.tree.saved and new[0].parent_id != view.tree.saved.head_id:
        require_no_old_copy(view, held)


def require_no_old_copy(view: View, held: Sequence[ModelMessage]) -> None:
    """Erased text cannot be compared, so a copy is known by its role and by when it was made.

    A history that has what erasure left in its place was loaded afterwards.
    """
    given: dict[bytes, tuple[Json, Json]] = {}
    for erased, versions, after, until in _erased_by_save(view):
        given = given or _by_key(held)
        if view.key_of(erased) in given:
            continue
        own_time = made_up_time(erased.version, erased=False)
        for key, (envelope, piece) in given.items():
            made = _made_at(envelope, piece)
            if (
                (after < made <= until or made == own_time)
                and to_message(envelope, piece).role == erased.role
                and all(key != view.key_of(view.message(version)) for version in versions)
            ):
                raise changed_since_load(view)


def changed_since_load(view: View) -> Erased:
    return Erased(
        f"Part of conversation {view.session.id} was erased after it was loaded. Load it again."
    )


def _erased_by_save(view: View) -> Iterator[tuple[Message, list[int], datetime, datetime]]:
    """Each erased message, the versions saved with it, and the span in which they were made."""
    line = view.tree.line(view.tree.saved.head_id) if view.tree.saved else []
    entries, after = (view.tree.entries[stored.id] for stored in line), _LONG_AGO
    for until, group in groupby(entries, lambda entry: entry.event.time):
        together = list(group)
        touched = (v for stored, event in together if event.erased for v in stored.versions)
        for message in map(view.message, touched):
            if message.erased:
                yield message, [v for stored, _ in together for v in stored.versions], after, until
        after = until


def _by_key(messages: Sequence[ModelMessage]) -> dict[bytes, tuple[Json, Json]]:
    return {key_of(p): (envelope, p) for envelope, own in map(split, messages) for p in own}


def _made_at(envelope: Json, piece: Json) -> datetime:
    time = piece.get("timestamp") or envelope.get("timestamp")
    return datetime.fromisoformat(time).astimezone(UTC) if time else _LONG_AGO
