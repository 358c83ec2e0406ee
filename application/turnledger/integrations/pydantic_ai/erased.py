"""Refuses messages that the host has held since before an erasure.

Erased text cannot be compared. So a copy is known by what else is true of it: it has the role of an
erased message, was made before that was stored, and is nothing that the conversation still has.
"""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from pydantic_ai.conversation_store import ConversationEntry
from pydantic_ai.messages import ModelMessage

from turnledger import Erased
from turnledger.integrations.pydantic_ai.load import View
from turnledger.integrations.pydantic_ai.messages import (
    Json,
    key_of,
    made_up_time,
    split,
    to_message,
)


def require_none_saved(view: View, new: Sequence[ConversationEntry]) -> None:
    """Pydantic AI takes an old copy of a saved message for an edit, and saves it as a branch.

    What the new entries follow is not among them, however old they are, as in a backfill.
    """
    saved, base = set(_saved(view)), new[0].parent_id if new else None
    if saved and base in view.tree.entries:
        saved.difference_update(*(entry.versions for entry in view.tree.line(base)))
    _require_no_copy(view, [entry.message for entry in new], saved)


def require_none_run(view: View, history: Sequence[ModelMessage]) -> None:
    _require_no_copy(view, history, _saved(view))


def changed_since_load(view: View) -> Erased:
    return Erased(
        f"Part of conversation {view.session.id} was erased after these messages were loaded or "
        "made, so nothing was written. Load the conversation, and run again."
    )


def _saved(view: View) -> list[int]:
    return [v for e in view.tree.entries.values() if e.event.erased for v in e.stored.versions]


def _require_no_copy(view: View, held: Sequence[ModelMessage], saved: Iterable[int]) -> None:
    unsaved = view.tree.dropped.union(message.version for message in view.unsaved)
    if not (erased := [m for m in map(view.message, unsaved.union(saved)) if m.erased]):
        return
    given = {key_of(p): (envelope, p) for envelope, own in map(split, held) for p in own}
    # A history that has what erasure left of a message was loaded afterwards.
    latest = dict[str, datetime]()
    for message in sorted(erased, key=lambda message: message.version):
        if view.key_of(message) not in given:
            latest[message.role] = view.tree.stored_by(message.version)
    old = {
        key: made
        for key, (envelope, piece) in given.items()
        if latest and (made := _made_at(piece) or _made_at(envelope))
        if made.date() != made_up_time(0, erased=True).date()
        if (stored := latest.get(to_message(envelope, piece).role)) and made <= stored
    }
    if old:
        known = {view.key_at(version): version for version in unsaved.union(view.tree.owned)}
        if strange := {made for key, made in old.items() if key not in known}:
            # An edit may keep the time of the message that it replaces.
            replaced = (view.message(v) for key, v in known.items() if key not in given)
            if strange.difference(_made_at(view.piece(message)) for message in replaced):
                raise changed_since_load(view)


def _made_at(piece: Json) -> datetime | None:
    time = piece.get("timestamp")
    return datetime.fromisoformat(time).astimezone(UTC) if time else None
