"""Writes sessions as records with their hashes, signs and verifies those, and restores them."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import msgspec

from turnledger.core.eraser import Targets
from turnledger.core.scope import Scope
from turnledger.operations import copy, reach
from turnledger_domain.errors import InvalidArgument, InvalidTranscript
from turnledger_domain.ports import Problem
from turnledger_domain.runs import versions_in
from turnledger_domain.streams import ERASURES, SESSION, StreamId
from turnledger_domain.values import checked_id
from turnledger_infrastructure.record import anchors, exports
from turnledger_infrastructure.record.erasures import has_ended
from turnledger_infrastructure.record.layout import hash_of, header_or_none
from turnledger_infrastructure.record.ownership import opens_with_user, owner_of, streams_owned_by
from turnledger_infrastructure.record.reader import quarantine
from turnledger_infrastructure.record.signatures import Checker, Given, Signer
from turnledger_infrastructure.record.verification import Diagnosis, verify_log
from turnledger_infrastructure.stores.base import LAST, OWNER_TOPICS, Head, Row, Store, rows_of


class Imported(msgspec.Struct, frozen=True):
    """One conversation of a file. `new` is false if an earlier import had already stored it all."""

    id: str
    format: str
    messages: int
    warnings: list[str]
    new: bool


class ExportReport(msgspec.Struct, frozen=True):
    """`heads` has the last version of each stream in the file, and `blank` counts the `events`
    whose bodies were erased or withheld. `signed_at` is None unless the signature was proven.
    """

    problems: list[Problem]
    heads: dict[str, int]
    events: int
    blank: int
    signed_at: datetime | None

    @property
    def ok(self) -> bool:
        return not self.problems


def export(
    scope: Scope,
    session_id: str | None,
    user: str | None,
    kind: str = SESSION,
    sign: Given | None = None,
) -> Iterator[bytes]:
    """Everything is checked before the first line is given."""
    if (session_id is None) == (user is None):
        raise InvalidArgument(
            "Export either a session_id or a user, or else one work or aggregate."
        )
    signer = None if sign is None else Signer(sign)
    store, excerpts = scope.log.store, list[Row]()
    if session_id is not None:
        chosen = [scope.locate(session_id, kind=kind)]
    else:
        targets, acts = _everything_of(scope, checked_id(user, "user"))
        chosen = [stream for stream, _, whole in targets if whole]
        for stream, runs, whole in targets:
            is_seen = not whole and scope.sees(stream)
            for version in () if whole else versions_in(runs):
                if is_seen or acts.has(stream, version, version):
                    scope.log.reader.at(stream, version)
                    excerpts += store.read(stream.name, version, version)
    holders = dict[StreamId, int]()
    for stream in chosen:
        for holder, _, last in scope.log.reader.segments(stream, LAST):
            is_known = holder in holders
            holders[holder] = max(last, holders.get(holder, 0))
            if is_known:
                break
    users = {owner_of(store, stream)[0] for stream in holders} - {None}
    if len(users) > 1:
        raise InvalidArgument(
            "A session here was forked from one that another user has since claimed, and an export "
            "would name that user. Export the fork's transcript as Markdown."
        )
    in_order = sorted(holders, key=lambda stream: store.read(stream.name, 1, LAST, 1)[0][0])
    heads, diagnosis = dict[str, Head](), Diagnosis(store)
    for stream in in_order:
        head = _head_for(store, stream, holders[stream])
        if problem := diagnosis.of(stream):
            scope.log.reader.found([problem])
            raise quarantine(problem)
        heads |= {stream.name: head} if head else {}
    shown = {stream.name: last for stream, last in holders.items() if not has_ended(store, stream)}
    lines = exports.lines(store, heads, excerpts, shown)
    return lines if signer is None else iter(_signed(scope, list(lines), signer))


def _signed(scope: Scope, lines: list[bytes], signer: Signer) -> list[bytes]:
    """The very bytes that are signed are verified, as the store may change between two reads."""
    store, file = scope.log.store, exports.load(b"".join(lines))
    removals = anchors.check_removals(store, scope.tenant, lambda s: s.name in file.heads)
    if problems := [*exports.check(file).problems, *removals]:
        raise quarantine(problems[0])
    store.confirm()
    return exports.signed(lines, signer, scope.now())


def verify_export(export: Given, *, public_key: Given | None = None) -> ExportReport:
    """Check an export, given as a path or as bytes, with no store.

    Without `public_key`, that shows only that the file agrees with itself.
    """
    checker = None if public_key is None else Checker(public_key)
    file = exports.load(export if isinstance(export, bytes) else Path(export))
    problems, events, blank = exports.check(file)
    unproven = checker and checker.problem("export", file.opening, file.lines.values())
    is_proven = checker is not None and unproven is None
    return ExportReport(
        [unproven, *problems] if unproven else problems,
        {name: head.version for name, head in file.heads.items()},
        events,
        blank,
        datetime.fromisoformat(file.opening["signed_at"]) if is_proven else None,
    )


def _head_for(store: Store, stream: StreamId, last: int) -> Head | None:
    """A fork's parent stops at the first commit that ends after the fork and says whose it is."""
    head = store.head(stream.name)
    if head is None or last >= head.version or has_ended(store, stream):
        return head
    opening = store.read(stream.name, 1, LAST, 1)
    if opening and not opens_with_user(opening[0]):
        naming = (
            row[1]
            for row in rows_of(store, stream.name)
            if row[2] in OWNER_TOPICS and opens_with_user(row)
        )
        last = max(last, next(naming, 0))
    for _, version, _, stored, _ in rows_of(store, stream.name, last):
        if (header := header_or_none(stored)) and not header.more:
            return Head(version, hash_of(stored))
    return head


def _everything_of(scope: Scope, user: str) -> tuple[Targets, Targets]:
    """What erasing the user would take, and the part of it that they did in others' streams."""
    store = scope.log.store
    targets = Targets(store)
    for stream in streams_owned_by(store, scope.tenant, user) if scope.user_filter(user)[1] else ():
        if not has_ended(store, stream):
            targets.add(stream, (), whole=True)
    acts = Targets(store)
    if scope.user_filter(user)[1]:
        reach.add_parts(scope, targets)
        found = reach.Acts(scope, user, targets)
        for stream, runs, _ in (*found.events, *found.needed):
            acts.add(stream, runs)
            targets.add(stream, runs)
    targets.spread(targets.first_position() - 1)
    return targets, acts


def restore(
    scope: Scope, path: Path, user: str | None, public_key: Given | None = None
) -> list[Imported]:
    checker = None if public_key is None else Checker(public_key)
    file = exports.load(path)
    if checker and (unproven := checker.problem("export", file.opening, file.lines.values())):
        raise InvalidTranscript(f"{path}: {unproven} Nothing was imported.")
    staged, excerpts = exports.read(file)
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
    if "signature" in file.opening and not checker:
        notes.append("The export's signature was not checked. Give the public key.")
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
