"""Knows a conversation when it comes again, even once it has been erased or has grown.

Ids are permanent, so no short text goes into one: anyone could test guesses against it. A
conversation that has only short texts goes by its file's name and its place there instead.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from itertools import count, takewhile

import msgspec
from msgspec.structs import replace

from turnledger.core.scope import Scope
from turnledger_domain.blocks import Block, ToolCall
from turnledger_domain.errors import SessionQuarantined
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message, unquoted
from turnledger_domain.session.events import Appended, Compacted, message_of
from turnledger_domain.streams import SESSION, StreamId
from turnledger_infrastructure.record.ownership import owner_of
from turnledger_infrastructure.stores.base import rows_of

_LONG = 100
_OUTLINE_END = len("import-") + 3
_MOST_COMPARED = 16

_encode = msgspec.json.Encoder(order="deterministic").encode


class Recognition:
    """One file's conversations. Each stored session answers for only one of them."""

    def __init__(self, scope: Scope, owner: str | None, file_name: str) -> None:
        self._scope, self._owner, self._file_name = scope, owner, file_name
        self._matched = set[str]()

    def stored_as(self, messages: Sequence[Message], place: int) -> str | None:
        """The id under which this user has it, or had it from the first release."""
        *_, exact = _first_release_ids(self._owner, messages)
        own = self._ids(messages, place)[-1]
        for ids, is_sure in ((self._taken(exact), True), (self._alike(own, messages), False)):
            for id in ids:
                is_free = id not in self._matched and not self._has_ended(id)
                if is_free and (is_sure or self._holds(id, messages, at_home=id.startswith(own))):
                    return self.match(id)
        return None

    def _alike(self, own: str, messages: Sequence[Message]) -> Iterator[str]:
        """A short one may be here already from another file, under an id that starts alike."""
        yield from self._taken(own)
        if not any(map(_is_distinct, messages)):
            yield from self._by_outline.get(own[:_OUTLINE_END], ())[:_MOST_COMPARED]

    @cached_property
    def _by_outline(self) -> dict[str, list[str]]:
        found = defaultdict[str, list[str]](list)
        for stream in self._scope.streams(SESSION):
            found[stream.id[:_OUTLINE_END]].append(stream.id)
        return found

    def erased_as(self, messages: Sequence[Message], place: int) -> str | None:
        """A session, of any user, that had its start and has lost a message of it."""
        ids = self._ids(messages, place)
        ids += (id for user in {self._owner, None} for id in _first_release_ids(user, messages))
        return next((id for start in ids for id in self._taken(start) if self._has_lost(id)), None)

    def free_id(self, messages: Sequence[Message], place: int) -> str:
        start = self._ids(messages, place)[-1]
        return next(id for id in _numbered(start) if not self._is_taken(id))

    def match(self, id: str) -> str:
        self._matched.add(id)
        return id

    def _ids(self, messages: Sequence[Message], place: int) -> list[str]:
        """The id that it would have had at each length."""
        outline, ids, is_distinct = sha256(), ["import-empty"][: not messages], False
        for message in messages:
            calls = [call.id for call in message.tool_calls]
            outline.update(_encode([message.role, message.sent_at, calls, _long(message)]))
            is_distinct |= _is_distinct(message)
            id = f"import-{outline.hexdigest()[:12]}"
            home = sha256(_encode([id, self._file_name, place])).hexdigest()
            ids.append(id if is_distinct else id[:_OUTLINE_END] + home[: len(id) - _OUTLINE_END])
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

    def _holds(self, id: str, messages: Sequence[Message], *, at_home: bool) -> bool:
        """Whether its first commit had these messages. Only `at_home` is what is gone believed."""
        scope, stream = self._scope, self._first(id)
        with suppress(SessionQuarantined):
            events = scope.log.reader.forward(stream, 1, scope.head(stream))
            stored, user = list[Message](), owner_of(scope.log.store, stream)[0]
            for event in events:
                if event.version == 1 and not event.erased:  # It may have been claimed since.
                    user = getattr(event.data, "user", None)
                if isinstance(event.data, Appended | Compacted):
                    stored += filter(None, [message_of(event)])
                if event.ends_commit:
                    break
            is_ours = user == self._owner and len(stored) == len(messages)
            is_ours &= at_home or not any(message.erased for message in stored)
            return is_ours and all(map(_is_same, stored, messages))
        return at_home and owner_of(scope.log.store, stream)[0] == self._owner


def _long(message: Message) -> list[str]:
    said = [message.text, *(_sorted(call).arguments for call in message.tool_calls)]
    return [text for text in said if len(text) >= _LONG]


def _is_distinct(message: Message) -> bool:
    return bool(message.sent_at or (message.role != "system" and _long(message)))


def _is_same(stored: Message, read: Message) -> bool:
    """The ledger rewords a summary, and a result that corrects another."""
    if (
        stored.erased
        or stored.role == "summary"
        or (stored.result and stored.result.outcome == "late")
    ):
        return stored.role == read.role
    return _canonical(unquoted(admit(stored))) == _canonical(admit(read))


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
