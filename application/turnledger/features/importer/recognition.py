"""Knows a conversation when it comes again, even once it has been erased or has grown.

Ids are permanent, so no short text goes into one: anyone could test guesses against it. A
conversation that has only short texts goes by its file's name and its place there instead.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import count, takewhile

import msgspec
from msgspec.structs import replace

from turnledger.core.scope import Scope
from turnledger_domain.blocks import Block, ToolCall
from turnledger_domain.errors import SessionQuarantined
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_domain.session.events import Appended, Compacted, message_of
from turnledger_domain.streams import SESSION, StreamId
from turnledger_infrastructure.record.ownership import owner_of
from turnledger_infrastructure.stores.base import rows_of

_LONG = 100

_encode = msgspec.json.Encoder(order="deterministic").encode


class Recognition:
    """One file's conversations. Each stored session answers for only one of them."""

    def __init__(self, scope: Scope, owner: str | None, file_name: str) -> None:
        self._scope, self._owner, self._file_name = scope, owner, file_name
        self._matched = set[str]()

    def stored_as(self, messages: Sequence[Message], place: int) -> str | None:
        """The id under which this user has it, or had it from the first release."""
        *_, exact = _first_release_ids(self._owner, messages)
        ids = [*self._taken(exact)]
        ids += (
            id
            for id in self._taken(self._ids(messages, place)[-1])
            if id not in self._matched and self._holds(id, messages)
        )
        found = (id for id in ids if id not in self._matched and not self._has_ended(id))
        return self.match(next(found, None))

    def erased_as(self, messages: Sequence[Message], place: int) -> str | None:
        """A session, of any user, that had its start and has lost a message of it."""
        ids = self._ids(messages, place)
        ids += (id for user in {self._owner, None} for id in _first_release_ids(user, messages))
        return next((id for start in ids for id in self._taken(start) if self._has_lost(id)), None)

    def free_id(self, messages: Sequence[Message], place: int) -> str:
        start = self._ids(messages, place)[-1]
        return next(id for id in _numbered(start) if not self._is_taken(id))

    def match(self, id: str | None) -> str | None:
        self._matched.update(filter(None, [id]))
        return id

    def _ids(self, messages: Sequence[Message], place: int) -> list[str]:
        """The id that it would have had at each length."""
        outline, ids, is_distinct = sha256(), ["import-empty"][: not messages], False
        for message in messages:
            said = [message.text, *(_sorted(call).arguments for call in message.tool_calls)]
            long = [text for text in said if len(text) >= _LONG]
            calls = [call.id for call in message.tool_calls]
            outline.update(_encode([message.role, message.sent_at, calls, long]))
            is_distinct |= bool(message.sent_at or (long and message.role != "system"))
            so_far = outline.copy()
            so_far.update(b"" if is_distinct else _encode([self._file_name, place]))
            ids.append(f"import-{so_far.hexdigest()[:12]}")
        return ids

    def _taken(self, start: str) -> Iterator[str]:
        return takewhile(self._is_taken, _numbered(start))

    def _is_taken(self, id: str) -> bool:
        return bool(self._scope.last_version(self._first(id)))

    def _first(self, id: str) -> StreamId:
        return StreamId(self._scope.tenant, SESSION, id)

    def _has_ended(self, id: str) -> bool:
        return self._scope.stream(id).generation > 1

    def _has_lost(self, id: str) -> bool:
        rows = rows_of(self._scope.log.store, self._first(id).name)
        return self._has_ended(id) or any(r[2] == Appended.event_type and not r[4] for r in rows)

    def _holds(self, id: str, messages: Sequence[Message]) -> bool:
        """Whether its first commit had these messages, as far as it still shows."""
        scope, stream = self._scope, self._first(id)
        with suppress(SessionQuarantined):
            events = scope.log.reader.forward(stream, 1, scope.head(stream))
            stored, user = [], owner_of(scope.log.store, stream)[0]
            for event in events:
                if event.version == 1 and not event.erased:  # It may have been claimed since.
                    user = getattr(event.data, "user", None)
                if isinstance(event.data, Appended | Compacted):
                    stored += filter(None, [message_of(event)])
                if event.ends_commit:
                    break
            is_ours = user == self._owner and len(stored) == len(messages)
            return is_ours and all(map(_is_same, stored, messages))
        return owner_of(scope.log.store, stream)[0] == self._owner


def _is_same(stored: Message, read: Message) -> bool:
    """The ledger rewords a summary, and a result that corrects another."""
    if (
        stored.erased
        or stored.role == "summary"
        or (stored.result and stored.result.outcome == "late")
    ):
        return stored.role == read.role
    return _canonical(admit(stored)) == _canonical(admit(read))


def _numbered(start: str) -> Iterator[str]:
    yield start
    yield from (f"{start}-{number}" for number in count(2))


def _first_release_ids(owner: str | None, messages: Sequence[Message]) -> Iterator[str]:
    """0.1.0 made an id from the user and every word. Here is the one for each length."""
    digest = sha256(b"[%b,[" % _encode(owner))
    for index in range(len(messages) + 1):
        if index:
            digest.update(b"," * (index > 1) + _encode(_canonical(messages[index - 1])))
        so_far = digest.copy()
        so_far.update(b"]]")
        yield f"import-{so_far.hexdigest()[:12]}"


def _canonical(message: Message) -> Message:
    content: list[Block] = [_sorted(b) if isinstance(b, ToolCall) else b for b in message.content]
    return replace(message, content=tuple(content))


def _sorted(call: ToolCall) -> ToolCall:
    """Saving a file with sorted keys reorders a tool's input, which makes no new conversation."""
    with suppress(msgspec.DecodeError, RecursionError):
        ordered = msgspec.json.encode(msgspec.json.decode(call.arguments), order="sorted")
        return replace(call, arguments=ordered.decode())
    return call
