"""A file of records with their hashes: a line that lists the heads, then one event a line."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path

import msgspec
from eventsourcing.persistence import IntegrityError, StoredEvent

from turnledger_domain.erasure import ErasureBegun, Target
from turnledger_domain.errors import InvalidTranscript, NewerFormat
from turnledger_domain.runs import includes, to_runs
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.importers.conversation import BadLine
from turnledger_infrastructure.importers.encoding import decode
from turnledger_infrastructure.record.erasures import ErasedVersions, withheld_in
from turnledger_infrastructure.record.layout import UNREADABLE, decode_header, join
from turnledger_infrastructure.record.mapper import RecordMapper
from turnledger_infrastructure.record.registry import Registry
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


def is_export(path: Path) -> bool:
    try:
        if not path.is_file():  # Looking into a pipe would use it up.
            return False
        with path.open("rb") as file:
            start = decode(file.read(256), "replace")
    except (OSError, ValueError):
        return False
    return start.lstrip(" \t\r\n{").startswith(_MARK)


def read(path: Path) -> tuple[Store, int]:
    """The file as a store, not yet verified, and how many excerpts were passed over."""
    store, manifest, excerpts, number = MemoryStore(), None, 0, 1
    erased, withheld = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    try:
        for number, text in enumerate(decode(path.read_bytes()).split("\n"), 1):  # noqa: B007
            if not text.strip():
                continue
            if manifest is None:
                manifest = _manifest(text, path)
            elif (line := msgspec.json.decode(text, type=_Line)).excerpt:
                excerpts += 1
            else:
                record = _record(line, store)
                store.insert_events([record])
                if line.erased or line.withheld:
                    blank = withheld if line.withheld else erased
                    blank[str(record.originator_id)].append(record.originator_version)
    except (OSError, BadLine) as error:
        raise InvalidTranscript(f"{path}: {error}") from None
    except IntegrityError:
        raise InvalidTranscript(f"{path}, line {number}: The event is there twice.") from None
    except (*UNREADABLE, UnicodeEncodeError) as error:
        raise InvalidTranscript(
            f"{path}, line {number}: The line is not a whole record ({error}). An export is "
            "hashed as it was written, so it cannot be edited or reformatted."
        ) from None
    for name, head in manifest.heads.items() if manifest else ():
        store.insert_events([], advance=Advance(name, None, head))
    # The event that erased them may be in a journal, or later than the export.
    for blank in filter(None, (erased, withheld)):
        targets = tuple(Target(name, to_runs(versions)) for name, versions in blank.items())
        writer = Writer(store, RecordMapper(Registry()))
        begun = ErasureBegun(targets, 0, quiet=True, withheld=blank is withheld)
        writer.write_regardless(ERASURES, store.head(ERASURES.name), begun, datetime.now(UTC), None)
    return store, excerpts


def _manifest(text: str, path: Path) -> _Manifest:
    if msgspec.json.decode(text, type=_Format).turnledger_export != 1:
        raise NewerFormat(f"{path} was exported by a later release. Upgrade Turnledger.")
    return msgspec.json.decode(text, type=_Manifest)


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
