"""What the store cases share: their base class, and records to write."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from typing import ClassVar
from uuid import uuid4

import pytest
from eventsourcing.persistence import StoredEvent

from turnledger_infrastructure.record.layout import join
from turnledger_infrastructure.stores.base import FIRST, LAST, Advance, Head, Store

_ABILITIES = ("persistence", "processes", "erasure", "heads", "positions", "log_id")


class Cases:
    lacks: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not isinstance(cls.lacks, Mapping) or not set(cls.lacks) <= set(_ABILITIES):
            raise TypeError(f"`lacks` maps any of {', '.join(_ABILITIES)} to a reason.")

    def open_store(self, location: Path) -> Store:
        """Open the log at this location, starting one if there is none.

        `location` is a folder, empty at first. Its name is a unique SQL identifier, so a store on
        a server can name a schema after it. This is also called in other processes: where there
        is no `fork`, on a pickled copy of `self`.
        """
        raise NotImplementedError("Define open_store(self, location) to return your store.")

    @pytest.fixture
    def location(self, tmp_path: Path) -> Path:
        """An empty folder for one case."""
        return new_location(tmp_path)

    @pytest.fixture
    def store(self, location: Path) -> Iterator[Store]:
        """A store opened there, and closed after the case."""
        with self._opened(location) as store:
            yield store

    def _opened(self, location: Path) -> "closing[Store]":
        return closing(self.open_store(location))

    def _needs(self, *abilities: str) -> None:
        for ability in abilities:
            if ability in self.lacks:
                pytest.skip(f"The store lacks {ability}: {self.lacks[ability]}")


def new_location(parent: Path) -> Path:
    location = parent / f"store_{uuid4().hex[:16]}"
    location.mkdir()
    return location


def header(version: int) -> bytes:
    return b'{"version":%d}' % version


def head_at(version: int) -> Head:
    return Head(version, sha256(header(version)).digest())


def record(stream: str, version: int, body: bytes | None = b"{}") -> StoredEvent:
    state = join(header(version), body)
    return StoredEvent(originator_id=stream, originator_version=version, topic="t", state=state)


def commit(store: Store, stream: str, after: int, bodies: Sequence[bytes | None]) -> list[int]:
    """Append to a stream whose head is at version `after`, or to a new one if that is 0."""
    records = [record(stream, version, body) for version, body in enumerate(bodies, after + 1)]
    advance = Advance(stream, head_at(after) if after else None, head_at(after + len(bodies)))
    return list(store.insert_events(records, advance=advance))


def version_of(store: Store, stream: str) -> int:
    head = store.head(stream)
    return head.version if head else 0


def bodies_of(store: Store, stream: str) -> list[bytes | None]:
    return [row[4] for row in store.read(stream, FIRST, LAST)]
