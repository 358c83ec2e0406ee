"""What goes with the targets of an erasure, apart from what was made from them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from turnledger.core.eraser import Targets
from turnledger.core.scope import Scope
from turnledger.operations.graph_state import GraphState
from turnledger_domain.blocks import Block, ToolResult
from turnledger_domain.erasure import (
    ADAPTERS,
    GRAPH_STATE,
    RESTARTS,
    ErasureBegun,
    as_stored_copy,
    is_quotable,
)
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import is_built_in, is_core
from turnledger_domain.importer.events import FileRead
from turnledger_domain.preservation import PRESERVATION
from turnledger_domain.runs import to_runs
from turnledger_domain.session.events import Appended, ContentErased, Created
from turnledger_domain.streams import ERASURES, SESSION, StreamId
from turnledger_infrastructure.record.erasures import has_ended
from turnledger_infrastructure.record.layout import (
    UNREADABLE,
    Body,
    facts_of,
    header_or_none,
    marks_in,
    split,
)
from turnledger_infrastructure.record.ownership import owner_of
from turnledger_infrastructure.stores.base import (
    LAST,
    Row,
    Store,
    in_tenant_order,
    prefix_of,
    rows_of,
)

_STANDING = ("system", "context")
_PAGE = 64
_HIDDEN = b'"$sealed":['
_HIDDEN_TEXT = re.compile(rb'"\$sealed":\["[^"]*","[^"]*"(?!,false\])')


_read_created = msgspec.json.Decoder(Body[Created]).decode
_read_appended = msgspec.json.Decoder(Body[Appended]).decode


def add_parts(scope: Scope, targets: Targets) -> None:
    """A session that began as a part of a stream goes with it, unless it is another user's."""
    if not (pending := [stream for stream, _, whole in targets if whole]):
        return
    store, parts, taken = scope.log.store, _parts(scope), set(pending)
    while pending:
        whole = pending.pop()
        for part in sorted(parts[whole] - taken, key=lambda stream: stream.name):
            users = {owner_of(store, each)[0] for each in (whole, part)} - {None}
            if len(users) < 2 and scope.sees(part) and not has_ended(store, part):
                targets.add(part, (), whole=True)
                taken.add(part)
                pending.append(part)


def _parts(scope: Scope) -> dict[StreamId, set[StreamId]]:
    """Sessions that one conversation has moved through are parts of one another."""
    store, parts = scope.log.store, defaultdict[StreamId, set[StreamId]](set)
    for found in in_tenant_order(store, scope.tenant, topics=[Created.event_type]):
        stream, body = StreamId.parse(str(found.originator_id)), split(found.state)[1]
        labels = None
        with suppress(*UNREADABLE):
            labels = _read_created(body).data.labels if body else None
        if stream is None or (labels is None and has_ended(store, stream)):
            continue
        for kind, id in scope.log.part_of(labels) if labels else ():
            with suppress(InvalidArgument):  # Anyone can set a label, to any text.
                if not _is_older(store, found.id, whole := scope.stream(id, kind)):
                    parts[whole].add(stream)
        if labels is None or scope.log.continues in labels:
            for earlier in _moved_from(store, stream, says_so=labels is not None):
                parts[earlier].add(stream)
                parts[stream].add(earlier)
    return parts


def _is_older(store: Store, position: int, stream: StreamId) -> bool:
    """Whether the position falls within an earlier use of the stream's id."""
    earlier = replace(stream, generation=stream.generation - 1)
    rows = store.read(earlier.name, 1, LAST, 1, desc=True) if earlier.generation else ()
    return bool(rows) and position < rows[0][0]


def _moved_from(store: Store, stream: StreamId, *, says_so: bool) -> Iterator[StreamId]:
    """The session whose turns its first commit took over. Instructions are only ever copied."""
    for _, _, topic, stored, body in rows_of(store, stream.name):
        if (header := header_or_none(stored)) is None:
            return
        is_turn = topic == Appended.event_type and facts_of(header).get("role") not in _STANDING
        if is_turn and (says_so or ((copy := _appended(body)) and copy.made_from)):
            yield from filter(None, (StreamId.parse(each.stream) for each in header.sources[:1]))
        if not header.more:
            return


def originals(
    scope: Scope, targets: Targets, stream: StreamId, body: bytes | None
) -> Iterator[tuple[StreamId, int]]:
    """The same user's message that this one is a copy of. An edit leaves what it was made from."""
    store, copy = scope.log.store, _appended(body)
    if copy is None or copy.made_from is None or copy.corrects:
        return
    named = StreamId.parse(copy.made_from.stream) or stream
    for run in copy.made_from.versions:
        for holder, first, last in targets.holders(named, *run):
            if len({owner_of(store, each)[0] for each in (holder, stream)} - {None}) > 1:
                continue
            for _, version, _, _, held in store.read(holder.name, first, last):
                original = _appended(held)
                if original and (
                    not copy.staged
                    or _plain(original.message.content) == _plain(copy.message.content)
                ):
                    yield holder, version


def _plain(blocks: Iterable[Block]) -> list[object]:
    """What they say, however a provider spelled it."""
    return [
        (block.call_id, _plain(block.content))
        if isinstance(block, ToolResult)
        else replace(block, extra=None, shape=None)
        for block in blocks
    ]


def drafts(store: Store, stream: StreamId, version: int, body: bytes | None) -> Iterator[int]:
    """Features' events that held a message's whole text since the user last spoke before it.

    They came first, so they could not name it as a source. One plain word may be anything.
    """
    text = said.message.text if (said := _appended(body)) else ""
    if not is_quotable(text):
        return
    as_a_value = msgspec.json.encode(text)
    for last in range(version - 1, 0, -_PAGE):
        for _, at, topic, stored, held in store.read(
            stream.name, last - _PAGE + 1, last, desc=True
        ):
            facts = facts_of(header) if (header := header_or_none(stored)) else {}
            if topic == Appended.event_type and facts.get("role") == "user":
                return
            if held and as_a_value in held and is_built_in(topic) and not (is_core(topic) or facts):
                yield at


def require_sound_state(
    scope: Scope, targets: Targets, stream: StreamId, versions: set[int]
) -> None:
    """Refuse to leave these messages' text in a graph's state, or to take the state with it.

    An event that holds a copy holds other state too, so it is for the caller to say that it goes.
    """
    texts, said_by_others, is_hidden = set[str](), set[str](), False
    staying, unasked, state = dict[int, bytes](), set[int](), GraphState()
    for holder, (_, version, topic, _, body) in _since_restart(scope.log.store, targets, stream):
        is_going = targets.has(holder, version, version)
        if body and topic in GRAPH_STATE:
            if not is_going:
                staying[version] = body
            elif version not in versions:
                unasked.add(version)
            with suppress(*UNREADABLE):
                state.add(version, topic, body)
        elif body and topic == Appended.event_type and (said := _appended(body)):
            if version in versions:
                texts.add(said.message.text)
                is_hidden |= _HIDDEN in body
            elif not is_going:
                said_by_others.add(said.message.text)
    if is_hidden and any(map(_HIDDEN_TEXT.search, staying.values())):
        raise InvalidArgument(
            f"{stream} has encrypted state, which may hold a copy of that text, so nothing was "
            "erased. Erase the session whole, by leaving `versions` out."
        )
    # What a message that stays says too is as much a copy of that one.
    copies = list(filter(None, map(as_stored_copy, texts - said_by_others)))
    left = {version for version, body in staying.items() if any(copy in body for copy in copies)}
    if left := left | (unasked & state.rests_on()):
        raise InvalidArgument(
            f"{stream} has a copy of that text in its graph's state, so nothing was erased. Add "
            f"versions {sorted(left)}, which go with all else that they hold, or erase the session "
            "whole. A DeltaChannel also loses what it was given before a checkpoint that goes."
        )


def _since_restart(store: Store, targets: Targets, stream: StreamId) -> list[tuple[StreamId, Row]]:
    """The history of a graph's thread. It is empty for any other session."""
    found, is_graph = list[tuple[StreamId, Row]](), False
    for holder, first, last in reversed(list(targets.holders(stream, 1, LAST))):
        for row in rows_of(store, holder.name, first):
            if row[1] > last:
                break
            if row[2] == RESTARTS:
                found.clear()
            found.append((holder, row))
            is_graph |= row[2] in GRAPH_STATE
    return found if is_graph else []


def _appended(body: bytes | None) -> Appended | None:
    with suppress(*UNREADABLE):
        return _read_appended(body).data if body else None
    return None


class Acts:
    """The events that name a person as their actor, in streams that are not going whole.

    `events` can go like any other. `records` are what erasures wrote where no event can be added.
    `needed` would take with them what is not the actor's: the state of a team's aggregate,
    another user's conversation, or the terms of a preservation.
    """

    def __init__(self, scope: Scope, user: str, going: Targets) -> None:
        self._store, self._tenant, self._user = scope.log.store, scope.tenant, user
        self.events, self.needed = Targets(self._store), Targets(self._store)
        self.records, self._has_erased = Targets(self._store), False
        self._openings: dict[StreamId, int | None] = {}
        spelled = msgspec.json.encode(user)
        for found in in_tenant_order(self._store, scope.tenant):
            stored, body = split(found.state)
            if body and spelled in body and marks_in(body).actor == user:
                stream, version = StreamId.parse(str(found.originator_id)), found.originator_version
                self._has_erased |= found.topic == ContentErased.event_type
                if stream and not going.has(stream, version, version):
                    kind = self._kind_of(stream, version, found.topic, stored)
                    kind.add(stream, ((version, version),))
        if self._has_erased:
            self.records.add(ERASURES, to_runs(self._in_journal()))

    def _kind_of(self, stream: StreamId, version: int, topic: str, stored: bytes) -> Targets:
        if stream.kind == PRESERVATION:
            return self.needed
        if has_ended(self._store, stream):
            return self.records
        header = header_or_none(stored)
        stands = is_built_in(topic) or bool(header and header.facts)
        if stream.kind != SESSION:
            return self.events if stands else self.needed
        if (opening := self._anothers_opening(stream)) is None:
            return self.events
        # Such a result is a person's word on a call, such as the reason for a denial.
        outcome = facts_of(header).get("outcome") if header else None
        is_said = topic == Appended.event_type and outcome not in ("denied", "unknown")
        is_state = topic == FileRead.event_type or topic.startswith(ADAPTERS)
        is_theirs = is_said or is_state or version <= opening
        return self.events if stands and not is_theirs else self.needed

    def _anothers_opening(self, session: StreamId) -> int | None:
        """The last version of its first commit, if the session is another user's."""
        if session not in self._openings:
            self._openings[session] = None
            if owner_of(self._store, session)[0] not in (None, self._user):
                headers = ((r[1], header_or_none(r[3])) for r in rows_of(self._store, session.name))
                self._openings[session] = next((v for v, h in headers if not (h and h.more)), 0)
        return self._openings[session]

    def _in_journal(self) -> Iterator[int]:
        """It is every tenant's, so it is read only for a person who has erased something."""
        prefix, is_ours = prefix_of(self._tenant), False
        for _, version, topic, stored, body in rows_of(self._store, ERASURES.name):
            if topic == ErasureBegun.event_type and (header := header_or_none(stored)):
                facts = facts_of(header)
                names = [*(each["stream"] for each in facts["targets"]), *facts.get("idle", ())]
                is_ours = any(name.startswith(prefix) for name in names)
            if is_ours and body and marks_in(body).actor == self._user:
                yield version
