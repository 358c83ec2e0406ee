"""A file of records with their hashes: a line that lists the heads, then one event a line."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import msgspec
from eventsourcing.persistence import IntegrityError, StoredEvent

from turnledger_domain.errors import InvalidTranscript, NewerFormat
from turnledger_infrastructure.record.layout import UNREADABLE, decode_header, join
from turnledger_infrastructure.stores.base import Advance, Head, Row, Store
from turnledger_infrastructure.stores.memory import MemoryStore
from turnledger_infrastructure.transcripts.conversation import BadLine
from turnledger_infrastructure.transcripts.encoding import decode

_MARK = b'"turnledger_export"'


class _Manifest(msgspec.Struct):
    turnledger_export: int
    heads: dict[str, Head]


class _Line(msgspec.Struct, omit_defaults=True):
    """An `excerpt` is one event of a stream that is not exported. It cannot be restored."""

    header: msgspec.Raw
    body: msgspec.Raw
    excerpt: Literal[True] | None = None


def lines(heads: dict[str, Head], rows: Iterable[Row], excerpts: Iterable[Row]) -> Iterator[bytes]:
    yield msgspec.json.encode(_Manifest(1, heads)) + b"\n"
    kinds: tuple[tuple[Iterable[Row], Literal[True] | None], ...] = ((rows, None), (excerpts, True))
    for chosen, excerpt in kinds:
        for _, _, _, header, body in chosen:
            line = _Line(msgspec.Raw(header), msgspec.Raw(body or b"null"), excerpt)
            yield msgspec.json.encode(line) + b"\n"


def is_export(path: Path) -> bool:
    try:
        if not path.is_file():  # Looking into a pipe would use it up.
            return False
        with path.open("rb") as file:
            start = file.read(256).replace(b"\0", b"")
    except (OSError, ValueError):
        return False
    return start.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n{").startswith(_MARK)


def read(path: Path) -> tuple[Store, int]:
    """The file as a store, not yet verified, and how many excerpts were passed over."""
    store, manifest, excerpts, number = MemoryStore(), None, 0, 1
    try:
        for number, text in enumerate(decode(path.read_bytes()).split("\n"), 1):  # noqa: B007
            if not text.strip():
                continue
            if manifest is None:
                manifest = _manifest(text, path)
            elif (line := msgspec.json.decode(text, type=_Line)).excerpt:
                excerpts += 1
            else:
                store.insert_events([_record(line)])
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
    return store, excerpts


def _manifest(text: str, path: Path) -> _Manifest:
    manifest = msgspec.json.decode(text, type=_Manifest)
    if manifest.turnledger_export != 1:
        raise NewerFormat(f"{path} was exported by a later release. Upgrade Turnledger.")
    return manifest


def _record(line: _Line) -> StoredEvent:
    stored, body = bytes(line.header), bytes(line.body)
    header = decode_header(stored)
    return StoredEvent(
        originator_id=header.stream,
        originator_version=header.version,
        topic=header.type,
        state=join(stored, None if body == b"null" else body),
    )
