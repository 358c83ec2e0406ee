"""Writes sessions as records with their hashes, and restores them."""

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import msgspec

from turnledger.core.eraser import Targets
from turnledger.core.scope import Scope
from turnledger.operations import copy
from turnledger_domain.errors import InvalidArgument, InvalidTranscript
from turnledger_domain.runs import versions_in
from turnledger_domain.streams import ERASURES, SESSION, StreamId
from turnledger_domain.values import checked_id
from turnledger_infrastructure.record import exports
from turnledger_infrastructure.record.erasures import has_ended
from turnledger_infrastructure.record.ownership import owner_of, streams_owned_by
from turnledger_infrastructure.record.reader import quarantine
from turnledger_infrastructure.record.verification import Diagnosis, verify_log
from turnledger_infrastructure.stores.base import LAST, Head, Row, Store, rows_of


class Imported(msgspec.Struct, frozen=True):
    """One conversation of a file. `new` is false if an earlier import had already stored it all."""

    id: str
    format: str
    messages: int
    warnings: list[str]
    new: bool


def export(
    scope: Scope, session_id: str | None, user: str | None, kind: str = SESSION
) -> Iterator[bytes]:
    """Everything is checked before the first line is given."""
    if (session_id is None) == (user is None):
        raise InvalidArgument(
            "Export either a session_id or a user, or else one work or aggregate."
        )
    store, excerpts = scope.log.store, list[Row]()
    if session_id is not None:
        chosen = [scope.locate(session_id, kind=kind)]
    else:
        targets = _everything_of(scope, checked_id(user, "user"))
        chosen = [stream for stream, _, whole in targets if whole]
        for stream, runs, whole in targets:
            for version in () if whole or not scope.sees(stream) else versions_in(runs):
                scope.log.reader.at(stream, version)
                excerpts += store.read(stream.name, version, version)
    # A fork's parent goes whole: the erasures that account for its gaps may lie past the fork.
    holders = set[StreamId]()
    for stream in chosen:
        lineage = (segment.stream for segment in scope.log.reader.segments(stream, LAST))
        holders.update(list(takewhile(lambda holder: holder not in holders, lineage)))
    users = {owner_of(store, stream)[0] for stream in holders} - {None}
    if len(users) > 1:
        raise InvalidArgument(
            "A session here was forked from one that another user has since claimed, and an export "
            "would hold that one whole. Export the fork's transcript as Markdown."
        )
    in_order = sorted(holders, key=lambda stream: store.read(stream.name, 1, LAST, 1)[0][0])
    heads, diagnosis = dict[str, Head](), Diagnosis(store)
    for stream in in_order:
        head = store.head(stream.name)
        if problem := diagnosis.of(stream):
            raise quarantine(problem)
        heads |= {stream.name: head} if head else {}
    return exports.lines(store, heads, excerpts)


def _everything_of(scope: Scope, user: str) -> Targets:
    """What erasing the user would take."""
    store = scope.log.store
    targets = Targets(store)
    for stream in streams_owned_by(store, scope.tenant, user) if scope.user_filter(user)[1] else ():
        if not has_ended(store, stream):
            targets.add(stream, (), whole=True)
    targets.spread(targets.first_position() - 1)
    return targets


def restore(scope: Scope, path: Path, user: str | None) -> list[Imported]:
    staged, excerpts = exports.read(path)
    if problems := verify_log(staged, lambda _: True).problems:
        raise InvalidTranscript(f"{path}: {problems[0]} Export it again.")
    streams = [
        stream
        for name in staged.streams()
        if (stream := StreamId.parse(name)) and stream != ERASURES
    ]
    owner, _ = scope.user_filter(user)
    for stream in streams:
        if stream.tenant != scope.tenant:
            raise InvalidTranscript(
                f"{path}: The hashes bind it to tenant {stream.tenant}. Import it as that tenant."
            )
        if (
            owner is not None
            and not has_ended(staged, stream)
            and owner_of(staged, stream)[0] != owner
        ):
            raise InvalidTranscript(f"{path}: {stream} is another user's, and cannot change hands.")
        if clash := _clash(staged, scope, stream):
            raise InvalidTranscript(f"{path}: {clash}")
    before = {stream: scope.log.store.head(stream.name) for stream in streams}
    copied = copy.copy(staged, scope, lambda _: True, settle=lambda: 0)
    if not copied.ok:
        raise InvalidTranscript(f"{path}: {[*copied.conflicts, *copied.damaged][0]}")
    notes = [f"{excerpts} excerpts of other sessions were passed over."] if excerpts else []
    return [_imported(scope, staged, s, before[s], notes) for s in streams if s.kind == SESSION]


def _clash(staged: Store, scope: Scope, stream: StreamId) -> str | None:
    """Found before anything is written, so that a file goes in whole or not at all."""
    store = scope.log.store
    here, there = store.head(stream.name), staged.head(stream.name)
    if has_ended(store, stream) and has_ended(staged, stream):
        return None
    if here and there:
        version = min(here.version, there.version)
        ours, theirs = (side.read(stream.name, version, version) for side in (store, staged))
        if not ours or not theirs or ours[0][3] != theirs[0][3]:
            return f"{stream} has another history here, or has been erased. Nothing was imported."
    elif there and not has_ended(staged, stream):
        current = scope.stream(stream.id, stream.kind)
        if current.generation > stream.generation or (
            current != stream and store.head(current.name)
        ):
            return f"The id {stream.id} belongs to another session here. Nothing was imported."
    return None


def _imported(
    scope: Scope, staged: Store, stream: StreamId, before: Head | None, notes: list[str]
) -> Imported:
    store = scope.log.store
    head = store.head(stream.name)
    if has_ended(store, stream):
        notes = [*notes, "This session was erased, and stays so."]
    messages = sum(row[2] in ("appended", "compacted") for row in rows_of(staged, stream.name))
    return Imported(stream.id, "turnledger", messages, notes, head != before)
