"""A session, read as Pydantic AI's record and entries."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

import msgspec
from pydantic import TypeAdapter
from pydantic_ai.conversation_store import ConversationEntry, ConversationRecord
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter

from turnledger import Message, SessionHandle
from turnledger.extend import STAND_IN, original_of
from turnledger.integrations.pydantic_ai import messages
from turnledger.integrations.pydantic_ai.events import Entry, EntryStored, Tree
from turnledger.integrations.pydantic_ai.messages import FORMAT, to_piece

RECORD = TypeAdapter(ConversationRecord)


class View:
    """One session at one version."""

    def __init__(self, session: SessionHandle) -> None:
        self.session, self.tree = session, session.state(Tree)

    @cached_property
    def live(self) -> dict[int, Message]:
        return {message.version: message for message in self.session.context()}

    @property
    def unsaved(self) -> list[Message]:
        """What a run recorded, or another writer added, and no save has taken yet."""
        owned = self.tree.owned
        return [m for m in self.live.values() if m.version not in owned and m.role != "summary"]

    @property
    def has_only_stand_ins(self) -> bool:
        """Whether it holds nothing but the calls of a run whose owner was not yet known."""
        return all(m.origin == STAND_IN or m.result for m in self.live.values())

    def recorded(self) -> dict[bytes, int]:
        """The version of each piece that no save has taken, even if another run displaced it."""
        dropped = map(self.message, sorted(self.tree.dropped - self.live.keys()))
        own = [message for message in dropped if message.origin == FORMAT]
        return {self.key_of(m): m.version for m in (*own, *reversed(self.unsaved))}

    def message(self, version: int) -> Message:
        live = self.live.get(version)
        return live if live and not live.clipped else self.session.message(version)

    def piece(self, message: Message) -> messages.Json:
        return to_piece(message, self._before)

    def key_at(self, version: int) -> bytes:
        return self.tree.keys.get(version) or self.key_of(self.message(version))

    def key_of(self, message: Message) -> bytes:
        if message.version not in self.tree.keys:
            whole = self.message(message.version) if message.clipped else message
            self.tree.keys[message.version] = messages.key_of(self.piece(whole))
        return self.tree.keys[message.version]

    def record(self) -> ConversationRecord | None:
        if (saved := self.tree.saved) is None:
            return None
        fields = {
            "conversation_id": self.session.id,
            "scope": self.session.user,
            **msgspec.structs.asdict(saved),
            **saved.others,
            **msgspec.structs.asdict(self.tree.described),
            "deferred_tool_requests": self.tree.deferred and self.tree.deferred.requests,
        }
        del fields["others"]
        return RECORD.validate_json(msgspec.json.encode(fields))

    def reached(self) -> list[Entry]:
        """The entries of the record's history and branches."""
        tips = (saved.head_id, *saved.branches) if (saved := self.tree.saved) else ()
        ids = dict.fromkeys(entry.id for tip in tips for entry in self.tree.line(tip))
        return [self.tree.entries[id] for id in ids]

    def entries(self, line: Sequence[EntryStored]) -> list[ConversationEntry]:
        encoded = b"[%b]" % b",".join(map(self._encoded, line))
        return [
            ConversationEntry(id=entry.id, parent_id=entry.parent_id, message=message)
            for entry, message in zip(
                line, ModelMessagesTypeAdapter.validate_json(encoded), strict=True
            )
        ]

    def recovered(self, *, alone: bool = False, again: bool = False) -> list[ModelMessage]:
        """The unsaved messages, if someone has since added to them, as by resolving a call.

        Those of a run that ended after a tool had run are taken too, or the model could ask for
        that tool again. A run that is under way has not ended, unless the reader is `alone` in it.
        A request that comes `again` takes whatever its first run left.
        """
        unsaved = self.unsaved
        is_added_to = not all(m.erased or original_of(m) is not None for m in unsaved)
        is_left = any(m.result for m in unsaved) and (alone or self.session.status != "running")
        if not (is_added_to or is_left or again):
            return []
        return messages.grouped([self.piece(message) for message in unsaved])

    def deferred_calls(self) -> list[str]:
        """The ids of the calls that the last save left to be run outside."""
        calls = self.tree.deferred.requests.get("calls", ()) if self.tree.deferred else ()
        return [call["tool_call_id"] for call in calls]

    def _encoded(self, entry: EntryStored) -> bytes:
        if entry.id not in self.tree.encoded:
            own = [self.piece(self.message(version)) for version in entry.versions]
            time = self.tree.entries[entry.id].event.time
            if entry.kind == "response" and own:  # Its time is part of its key.
                time = own[0].get("timestamp", time)
            envelope = entry.envelope or {"kind": entry.kind, "timestamp": time}
            self.tree.encoded[entry.id] = msgspec.json.encode(messages.join(envelope, own))
        return self.tree.encoded[entry.id]

    def _before(self, result: Message) -> list[Message]:
        """Where a result's call is. Its id may come round again, and a compaction may take both."""
        entry_id = self.tree.owned.get(result.version)
        if entry_id not in self.tree.entries:
            return list(takewhile(lambda m: m.version != result.version, self.live.values()))
        entry = self.tree.entries[entry_id].stored
        while entry.kind != "response" and entry.parent_id:
            entry = self.tree.entries[entry.parent_id].stored
        return list(map(self.message, entry.versions))
