"""A file of records with their hashes: a line that lists the heads, then one event a line."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from eventsourcing.persistence import IntegrityError, StoredEvent

from turnledger_domain.erasure import ErasureBegun, Target
from turnledger_domain.errors import InvalidTranscript, NewerFormat
from turnledger_domain.ports import Problem
from turnledger_domain.runs import includes, to_runs
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.importers.conversation import BadLine
from turnledger_infrastructure.importers.encoding import decode
from turnledger_infrastructure.record.erasures import ErasedVersions, withheld_in
from turnledger_infrastructure.record.layout import (
    UNREADABLE,
    decode_header,
    hash_of,
    header_or_none,
    join,
)
from turnledger_infrastructure.record.mapper import RecordMapper
from turnledger_infrastructure.record.registry import Registry
from turnledger_infrastructure.record.signatures import Signer
from turnledger_infrastructure.record.verification import verify_log
from turnledger_infrastructure.record.writer import Writer
from turnledger_infrastructure.stores.base import (
    LAST,
    OWNER_TOPICS,
    Advance,
    Head,
    Row,
    Store,
    rows_of,
)
from turnledger_infrastructure.stores.memory import MemoryStore

_MARK = '"turnledger_export"'
_NO_BODY = msgspec.Raw(b"null")
_AS_WRITTEN = "An export is hashed as it was written, so it cannot be edited or reformatted."


class _Format(msgspec.Struct):
    """It is read first, because a later release may lay out the rest differently."""

    turnledger_export: int


class _Manifest(_Format):
    heads: dict[str, Head]


class _Line(msgspec.Struct, omit_defaults=True):
    """An `excerpt` is one event of a stream that is not exported. It cannot be restored."""

    header: msgspec.Raw
    body: msgspec.Raw
    erased: bool = False
    excerpt: bool = False
    withheld: bool = False


def lines(
    store: Store, heads: dict[str, Head], excerpts: Iterable[Row], shown: Mapping[str, int]
) -> Iterator[bytes]:
    """Past its version in `shown`, a stream gives only the bodies that say whose it is."""
    yield msgspec.json.encode(_Manifest(1, heads)) + b"\n"
    announced = ErasedVersions(store)  # Each remembers what it has found, however it looked.
    accounted, withheld = ErasedVersions(store), cache(partial(withheld_in, store))
    for stream in filter(None, map(StreamId.parse, heads)):
        for row in rows_of(store, stream.name):
            if row[1] > heads[stream.name].version:
                break
            is_beyond = row[1] > shown.get(stream.name, LAST) and row[2] not in OWNER_TOPICS
            is_erased = row[4] is None and accounted.include(stream, row[1])
            if is_erased and not announced.include(stream, row[1], quietly=False):
                is_beyond |= includes(withheld().get(stream.name, ()), row[1])
            if is_beyond:
                yield _line((*row[:4], None), withheld=True)
            else:
                yield _line(row, erased=is_erased)
    for row in excerpts:
        yield _line(row, excerpt=True)


def _line(
    row: Row, *, erased: bool = False, excerpt: bool = False, withheld: bool = False
) -> bytes:
    line = _Line(msgspec.Raw(row[3]), msgspec.Raw(row[4] or b"null"), erased, excerpt, withheld)
    return msgspec.json.encode(line) + b"\n"


def signed(unsigned: list[bytes], signer: Signer, now: datetime) -> list[bytes]:
    manifest = msgspec.json.decode(unsigned[0], type=_Manifest)
    return [signer.signed(manifest, (line[:-1] for line in unsigned[1:]), now), *unsigned[1:]]


def is_export(path: Path) -> bool:
    try:
        if not path.is_file():  # Looking into a pipe would use it up.
            return False
        with path.open("rb") as file:
            start = decode(file.read(256), "replace")
    except (OSError, ValueError):
        return False
    return start.lstrip(" \t\r\n{").startswith(_MARK)


class File(NamedTuple):
    """An export. Its `lines` go by number, without blank ones or line ends, as they are signed."""

    name: str
    opening: dict[str, Any]
    heads: dict[str, Head]
    lines: dict[int, bytes]


def load(given: Path | bytes) -> File:
    name = "The export" if isinstance(given, bytes) else str(given)
    try:
        text = decode(given if isinstance(given, bytes) else given.read_bytes())
    except (OSError, BadLine) as error:
        raise InvalidTranscript(f"{name}: {error}") from None
    stripped = (line.encode(errors="surrogatepass").strip() for line in text.split("\n"))
    found = {number: line for number, line in enumerate(stripped, 1) if line}
    number = next(iter(found), 1)
    first = found.pop(number, b"")
    try:
        if msgspec.json.decode(first, type=_Format).turnledger_export != 1:
            raise NewerFormat(f"{name} was exported by a later release. Upgrade Turnledger.")
        heads = msgspec.json.decode(first, type=_Manifest).heads
        return File(name, msgspec.json.decode(first), heads, found)
    except UNREADABLE as error:
        raise InvalidTranscript(
            f"{name}, line {number}: This is not the line that `export --record` starts with "
            f"({error}). {_AS_WRITTEN}"
        ) from None


def read(given: Path | File) -> tuple[Store, int]:
    """The file as a store, not yet verified, and how many excerpts were passed over."""
    staged = _stage(given if isinstance(given, File) else load(given))
    return staged.store, len(staged.excerpts)


class Checked(NamedTuple):
    """`events` counts the excerpts too, and `blank` those of them all that have no body."""

    problems: list[Problem]
    events: int
    blank: int


def check(file: File) -> Checked:
    """Whether the export agrees with itself, which anyone who rewrote it could see to."""
    try:
        store, excerpts, blank = _stage(file)
    except InvalidTranscript as error:
        return Checked([Problem(None, None, str(error).rstrip("."), "changed")], 0, 0)
    problems, _, events = verify_log(store, lambda _: True)
    for number, line in excerpts.items():
        header, body = header_or_none(bytes(line.header)), bytes(line.body)
        if header is None or (body != b"null" and hash_of(body) != header.digest):
            stream = StreamId.parse(header.stream) if header else None
            reason = f"the excerpt on line {number} was changed"
            problems.append(Problem(stream, header.version if header else None, reason, "changed"))
    return Checked(problems, events + len(excerpts), blank)


class _Staged(NamedTuple):
    store: Store
    excerpts: dict[int, _Line]
    blank: int


def _stage(file: File) -> _Staged:
    store, excerpts, bodiless, path, number = MemoryStore(), {}, 0, file.name, 1
    erased, withheld = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    try:
        for number, text in file.lines.items():
            line = msgspec.json.decode(text, type=_Line)
            bodiless += line.body == _NO_BODY
            if line.excerpt:
                excerpts[number] = line
                continue
            record = _record(line, store)
            store.insert_events([record])
            if line.erased or line.withheld:
                blank = withheld if line.withheld else erased
                blank[str(record.originator_id)].append(record.originator_version)
    except IntegrityError:
        raise InvalidTranscript(f"{path}, line {number}: The event is there twice.") from None
    except UNREADABLE as error:
        raise InvalidTranscript(
            f"{path}, line {number}: The line is not a whole record ({error}). {_AS_WRITTEN}"
        ) from None
    for name, head in file.heads.items():
        store.insert_events([], advance=Advance(name, None, head))
    # The event that erased them may be in a journal, or later than the export.
    for blank in filter(None, (erased, withheld)):
        targets = tuple(Target(name, to_runs(versions)) for name, versions in blank.items())
        writer = Writer(store, RecordMapper(Registry()))
        begun = ErasureBegun(targets, 0, quiet=True, withheld=blank is withheld)
        writer.write_regardless(ERASURES, store.head(ERASURES.name), begun, datetime.now(UTC), None)
    return _Staged(store, excerpts, bodiless)


def _record(line: _Line, earlier: Store) -> StoredEvent:
    stored, body = bytes(line.header), bytes(line.body)
    header = decode_header(stored)
    if header.parent and not earlier.read(header.parent, header.version - 1, header.version - 1):
        raise msgspec.ValidationError("a fork stands before the event that it was forked from")
    return StoredEvent(
        originator_id=header.stream,
        originator_version=header.version,
        topic=header.type,
        state=join(stored, None if body == b"null" else body),
    )
